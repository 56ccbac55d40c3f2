"""Turning eager elementwise code into a list of operations on one element.

The eager code is run once on `Value`s, which record what is done to them. C and Triton are both written from
that record, so they do the eager code's arithmetic in its order, and give its bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch

from precisionwrap.numerics import noise

KEY_SIZE = 3  # of a noise key
# What memory holds, and the type in which it is loaded and stored. bf16 is converted by integer operations.
STORED_AS = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float16,
    torch.bfloat16: torch.int16,
    torch.int8: torch.int8,
}


class Operation(NamedTuple):
    # "load", "store", "constant", "cast", "bitcast", "where", "sqrt", "abs", "floor" or an operator
    kind: str
    dtype: torch.dtype
    operands: tuple[str, ...]  # names of earlier results, of inputs or of tensors; or a constant's digits


class Trace:
    """Its inputs are named `index`, `key0`..., `scalar0`... and `tensor0`..."""

    def __init__(self) -> None:
        self.results: dict[Operation, str] = {}  # in order, and each only once
        self.stores: list[Operation] = []  # they come after all loads
        self.tensors: dict[int, torch.dtype] = {}  # by position among the kernel's tensors
        self.scalar_count = 0

    def record(self, kind: str, dtype: torch.dtype, *operands: str) -> "Value":
        name = self.results.setdefault(Operation(kind, dtype, operands), f"x{len(self.results)}")
        return Value(self, name, dtype)


def trace_update(
    kernel: Callable[..., None], scalars: Any, unbiased: bool, dtypes: tuple[torch.dtype | None, ...]
) -> Trace:
    """Record one of `kernels`. `scalars` is the class of its named tuple."""
    trace = Trace()
    trace.scalar_count = len(scalars._fields)
    trace.tensors = {i: STORED_AS[dtype] for i, dtype in enumerate(dtypes) if dtype is not None}
    key: Any = [Value(trace, f"key{i}", torch.int32) for i in range(KEY_SIZE)]
    index: Any = Value(trace, "index", torch.int32)
    kernel(
        scalars(*(Value(trace, f"scalar{i}", torch.float32) for i in range(trace.scalar_count))),
        noise.at(key, index),
        unbiased,
        *(None if dtype is None else Memory(trace, f"tensor{i}", dtype) for i, dtype in enumerate(dtypes)),
    )
    return trace


def trace_function(function: Callable[..., tuple[Any, ...]], dtypes: tuple[torch.dtype, ...]) -> Trace:
    """Record a function of fp32 and fp64 vectors. Its tensors are its arguments, and then its results."""
    trace = Trace()
    trace.tensors = dict(enumerate(dtypes))
    results = function(*(trace.record("load", dtype, f"tensor{i}") for i, dtype in enumerate(dtypes)))
    for i, result in enumerate(results, start=len(dtypes)):
        trace.tensors[i] = result.dtype
        Memory(trace, f"tensor{i}", result.dtype).copy_(result)
    return trace


def _operator(symbol: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        names = (self.name, self.alike(other).name)
        dtype = torch.bool if symbol in ("<", ">", "==", "!=") else self.dtype
        return self.trace.record(symbol, dtype, *(names[::-1] if reflected else names))

    return apply


class Value:
    """One element, with the few methods of a tensor that kernels use. Types are never promoted."""

    is_cpu = False  # so it needs none of the detours of torch's CPU operations

    def __init__(self, trace: Trace, name: str, dtype: torch.dtype) -> None:
        self.trace, self.name, self.dtype = trace, name, dtype

    __add__, __sub__, __mul__, __truediv__ = map(_operator, "+-*/")
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_operator, ("&", "|", "^", "<<", ">>"))
    __lt__, __gt__, __eq__, __ne__ = map(_operator, ("<", ">", "==", "!="))  # type: ignore[assignment]
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(symbol, reflected=True) for symbol in "+-*/")

    def __neg__(self) -> "Value":
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("A kernel cannot branch on an element. Use torch.where.")

    def alike(self, other: Any) -> "Value":
        """`other`, a number or a value, as an operand beside this one."""
        if isinstance(other, Value) and other.dtype == self.dtype:
            return other
        if isinstance(other, int | float) and self.dtype == torch.float32:
            return self.trace.record("constant", self.dtype, repr(float(numpy.float32(other))))
        if isinstance(other, int | float) and self.dtype == torch.float64:
            return self.trace.record("constant", self.dtype, repr(float(other)))
        if isinstance(other, int) and self.dtype == torch.int32:
            return self.trace.record("constant", self.dtype, repr(other))
        raise TypeError(f"A kernel mixes {self.dtype} with {getattr(other, 'dtype', other)}. Cast one.")

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else self.trace.record("cast", dtype, self.name)

    def view(self, dtype: torch.dtype) -> "Value":
        return self.trace.record("bitcast", dtype, self.name)

    def float(self) -> "Value":
        return self.to(torch.float32)

    def int(self) -> "Value":
        return self.to(torch.int32)

    def sqrt(self) -> "Value":
        return self.trace.record("sqrt", self.dtype, self.name)

    def abs(self) -> "Value":
        return self.trace.record("abs", self.dtype, self.name)

    def floor(self) -> "Value":
        return self.trace.record("floor", self.dtype, self.name)

    def clamp(self, min: Any = None, max: Any = None) -> "Value":
        """NaN stays NaN, as in torch."""
        raised = self if min is None else _where(self < min, self.alike(min), self)
        return raised if max is None else _where(raised > max, self.alike(max), raised)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.where:
            return _where(*args)
        if function is torch.maximum:
            first, second = args
            return _where((first < second) | (second != second), second, first)
        return NotImplemented


def _where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return chosen.trace.record(
        "where", chosen.dtype, condition.name, chosen.name, chosen.alike(otherwise).name
    )


class Memory:
    """The element of one of a kernel's tensors. It can be read, and then written once."""

    def __init__(self, trace: Trace, name: str, dtype: torch.dtype) -> None:
        self.trace, self.name, self.dtype = trace, name, dtype

    def view(self, dtype: torch.dtype) -> "Memory":
        return Memory(self.trace, self.name, dtype)

    def float(self) -> Value:
        if self.dtype == torch.bfloat16:
            return (self.view(torch.int16).int() << 16).view(torch.float32)
        return self.trace.record("load", self.dtype, self.name).float()

    def int(self) -> Value:
        return self.trace.record("load", self.dtype, self.name).int()

    def copy_(self, value: Value) -> None:
        if self.dtype == torch.bfloat16:  # to nearest, and ties to even
            bits = value.view(torch.int32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            self.view(torch.int16).copy_(_where(value != value, bits.alike(0x7FC0), rounded))
            return
        stored = (value if self.dtype.is_floating_point else value.int()).to(self.dtype)
        self.trace.stores.append(Operation("store", self.dtype, (self.name, stored.name)))
