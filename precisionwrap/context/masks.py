"""A mask held as a range of keys for each query, where transformers would build a dense one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precisionwrap.context.pieces import Pieces, dense_mask
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import map_arguments

Request = Mapping[str, Any]  # the arguments with which transformers asks for a mask

# An accelerator needs large parts to hide its launches. On a CPU, they only cost memory.
_ELEMENTS_AT_A_TIME, _CPU_ELEMENTS_AT_A_TIME = 2**26, 2**20


def visible_ranges(request: Request) -> tuple[Tensor, Tensor] | None:
    """Each query's first key and the one after its last, or `None` if some query sees keys with gaps between.

    It goes by the mask's values, so it holds for whatever the model has combined: windows, chunks and documents.
    """
    from transformers import masking_utils

    rows, length, device = request["batch_size"], request["q_length"], request["device"]
    if request["mask_function"] is masking_utils.causal_mask_function:
        # The usual mask needs no look at every pair: a query sees the real tokens up to itself.
        is_real = request["attention_mask"]
        if is_real is None:
            is_real = torch.ones(rows, length, dtype=torch.bool, device=device)
        first, _, has_gaps = _ranges_in(is_real)
        count = is_real.cumsum(-1)
        first = first[:, None].expand_as(count)
        return None if has_gaps else (first, first + count)

    budget = _CPU_ELEMENTS_AT_A_TIME if torch.device(device).type == "cpu" else _ELEMENTS_AT_A_TIME
    height = max(1, budget // (rows * length))
    found = []
    for start in range(0, length, height):
        some_queries = {"q_offset": start, "q_length": min(height, length - start)}
        never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        found.append(_ranges_in(masking_utils.sdpa_mask(**{**request, **some_queries, **never_skip})[:, 0]))
    firsts, counts, gaps = zip(*found, strict=True)
    first = torch.cat(firsts, 1)
    return None if torch.stack(gaps).any() else (first, first + torch.cat(counts, 1))


def _ranges_in(is_seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last dimension: where the true values begin, their number, and whether any have gaps between."""
    begins = is_seen.clone(memory_format=torch.contiguous_format)
    begins[..., 1:] &= ~is_seen[..., :-1]
    runs, count = begins.sum(-1, dtype=torch.int32), is_seen.sum(-1, dtype=torch.int32)
    return begins.view(torch.uint8).argmax(-1), count, (runs > 1).any()


class CompactMask(Tensor):
    """The dense mask of packed rows, which is built only if something other than attention computes with it.

    So it is right for any model, and needs no probe. Attention takes its `pieces` in place of it.
    """

    first: Tensor
    stop: Tensor
    _shared: dict[str, Any]  # with its detached twins: the pieces, or the dense mask once there is one

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls, first: Tensor, stop: Tensor, dtype: torch.dtype, shared: dict[str, Any]
    ) -> "CompactMask":
        rows, length = first.shape
        form = torch.empty(rows, 1, length, length, dtype=dtype, device="meta")
        mask = torch_private.tensor_without_memory(cls, form, first.device)
        mask.first, mask.stop, mask._shared = first, stop, shared
        return mask

    @classmethod
    def of(cls, first: Tensor, stop: Tensor, dtype: torch.dtype) -> "CompactMask":
        """SDPA's mask is of bools, and eager attention's of floats."""
        return cls(first, stop, dtype, {"pieces": Pieces(first, stop, is_eager=dtype != torch.bool)})

    @property
    def pieces(self) -> Pieces | None:
        """`None` once the dense mask exists, since the model may have written to that."""
        return None if "dense" in self._shared else self._shared.get("pieces")

    def build(self) -> Tensor:
        return dense_mask(self.first, self.stop, self.shape[-1], self.dtype)

    def _dense(self) -> Tensor:
        if "dense" not in self._shared:
            self._shared["dense"] = self.build()
        return self._shared["dense"]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _leaves_as_it_is(func, args):
            return cls(args[0].first, args[0].stop, args[0].dtype, args[0]._shared)
        args, kwargs = map_arguments(lambda t: t._dense() if isinstance(t, cls) else t, args, kwargs or {})
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({list(self.shape)}, {self.dtype})"

    # For torch.compile

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["first", "stop"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "CompactMask":
        return CompactMask(inner["first"], inner["stop"], dtype, {})


def _leaves_as_it_is(func: Any, args: tuple[Any, ...]) -> bool:
    """Activation checkpointing detaches a block's arguments, and some models take a slice that is all of the mask."""
    aten = torch.ops.aten
    if func is aten.slice.Tensor:
        return func(torch.empty(args[0].shape, device="meta"), *args[1:]).shape == args[0].shape
    return func in (aten.detach.default, aten.alias.default)
