"""Tiny transformers models with a tokenizer of their own, and a plain oracle to hold evaluators against."""

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, processors

from support.tiny_checkpoints import prose

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIONS = 96
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
ARCHITECTURES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS},
    # It caps its logits after the head, and has a sliding window.
    "gemma2": SHAPE
    | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 16, "final_logit_softcapping": 2.0}
    | {"max_position_embeddings": POSITIONS},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "bert": SHAPE,
}


def tiny_pretrained(folder, architecture="gpt2", adds_bos=False, seed=0, **saving):
    """Write a model with random weights. Its byte-level tokenizer is not that of `tiny_checkpoint`."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([prose(300)], 280, special_tokens=["<s>", "</s>"], show_progress=False)
    if adds_bos:
        trained.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    settings = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.4}
    config = transformers.AutoConfig.for_model(architecture, **settings, **ARCHITECTURES[architecture])
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return folder


class Direct:
    """A model as transformers' own documentation loads and runs it."""

    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.prefix = self.tokenizer.encode("")

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    @torch.no_grad()
    def nll(self, ids, scored):
        """Sum the loss of the last tokens, by transformers' own `labels`."""
        inputs = torch.tensor([self.prefix + list(ids)])
        labels = inputs.clone()
        labels[:, :-scored] = -100
        return scored * self.model(inputs, labels=labels).loss.item()

    def generate(self, ids, count, **settings):
        inputs = torch.tensor([self.prefix + ids])
        output = self.model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, do_sample=False, **settings
        )
        return [
            token for token in output[0, inputs.shape[1] :].tolist() if token != self.tokenizer.eos_token_id
        ]
