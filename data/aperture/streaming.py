"""Compress a recording block by block, without knowing how long it is."""

import torch
from torch import Tensor

from trapezia.data.aperture.policies import (
    EVICTED,
    check_policy,
    choose_candidates,
    choose_groups,
    choose_survivors,
    group_by_time_slice,
    regroup,
)
from trapezia.data.aperture.similarity import WINDOW, group_by_similarity
from trapezia.data.aperture.tokens import Tokens, argsort_by_centre, join
from trapezia.errors import UserError

FAN = 4  # a summary stands for so many times its size in source tokens, or for so many lesser summaries


class Compressor:
    """Compresses tokens that arrive in time order. How they are divided among calls makes no difference.

    Similarity merging joins summaries only with others of the same length of recording, as a counter
    carries its digits. Merging each block into one running summary would starve the end: a little new
    content is always cheaper to absorb than a lot of old.

    With `trace`, it also remembers one number for each source token, and `membership` can be asked.
    """

    def __init__(self, policy: str, budget: int, trace: bool = False) -> None:
        check_policy(policy, budget)
        self.policy, self.budget, self.seen = policy, int(budget), 0
        self._summary_size = max(self.budget, WINDOW // FAN)
        self._summaries: list[Tokens] = []
        self._waiting: list[Tokens] = []
        self._survivors = torch.arange(0)  # under eviction, the held tokens' numbers in the stream
        self._steps: list[tuple[int, Tensor]] | None = [] if trace else None  # tokens left alone, and groups

    @property
    def held(self) -> int:
        """The number of tokens in memory."""
        return sum(map(len, self._summaries + self._waiting))

    def add(self, tokens: Tokens) -> None:
        """Take the next tokens of the stream."""
        # A grid pools all that it holds again with each block, so it takes larger ones.
        block = FAN * self._summary_size * (FAN if self.policy == "grid" else 1)
        while len(tokens):
            if self._waiting and self.seen % block == 0:
                self._summarise(self.seen // block)
            room = block - self.seen % block
            taken, tokens = tokens[:room], tokens[room:]
            self._waiting.append(join(taken))  # a copy: the caller may fill its arrays again
            self.seen += len(taken)

    def finish(self) -> Tokens:
        """Return at most `budget` tokens for all that was added, in order. More may be added afterwards."""
        return self._compress_held()[0]

    def membership(self) -> Tensor:
        """Return, for each source token, the index of the token in `finish()` that holds it, or EVICTED."""
        if self._steps is None:
            raise UserError("Membership is not kept unless the Compressor is made with trace=True.")
        owners, later = self._compress_held()[1], []
        for start, groups in reversed(self._steps):
            end = start + int(groups.max()) + 1
            later.append(owners[end:])
            owners = torch.cat([owners[:start], _compose(groups, owners[start:end])])
        return torch.cat([owners, *reversed(later)])

    def _summarise(self, blocks: int) -> None:
        self._summaries.append(join(*self._waiting))
        self._waiting = []
        if self.policy != "similarity":
            self._shrink(len(self._summaries))
            return
        self._shrink(1)
        while blocks % FAN == 0:
            self._shrink(FAN)
            blocks //= FAN

    def _shrink(self, count: int) -> None:
        """Replace the last `count` summaries with one."""
        earlier, tokens = self._summaries[:-count], join(*self._summaries[-count:])
        if self.policy == "similarity":
            groups = group_by_similarity(tokens, self._summary_size)
        elif self.policy == "grid":
            groups = group_by_time_slice(tokens.support, self.budget)
        else:
            numbers = self._number_held(len(tokens))
            groups = choose_candidates(tokens.support, numbers, self.seen, self.budget)
            self._survivors = numbers[groups != EVICTED]
        self._summaries = [*earlier, regroup(tokens, groups)]
        if self._steps is not None:
            self._steps.append((sum(map(len, earlier)), groups))

    def _number_held(self, held: int) -> Tensor:
        return torch.cat([self._survivors, torch.arange(self.seen - held + len(self._survivors), self.seen)])

    def _compress_held(self) -> tuple[Tokens, Tensor]:
        """Return the result, and the index in it of each held token."""
        if not self.seen:
            raise UserError("There are no tokens to compress.")
        tokens = join(*self._summaries, *self._waiting)
        if len(tokens) <= self.budget:
            groups = torch.arange(len(tokens), device=tokens.features.device)
        elif self.policy == "eviction":
            groups = choose_survivors(tokens.support, self._number_held(len(tokens)), self.seen, self.budget)
        else:
            groups = choose_groups(tokens, self.policy, self.budget)
        tokens = regroup(tokens, groups)
        order = argsort_by_centre(tokens.support)
        return tokens[order], _compose(groups, order.argsort())


def _compose(groups: Tensor, places: Tensor) -> Tensor:
    return places[groups].where(groups != EVICTED, EVICTED)
