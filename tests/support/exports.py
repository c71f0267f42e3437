"""Tiny checkpoints exported for transformers."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import trapezia.models.huggingface  # noqa: F401
from support.tiny_checkpoints import tiny_checkpoint
from trapezia.export import export

KINDS = {
    "mamba3": {"vocab_multiple": 100},  # with spare rows
    "mamba2": {"mixer": "mamba2", "tie_embeddings": False},
    "hybrid": {"attention_every": 2},
}


class Export:
    def __init__(self, folder, **settings):
        self.checkpoint, self.folder = tiny_checkpoint(folder / "checkpoint", **settings), folder / "hf"
        export(self.checkpoint.folder, self.folder, "transformers")

    def model(self, **options):
        return AutoModelForCausalLM.from_pretrained(self.folder, trust_remote_code=True, **options)

    def tokenizer(self, **options):
        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=True, **options)
