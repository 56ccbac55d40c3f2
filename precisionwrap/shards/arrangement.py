"""A tensor described as a rearrangement of others, so that any range of it can be read by itself.

transformers holds a layer's experts in one tensor, and its files hold one for each. An arrangement states
such a relation as plain data. All ranges here are of flattened tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class View:
    """What `torch.as_strided` would show of `base`."""

    base: "Elements"
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Join:
    """Matrices side by side. Each part has `rows` rows, and its own width."""

    parts: tuple["Elements", ...]
    rows: int
    widths: tuple[int, ...]


Elements = str | View | Join  # a string is all of the source tensor of that name
ReadSource = Callable[[str, int, int], Tensor]  # from a source's name and a range to its values


@dataclass(frozen=True)
class Arrangement:
    shape: tuple[int, ...]
    elements: Elements

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def sources(self) -> list[str]:
        return list(dict.fromkeys(_sources(self.elements)))

    def read(self, start: int, stop: int, read_source: ReadSource) -> Tensor:
        """The values in a range that is not empty."""
        return _read(self.elements, start, stop, read_source)

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Arrangement":
        """The inverse of `dataclasses.asdict`, after a passage through JSON."""
        return Arrangement(tuple(plain["shape"]), _elements_from_plain(plain["elements"]))


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a range into rectangular boxes, in order, and give each one's corner and size.

    They are the rest of a row, then whole rows, then the start of a row. The two parts of rows are cut in the
    same way in their turn.
    """
    if not shape and start < stop:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and (rows := (stop - start) // row):
            yield (index, *[0] * (len(shape) - 1)), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, inside + stop - start)
            yield from (((index, *at), (1, *size)) for at, size in boxes(shape[1:], inside, end))
            start += end - inside


def _read(elements: Elements, start: int, stop: int, read_source: ReadSource) -> Tensor:
    if isinstance(elements, str):
        return read_source(elements, start, stop)
    if isinstance(elements, View):
        pieces = [_read_view(elements, *box, read_source) for box in boxes(elements.shape, start, stop)]
    else:
        shape = (elements.rows, sum(elements.widths))
        pieces = [_read_join(elements, *box, read_source) for box in boxes(shape, start, stop)]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _read_view(view: View, corner: tuple[int, ...], size: tuple[int, ...], read_source: ReadSource) -> Tensor:
    """Read the stretch of the base from the box's first element to its last, and pick the box out of it."""
    first = view.offset + sum(index * stride for index, stride in zip(corner, view.strides, strict=True))
    last = first + sum((count - 1) * stride for count, stride in zip(size, view.strides, strict=True))
    stretch = _read(view.base, first, last + 1, read_source).contiguous()
    return stretch.as_strided(size, view.strides).contiguous().view(-1)


def _read_join(join: Join, corner: tuple[int, ...], size: tuple[int, ...], read_source: ReadSource) -> Tensor:
    """A box is whole rows or a part of one, so what it takes from each part is one range."""
    (row, column), (rows, columns) = corner, size
    pieces, left_edge = [], 0
    for part, width in zip(join.parts, join.widths, strict=True):
        begin, end = max(column - left_edge, 0), min(column + columns - left_edge, width)
        if begin < end:
            values = _read(part, row * width + begin, (row + rows - 1) * width + end, read_source)
            pieces.append(values.reshape(rows, -1))
        left_edge += width
    return torch.cat(pieces, dim=1).view(-1)


def _sources(elements: Elements) -> Iterator[str]:
    if isinstance(elements, str):
        yield elements
    elif isinstance(elements, View):
        yield from _sources(elements.base)
    else:
        for part in elements.parts:
            yield from _sources(part)


def _elements_from_plain(plain: Any) -> Elements:
    if isinstance(plain, str):
        return plain
    if "base" in plain:
        base = _elements_from_plain(plain["base"])
        return View(base, tuple(plain["shape"]), tuple(plain["strides"]), plain["offset"])
    return Join(tuple(map(_elements_from_plain, plain["parts"])), plain["rows"], tuple(plain["widths"]))
