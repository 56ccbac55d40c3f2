"""Number formats by name, for reasoning about rounding on arrays of samples."""

import numpy as np

from precisionwrap.diagnostics.records import Array

HALVES = ("float16", "bfloat16")

# The bits after the point, and the exponent of the smallest normal number.
_FORMATS = {
    "float64": (23, -126),  # samples are kept in float32
    "float32": (23, -126),
    "float16": (10, -14),
    "bfloat16": (7, -126),
    "int8": (4, -126),  # a policy's 8-bit moments, which are on a log scale
    "float8_e4m3fn": (3, -6),
}


def epsilon(dtype: str) -> float:
    return 2.0 ** -_FORMATS[dtype][0]


def coarsest(*dtypes: str) -> str:
    return max(dtypes, key=epsilon)


def spacing(values: Array, dtype: str) -> Array:
    """The distance between neighbouring numbers of `dtype`, at each value."""
    bits, lowest = _FORMATS[dtype]
    exponent = np.where(values == 0, lowest, np.frexp(values)[1] - 1)
    return np.exp2(np.maximum(exponent, lowest) - bits, dtype=np.float64)


def rounded(values: Array, dtype: str) -> Array:
    step = spacing(values, dtype)
    return np.rint(values / step) * step
