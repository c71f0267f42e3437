"""Open a transformers model as a subject: check its folder, identify it, and load it with its tokenizer.

No code from the folder runs without --trust_code. Pickled weights are read as tensors only.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trapezia.data.digests import compute_digests
from trapezia.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer, tokenizer_from_bytes
from trapezia.errors import UserError, is_transient, require
from trapezia.eval.corpora import AWKWARD_TEXT
from trapezia.eval.options import SubjectOptions
from trapezia.eval.pretrained import WEIGHT_FILES, is_transformers_model, list_weight_files
from trapezia.eval.results import fingerprint
from trapezia.eval.subject import Subject, open_subject, prepare_device
from trapezia.eval.transformers_subject import TRIAL_TEXT, TransformersSubject
from trapezia.files import read_json
from trapezia.models.backend import DTYPES
from trapezia.models.checkpoint import CONFIG

# The names under which architectures give their longest input. Recurrent models and BLOOM have none.
POSITION_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
# A config may name a kernel on the hub, which transformers would download and import.
HUB_KERNEL = re.compile(r"_implementation\w*': (\{[^}]*)?'[^']*/")
TOKENIZER_TRIAL = f"{TRIAL_TEXT} It's 12345.678, (x_1 += 2026)!\n\n    def f():\n{AWKWARD_TEXT}"


def open_any_subject(folder: Path, options: SubjectOptions, source: str | None = None) -> Subject:
    """Load one of our own checkpoints or a transformers model, whichever the folder holds."""
    opener = open_transformers_subject if is_transformers_model(folder) else open_subject
    return opener(folder, options, source or str(folder))


def open_transformers_subject(folder: Path, options: SubjectOptions, source: str) -> TransformersSubject:
    """Load the model in a folder onto this rank's device. `source` is what the user calls it."""
    subject = load_pretrained(folder, options, source, "AutoModelForCausalLM")
    with subject.computing():
        if not subject.is_causal():
            raise UserError(f"{source} is not a causal language model: it sees the tokens that it predicts.")
    return subject


def load_pretrained(folder: Path, options: SubjectOptions, source: str, loader: str) -> TransformersSubject:
    """Check, identify and load a model. `loader` names the class of transformers that reads it."""
    _check_options(folder, options, source)
    transformers, weights = require("transformers", "hf"), list_weight_files(folder)
    if not options.trust_code:
        _refuse_own_code(transformers, read_json(folder / CONFIG), source)
    if missing := [path.name for path in weights if not path.is_file()] if weights else WEIGHT_FILES:
        raise UserError(f"{source} has no {missing[0]}.", "Copy or download the whole model again.")
    device, precision = prepare_device(options)
    if options.precision == "auto" and not _is_stored_in_bf16(read_json(folder / CONFIG)):
        precision = "fp32"  # GPT-2's logits lie near -100, which bf16 would round to steps of 0.5.
    with explain_loading(transformers, source):
        tokenizer, prefix = _load_tokenizer(
            transformers, options.tokenizer or str(folder), options.trust_code
        )
        model = _load_model(
            getattr(transformers, loader), folder, DTYPES[precision], options.trust_code, source
        )
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=tokenizer.eos_id or 0
    )  # no penalties

    config = model.config.get_text_config()
    positions = next((n for key in POSITION_KEYS if (n := getattr(config, key, None)) and n > 0), None)
    files = [folder / CONFIG, *weights, *(sorted(folder.glob("*.py")) if options.trust_code else ())]
    provenance = {
        "source": source,
        "step": None,
        "tokens": None,
        "fingerprint": fingerprint([*compute_digests(files).values(), repr(prefix)]),
        "architecture": type(model).__name__,
        "parameters": model.num_parameters(),
        "positions": positions,
        "commit": folder.name if folder.parent.name == "snapshots" else None,
        "transformers": transformers.__version__,
    }
    return TransformersSubject(
        model=model.to(device).eval(),
        tokenizer=tokenizer,
        precision=precision,
        provenance=provenance,
        max_length=positions and positions - len(prefix),
        prefix=prefix,
    )


def _is_stored_in_bf16(fields: dict[str, Any]) -> bool:
    configs = fields, fields.get("thinker_config") or {}  # Of Qwen2.5-Omni, only the thinker is loaded.
    return "bfloat16" in (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))


def _check_options(folder: Path, options: SubjectOptions, source: str) -> None:
    for name in ("intervention", "backend", "allow_edited_mixer"):
        if getattr(options, name) not in (getattr(SubjectOptions, name), ""):
            raise UserError(
                f"--{name} is for trapezia's own models, and {source} is a transformers model.",
                "Leave it out.",
            )
    has_own = any((folder / name).is_file() for name in TOKENIZER_FILES)
    if has_own and options.tokenizer:
        raise UserError(f"{source} has a tokenizer of its own.", "Leave --tokenizer out.")
    if not (has_own or options.tokenizer):
        raise UserError(f"{source} holds no tokenizer. Name the one it was trained with: --tokenizer.")


def _refuse_own_code(transformers: Any, fields: dict[str, Any], source: str) -> None:
    """An architecture that transformers has is loaded with its code, whatever else the folder offers."""
    is_known = fields["model_type"] in transformers.CONFIG_MAPPING
    if ("auto_map" in fields and not is_known) or HUB_KERNEL.search(repr(fields)):
        raise UserError(
            f"{source} needs code of its own to run.", "Read that code, and then pass --trust_code."
        )


@contextmanager
def explain_loading(transformers: Any, source: str) -> Iterator[None]:
    """Keep transformers quiet, and report its errors, which have no common class, as the user's."""
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | MemoryError) or (isinstance(error, OSError) and is_transient(error)):
            raise
        if "trust_remote_code" in str(error):
            problem = f"{source} needs code of its own to run."
            raise UserError(problem, "Read that code, and then pass --trust_code.") from error
        cause = str(error).strip().partition("\n")[0]
        if "weights_only" in str(error):
            cause = "its pickled weights hold more than tensors, and trapezia runs no pickle"
        raise UserError(f"{source} cannot be loaded as a causal language model: {cause:.300}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _load_model(loader: Any, folder: Path, dtype: torch.dtype, trust_code: bool, source: str) -> Any:
    model, report = loader.from_pretrained(
        folder, dtype=dtype, trust_remote_code=trust_code, weights_only=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise UserError(
            f"{source} lacks {len(missing):,} weights of {type(model).__name__}, such as {missing[0]}.",
            "Name a causal language model with its head.",
        )
    return model


def _load_tokenizer(transformers: Any, name: str, trust_code: bool) -> tuple[Tokenizer, tuple[int, ...]]:
    """Return a tokenizer that cuts text as transformers' does, and the ids that it puts before a text."""
    theirs = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_code)
    plain, marked = (theirs.encode(TOKENIZER_TRIAL, add_special_tokens=each) for each in (False, True))
    start = next((at for at in range(len(marked)) if marked[at : at + len(plain)] == plain), 0)
    for candidate in _list_tokenizers(theirs, name):
        if candidate.encode(TOKENIZER_TRIAL) == plain:
            return replace(candidate, bos_id=theirs.bos_token_id, eos_id=theirs.eos_token_id), tuple(
                marked[:start]
            )
    raise UserError(
        f"The tokenizer of {name} exists only as Python code.", "Add a tokenizer.json that cuts text alike."
    )


def _list_tokenizers(theirs: Any, name: str) -> Iterator[Tokenizer]:
    """The folder's file comes first, since a run that was trained with it then has the same fingerprint."""
    if has_tokenizer(Path(name)) and (own := load_tokenizer(name)).vocab_size == len(theirs):
        yield own
    if backend := getattr(theirs, "backend_tokenizer", None):
        yield tokenizer_from_bytes(name, backend.to_str().encode())
