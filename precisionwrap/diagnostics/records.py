"""What one rank writes down at each step. These logs last only until the report is made."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
# Of each tensor. Stored traces are compared sample by sample, so changing this needs a new trace version.
SAMPLES = 128

Framework = Literal["loop", "accelerate", "trainer", "lightning", "recipe"]  # who owns the training loop
# nearest: torch's own arithmetic. unbiased: a policy says so, which is then tested. unknown: neither.
Rounding = Literal["nearest", "unbiased", "unknown"]
Role = Literal["values", "statistic", "term"]  # of gathered numbers in a loss; `watch/roles.py` explains them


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
    rounding: Rounding | None = None
    moment: Array | None = None  # Adam's second moment, if it is held in 16 bits
    moment_dtype: str | None = None
    beta2: float | None = None


@dataclass
class Clip:
    """A call of one of torch's clipping functions, or a clamp that shows in the gradients."""

    limit: float
    norm: float | None  # None: there is none, or the function takes in all ranks by construction
    scale: float  # what the gradients were divided by only afterwards
    by_value: bool = False  # the limit is on each element, and not on the norm
    largest: float | None = None  # of those elements on this rank, before the clip


@dataclass(eq=False)
class Gather:
    """A tensor that came from an all-gather with no backward, and went into the loss."""

    site: str
    ranks: int  # that took part
    restored: bool = False  # the script joined it to a tensor that has a gradient, such as its own slice
    gradient: Array | None = None  # of the joined tensor: the norms of some columns
    factors: list[float] = field(default_factory=list)  # the numbers by which the loss was multiplied
    roles: list[Role] = field(default_factory=list)  # each way in which it went into the loss
    of_losses: bool = False  # it holds a number for each rank or example, and backward reached this rank's


@dataclass
class Average:
    """What one step did to the sampled elements of one weight's 16-bit moving average."""

    name: str
    dtype: str
    rate: float  # one minus the decay, as the elements with the finest spacing show it
    behind: int  # elements that differed from the weight
    stuck: int  # those of them that did not move
    moved: float  # the distance that they went towards the weight
    due: float  # the distance that the rate asks for
    jumps: int  # elements that moved, though far less than a spacing was due
    jumps_due: float  # how many unbiased rounding would have moved, on average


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
    script: str | None = None
    framework: Framework = "loop"
    optimizer: int = 0  # numbered in the order of their first steps
    orphans: int = 0  # tensors that the optimizer holds, with no gradient and in no model
    specs: dict[str, Spec] = field(default_factory=dict)  # each tensor's once, when first seen
    samples: dict[str, Sample] = field(default_factory=dict)
    loss: float | None = None
    loss_scale: float = 1.0
    asked_for_scale: bool = False  # the script has called its scaler's `get_scale`
    backwards: int = 0
    clips: list[Clip] = field(default_factory=list)
    shrink: float | None = None  # the factor applied to all gradients since backward, unscaling aside
    shrink_while_scaled: float = 1.0  # the part of it that came before unscaling
    data: dict[str, list[Any]] = field(default_factory=dict)
    outputs: dict[str, tuple[float, int]] = field(default_factory=dict)  # sum of squares, and count
    origin: Origin | None = None
    buffers: dict[str, str] = field(default_factory=dict)  # the 16-bit ones, and their dtypes
    statistics: dict[str, str] = field(default_factory=dict)  # norm layers that take theirs in 16 bits
    half_loss: dict[str, str] = field(default_factory=dict)  # its `value` and `softmax`, if in 16 bits
    autocast: bool = False  # the script was seen to use it
    gathers: list[Gather] = field(default_factory=list)
    sums: dict[str, str] = field(default_factory=dict)  # call sites of 16-bit all-reduces, and dtypes
    tally: list[float] | None = None  # the fields of `optim.lost.Tally`, where rounding had to be measured
    keeps_remainders: bool = False  # the optimizer's state holds what rounding took off the weights
    averages: list[Average] = field(default_factory=list)
    fp16_gradients: dict[str, float] = field(default_factory=dict)  # by module, the size of non-zero elements


@dataclass
class Idle:
    """An optimizer that took no step while the others were watched, and that the doctor waited for."""

    rank: int
    tensors: list[str]
    first_step: int | None = None  # how many steps the others had taken when it did


@dataclass
class Failure:
    """The doctor's own error. The script ran on, unwatched."""

    rank: int
    traceback: str


Entry = Record | Idle | Failure
_TYPES = {cls.__name__: cls for cls in (Spec, Sample, Clip, Gather, Average, Origin, Record, Idle, Failure)}


def pack(values: Array) -> str:
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def unpack(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f4").astype(np.float64)


def append(path: Path, entry: Entry) -> None:
    """Add a line at once, so that a crash or a kill loses no finished step."""
    with path.open("a", encoding="ascii") as log:
        log.write(json.dumps(entry, default=_encode, check_circular=False) + "\n")


def read(path: Path) -> list[Entry]:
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
