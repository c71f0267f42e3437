"""Multiple choice on a checkpoint. A question is read once, and each candidate continues from its state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trapezia.data.tokenizer import Tokenizer, encode_endings
from trapezia.errors import UserError
from trapezia.eval.choice.letters import MAX_REPLY_TOKENS, describe_questions, write_prompt
from trapezia.eval.choice.questions import Question
from trapezia.eval.choice.scores import name_control, score_likelihoods, score_reply, summarise_checkpoint
from trapezia.eval.job import Job, in_batches
from trapezia.eval.media import (
    LazyDocument,
    describe_documents,
    lay_out_document,
    list_clips,
    shuffle_clips,
    tokenise_parts,
)
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.subject import Subject
from trapezia.models.media import Media


@dataclass(frozen=True)
class Choice:
    """A question as tokens."""

    question: Question
    prompt: LazyDocument
    endings: Sequence[Sequence[int]]  # each candidate's tokens, after those that all share; none for letters
    control: LazyDocument | None = None  # the prompt, with other clips


def choice_job(
    questions: Sequence[Question],
    tokenizer: Tokenizer,
    source: Any,
    *,
    template: str | None,
    shuffle_media: bool,
    batch_size: int,
    limit: int | None = None,
) -> Job[Choice]:
    """Make the job. With no `template`, the options are lettered and the model replies."""
    tokenise = _letter_question if template is None else _tokenise_question
    choices = [tokenise(question, tokenizer) for question in questions]
    prompts = [choice.prompt for choice in choices]
    if shuffle_media:
        pairs = zip(choices, shuffle_clips(prompts), strict=True)
        choices = [replace(choice, control=control) for choice, control in pairs]
    keys = describe_questions(questions, lettered=template is None)
    return Job(
        evaluator="choice",
        name="choice" if template is not None else "choice-letters",
        protocol={"template": template, "shuffle_media": shuffle_media},
        data={"source": source, "fingerprint": fingerprint([*describe_documents(prompts), *keys])},
        batches=in_batches(((choice.question.name, choice) for choice in choices), batch_size),
        measure=lambda subject, items: [_measure(subject, choice) for choice in items],
        summarise=lambda records, _folder: summarise_checkpoint(records),
        limit=limit,
    )


def _tokenise_question(question: Question, tokenizer: Tokenizer) -> Choice:
    text = question.text + (" " if question.text[-1:].strip() else "")
    shared, endings = encode_endings(tokenizer.encode, text, question.candidates)
    if not all(endings):
        unspelt = question.candidates[endings.index([])]
        raise UserError(
            f"{question.where}: the model's tokenizer cannot spell the candidate {unspelt[:60]!r}."
        )
    if not (shared or question.opening):
        raise UserError(f"{question.where}: nothing comes before its candidates. Give it a question.")
    prompt = [*tokenise_parts(question.opening, tokenizer, question.where), np.array(shared, np.int64)]
    return Choice(question, prompt, endings)


def _letter_question(question: Question, tokenizer: Tokenizer) -> Choice:
    text = "\n".join(filter(None, write_prompt(question)))
    return Choice(question, tokenise_parts([*question.opening, text], tokenizer, question.where), ())


def _measure(subject: Subject, choice: Choice) -> Record:
    question = choice.question
    record = {
        "task": question.task,
        "clip": " ".join(clip.origin for clip in list_clips(choice.prompt)) or question.name,
        "answer": question.answer if choice.endings else question.option,
        **_ask(subject, choice, choice.prompt),
    }
    if choice.control is not None:
        record |= name_control("shuffled", _ask(subject, choice, choice.control))
    return record


def _ask(subject: Subject, choice: Choice, prompt: LazyDocument) -> Record:
    row, tokenizer = lay_out_document(subject, prompt), subject.tokenizer
    if choice.endings:
        return score_likelihoods(subject.score_continuations(row, choice.endings), choice.question)
    [reply] = subject.continue_prompts(
        [row.inputs[0].tolist()],
        max_new_tokens=MAX_REPLY_TOKENS,
        stop_tokens=[] if tokenizer.eos_id is None else [tokenizer.eos_id],
        media=[Media.from_rows(row.media)],
    )
    return score_reply(tokenizer.decode(reply), choice.question)
