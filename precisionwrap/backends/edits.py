"""Weights that forward changes in place, such as a codebook that follows a moving average.

Forward sees a cast or gathered copy of most weights, so such a change would be lost with the copy. Hence:

- A cast copy's `.data` is the stored weight, and a change through it is made in the stored precision.
- Any other change to a cast copy is carried over to the stored weight, unless it is too fine for the copy's dtype.
- A change to a gathered copy is an error, since a rank holds only a part of the stored weight.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.errors import PolicyError, some
from precisionwrap.internals import torch_private
from precisionwrap.internals.aliases import Alias, written_by
from precisionwrap.internals.nested import map_tensors
from precisionwrap.internals.torch_private import DATA
from precisionwrap.shards.shard import Shard

Mark = tuple[int, int]

# A change is too fine if most of the elements that it moves go less than this share of their size. In bf16 that
# is 8 to 16 steps, and then others have been rounded back to where they were.
_FINE = 1 / 16


def mark(copy: Tensor) -> Mark:
    """Differs after an in-place operation or an assignment to `.data`, and costs no read from the device."""
    return torch_private.version(copy), copy.data_ptr()


class Edits:
    """Compares a copy with its stored weight when there is a sign of a change.

    Compiled code and custom kernels leave no sign, so the first forward in each mode compares every copy.
    """

    def __init__(self) -> None:
        torch_private.let_compiled_code_take(CastCopy, _GatheredView)
        self._modes_seen: set[bool] = set()
        self.is_first = False  # whether this forward is the first in its mode
        self.lost: list[str] = []  # the weights whose change could not be kept, until that is reported

    def begin_forward(self, training: bool) -> None:
        self.is_first = not self.has_seen(training)
        self._modes_seen.add(training)

    def has_seen(self, training: bool) -> bool:
        return training in self._modes_seen

    def take_lost(self) -> list[str]:
        lost, self.lost = self.lost, []
        return lost

    def lend(self, copy: Tensor, shard: Shard) -> None:
        """Make a new cast copy lead to its weight."""
        copy.__class__ = CastCopy
        copy.__dict__ = {"edits": self, "shard": shard, "inspected_version": torch_private.version(copy)}

    def inspect_cast(self, copy: "CastCopy") -> None:
        version, shard = torch_private.version(copy), copy.shard
        if version == copy.inspected_version and not self.is_first:
            return
        copy.inspected_version = version
        if copy.shape != shard.shape:
            self._lose(shard)
            return
        seen, stored = copy.detach().reshape(-1), shard.local
        before = stored.to(seen.dtype)
        changed = _differs(seen, before)
        if not changed.any():
            return
        new, old = seen[changed].float(), before[changed].float()
        is_fine = ((new - old).abs() / torch.maximum(new.abs(), old.abs())).median() < _FINE
        if is_fine and seen.dtype != stored.dtype:
            self._lose(shard)
        else:
            stored[changed] = new.to(stored.dtype)

    def inspect_gathered(self, copy: Tensor, shard: Shard, before: Mark) -> None:
        notes = copy.__dict__
        snapshot, notes["is_in_use"] = notes.pop("snapshot", None), False
        if snapshot is None and not self.is_first and mark(copy) == before:
            return
        seen = copy.detach().reshape(-1)
        if (
            copy.shape != shard.shape
            or _differs(seen[shard.start : shard.stop], shard.local.to(seen.dtype)).any()
            or (snapshot is not None and _differs(seen, snapshot.reshape(-1)).any())
        ):
            self._lose(shard)

    def lose_all(self, names: Iterable[str]) -> None:
        self.lost += [name for name in names if name not in self.lost]

    def _lose(self, shard: Shard) -> None:
        self.lose_all([shard.name])


def _differs(seen: Tensor, before: Tensor) -> Tensor:
    return (seen != before) & ~seen.isnan()


def refuse_lost(names: list[str]) -> None:
    if names:
        raise PolicyError(
            f"forward changed {some(dict.fromkeys(names))} in place, but sees only a gathered or 16-bit copy, so "
            "the change is lost. Register the tensor as a buffer, make the change outside forward, or on single "
            "and ddp name it in keep_fp32.names."
        )


class CastCopy(Tensor):
    """A plain tensor, but for its `.data`."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    edits: Edits
    shard: Shard
    inspected_version: int | None  # `None` once its `.data` has been assigned

    @property
    def data(self) -> Tensor:
        if torch_private.version(self) != self.inspected_version:
            self.edits.inspect_cast(self)
        return _StoredData.of(self._stored().data, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        stored = self._stored()
        value = value.detach().as_subclass(Tensor)
        if value.itemsize < stored.itemsize or value.shape != stored.shape:
            DATA.__set__(self, value)
            self.inspected_version = None  # `inspect_cast` will judge it
        else:
            stored.data = value.to(stored.dtype).contiguous()
            DATA.__set__(self, stored.data.to(self.dtype))
            self.inspected_version = torch_private.version(self)

    def _stored(self) -> Tensor:
        return self.shard.unwrap(self.shard.param)


class _StoredData(Alias):
    """The `.data` of a `CastCopy`, which is its `owner`, and is kept up to date with it."""

    @classmethod
    def operate(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        targets = [tensor for tensor in written_by(function, args, kwargs) if isinstance(tensor, cls)]
        if not targets:
            return cls._read(function, args, kwargs)
        first = targets[0]
        if (
            function is Tensor.copy_
            and first.shape == first.owner.shape
            and args[1].itemsize < first.itemsize
        ):
            # These values were probably worked out from the copy, and would wipe out the weight's low bits.
            first.owner.detach().copy_(args[1])
            first.owner.edits.inspect_cast(first.owner)
            return first
        args, kwargs = map_tensors(lambda t: t.to(first.dtype) if _is_narrow(t) else t, (args, kwargs))
        result = function(*args, **kwargs)
        for target in targets:
            DATA.__get__(target.owner).copy_(target.owner._stored().data)
        return result

    @classmethod
    def _read(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Beside a 16-bit activation it acts as the copy would."""
        if any(_is_narrow(value) for value in args if isinstance(value, Tensor)):
            args = tuple(value.to(value.owner.dtype) if isinstance(value, cls) else value for value in args)
        return function(*args, **kwargs)


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _data_after_snapshot(gathered: Tensor) -> Tensor:
    data = DATA.__get__(gathered)
    if "snapshot" not in vars(gathered) and vars(gathered).get("is_in_use"):
        vars(gathered)["snapshot"] = data.clone()
    return data


class _GatheredView(Tensor):
    """A change through `.data` raises no version. So whoever asks for it leaves a snapshot to compare with."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION
    data = property(_data_after_snapshot, DATA.__set__)


class _GatheredParameter(nn.Parameter):
    data = property(_data_after_snapshot, DATA.__set__)


_WATCHED: dict[type, type] = {Tensor: _GatheredView, nn.Parameter: _GatheredParameter}


def watch_gathered(copy: Tensor) -> Mark:
    """For one forward of its unit, which `inspect_gathered` ends."""
    if (watched := _WATCHED.get(type(copy))) is not None:
        copy.__class__ = watched
    copy.__dict__["is_in_use"] = True
    return mark(copy)
