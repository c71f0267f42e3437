"""What a subject makes of rows of tokens: the likelihood of their ends, and their continuations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trapezia.data.batch import NO_LOSS, Batch, MediaRows
from trapezia.eval.intervention_limits import Limited
from trapezia.eval.subject import Subject
from trapezia.models.generation import generate
from trapezia.models.intervention import Intervention
from trapezia.models.media import Media
from trapezia.models.state import ModelState, select_rows
from trapezia.models.streaming import prefill, score, stream

ENDINGS_AT_ONCE = 16  # each holds a copy of the state


class Scores(NamedTuple):
    nll: np.ndarray  # of each scored token, in float64
    likeliest: np.ndarray  # whether greedy decoding would have chosen it


def score_ends(
    subject: Subject, rows: Sequence[Sequence[int] | np.ndarray], scored: Sequence[int]
) -> list[Scores]:
    """Score the last `scored[i]` tokens of each row, from a zero state. No other position gets logits."""
    inputs, targets = [np.asarray(row[:-1]) for row in rows], [np.array(row[1:], np.int64) for row in rows]
    for own, count in zip(targets, scored, strict=True):
        own[: max(len(own) - count, 0)] = NO_LOSS
    return _score_rows(subject, inputs, targets, subject.intervention_over(list(map(len, inputs))))


def score_documents(subject: Subject, documents: Sequence[Batch]) -> list[Scores]:
    """Score the targets of one-row batches, as `lay_out` gives them, each from a zero state."""
    media = [
        each.media._replace(row=each.media.row + row) for row, each in enumerate(documents) if each.media
    ]
    return _score_rows(
        subject,
        [each.inputs[0] for each in documents],
        [each.targets[0] for each in documents],
        subject.intervention_over([each.inputs.size - 1 for each in documents]),
        media=Media.of(MediaRows.concatenate(media)) if media else None,
    )


def score_continuations(subject: Subject, prompt: Batch, endings: Sequence[Sequence[int]]) -> np.ndarray:
    """The summed negative log-likelihood of each ending after a one-row prompt, which is read once."""
    model, intervention = subject.model, subject.intervention_over(prompt.inputs.size)
    last, state = prefill(
        model, torch.from_numpy(prompt.inputs), intervention=intervention, media=Media.of(prompt.media)
    )
    firsts = torch.tensor([ending[0] for ending in endings])
    nll = score(model, last.expand(len(endings), -1), firsts)[0].double().cpu().numpy()
    longer = [index for index, ending in enumerate(endings) if len(ending) > 1]
    for start in range(0, len(longer), ENDINGS_AT_ONCE):
        chosen = longer[start : start + ENDINGS_AT_ONCE]
        inputs, targets = ([np.asarray(endings[i])[part] for i in chosen] for part in (np.s_[:-1], np.s_[1:]))
        found = _score_rows(subject, inputs, targets, intervention, select_rows(state, [0] * len(chosen)))
        nll[chosen] += [scores.nll.sum() for scores in found]
    return nll


def continue_prompts(subject: Subject, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
    """`generate`, under an intervention that may count its tokens from the end of each prompt."""
    model, intervention = subject.model, subject.intervention
    options["vocab_size"] = min(subject.tokenizer.vocab_size, model.config.padded_vocab_size)
    if isinstance(intervention, Limited) and intervention.counts_from_end:
        return [
            generate(model, [prompt], intervention=subject.intervention_over(len(prompt)), **options)[0]
            for prompt in prompts
        ]
    return generate(model, prompts, intervention=intervention, **options)


def _score_rows(
    subject: Subject,
    input_rows: Sequence[np.ndarray],
    target_rows: Sequence[np.ndarray],
    intervention: Intervention | None,
    state: ModelState | None = None,
    media: Media | None = None,
) -> list[Scores]:
    # Padding follows a row's last token, where it can change nothing that is scored.
    inputs = np.zeros((len(input_rows), max(map(len, input_rows))), dtype=np.int64)
    targets = np.full_like(inputs, NO_LOSS)
    for index, (row, own) in enumerate(zip(input_rows, target_rows, strict=True)):
        inputs[index, : len(row)], targets[index, : len(row)] = row, own
    wanted = targets != NO_LOSS

    nll, likeliest = np.zeros(wanted.shape), np.zeros_like(wanted)
    pieces = stream(subject.model, torch.from_numpy(inputs), state, intervention=intervention, media=media)
    for start, hidden, _ in pieces:
        piece = np.s_[:, start : start + hidden.shape[1]]
        if (mask := wanted[piece]).any():
            found = score(
                subject.model, hidden[torch.from_numpy(mask)], torch.from_numpy(targets[piece][mask])
            )
            nll[piece][mask], likeliest[piece][mask] = (values.cpu().numpy() for values in found)
    return [Scores(nll[index, mask], likeliest[index, mask]) for index, mask in enumerate(wanted)]
