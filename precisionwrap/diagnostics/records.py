"""What one rank writes down at each step. These logs last only until the report is made."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
# Of each tensor. Stored traces are compared sample by sample, so changing this needs a new trace version.
SAMPLES = 128


@dataclass
class Spec:
    """What stays true of a trainable tensor. Dtypes are names, such as `bfloat16`."""

    shape: list[int]
    offset: list[int]
    slots: list[int]  # which of the whole tensor's samples this rank holds
    count: int  # how many samples the whole tensor has
    stored: str
    compute: str
    reduce: str | None
    sharded: bool
    per_rank: bool
    in_model: bool  # if not, only an optimizer holds it
    norm_layer: bool
    unbiased: bool  # a policy rounds its updates without bias


@dataclass
class Sample:
    """One tensor at one step."""

    before: Array
    after: Array | None = None
    grad: Array | None = None  # as backward left it: unscaled, and before clipping
    grad_norm: float = 0.0  # of the rank's whole piece, on the same footing
    summed_in: str | None = None  # the dtype in which micro-batches add up
    strides: list[list[int]] | None = None  # the weight's and the gradient's, if they differ
    lr: float | None = None  # None: this optimizer does not hold the tensor
    intended: Array | None = None  # the update before rounding, as far as the optimizer's state tells
    moment: Array | None = None  # Adam's second moment, if it is held in 16 bits
    moment_dtype: str | None = None
    beta2: float | None = None


@dataclass
class Clip:
    """A call of one of torch's clipping functions."""

    max_norm: float
    norm: float | None  # None: a function that takes in all ranks by construction
    scale: float  # what the gradients were divided by only afterwards


@dataclass
class Origin:
    """Where the first inf or NaN of a step was seen."""

    phase: str  # input, forward, loss or backward
    name: str = ""
    kind: str = ""


@dataclass
class Record:
    """One step of one optimizer on one rank."""

    step: int
    rank: int
    world: int
    setup: dict[str, str] = field(default_factory=dict)
    known_optimizer: bool = False  # torch's or ours, so that how it rounds need not be measured
    orphans: int = 0  # tensors that the optimizer holds, with no gradient and in no model
    specs: dict[str, Spec] = field(default_factory=dict)  # each tensor's once, when first seen
    samples: dict[str, Sample] = field(default_factory=dict)
    loss: float | None = None
    loss_scale: float = 1.0
    backwards: int = 0
    clips: list[Clip] = field(default_factory=list)
    shrink: float | None = None  # the factor applied to all gradients since backward, unscaling aside
    shrink_while_scaled: float = 1.0  # the part of it that came before unscaling
    data: dict[str, list[Any]] = field(default_factory=dict)
    outputs: dict[str, tuple[float, int]] = field(default_factory=dict)  # sum of squares, and count
    origin: Origin | None = None
    buffers: dict[str, str] = field(default_factory=dict)  # the 16-bit ones, and their dtypes
    statistics: dict[str, str] = field(default_factory=dict)  # norm layers that take theirs in 16 bits
    gathers: list[str] = field(default_factory=list)  # call sites that cut the gradient
    sums: dict[str, str] = field(default_factory=dict)  # call sites of 16-bit all-reduces, and dtypes


@dataclass
class Failure:
    """The doctor's own error. The script ran on, unwatched."""

    rank: int
    traceback: str


_TYPES = {cls.__name__: cls for cls in (Spec, Sample, Clip, Origin, Record, Failure)}


def pack(values: Array) -> str:
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def unpack(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4").astype(np.float64)


def append(path: Path, entry: Record | Failure) -> None:
    """Add a line at once, so that a crash or a kill loses no finished step."""
    with path.open("a", encoding="ascii") as log:
        log.write(json.dumps(entry, default=_encode, check_circular=False) + "\n")


def read(path: Path) -> list[Record | Failure]:
    with path.open(encoding="ascii") as log:
        return [json.loads(line, object_hook=_decode) for line in log if line.endswith("\n")]


def _encode(value: Any) -> dict[str, Any]:
    # No tensor's name can be a lone dot, so this key never collides with one.
    if isinstance(value, np.ndarray):
        return {".": "array", "values": pack(value)}
    return {".": type(value).__name__, **vars(value)}


def _decode(fields: dict[str, Any]) -> Any:
    kind = fields.pop(".", None)
    if kind is None:
        return fields
    return unpack(fields["values"]) if kind == "array" else _TYPES[kind](**fields)
