"""The model under evaluation, with its tokenizer, precision and intervention, and how to score with it."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trapezia.data.batch import NO_LOSS, Batch, MediaRows
from trapezia.data.media.recipe import RECIPE, MediaRecipe, read_recipe
from trapezia.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from trapezia.errors import UserError
from trapezia.eval.intervention_limits import Limited, bind_lengths
from trapezia.eval.interventions import parse_intervention
from trapezia.eval.options import SubjectOptions
from trapezia.eval.results import fingerprint
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.models.backend import DTYPES, choose_backend
from trapezia.models.checkpoint import read_model
from trapezia.models.config import ModelConfig, added_defaults
from trapezia.models.generation import generate
from trapezia.models.intervention import Intervention
from trapezia.models.language_model import LanguageModel
from trapezia.models.loading import assemble, resolve_device
from trapezia.models.media import Media
from trapezia.models.own_mixers import mixer_class, mixer_code, mixer_files
from trapezia.models.state import ModelState, select_rows
from trapezia.models.streaming import prefill, score, stream

# The official checkpoints hold no tokenizer.
OFFICIAL_TOKENIZER = "meta-llama/Llama-3.1-8B"
OFFICIAL_VOCAB_SIZE = 128_256
# Embeddings are often given some spare rows, but a much smaller tokenizer is another model's.
MIN_VOCAB_COVERAGE = 0.95
ENDINGS_AT_ONCE = 16  # each holds a copy of the state


class Scores(NamedTuple):
    """The scores of one row, each of shape (scored tokens,)."""

    nll: np.ndarray  # the negative log-likelihood in nats, as float64
    likeliest: np.ndarray  # whether greedy decoding would have chosen the token


@dataclass(frozen=True)
class Subject:
    """A loaded model. Its methods apply the intervention, and stream long rows through the state."""

    model: LanguageModel
    tokenizer: Tokenizer
    precision: str  # a key of DTYPES
    provenance: Mapping[str, Any]  # source, step, tokens, fingerprint
    intervention: Intervention | None = None
    intervention_text: str | None = None
    recipe: MediaRecipe | None = None  # of a model that takes media
    max_length: int | None = None  # the most tokens that it can read, if its positions have an end

    @property
    def backend(self) -> str:
        return self.model.backend

    @property
    def start_token(self) -> int | None:
        """The token after which a new document begins."""
        return self.tokenizer.bos_id if self.tokenizer.eos_id is None else self.tokenizer.eos_id

    def fits(self, tokens: int) -> bool:
        """Whether it can read so many tokens. The last token of a row is predicted, and not read."""
        return self.max_length is None or tokens <= self.max_length

    def check_length(self, tokens: int, what: str, fix: str) -> None:
        """Refuse to read more tokens than the model has positions for. `what` begins the message."""
        if not self.fits(tokens):
            source = self.provenance["source"]
            raise UserError(f"{what} needs {tokens:,} positions, and {source} has {self.max_length:,}.", fix)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Turn gradients off, and use the subject's precision. The runner measures every batch in this."""
        autocast = torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.precision == "bf16")
        with torch.no_grad(), autocast:
            yield

    def intervention_over(self, lengths: int | Sequence[int]) -> Intervention | None:
        """Return the intervention for rows of so many tokens, from whose ends it may count."""
        return bind_lengths(self.intervention, lengths)

    def not_finite(self, what: str) -> UserError:
        """Make the error for a score that is NaN or infinite."""
        advice = "Try --precision fp32" if self.precision == "bf16" else "Try another checkpoint"
        under = f" under {self.intervention_text}" if self.intervention_text else ""
        return UserError(f"{self.provenance['source']} gives a non-finite score for {what}{under}. {advice}.")

    def score_ends(self, rows: Sequence[Sequence[int] | np.ndarray], scored: Sequence[int]) -> list[Scores]:
        """Score the last `scored[i]` tokens of each row, from a zero state. Only they get logits."""
        inputs = [np.asarray(row[:-1]) for row in rows]
        targets = [np.array(row[1:], np.int64) for row in rows]
        for row, count in zip(targets, scored, strict=True):
            row[: max(len(row) - count, 0)] = NO_LOSS
        return self._score_rows(inputs, targets, self.intervention_over(list(map(len, inputs))))

    def score_documents(self, documents: Sequence[Batch]) -> list[Scores]:
        """Score the targets of media documents, each a batch of one row, from a zero state."""
        media = [
            each.media._replace(row=each.media.row + row) for row, each in enumerate(documents) if each.media
        ]
        return self._score_rows(
            [each.inputs[0] for each in documents],
            [each.targets[0] for each in documents],
            self.intervention_over([each.inputs.size - 1 for each in documents]),
            media=Media.from_rows(MediaRows.concatenate(media)) if media else None,
        )

    def score_continuations(self, prompt: Batch, endings: Sequence[Sequence[int]]) -> np.ndarray:
        """Sum the negative log-likelihood of each ending after a one-row prompt, which is read once."""
        model, intervention = self.model, self.intervention_over(prompt.inputs.size)
        last, state = prefill(
            model,
            torch.from_numpy(prompt.inputs),
            intervention=intervention,
            media=Media.from_rows(prompt.media),
        )
        return self._score_endings(last, state, endings, intervention, ENDINGS_AT_ONCE)

    def score_and_continue(
        self,
        prompts: Sequence[Sequence[int]],
        endings: Sequence[Sequence[Sequence[int]]],
        *,
        max_new_tokens: int,
        stop_tokens: Collection[int] = (),
    ) -> tuple[list[np.ndarray], list[list[int]]]:
        """Read each of some equally long prompts once, and both score its endings and continue it greedily.

        The results are those of `score_continuations` and of `continue_prompts`.
        """
        [length] = set(map(len, prompts))
        model, intervention = self.model, self.intervention_over(length)
        read = [prefill(model, torch.tensor([prompt]), intervention=intervention) for prompt in prompts]
        # No more copies of a state than prompts, so that a smaller batch needs less memory.
        nll = [
            self._score_endings(last, state, own, intervention, len(prompts))
            for (last, state), own in zip(read, endings, strict=True)
        ]
        return nll, generate(
            model,
            prompts,
            max_new_tokens=max_new_tokens,
            stop_tokens=stop_tokens,
            vocab_size=min(self.tokenizer.vocab_size, model.config.padded_vocab_size),
            intervention=intervention,
            read=read,
        )

    def continue_prompts(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
        """Generate the tokens that follow each prompt. `options` are those of `generate`."""
        model, intervention = self.model, self.intervention
        options["vocab_size"] = min(self.tokenizer.vocab_size, model.config.padded_vocab_size)
        if isinstance(intervention, Limited) and intervention.counts_from_end:  # of each prompt
            return [
                generate(model, [prompt], intervention=self.intervention_over(len(prompt)), **options)[0]
                for prompt in prompts
            ]
        return generate(model, prompts, intervention=intervention, **options)

    def _score_endings(
        self,
        last: torch.Tensor,
        state: ModelState,
        endings: Sequence[Sequence[int]],
        intervention: Intervention | None,
        at_once: int,
    ) -> np.ndarray:
        """Score endings from what `prefill` gave for one row, `at_once` at a time."""
        first_tokens = torch.tensor([ending[0] for ending in endings])
        nll = score(self.model, last.expand(len(endings), -1), first_tokens)[0].double().cpu().numpy()
        longer = [index for index, ending in enumerate(endings) if len(ending) > 1]
        for start in range(0, len(longer), at_once):
            chosen = longer[start : start + at_once]
            rows = [np.asarray(endings[index]) for index in chosen]
            inputs, targets = [row[:-1] for row in rows], [row[1:] for row in rows]
            found = self._score_rows(inputs, targets, intervention, select_rows(state, [0] * len(chosen)))
            nll[chosen] += [scores.nll.sum() for scores in found]
        return nll

    def _score_rows(
        self,
        input_rows: Sequence[np.ndarray],
        target_rows: Sequence[np.ndarray],
        intervention: Intervention | None,
        state: ModelState | None = None,
        media: Media | None = None,
    ) -> list[Scores]:
        # Padding follows a row's last token, where it can change nothing that is scored.
        inputs = np.zeros((len(input_rows), max(map(len, input_rows))), dtype=np.int64)
        targets = np.full_like(inputs, NO_LOSS)
        for index, (input_row, target_row) in enumerate(zip(input_rows, target_rows, strict=True)):
            inputs[index, : len(input_row)], targets[index, : len(input_row)] = input_row, target_row
        is_scored = targets != NO_LOSS

        nll, likeliest = np.zeros(is_scored.shape), np.zeros_like(is_scored)
        pieces = stream(self.model, torch.from_numpy(inputs), state, intervention=intervention, media=media)
        for start, hidden, _ in pieces:
            piece = np.s_[:, start : start + hidden.shape[1]]
            if (mask := is_scored[piece]).any():
                wanted = torch.from_numpy(targets[piece][mask])
                found = score(self.model, hidden[torch.from_numpy(mask)], wanted)
                nll[piece][mask], likeliest[piece][mask] = (values.cpu().numpy() for values in found)
        return [Scores(nll[index, mask], likeliest[index, mask]) for index, mask in enumerate(is_scored)]


def open_subject(checkpoint: Path, options: SubjectOptions, source: str | None = None) -> Subject:
    """Load the checkpoint in a folder onto this rank's device. `source` is what the user calls it."""
    return place_subject(read_subject(checkpoint, options, source), options)


def read_subject(checkpoint: Path, options: SubjectOptions, source: str | None = None) -> Subject:
    """Read, check and fingerprint a checkpoint, on the CPU. `place_subject` makes it ready to run."""
    source = source or str(checkpoint)
    stored = read_model(checkpoint, options.trust_code, options.allow_edited_mixer)
    tokenizer = choose_tokenizer(checkpoint, stored.config, options.tokenizer, source)
    intervention = parse_intervention(options.intervention, stored.config) if options.intervention else None
    model, recipe = assemble(stored).eval(), read_checkpoint_recipe(checkpoint, stored.config)
    provenance = describe_model(model, source, stored.step, stored.tokens, recipe)
    return Subject(model, tokenizer, "fp32", provenance, intervention, options.intervention or None, recipe)


def place_subject(subject: Subject, options: SubjectOptions) -> Subject:
    """Move the model to this rank's device, and choose its precision and backend."""
    device, precision = prepare_device(options)
    model = subject.model
    model.backend = choose_backend(model.config, options.backend, device, DTYPES[precision], training=False)
    return replace(subject, model=model.to(device), precision=precision)


def prepare_device(options: SubjectOptions) -> tuple[torch.device, str]:
    """Make this rank's device ready, and return it with the precision to use there."""
    device = resolve_device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the current device.
    elif device.type == "cpu":
        keep_freed_memory()
    default = "bf16" if device.type == "cuda" else "fp32"
    return device, default if options.precision == "auto" else options.precision


def describe_model(
    model: LanguageModel, source: str, step: int | None, tokens: int | None, recipe: MediaRecipe | None = None
) -> dict[str, Any]:
    """Make a subject's provenance. Its fingerprint is of the weights, so it follows a model that moves."""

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
    """List the text of the module that defines a user's mixer, and a digest of each one that it needs."""
    files = mixer_files(mixer)
    defining = files.pop(mixer_class(mixer).__module__, None)
    return [defining.text if defining else "", *(file.digest for file in files.values() if file.content)]


def choose_tokenizer(checkpoint: Path, config: ModelConfig, requested: str | None, source: str) -> Tokenizer:
    """Load the requested tokenizer, the checkpoint's own or the official one, and check that it fits."""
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
    too_small = own is None and tokenizer.vocab_size < MIN_VOCAB_COVERAGE * config.vocab_size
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


def read_checkpoint_recipe(checkpoint: Path, config: ModelConfig) -> MediaRecipe | None:
    """Read how the media that a checkpoint was trained on were made. A model of text alone has no recipe."""
    if not config.takes_media:
        return None
    recipe = read_recipe(checkpoint)
    if recipe is None or recipe.pairs != config.media_pairs:
        raise UserError(
            f"{checkpoint / RECIPE} is {'missing' if recipe is None else 'not of this model'}, so nothing "
            "says how its media were made. Copy that file from the data set that it was trained on."
        )
    return recipe


def check_same_media(checkpoint: Path | str, own: MediaRecipe, data: Path | str, given: MediaRecipe) -> None:
    """Refuse media of another frequency bank or other features. Budgets and frame rates may differ."""
    if conflict := own.find_conflict(given):
        raise UserError(
            f"The model in {checkpoint} and {data} have different frequency banks or features: {conflict}. "
            f"Prepare the data with the settings in the model's {RECIPE}."
        )
