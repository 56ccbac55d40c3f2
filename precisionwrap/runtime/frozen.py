"""Frozen weights that are stored in 16 bits, and that a script moves in small steps, as a momentum teacher's.

Such steps round to nothing, and leave no trace in the values. So the arithmetic itself is watched for a moving
average's rate. That must not slow a frozen base in forward, so a weight is watched in two stages. At first only
its `.data` and a few in-place methods are. Once other operations have written to it twice, every operation is.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.internals.aliases import written_by
from precisionwrap.internals.nested import map_tensors, tensors_in
from precisionwrap.policy import Policy, is_pure_16_bit
from precisionwrap.shards.shard import Shard

_LEAST_RATE = 0.1 - 1e-6  # of a blend that 16 bits take. The margin lets `1 - 0.9` pass.
_METHODS = ("lerp_", "mul_", "add_", "sub_", "__imul__")
# What a watched tensor is to its weight: the weight or a view of it, its distance from something, or a small
# share of that distance.
_WEIGHT, _DISTANCE, _SMALL_STEP = "weight", "distance", "small step"


class FrozenWeights:
    def __init__(self, shards: Iterable[Shard], policy: Policy) -> None:
        self._versions: dict[Shard, int] = {}  # of those in the first stage
        self._written: set[Shard] = set()
        self._freezable: list[Shard] = []  # trainable ones, which are watched only while they are frozen
        for shard in () if is_pure_16_bit(policy) else shards:
            if shard.plan.quantised or shard.plan.storage == torch.float32:
                continue
            if shard.plan.trainable:
                self._freezable.append(shard)
            else:
                self._begin_watching(shard)

    def _begin_watching(self, shard: Shard) -> None:
        # A distributed tensor's version misses some writes, but then forward never sees such a tensor.
        fully = shard.unwrap(shard.param) is not shard.param
        _watch(shard.param, shard.name, _WEIGHT, fully=fully)
        if not fully:
            self._versions[shard] = torch_private.version(shard.param)

    def _follow_freezing(self) -> None:
        for shard in self._freezable:
            plain_class = vars(type(shard.param)).get("plain_class")
            if plain_class is None and not shard.param.requires_grad:
                self._begin_watching(shard)
            elif plain_class is not None and shard.param.requires_grad:
                shard.param.__class__ = plain_class
                del vars(shard.param)["_watched_as"]
                self._versions.pop(shard, None)
                self._written.discard(shard)

    def notice_writes(self) -> None:
        self._follow_freezing()
        written = [s for s, version in self._versions.items() if torch_private.version(s.param) != version]
        for shard in written:
            if shard in self._written:
                _watch(shard.param, shard.name, _WEIGHT)
                del self._versions[shard]
            else:  # one write may be the loading of a file
                self._written.add(shard)
                self._versions[shard] = torch_private.version(shard.param)


class _Watched:
    """Mixed into a tensor's own class."""

    plain_class: type
    _watched_as: tuple[str, str]  # the weight's name, and what this tensor is to it

    @property
    def data(self) -> Tensor:
        with torch_private.without_subclass_functions():
            return _watch(torch_private.DATA.__get__(self), *self._watched_as)

    @data.setter
    def data(self, value: Tensor) -> None:
        with torch_private.without_subclass_functions():
            torch_private.DATA.__set__(self, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with self._as_plain() as plain:
            return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with self._as_plain() as plain:
            return plain.__deepcopy__(memo)

    def __repr__(self) -> str:
        with self._as_plain() as plain:
            return repr(plain)

    @contextmanager
    def _as_plain(self) -> Any:
        watched_class, role = type(self), vars(self).pop("_watched_as")
        self.__class__ = self.plain_class
        try:
            yield self
        finally:
            self.__class__, vars(self)["_watched_as"] = watched_class, role


def _watch(tensor: Tensor, name: str, role: str, fully: bool = True) -> Tensor:
    tensor.__class__ = _watched_class(getattr(type(tensor), "plain_class", type(tensor)), fully)
    vars(tensor)["_watched_as"] = name, role
    return tensor


@functools.cache
def _watched_class(plain: type, fully: bool) -> type:
    members: dict[str, Any] = {"plain_class": plain, "__slots__": ()}
    if fully:
        members["__torch_function__"] = classmethod(_see_operation)
    else:
        members |= {name: _checking(getattr(plain, name)) for name in _METHODS}
    # Attributes are copied, not inherited: an object may change class only between classes of one layout.
    members |= {name: value for name, value in vars(_Watched).items() if callable(value) or name == "data"}
    watched = type(plain)(plain.__name__, (plain,), members)
    torch_private.let_compiled_code_take(watched)
    return watched


def _checking(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _judge(method, args, kwargs)
        return method(*args, **kwargs)

    return checked


def _see_operation(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    with torch_private.without_subclass_functions():
        role = None if torch.compiler.is_compiling() else _judge(function, args, kwargs)
        result = function(*args, **kwargs)
        if role is None or written_by(function, args, kwargs):
            return result
        return map_tensors(lambda tensor: tensor if tensor.requires_grad else _watch(tensor, *role), result)


def _judge(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str] | None:
    """Raise if this operation is part of a small step. Returns the name and role of its result, if that has one."""
    operation = function.__name__.removeprefix("_foreach").strip("_")
    if operation not in ("detach", "lerp", "mul", "imul", "rmul", "add", "iadd", "sub", "isub", "rsub"):
        return None
    first, second, third = (*args, None, None, None)[:3]
    (name, role), (other_name, other_role) = _role_of(first), _role_of(second)
    name = name or other_name
    if operation == "detach":  # as in `state_dict()`
        return name, role
    if operation == "lerp":
        share = _number(kwargs.get("weight", third))
        is_small = _is_small(share) if role == _WEIGHT else other_role == _WEIGHT and _is_small(1 - share)
    elif operation.endswith("mul"):
        factor = _number(second if role else first)
        if (role or other_role) == _DISTANCE and _is_small(factor):
            return name, _SMALL_STEP
        is_small = (role or other_role) == _WEIGHT and _is_small(1 - factor)
    else:
        is_small = role == _WEIGHT and (other_role == _SMALL_STEP or _is_small(_number(kwargs.get("alpha"))))
        if not is_small and operation.endswith("sub") and _WEIGHT in (role, other_role):
            return name, _DISTANCE
    if is_small:
        raise PolicyError(
            f"{name} is frozen and stored in 16 bits, and is being moved by less than a tenth of the way, as in a "
            "moving average. Such steps would round to nothing. Name its module in keep_fp32.names, or use Ema."
        )
    return None


def _role_of(operand: Any) -> tuple[str, str]:
    """Of a tensor, or of the first watched one in a foreach operation's list."""
    roles = (getattr(tensor, "_watched_as", None) for tensor in tensors_in(operand))
    return next((role for role in roles if role is not None), ("", ""))


def _number(operand: Any) -> float:
    """NaN for what is not one number on the host."""
    if isinstance(operand, list | tuple) and operand:
        operand = operand[0]
    if isinstance(operand, Tensor):
        return float(operand) if operand.ndim == 0 and operand.is_cpu else torch.nan
    return float(operand) if isinstance(operand, int | float) else torch.nan


def _is_small(rate: float) -> bool:
    return 0 < abs(rate) < _LEAST_RATE
