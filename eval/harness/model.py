"""The `trapezia` model of lm-eval. Importing this module registers it."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from trapezia import console
from trapezia.errors import UserError, require
from trapezia.eval.harness.suite import TASK_BATCH_SIZE, TASK_CONTEXT
from trapezia.eval.options import SubjectOptions
from trapezia.eval.pretrained import locate_checkpoint
from trapezia.eval.subject import Subject
from trapezia.eval.transformers_loading import open_any_subject
from trapezia.models.generation import Sampling

T = TypeVar("T")
TokenRequest = tuple[Any, list[int], list[int]]  # the request's arguments, a context, a continuation
# What our own batched decoding does. Any other setting of a task goes to transformers' `generate`.
OWN_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
NEUTRAL_SETTINGS = {"num_beams": 1, "repetition_penalty": 1}
DEFAULT_TOP_K = 50  # transformers', and so that of lm-eval's Hugging Face model


@register_model("trapezia")
class TrapeziaLM(TemplateLM):
    """Tokenises, truncates and generates as lm-eval's Hugging Face model does, and adds no BOS to our models.

    `pretrained` is whatever `trapezia.load` takes, or a loaded subject. `truncated` gathers the
    arguments of the requests that lost their start to `max_length`.
    """

    def __init__(
        self,
        pretrained: str | Path | Subject,
        *,
        tokenizer: str | None = None,
        backend: str = "auto",
        device: str | None = None,
        precision: Literal["auto", "fp32", "bf16"] = "auto",
        intervention: str | None = None,
        max_length: int = TASK_CONTEXT,
        batch_size: int | str = TASK_BATCH_SIZE,
        max_batch_size: int | None = None,
        trust_code: bool = False,
        allow_edited_mixer: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Subject):
            options = SubjectOptions(
                tokenizer,
                backend,
                device,
                precision,
                intervention,
                trust_code is True,
                allow_edited_mixer=allow_edited_mixer is True,
            )
            pretrained = open_any_subject(locate_checkpoint(pretrained), options)
        self.subject, self._device, self.max_length = pretrained, pretrained.model.device, int(max_length)
        automatic = str(batch_size).startswith("auto")
        self.batch_size = int(max_batch_size or TASK_BATCH_SIZE) if automatic else int(batch_size)
        self.truncated: list[Any] = []

    @property
    def eot_token_id(self) -> int | None:
        return self.subject.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        for token in (self.subject.tokenizer.bos_id, self.eot_token_id):
            if token is not None:
                return token
        raise UserError("This task scores text with no context, and the tokenizer has no BOS or EOS for one.")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """Tokenise a text. There are no special tokens to add."""
        return list(self.subject.tokenizer.encode(string))

    def _loglikelihood_tokens(
        self, requests: Sequence[TokenRequest], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        rows = []
        for arguments, context, continuation in requests:
            if not continuation:
                raise UserError(
                    f"A continuation has no token of its own, so it has no score: {arguments!r:.200}"
                )
            rows.append(self._fit(arguments, context, len(continuation) - 1) + continuation)
        found = {}
        # Rows of like length waste little on padding.
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        for batch in self._batches(order, "log-likelihoods", disable_tqdm):
            with self.subject.computing():
                scores = self.subject.score_ends(
                    [rows[i] for i in batch], [len(requests[i][2]) for i in batch]
                )
            for index, (nll, likeliest) in zip(batch, scores, strict=True):
                found[index] = -float(nll.sum()), bool(likeliest.all())
                if not math.isfinite(found[index][0]):
                    raise self.subject.not_finite("an lm-eval request")
        return [found[index] for index in range(len(rows))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        windows: list[TokenRequest] = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            rolling = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1)
            windows += [(index, context, scored) for context, scored in map(make_disjoint_window, rolling)]
        totals = [0.0] * len(requests)
        for window, (likelihood, _) in zip(
            windows, self._loglikelihood_tokens(windows, disable_tqdm), strict=True
        ):
            totals[window[0]] += likelihood
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        # A repeated request is a further sample, so it gets a further seed.
        repeats: Counter[tuple[str, str]] = Counter()
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            context, settings = request.args[0], json.dumps(request.args[1], sort_keys=True)
            alike[settings, repeats[context, settings]].append(index)
            repeats[context, settings] += 1
        texts: dict[int, str] = {}
        for (_, seed), indices in alike.items():
            for batch in self._batches(indices, "generating", disable_tqdm):
                texts |= dict(
                    zip(batch, self._generate([requests[i].args for i in batch], seed), strict=True)
                )
        return [texts[index] for index in range(len(requests))]

    def _generate(self, batch: Sequence[tuple[str, dict[str, Any]]], seed: int) -> list[str]:
        tokenizer, settings = self.subject.tokenizer, normalize_gen_kwargs(batch[0][1])
        count, stops = settings["max_gen_toks"], [stop for stop in settings["until"] if stop]
        if count >= self.max_length:
            raise UserError(
                f"The task generates {count} tokens, and max_length is {self.max_length}. Raise it."
            )
        if tokenizer.eos_id is not None and (spelled := tokenizer.vocabulary.token_of(tokenizer.eos_id)):
            stops.append(spelled)
        sampling = None
        if settings["do_sample"]:
            top_k, top_p = max(settings.get("top_k", DEFAULT_TOP_K) or 0, 0), settings.get("top_p") or 1.0
            sampling = Sampling(float(settings.get("temperature") or 1.0), top_k, top_p, seed)
        prompts = [self._fit(arguments, self.tok_encode(arguments[0]), count) for arguments in batch]
        others = {
            name: value
            for name, value in settings.items()
            if name not in OWN_SETTINGS and value not in (None, NEUTRAL_SETTINGS.get(name))
        }
        with self.subject.computing():
            if others:
                outputs = [
                    self._generator.continue_prompt(ids, count, stops, sampling, others) for ids in prompts
                ]
            else:
                outputs = self._continue_prompts(prompts, count, stops, sampling)
        return [postprocess_generated_text(tokenizer.decode(ids), stops, None) for ids in outputs]

    @cached_property
    def _generator(self) -> Any:
        require("transformers", "hf")
        from trapezia.eval.harness.generation import SettingsDecoder

        return SettingsDecoder(self.subject)

    def _continue_prompts(
        self, prompts: Sequence[list[int]], count: int, stops: Sequence[str], sampling: Sampling | None
    ) -> list[list[int]]:
        tokenizer = self.subject.tokenizer
        # Stopping at a token that is a whole stop string only saves time: the text is cut there anyway.
        stop_tokens = [
            ids[0] for stop in stops if tokenizer.decode(ids := self.tok_encode(stop)[-1:]) == stop
        ]
        stop_tokens += [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        return self.subject.continue_prompts(
            prompts, max_new_tokens=count, stop_tokens=stop_tokens, sampling=sampling
        )

    def _fit(self, arguments: Any, context: list[int], reserved: int) -> list[int]:
        """Keep the end of a context, leaving room for `reserved` more tokens."""
        room = max(self.max_length - reserved, 1)
        if len(context) > room:
            self.truncated.append(arguments)
        fix = f"To cut the start off such requests, give --max_length {self.subject.max_length}."
        self.subject.check_length(min(len(context), room) + reserved, "A request", fix)
        return context[-room:] or [self.prefix_token_id]

    def _batches(self, items: Sequence[T], title: str, quiet: bool) -> Iterator[Sequence[T]]:
        batches = [items[start : start + self.batch_size] for start in range(0, len(items), self.batch_size)]
        if quiet:
            yield from batches
            return
        with console.progress(title, len(items)) as progress:
            for batch in batches:
                yield batch
                progress.advance(len(batch))
        if self.truncated:
            console.warn(
                f"{len(self.truncated):,} requests lost their start to max_length={self.max_length}."
            )
