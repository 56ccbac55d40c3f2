"""The rows of batches: one sequence each, or several that are packed together."""

import bisect
import collections
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recipes.data.batches import Row
from recipes.data.corpus import Corpus


@dataclass(frozen=True)
class Rows:
    """Some of a corpus. Row `n` holds the sequences `members[bounds[n] : bounds[n + 1]]`."""

    corpus: Corpus
    members: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, members: np.ndarray, capacity: int | None = None) -> "Rows":
        """Packed into rows of `capacity` tokens, if that is given."""
        if capacity is None:
            return cls(corpus, members, np.arange(len(members) + 1))
        return cls(corpus, *pack(members, corpus.lengths, capacity))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """One after another. All are of one corpus."""
        sizes = np.concatenate([[0], *(np.diff(part.bounds) for part in parts)])
        return cls(parts[0].corpus, np.concatenate([part.members for part in parts]), np.cumsum(sizes))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Row:
        return [self.corpus[member] for member in self.members[self.bounds[index] : self.bounds[index + 1]]]


def pack(members: np.ndarray, lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Whole sequences in few rows: the longest first, each into the fullest row that has room.

    Gives the members in the order of their rows, and the rows' bounds among them.
    """
    members = members[np.argsort(-lengths[members], kind="stable")]
    row_of, count = np.empty_like(members), 0
    with_room: dict[int, list[int]] = collections.defaultdict(list)
    rooms: list[int] = []  # sorted, and each only once, so that the search does not grow with the data
    for index, length in enumerate(map(int, lengths[members])):
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            room, row, count = capacity, count, count + 1
        else:
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del rooms[at]
        row_of[index] = row
        if not with_room[room - length]:
            bisect.insort(rooms, room - length)
        with_room[room - length].append(row)
    return members[np.argsort(row_of, kind="stable")], np.concatenate([[0], np.cumsum(np.bincount(row_of))])
