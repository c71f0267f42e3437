"""The model under evaluation, with its tokenizer, precision and intervention."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from trapezia.errors import UserError
from trapezia.eval.intervention_limits import ending_at
from trapezia.eval.interventions import parse_intervention
from trapezia.eval.media.recipes import stored_recipe
from trapezia.eval.options import OFFICIAL_TOKENIZER, OFFICIAL_VOCAB_SIZE, SubjectOptions
from trapezia.eval.results import fingerprint
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.models.backend import DTYPES
from trapezia.models.backend import choose_backend as backend_for
from trapezia.models.checkpoint import read_model
from trapezia.models.config import ModelConfig, added_defaults
from trapezia.models.intervention import Intervention
from trapezia.models.language_model import LanguageModel
from trapezia.models.loading import assemble, resolve_device
from trapezia.models.own_mixers import mixer_class, mixer_code, mixer_files

# Embeddings are often given some spare rows, but a much smaller tokenizer is another model's.
LEAST_COVERAGE = 0.95


@dataclass(frozen=True)
class Subject:
    model: LanguageModel
    tokenizer: Tokenizer
    precision: str  # a key of DTYPES
    provenance: Mapping[str, Any]  # source, step, tokens, fingerprint
    intervention: Intervention | None = None
    intervention_text: str | None = None
    recipe: MediaRecipe | None = None  # of a model that takes media

    @contextmanager
    def computing(self) -> Iterator[None]:
        """No gradients, and the subject's precision. The runner measures every batch inside this."""
        autocast = torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.precision == "bf16")
        with torch.no_grad(), autocast:
            yield

    def intervention_over(self, lengths: int | Sequence[int]) -> Intervention | None:
        """The intervention for rows of so many tokens, from whose ends it may count."""
        return ending_at(self.intervention, lengths)

    def not_finite(self, what: str) -> UserError:
        advice = "Try --precision fp32" if self.precision == "bf16" else "Try another checkpoint"
        under = f" under {self.intervention_text}" if self.intervention_text else ""
        return UserError(f"{self.provenance['source']} gives a non-finite score for {what}{under}. {advice}.")


def open_subject(checkpoint: Path, options: SubjectOptions, source: str | None = None) -> Subject:
    """Load the checkpoint in a folder onto this rank's device. `source` is what the user calls it."""
    return place_subject(read_subject(checkpoint, options, source), options)


def read_subject(checkpoint: Path, options: SubjectOptions, source: str | None = None) -> Subject:
    """Read, check and fingerprint a checkpoint, on the CPU. `place_subject` makes it ready to run."""
    source = source or str(checkpoint)
    stored = read_model(checkpoint, options.trust_code, options.allow_edited_mixer)
    tokenizer = tokenizer_for(checkpoint, stored.config, options.tokenizer, source)
    intervention = parse_intervention(options.intervention, stored.config) if options.intervention else None
    model, recipe = assemble(stored).eval(), stored_recipe(checkpoint, stored.config)
    provenance = describe_model(model, source, stored.step, stored.tokens, recipe)
    return Subject(model, tokenizer, "fp32", provenance, intervention, options.intervention or None, recipe)


def place_subject(subject: Subject, options: SubjectOptions) -> Subject:
    """Move the model to this rank's device, and choose its precision and backend."""
    device = resolve_device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the current device.
    elif device.type == "cpu":
        keep_freed_memory()
    precision = options.precision
    if precision == "auto":
        precision = "bf16" if device.type == "cuda" else "fp32"
    model = subject.model
    model.backend = backend_for(model.config, options.backend, device, DTYPES[precision], training=False)
    return replace(subject, model=model.to(device), precision=precision)


def describe_model(
    model: LanguageModel, source: str, step: int | None, tokens: int | None, recipe: MediaRecipe | None = None
) -> dict[str, Any]:
    """A subject's provenance. The fingerprint is of the weights, so it follows a model that is moved."""

    def contents() -> Iterator[str | memoryview]:
        # A setting that was added later counts only where it is used, so earlier results keep their keys.
        unused = added_defaults().items()
        yield json.dumps(
            dict(each for each in asdict(model.config).items() if each not in unused), sort_keys=True
        )
        if recipe is not None:
            yield json.dumps(dict(asdict(recipe).items() - asdict(MediaRecipe()).items()), sort_keys=True)
        if model.config.has_own_mixer:  # so that an edit to it is measured anew
            yield from _mixer_sources(model.config.mixer)
        for weight in model.parameters():
            yield weight.detach().float().cpu().flatten().numpy().data

    code = {"mixer_code": mixer_code(model.config.mixer)} if model.config.has_own_mixer else {}
    return {"source": source, "step": step, "tokens": tokens, "fingerprint": fingerprint(contents()), **code}


def _mixer_sources(mixer: str) -> list[str]:
    """The text of the module that defines a user's mixer, and a digest of each other one that it needs."""
    files = mixer_files(mixer)
    defining = files.pop(mixer_class(mixer).__module__, None)
    return [defining.text if defining else "", *(file.digest for file in files.values() if file.content)]


def tokenizer_for(checkpoint: Path, config: ModelConfig, requested: str | None, source: str) -> Tokenizer:
    """The one asked for, or the checkpoint's own, or the official models'; checked against the model."""
    own = load_tokenizer(checkpoint) if has_tokenizer(checkpoint) else None
    if requested is not None:
        tokenizer = load_tokenizer(requested)
    elif own is not None:
        tokenizer = own
    elif config.vocab_size == OFFICIAL_VOCAB_SIZE:
        tokenizer = load_tokenizer(OFFICIAL_TOKENIZER)
    else:
        raise UserError(f"{source} holds no tokenizer. Name the one it was trained with: --tokenizer.")

    name = f"The tokenizer {requested}" if requested else "The checkpoint's tokenizer"
    too_small = own is None and tokenizer.vocab_size < LEAST_COVERAGE * config.vocab_size
    if too_small or tokenizer.vocab_size > config.padded_vocab_size:
        raise UserError(
            f"{name} has {tokenizer.vocab_size:,} ids, and does not fit the vocabulary of {source}, "
            f"which has {config.vocab_size:,}. Give --tokenizer the one that the model was trained with."
        )
    if own is not None and own.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{name} is not the one that {source} holds and was trained with. Leave --tokenizer out."
        )
    return own or tokenizer  # Another copy of the vocabulary may name another EOS.
