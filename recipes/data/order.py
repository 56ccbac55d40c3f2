"""The order in which rows are trained on.

It is an endless stream, in which a position is all the state there is. So a run resumes at any world size.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np


class Order:
    """Draws from parts of `sizes` rows, which follow each other, as often as their `weights` say.

    Each part goes through shuffled epochs of its own.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[Fraction], seed: int) -> None:
        self.shares = [weight / sum(weights) for weight in weights]
        self._offsets = [0, *itertools.accumulate(sizes)]
        self._epochs = [_Epochs(size, seed, part) for part, size in enumerate(sizes)]

    def rows(self, start: int, stop: int) -> list[int]:
        """The rows at these positions of the stream."""
        draws = itertools.islice(self._draws_from(start), stop - start)
        return [self._offsets[part] + self._epochs[part].row(number) for part, number in draws]

    def _draws_from(self, position: int) -> Iterator[tuple[int, int]]:
        """Each draw's part, and how many were drawn from that part before it.

        A part's draw number n is due at the time (n + 1/2) / share, and the stream is all draws in the order of their
        times. That spreads each part evenly. Times are fractions, so that no machine rounds them otherwise.
        """
        # By any time, each part has had its share of that many draws, to within a half. So start a little early.
        time = max(0, position - len(self.shares))
        drawn = [math.ceil(time * share - Fraction(1, 2)) for share in self.shares]
        merged = heapq.merge(*(self._due(part, first) for part, first in enumerate(drawn)))
        for _, part, number in itertools.islice(merged, position - sum(drawn), None):
            yield part, number

    def _due(self, part: int, first: int) -> Iterator[tuple[Fraction, int, int]]:
        for number in itertools.count(first):
            yield (number + Fraction(1, 2)) / self.shares[part], part, number


class _Epochs:
    """One part's rows, in a new order for each pass over them."""

    def __init__(self, size: int, seed: int, part: int) -> None:
        self._size, self._seed, self._part = size, seed, part
        self._epoch, self._shuffled = -1, np.empty(0, np.int64)

    def row(self, number: int) -> int:
        epoch, at = divmod(number, self._size)
        if epoch != self._epoch:
            entropy = [self._seed, epoch, self._part] if self._part else [self._seed, epoch]
            # numpy promises that RandomState, unlike Generator, gives the same numbers in every release.
            random = np.random.RandomState(np.random.SeedSequence(entropy).generate_state(4))
            self._epoch, self._shuffled = epoch, random.permutation(self._size)
        return int(self._shuffled[at])
