"""How transformers' Auto classes find ours in a folder. Exporting needs this, and not transformers."""

from pathlib import Path

from trapezia.files import write_text

# transformers looks for a custom model's classes in a file beside the weights.
LOADER = "modeling_trapezia"
LOADER_SOURCE = """\
from trapezia.data.huggingface import TrapeziaTokenizer
from trapezia.models.huggingface import TrapeziaConfig, TrapeziaForCausalLM
"""
MODEL_AUTO_MAP = {
    "AutoConfig": f"{LOADER}.TrapeziaConfig",
    "AutoModelForCausalLM": f"{LOADER}.TrapeziaForCausalLM",
}
TOKENIZER_AUTO_MAP = {"AutoTokenizer": [f"{LOADER}.TrapeziaTokenizer", None]}


def write_loader(folder: Path) -> None:
    write_text(folder / f"{LOADER}.py", LOADER_SOURCE)


class ImportedByLoader:
    """For the classes that the loader imports."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Not registered: transformers would save a copy of each module, both as huggingface.py."""
