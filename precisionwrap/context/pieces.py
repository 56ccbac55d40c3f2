"""Attention in pieces, so that no tensor grows with the square of a row.

Under almost every mask, each query sees one unbroken range of keys. Queries that need no mask at all, such as a
packed document's, are one piece. The others, as under a sliding window, go a tile at a time, with a small mask.
"""

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Attention = Callable[..., tuple[Tensor, Any]]  # one of transformers' attention functions

TILE = 512  # queries


class Sees(enum.Enum):
    """What a piece's queries see of its keys."""

    EARLIER = "each one, the keys up to its own"
    ALL = "all of them"
    SOME = "what a mask says"
    NOTHING = "they are padding, on the left"


class Piece(NamedTuple):
    rows: slice
    queries: slice
    keys: slice
    sees: Sees


class Pieces:
    """The pieces of one mask. Making them reads from the device, once for all the blocks.

    Query `i` of row `r` sees the keys from `first[r, i]` up to, but without, `stop[r, i]`.
    """

    def __init__(self, first: Tensor, stop: Tensor, *, is_eager: bool) -> None:
        self._is_eager, self._device_ranges = is_eager, (first, stop)
        self._first, self._stop = torch.stack([first, stop]).cpu().numpy()
        self._masks: dict[object, Tensor] = {}
        if (self._first == self._first[0]).all() and (self._stop == self._stop[0]).all():
            rows = [slice(0, len(first))]
        else:
            rows = [slice(row, row + 1) for row in range(len(first))]
        self._pieces: list[Piece] = []
        for some in rows:
            self._pieces += _find_pieces(some, self._first[some.start], self._stop[some.start])
        self._kinds = {piece.sees for piece in self._pieces}

    @property
    def can_serve(self) -> bool:
        """Eager attention has a query that sees nothing attend to the whole row, which only a dense mask repeats."""
        if self._is_eager:
            return Sees.NOTHING not in self._kinds
        return self._kinds != {Sees.NOTHING}

    def attend(
        self, own: Attention, module: Any, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """What `own` gives under the dense mask. It takes (rows, heads, tokens, width), and swaps the middle two."""
        if Sees.SOME in self._kinds and (copies := query.shape[1] // key.shape[1]) > 1:
            # With a mask, transformers repeats shared keys for each head. Tiles overlap, so do it once for all.
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
            module = Altered(module, num_key_value_groups=1)
        queries = _views(query, [(piece.rows, piece.queries) for piece in self._pieces])
        places = [(piece.rows, piece.keys) for piece in self._pieces]

        outputs = []
        for piece, q, k, v in zip(
            self._pieces, queries, _views(key, places), _views(value, places), strict=True
        ):
            if piece.sees is Sees.NOTHING:
                outputs.append(v.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]))
                continue
            needs_mask = piece.sees is Sees.SOME or (piece.sees is Sees.EARLIER and self._is_eager)
            mask = self._mask(piece, value.dtype) if needs_mask else None
            outputs.append(
                own(module, q, k, v, mask, **kwargs | {"is_causal": piece.sees is Sees.EARLIER})[0]
            )
        if len(outputs) == 1:
            return outputs[0]
        # Under autocast, the zeros for padding may be wider than what attention gave.
        dtype = min((output.dtype for output in outputs), key=lambda dtype: dtype.itemsize)
        joined = torch.cat([output.to(dtype) for output in outputs], 1)
        return joined.view(len(query), -1, *joined.shape[2:])

    def _mask(self, piece: Piece, dtype: torch.dtype) -> Tensor:
        """Blocks share it, and so do tiles with the same pattern. A mask of bools, SDPA would convert for each."""
        place, start = (piece.rows.start, piece.queries), piece.keys.start
        pattern = dtype, (self._first[place] - start).tobytes(), (self._stop[place] - start).tobytes()
        if pattern not in self._masks:
            first, stop = (ends[place][None] - start for ends in self._device_ranges)
            self._masks[pattern] = dense_mask(first, stop, piece.keys.stop - start, dtype)
        return self._masks[pattern]


class Altered:
    """An attention module with a few attributes changed, for a function that gets only a part of its work."""

    def __init__(self, module: "nn.Module | Altered", **changes: Any) -> None:
        vars(self).update(changes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def dense_mask(first: Tensor, stop: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """(rows, 1, queries, keys), as transformers makes it: bools, or what to add to the scores."""
    index = torch.arange(keys, device=first.device)
    is_seen = (index >= first[:, None, :, None]) & (index < stop[:, None, :, None])
    if dtype == torch.bool:
        return is_seen
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)


def _find_pieces(rows: slice, first: np.ndarray, stop: np.ndarray) -> Iterator[Piece]:
    index = np.arange(len(first))
    is_blind = stop == first
    # A document opens at a query that sees only itself. It goes on while each query sees just that one to itself.
    opens = (first == index) & (stop == index + 1)
    opened_at = np.maximum.accumulate(np.where(opens, index, -1))
    goes_on = (first == opened_at) & (stop == index + 1)
    in_document = np.maximum.accumulate(np.where(goes_on, -1, index)) < opened_at

    changes = opens[1:] | (in_document[1:] != in_document[:-1]) | (is_blind[1:] != is_blind[:-1])
    for start, end in itertools.pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(index)]):
        queries = slice(start, end)
        if in_document[start] or is_blind[start]:
            yield Piece(rows, queries, queries, Sees.EARLIER if in_document[start] else Sees.NOTHING)
        elif np.ptp(first[queries]) == np.ptp(stop[queries]) == 0:
            yield Piece(rows, queries, slice(int(first[start]), int(stop[start])), Sees.ALL)
        else:
            for at in range(start, end, TILE):
                tile = slice(at, min(at + TILE, end))
                yield Piece(rows, tile, slice(int(first[tile].min()), int(stop[tile].max())), Sees.SOME)


def _views(tensor: Tensor, places: Sequence[tuple[slice, slice]]) -> Sequence[Tensor]:
    """The given rows and tokens, with all their heads."""
    if len(places) == 1:
        return [tensor[places[0][0], :, places[0][1]]]
    return _Views.apply(tensor, places)


class _Views(torch.autograd.Function):
    """Plain indexing would make a gradient of the tensor's full size for each view."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, places: Sequence[tuple[slice, slice]]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.places = tensor.shape, places
        return tuple(tensor[rows, :, tokens] for rows, tokens in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        # Under a sliding window, a key's gradient is the sum over many tiles.
        overlap = sum(grad.numel() for grad in grads) > ctx.shape.numel()
        dtype = grads[0].dtype
        total = grads[0].new_zeros(
            ctx.shape, dtype=torch.promote_types(dtype, torch.float32) if overlap else dtype
        )
        for (rows, tokens), grad in zip(ctx.places, grads, strict=True):
            total[rows, :, tokens].add_(grad)
        return total.to(dtype), None
