"""The benchmarks' own protocol: the options are listed under letters, and the reply's letter is the answer.

The words of the prompts are those of MVBench's notebook (OpenGVLab/Ask-Anything) and of Video-MME's README,
without subtitles. A question of neither benchmark is asked as Video-MME asks.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trapezia.errors import UserError
from trapezia.eval.choice.benchmarks import MVBENCH
from trapezia.eval.choice.questions import LETTERS, Question

MAX_REPLY_TOKENS = 16
MVBENCH_INSTRUCTION = (
    "Carefully watch the video and pay attention to the cause and sequence of events, the detail and "
    "movement of objects, and the action and pose of persons. Based on your observations, select the best "
    "option that accurately addresses the question."
)
VIDEO_MME_INSTRUCTION = (
    "Select the best answer to the following multiple-choice question based on the video. Respond with only "
    "the letter ({letters}) of the correct option."
)
# A capital that is a word of its own, or a small letter that is the whole reply or stands before a bracket.
LETTER = re.compile(r"^\W*([a-z])(?:\)|\W*$)|\b([A-Z])\b", re.ASCII)


class LetteredPrompt(NamedTuple):
    asked: str  # follows the clip
    reply: str  # is put in the model's mouth


def write_prompt(question: Question) -> LetteredPrompt:
    """Word a question as its benchmark does."""
    if len(question.options) > len(LETTERS):
        raise UserError(
            f"{question.where}: it has {len(question.options):,} options, too many for letters.",
            "Use --protocol likelihood.",
        )
    letters = LETTERS[: len(question.options)]
    options = list(zip(letters, question.options, strict=True))
    if question.benchmark is MVBENCH:
        listed = [f"({letter}) {option}" for letter, option in options]
        lines = [MVBENCH_INSTRUCTION, f"Question: {question.stem}", "Options:", *listed]
        return LetteredPrompt("\n".join([*lines, "Only give the best option."]), "Best option:(")
    listed = [f"{letter}. {option}" for letter, option in options]
    lines = [VIDEO_MME_INSTRUCTION.format(letters=_list_letters(letters)), question.stem, *listed]
    return LetteredPrompt("\n".join([*filter(None, lines), "The best answer is:"]), "")


def extract_choice(reply: str, options: int) -> int | None:
    """Return the index of the first of the options' letters in a reply, or None if it names none."""
    found = (LETTERS.index((match[1] or match[2]).upper()) for match in LETTER.finditer(reply))
    return next((index for index in found if index < options), None)


def is_decided(reply: str, options: int) -> bool:
    """Whether a reply's choice stands however it goes on. "A" may yet become "Answer", and "A." cannot."""
    return extract_choice(f"{reply}0", options) is not None


def describe_questions(questions: Sequence[Question], *, lettered: bool) -> Iterator[str]:
    """Yield all that each question asks and expects, apart from its clips, for a fingerprint."""
    for each in questions:
        asked = (*write_prompt(each), each.option) if lettered else (each.text, each.candidates, each.answer)
        yield repr((each.name, *asked))


def _list_letters(letters: Sequence[str]) -> str:
    return " or ".join(letters) if len(letters) == 2 else f"{', '.join(letters[:-1])}, or {letters[-1]}"
