"""The table through which one launch reaches many tensors.

A row is the int64 columns below, and then an address for each of its tensors. Rows are cut into tiles, which
are numbered through the whole table. A thread or a GPU's block takes a tile, and finds its row by bisection.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FIRST_TILE, COUNT, SLOT, KEY = range(4)  # the slot is where the row's scalars are, or where its sum goes
ADDRESSES = KEY + 3
TILE = 1 << 14  # elements


class Table(NamedTuple):
    cells: Tensor
    rows: int
    tiles: int


def build(rows: Iterable[Sequence[int]], device: torch.device) -> Table:
    """Each of `rows` holds its columns from `COUNT` on, and is not empty."""
    cells, count, tiles = array("q"), 0, 0
    for row in rows:
        cells.append(tiles)
        cells.extend(row)
        count += 1
        tiles += -(-row[0] // TILE)
    return Table(torch.frombuffer(cells, dtype=torch.int64).to(device, non_blocking=True), count, tiles)
