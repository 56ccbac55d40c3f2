"""Attention over a split sequence: each rank takes all the tokens of some heads, and gives the results back."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.context.pieces import Altered, Attention, Pieces
from precisionwrap.context.trade import Parts, Traders
from precisionwrap.errors import PolicyError

_HEADS, _TOKENS = 1, 2  # the dimensions of a query, a key or a value. Attention's output has them swapped.


class SplitMask:
    """What the blocks get in place of the mask, and hand on to attention.

    It carries all that a block needs to know of the split, so one that backward runs again needs no other state.
    It is no tensor, so a model that would compute with it fails in the probe.
    """

    def __init__(self, traders: Traders, length: int, whole: Any) -> None:
        """`whole` is the mask of the whole sequence: its pieces, or else what transformers has made."""
        self.traders, self.length, self._whole = traders, length, whole
        self.tokens = traders.divide(length, _TOKENS)
        self.position_ids: Tensor | None = None  # whole, for flash attention to find packed documents by
        self._slices = WeakIdKeyDictionary()

    def __getitem__(self, index: Any) -> "SplitMask":
        """Gemma 4 cuts its mask down to `logits_to_keep`, which by default leaves all of it."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise PolicyError(
                f"backend.context is {self.traders.size}, but the model takes a part of its attention mask. "
                "If the call has logits_to_keep, leave that out. Otherwise use context=1."
            )
        return self

    def slice_of(self, whole: Tensor, dim: int) -> Tensor:
        """Every block is given the same rotary tables, so they share one slice of each."""
        if whole.requires_grad or self.traders.size == 1:
            return self.traders.cut(whole, dim)
        if whole not in self._slices:
            self._slices[whole] = self.traders.cut(whole, dim)
        return self._slices[whole]

    def attend(
        self, own: Attention, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        traders = self.traders
        check_attention(module, query, key, traders.size, kwargs)
        heads = Heads(traders, query.shape[_HEADS], key.shape[_HEADS])
        query = traders.trade(query, heads.of_queries, self.tokens)
        key = traders.trade(key, heads.of_keys, self.tokens)
        value = traders.trade(value, heads.of_keys, self.tokens)

        key, value = heads.pair_up(key), heads.pair_up(value)
        altered, kwargs = heads.narrow(module, key, kwargs)
        if "position_ids" in kwargs:
            kwargs["position_ids"] = self.position_ids
        if isinstance(self._whole, Pieces):
            output = self._whole.attend(own, altered, query, key, value, **kwargs)
        else:
            output = own(altered, query, key, value, self._whole, **kwargs)[0]
        return traders.trade(output, self.tokens._replace(dim=_HEADS), heads.of_queries._replace(dim=_TOKENS))


class Heads:
    """Which heads each rank attends with. A head of keys and values goes to every rank whose queries use it."""

    def __init__(self, traders: Traders, query_heads: int, key_heads: int) -> None:
        self._rank, self._per_key = traders.rank, query_heads // key_heads
        self.of_queries = traders.divide(query_heads, _HEADS)
        used = [
            range(mine[0] // self._per_key, mine[-1] // self._per_key + 1) for mine in self.of_queries.ranges
        ]
        self.of_keys = Parts(_HEADS, used)

    def pair_up(self, keys: Tensor) -> Tensor:
        """Kernels need each key head to serve equally many queries. Where ours do not, give each query its own."""
        mine, first = self.of_queries.ranges[self._rank], self.of_keys.ranges[self._rank].start
        used = [head // self._per_key - first for head in mine]
        if len({used.count(head) for head in used}) == 1:
            return keys
        return torch.stack([keys.select(_HEADS, head) for head in used], _HEADS)

    def narrow(
        self, module: nn.Module, key: Tensor, kwargs: dict[str, Any]
    ) -> tuple[Altered, dict[str, Any]]:
        """The module and the arguments, as they would be if the model had only this rank's heads."""
        mine = self.of_queries.ranges[self._rank]
        changes: dict[str, Any] = {"num_key_value_groups": len(mine) // key.shape[_HEADS]}
        if kwargs.get("s_aux") is not None:  # attention sinks, one for each head
            changes["sinks"] = kwargs["s_aux"][mine.start : mine.stop]
            kwargs = kwargs | {"s_aux": changes["sinks"]}
        return Altered(module, **changes), kwargs


def check_attention(
    module: nn.Module, query: Tensor, key: Tensor, ranks: int, kwargs: dict[str, Any]
) -> None:
    name, heads = type(module).__name__, query.shape[_HEADS]
    if heads < ranks:
        raise PolicyError(
            f"backend.context is {ranks}, but {name} has only {heads} query heads, and each rank needs one. "
            f"Use at most {heads}."
        )
    if kwargs.get("dropout"):
        raise PolicyError(
            f"backend.context is {ranks}, but {name} has an attention dropout of {kwargs['dropout']}, which ranks "
            "that divide the heads would not draw as one process does. Set it to 0 in the model's config."
        )
    if key.shape[_TOKENS] != query.shape[_TOKENS]:
        raise PolicyError(
            f"backend.context is {ranks}, but {name} attends to other tokens than the sequence's own, "
            "as cross-attention does. Use context=1."
        )
