"""A transformers causal language model as a `Subject`: how it scores and generates.

It reads a row in one pass, where our own models stream it. `transformers_loading.py` opens one.
"""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trapezia.data.batch import NO_LOSS, Batch
from trapezia.errors import UserError
from trapezia.eval.subject import Scores, Subject
from trapezia.models.generation import Sampling, draw_tokens, prompt_seed
from trapezia.models.streaming import LOGITS_AT_ONCE

TOKENS_AT_ONCE = 1 << 15  # in one pass, unless a single row is longer
MIN_FILL = 0.85  # Rows run together while each has this share of the longest one's tokens.
TRIAL_TEXT = "The harbour lights came on one by one, and the last boat turned for home."
TRIAL_TOKENS = 8
# Of the largest logit. A shortcut that a model does not allow misses by far more than rounding does.
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2}


@dataclass(frozen=True, kw_only=True)
class TransformersSubject(Subject):
    """It takes no intervention and no media, and refuses a row that is longer than its positions."""

    model: Any  # a `PreTrainedModel` with a language-modelling head
    prefix: tuple[int, ...] = ()  # what its tokenizer puts before any text, such as Llama's BOS

    @property
    def backend(self) -> str:
        return "transformers"

    @property
    def start_token(self) -> int | None:
        return self.prefix[-1] if self.prefix else super().start_token

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Turn gradients off. The weights have the subject's precision already."""
        with torch.no_grad():
            yield

    def score_ends(self, rows: Sequence[Sequence[int] | np.ndarray], scored: Sequence[int]) -> list[Scores]:
        prepared = [self._prepare(row, len(row) - 1) for row in rows]
        found: dict[int, Scores] = {}
        for group in _group_by_length(
            list(map(len, prepared)), TOKENS_AT_ONCE if self._head_is_separable else 0
        ):
            # Padding follows a row's last token, where it can change nothing that is scored.
            inputs = torch.zeros((len(group), len(prepared[group[0]]) - 1), dtype=torch.int64)
            targets = torch.full_like(inputs, NO_LOSS)
            counts = [min(scored[index], len(rows[index]) - 1) for index in group]
            for place, (index, count) in enumerate(zip(group, counts, strict=True)):
                row = torch.tensor(prepared[index])
                end = len(row) - 1
                inputs[place, :end], targets[place, end - count : end] = row[:-1], row[len(row) - count :]
            nll, likeliest = self._score_targets(inputs.to(self.model.device), targets.to(self.model.device))
            edges = np.cumsum(counts)[:-1]
            found |= zip(group, map(Scores, np.split(nll, edges), np.split(likeliest, edges)), strict=True)
        return [found[index] for index in range(len(rows))]

    def score_continuations(self, prompt: Batch, endings: Sequence[Sequence[int]]) -> np.ndarray:
        return self._score_endings_once(prompt.inputs[0].tolist(), endings)[0]

    def score_and_continue(
        self,
        prompts: Sequence[Sequence[int]],
        endings: Sequence[Sequence[Sequence[int]]],
        *,
        max_new_tokens: int,
        stop_tokens: Collection[int] = (),
    ) -> tuple[list[np.ndarray], list[list[int]]]:
        scores, outputs = [], []
        for prompt, own in zip(prompts, endings, strict=True):
            self.prepare_prompt(prompt, max_new_tokens)  # which checks the room for the answer
            nll, read = self._score_endings_once(list(prompt), own)
            scores.append(nll)
            outputs.append(
                self._continue_prompt(prompt, max_new_tokens=max_new_tokens, stop_tokens=stop_tokens)
                if read is None
                else self._decode_greedily(read, max_new_tokens, stop_tokens)
            )
            del read  # Frees the cache for the next prompt.
        return scores, outputs

    def continue_prompts(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
        return [self._continue_prompt(prompt, **options) for prompt in prompts]

    def prepare_prompt(self, prompt: Sequence[int], max_new_tokens: int) -> Tensor:
        """Return the (1, l) ids that the model reads for a prompt, if it has room for the answer too."""
        if not len(prompt):
            raise UserError("A prompt has no tokens. Give some text, or a BOS or EOS token to start from.")
        return self._tensor(self._prepare(prompt, len(prompt) + max_new_tokens - 1))

    def is_causal(self) -> bool:
        """Whether later tokens leave earlier logits alone. An encoder such as BERT also loads."""
        ids, half = self._trial_ids, TRIAL_TOKENS // 2
        first, second = (self._run(self._tensor(row)) for row in (ids, [*ids[:half], *ids[:half]]))
        return self._agree(first[:, :half], second[:, :half])

    def _prepare(self, row: Sequence[int] | np.ndarray, tokens_read: int) -> list[int]:
        """Check a row against the model's positions and vocabulary, and put the prefix before it."""
        ids = list(map(int, row))
        has_prefix = bool(self.prefix) and ids[0] == self.prefix[-1]  # as the start of a document
        self.check_length(tokens_read - has_prefix, "An input", "Ask for a shorter one.")
        if max(ids) >= self._vocab_size:
            raise UserError(
                f"The tokenizer gives the id {max(ids):,}, which {self.provenance['source']} lacks."
            )
        return [*self.prefix, *ids[has_prefix:]]

    def _tensor(self, row: Sequence[int]) -> Tensor:
        return torch.tensor([list(row)], dtype=torch.int64, device=self.model.device)

    def _run(self, inputs: Tensor) -> Tensor:
        return self.model(input_ids=inputs, use_cache=False).logits

    @cached_property
    def _vocab_size(self) -> int:
        return int(self.model.get_input_embeddings().weight.shape[0])

    # Logits only where they are scored

    def _score_targets(self, inputs: Tensor, targets: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Score the (b, l) targets that are not NO_LOSS, row after row. Both results are flat."""
        is_scored, size = targets != NO_LOSS, max(LOGITS_AT_ONCE // self._vocab_size, 1)
        if not is_scored.any():
            return np.zeros(0), np.zeros(0, bool)
        if self._head_is_separable:
            chunks = self._compute_logits(inputs, is_scored, size)
        else:
            chunks = iter(self._run(inputs)[is_scored].split(size))
        nll, likeliest = zip(*map(_score_logits, chunks, targets[is_scored].split(size)), strict=True)
        return np.concatenate(nll), np.concatenate(likeliest)

    def _compute_logits(self, inputs: Tensor, is_scored: Tensor, size: int) -> Iterator[Tensor]:
        """Yield the logits of the scored positions, (at most `size`, vocabulary) at a time.

        Many models scale or cap what their head gives, so the head is never called from here. Its input is
        replaced instead: by the first chunk in the real pass, and by each other in a pass over one token.
        """
        chunks: list[Tensor] = []

        def take_first(hidden: Tensor) -> Tensor:
            chunks.extend(hidden[is_scored].split(size))
            return chunks[0][None]

        with self._replacing_head_input(take_first):
            logits = self._run(inputs)
        yield logits[0]
        for chunk in chunks[1:]:
            with self._replacing_head_input(lambda _hidden, chunk=chunk: chunk[None]):
                logits = self._run(inputs[:1, :1])
            yield logits[0]

    @contextmanager
    def _replacing_head_input(self, replace: Any) -> Iterator[None]:
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _head, inputs: (replace(inputs[0]), *inputs[1:])):
            yield

    @cached_property
    def _head_is_separable(self) -> bool:
        """Whether `_compute_logits` agrees with a plain pass. If not, rows run alone and get every logit."""
        inputs = torch.cat([self._tensor(self._trial_ids), self._tensor(self._trial_ids[::-1])])
        is_scored = torch.zeros_like(inputs, dtype=torch.bool)
        is_scored[0, 2], is_scored[1, -3:] = True, True
        expected = self._run(inputs)[is_scored]
        try:
            return self._agree(torch.cat([*self._compute_logits(inputs, is_scored, 2)]), expected)
        except Exception:  # A model's own code may fail in any way on a shape that it never meets.
            return False

    # A prompt that is read once

    def _score_endings_once(self, ids: list[int], endings: Sequence[Sequence[int]]) -> tuple[np.ndarray, Any]:
        """Score the endings. Also return what `_read_prompt` gave, or None if the cache cannot be used."""
        if not self._cache_continues:
            found = self.score_ends([[*ids, *ending] for ending in endings], list(map(len, endings)))
            return np.array([scores.nll.sum() for scores in found]), None
        read = self._read_prompt(self._prepare(ids, len(ids) + max(map(len, endings)) - 1))
        pairs = zip(self._continue_cache(read, endings), endings, strict=True)
        return np.array([_score_logits(each, self._tensor(own)[0]).nll.sum() for each, own in pairs]), read

    def _read_prompt(self, prompt: list[int]) -> Any:
        """Return the model's output, with the cache and the last position's logits."""
        with self._replacing_head_input(lambda hidden: hidden[:, -1:]):
            return self.model(input_ids=self._tensor(prompt), use_cache=True)

    def _decode_greedily(self, read: Any, max_new_tokens: int, stop_tokens: Collection[int]) -> list[int]:
        """Continue from what `_read_prompt` gave. This uses its cache up."""
        tokens: list[int] = []
        while len(tokens) < max_new_tokens:
            if tokens:
                read = self.model(input_ids=self._tensor(tokens[-1:]), cache=read.cache, use_cache=True)
            logits = read.logits[0, -1, : self.tokenizer.vocab_size]
            if not logits.max().isfinite():
                raise self.not_finite("a prompt")
            if (token := int(logits.argmax())) in stop_tokens:
                break
            tokens.append(token)
        return tokens

    def _continue_cache(self, read: Any, endings: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """Yield the logits, (tokens, vocabulary), that predict each ending from a copy of the cache."""
        for ending in endings:
            logits = [read.logits[0, -1:]]
            if len(ending) > 1:
                cache = copy.deepcopy(read.cache)
                output = self.model(input_ids=self._tensor(ending[:-1]), cache=cache, use_cache=True)
                logits.append(output.logits[0])
            yield torch.cat(logits)

    @cached_property
    def _cache_continues(self) -> bool:
        """Whether `_continue_cache` agrees with a plain pass. Some recurrent caches take one token only."""
        ids, half = self._trial_ids, TRIAL_TOKENS // 2
        expected = self._run(self._tensor(ids))[0, half - 1 : -1]
        try:
            found = self._continue_cache(self._read_prompt(ids[:half]), [ids[half:]] * 2)
            return all(self._agree(each, expected) for each in found)
        except Exception:  # as above
            return False

    @cached_property
    def _trial_ids(self) -> list[int]:
        return ((self.tokenizer.encode(TRIAL_TEXT) or [0]) * TRIAL_TOKENS)[:TRIAL_TOKENS]

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        bound = TOLERANCES[self.precision] * expected.abs().max()
        return found.shape == expected.shape and not bool((found - expected).abs().max() > bound)

    # Generation

    def _continue_prompt(
        self,
        prompt: Sequence[int],
        *,
        max_new_tokens: int,
        stop_tokens: Collection[int] = (),
        min_new_tokens: int = 0,
        sampling: Sampling | None = None,
    ) -> list[int]:
        """transformers keeps the cache, whatever its kind, and each token is chosen as `generate` does."""
        if max_new_tokens < 1:
            return []
        inputs, stops = self.prepare_prompt(prompt, max_new_tokens), list(stop_tokens)
        generator = torch.Generator().manual_seed(prompt_seed(sampling.seed if sampling else 0, prompt))

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            allowed = logits[:, : self.tokenizer.vocab_size].clone()
            if not allowed.max().isfinite():
                raise self.not_finite("a prompt")
            if ids.shape[1] - inputs.shape[1] < min_new_tokens:
                allowed[:, stops] = -math.inf
            chosen = draw_tokens(allowed, sampling, [generator]) if sampling else allowed.argmax(-1)
            return torch.full_like(logits, -math.inf).scatter(-1, chosen[:, None], 0.0)

        output = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            eos_token_id=stops or None,
            logits_processor=[choose],
        )
        return [token for token in output[0, inputs.shape[1] :].tolist() if token not in stops]


def _group_by_length(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Group rows' indices, longest first, so that a pass has little padding and at most `max_tokens`."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        longest = lengths[groups[-1][0]] if groups else math.inf
        if lengths[index] >= MIN_FILL * longest and (len(groups[-1]) + 1) * longest <= max_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _score_logits(logits: Tensor, targets: Tensor) -> Scores:
    """Score (n,) targets under (n, vocabulary) logits."""
    nll = -logits.float().log_softmax(-1).gather(-1, targets[:, None])[:, 0]
    return Scores(nll.double().cpu().numpy(), (logits.argmax(-1) == targets).cpu().numpy())
