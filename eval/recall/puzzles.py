"""The five tests of recall, after RULER (Hsieh et al., 2024, arXiv:2404.06654), as text without a haystack.

Every answer is a random number, and its distractors are drawn and placed by the same rule. So a model that
cannot do what a test asks ranks the answer first with a chance of exactly one in `CHOICES`.
"""

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

CHOICES = 4  # an answer and its distractors; also the number of keys, values, queries or chains
DIGITS = 7
NAME_LETTERS = 5
# A digit takes at most one token. The rest is for what a model puts between numbers.
TOKENS_PER_NUMBER = DIGITS + 5
NUMBER = re.compile(rf"(?<![0-9])[0-9]{{{DIGITS}}}(?![0-9])")

# A key is one of each, as in amber-falcon.
MODIFIERS = (
    *("amber", "bitter", "brave", "copper", "crimson", "dusty", "eager", "frozen", "gentle", "golden"),
    *("hollow", "humble", "ivory", "jolly", "lonely", "lucky", "marble", "narrow", "polite", "purple"),
    *("quiet", "rapid", "rusty", "silver", "sleepy", "stormy", "tidy", "velvet", "wooden", "yellow"),
)
NOUNS = (
    *("anchor", "badger", "basket", "bridge", "cactus", "candle", "castle", "dolphin", "engine", "falcon"),
    *("garden", "hammer", "harbor", "island", "kettle", "ladder", "lantern", "meadow", "mirror", "orchard"),
    *("parrot", "pebble", "rocket", "saddle", "spider", "temple", "tunnel", "violin", "walnut", "window"),
)
CODE_INTRODUCTION = "Access codes are hidden in the text below. Remember them.\n\n"
VARIABLE_INTRODUCTION = "Variables are set in the text below. Keep track of their values.\n\n"


@dataclass(frozen=True)
class Puzzle:
    """What is hidden in one haystack, and what is asked about it.

    Args:
        introduction: The text before the haystack.
        needles: The sentences to hide, in order.
        question: The text after the haystack. It ends with the first words of the reply.
        answers: The numbers that the reply should give.
        distractors: Wrong replies, against which each of `right_replies` is ranked.
        keys: The names that the needles use.
        any_order: Whether the answers are a set, of which any one may begin the reply.
    """

    introduction: str
    needles: Sequence[str]
    question: str
    answers: Sequence[str]
    distractors: Sequence[str]
    keys: Sequence[str]
    any_order: bool = False

    @property
    def right_replies(self) -> list[str]:
        return list(self.answers) if self.any_order else [", ".join(self.answers)]

    @property
    def replies(self) -> list[str]:
        """The texts whose likelihood is scored: the right ones, and then the distractors."""
        return [*self.right_replies, *self.distractors]

    @property
    def reply_tokens(self) -> int:
        """The tokens that are kept free for the reply. They are the same for every puzzle of a test."""
        return TOKENS_PER_NUMBER * len(self.answers)

    def occurs_in(self, text: str) -> bool:
        """Whether a text holds any of its keys or numbers, and so would hint at an answer or mislead."""
        return any(word in text for word in (*self.keys, *NUMBER.findall(" ".join(self.replies))))

    def score_generated(self, text: str) -> float:
        """Give the share of the answers among the first numbers of a reply. Later guesses earn nothing."""
        given = NUMBER.findall(text)[: len(self.answers)]
        if self.any_order:
            return len(set(given) & set(self.answers)) / len(self.answers)
        return sum(one == other for one, other in zip(given, self.answers, strict=False)) / len(self.answers)

    def score_ranked(self, nll: Sequence[float]) -> float:
        """Give the share of the right replies that beat every distractor. Ties share the credit.

        `nll` is the negative log-likelihood of each of `replies`.
        """
        right, wrong = nll[: -len(self.distractors)], list(nll[-len(self.distractors) :])
        return sum((own <= min(wrong)) / (1 + wrong.count(own)) for own in right) / len(right)


def draw_single(random: Random, _hops: int) -> Puzzle:
    """Hide one code. The distractors are numbers that the text lacks."""
    [key], (code, *absent) = _draw_keys(random, 1), _draw_numbers(random, CHOICES)
    return Puzzle(CODE_INTRODUCTION, [_state_code(key, code)], _ask_code(key), [code], absent, [key])


def draw_multi_key(random: Random, _hops: int) -> Puzzle:
    """Hide the codes of several keys, and ask for one. The distractors are the others."""
    keys, codes = _draw_keys(random, CHOICES), _draw_numbers(random, CHOICES)
    needles = random.sample(list(map(_state_code, keys, codes)), CHOICES)
    return Puzzle(CODE_INTRODUCTION, needles, _ask_code(keys[0]), codes[:1], codes[1:], keys)


def draw_multi_value(random: Random, _hops: int) -> Puzzle:
    """Hide several codes of one key, and ask for all. The distractors are numbers that the text lacks."""
    [key], numbers = _draw_keys(random, 1), _draw_numbers(random, 2 * CHOICES - 1)
    codes, absent = numbers[:CHOICES], numbers[CHOICES:]
    needles = [f"One access code for {key} is {code}." for code in codes]
    question = (
        f"\n\nQuestion: What are all the access codes for {key}?\nAnswer: The access codes for {key} are"
    )
    return Puzzle(CODE_INTRODUCTION, needles, question, codes, absent, [key], any_order=True)


def draw_multi_query(random: Random, _hops: int) -> Puzzle:
    """Hide the codes of several keys, and ask for all in a new order. The distractors rotate that list."""
    keys, codes = _draw_keys(random, CHOICES), _draw_numbers(random, CHOICES)
    needles, asked = random.sample(list(map(_state_code, keys, codes)), CHOICES), ", ".join(keys)
    question = f"\n\nQuestion: What are the access codes for {asked}?\nAnswer: In that order, the codes are"
    rotations = [", ".join(codes[shift:] + codes[:shift]) for shift in range(1, CHOICES)]
    return Puzzle(CODE_INTRODUCTION, needles, question, codes, rotations, keys)


def draw_variables(random: Random, hops: int) -> Puzzle:
    """Hide chains of assignments, and ask for the end of one. The distractors are the others' values."""
    values, names = _draw_numbers(random, CHOICES), _draw_names(random, CHOICES * (hops + 1))
    chains = [[value, *names[chain::CHOICES]] for chain, value in enumerate(values)]
    # The chains take each hop in a new order, so that where a needle lies says nothing of its chain.
    needles = [
        f"Set {chain[hop + 1]} to {chain[hop]}."
        for hop in range(hops + 1)
        for chain in random.sample(chains, CHOICES)
    ]
    last = chains[0][-1]
    question = f"\n\nQuestion: Which number does {last} hold?\nAnswer: {last} holds the number"
    return Puzzle(VARIABLE_INTRODUCTION, needles, question, values[:1], values[1:], names)


# Each draws a puzzle, given the number of assignments from a variable to the next in a chain.
TESTS: dict[str, Callable[[Random, int], Puzzle]] = {
    "single": draw_single,
    "multi_key": draw_multi_key,
    "multi_value": draw_multi_value,
    "multi_query": draw_multi_query,
    "variables": draw_variables,
}


def _state_code(key: str, code: str) -> str:
    return f"The access code for {key} is {code}."


def _ask_code(key: str) -> str:
    return f"\n\nQuestion: What is the access code for {key}?\nAnswer: The access code for {key} is"


def _draw_numbers(random: Random, count: int) -> list[str]:
    return list(map(str, random.sample(range(10 ** (DIGITS - 1), 10**DIGITS), count)))


def _draw_keys(random: Random, count: int) -> list[str]:
    """Draw keys that share no word."""
    return list(map("{}-{}".format, random.sample(MODIFIERS, count), random.sample(NOUNS, count)))


def _draw_names(random: Random, count: int) -> list[str]:
    """Draw distinct names of variables, such as QXKRB."""
    letters, base = string.ascii_uppercase, len(string.ascii_uppercase)
    numbers = random.sample(range(base**NAME_LETTERS), count)
    return ["".join(letters[each // base**place % base] for place in range(NAME_LETTERS)) for each in numbers]
