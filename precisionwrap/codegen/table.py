"""The table through which one launch reaches many tensors.

A row is the int64 columns below, and then an address for each of its tensors. Rows are cut into tiles, which
are numbered through the whole table. A thread or a GPU's block takes a tile, and finds its row by bisection.
"""

import struct
from array import array
from collections.abc import Sequence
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


def build(rows: Sequence[Sequence[int]], device: torch.device) -> Table:
    """Each of `rows` holds its columns from `COUNT` on, and is not empty."""
    cells, tiles = [], 0
    for row in rows:
        cells.append(tiles)
        cells += row
        tiles += -(-row[0] // TILE)
    packed = bytearray(struct.pack(f"{len(cells)}q", *cells))  # several times as fast as an `array` of them
    return Table(on_device(packed, torch.int64, device), len(rows), tiles)


def on_device(values: array | bytearray, dtype: torch.dtype, device: torch.device) -> Tensor:
    on_host = torch.frombuffer(values, dtype=dtype)
    return on_host if device.type == "cpu" else on_host.to(device, non_blocking=True)
