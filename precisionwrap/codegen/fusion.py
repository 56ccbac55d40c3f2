"""Running an update, or a norm, over many tensors in one launch; or eagerly, where no kernel can be built."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precisionwrap.codegen import gpu, native, table
from precisionwrap.codegen.trace import trace_update
from precisionwrap.errors import PolicyError, warn
from precisionwrap.internals import torch_private
from precisionwrap.numerics import noise

_EAGER_CHUNK = 1 << 20  # eager operations each make a temporary of this many elements
_PLAIN = (Tensor, nn.Parameter)

Dtypes = tuple[torch.dtype | None, ...]
Launch = Callable[[table.Table, Tensor], None]


class Job(NamedTuple):
    """The update of one tensor, or of a part that lies within one block of noise."""

    scalars: Any  # the kernel's named tuple, of floats
    noise_key: tuple[int, ...]
    tensors: Sequence[Tensor | None]  # in the kernel's order, the weight first; of any shape
    # One or more fp32 numbers on the device, which multiply the first of `scalars`, one each. If the very first
    # is NaN, the job changes nothing. So a gradient can be bounded or skipped with no read. Jobs that run together
    # have gates of one shape, or none.
    gate: Tensor | None = None


def jobs_for(
    scalars: Any,
    tensors: Sequence[Any],
    start: int,
    *,
    seed: int,
    step: int,
    name: str,
    gate: Tensor | None = None,
) -> Iterator[Job]:
    """The jobs for `tensors`, which hold the elements of the tensor `name` from `start` on.

    There is nearly always one job. A GPU idles while this runs, so it then makes no tensor, not even a view.
    """
    count = tensors[0].numel()
    for begin, end in noise.chunks(start, start + count, noise.BLOCK):
        pieces = tensors
        if end - begin < count:
            pieces = [t if t is None else t.data.view(-1)[begin - start : end - start] for t in tensors]
        yield Job(scalars, noise.key(seed, step, name, begin), pieces, gate)


def update(kernel: Callable[..., None], unbiased: bool, jobs: Sequence[Job], device: torch.device) -> None:
    """Apply one of `kernels` to each job, with one launch for each mix of dtypes."""
    alike: defaultdict[Dtypes, list[Job]] = defaultdict(list)
    for job in jobs:
        alike[tuple([t if t is None else t.dtype for t in job.tensors])].append(job)
    for dtypes, some in alike.items():
        launch = None
        if not torch_private.compile_is_disabled():
            scalars: Any = type(some[0].scalars)
            launch = _update_kernel(kernel, scalars, unbiased, dtypes, device)
        for job in some if launch is None else launch_update(launch, some, device):
            update_eagerly(kernel, unbiased, job)


def update_eagerly(kernel: Callable[..., None], unbiased: bool, job: Job) -> None:
    """The specification of every kernel."""
    flat = [t if t is None else t.data.view(-1) for t in job.tensors]
    weight: Any = flat[0]
    if len(sizes := {len(t) for t in flat if t is not None}) > 1:
        raise PolicyError(
            f"A weight, its gradient and its optimizer state differ in size: {sorted(sizes)}. "
            "Load state that was saved from this model and layout, or use load_checkpoint."
        )
    scalars = torch.tensor(job.scalars, dtype=torch.float32, device="cpu").to(
        weight.device, non_blocking=True
    )
    if job.gate is not None:
        scalars[: job.gate.numel()] *= job.gate
    offset, *hashes = job.noise_key
    for start, stop in noise.chunks(0, len(weight), _EAGER_CHUNK):
        drawn = noise.at(
            (offset + start, *hashes), torch.arange(stop - start, dtype=torch.int32, device=weight.device)
        )
        pieces = [t if t is None or len(weight) <= _EAGER_CHUNK else t[start:stop] for t in flat]
        before = [] if job.gate is None else [(t, t.clone()) for t in pieces if t is not None]
        kernel(type(job.scalars)(*scalars), drawn, unbiased, *pieces)
        for piece, old in before:
            torch.where(scalars[0].isnan(), old, piece, out=piece)


def launch_update(launch: Launch, jobs: Sequence[Job], device: torch.device) -> list[Job]:
    """Launch the jobs, which share their dtypes. Returns those that a kernel cannot reach by address."""
    rows, left, gates = [], [], []
    scalars = array("f")
    slots: dict[tuple[float, ...], int] = {}
    for job in jobs:
        tensors = [t for t in job.tensors if t is not None]
        count = tensors[0].numel()
        if not all(_is_plain(t, device) and t.numel() == count for t in tensors):
            left.append(job)
        elif count:
            if job.gate is not None:
                gates.append(job.gate)
            if job.gate is not None or job.scalars not in slots:
                slots[job.scalars] = len(scalars)
                scalars.extend(job.scalars)
            rows.append([count, slots[job.scalars], *job.noise_key, *[t.data_ptr() for t in tensors]])
    if rows:
        uploaded = torch.frombuffer(scalars, dtype=torch.float32).to(device, non_blocking=True)
        if gates:
            factors = torch.stack(gates).view(len(gates), -1)
            uploaded.view(len(gates), -1)[:, : factors.shape[1]].mul_(factors)
        launch(table.build(rows, device), uploaded)
    return left


def sums_of_squares(
    tensors: Sequence[Tensor | None], device: torch.device, ceilings: Tensor | None = None
) -> tuple[Tensor, list[int]]:
    """Each tensor's sum in fp64, and the positions of those that no kernel could take. Their sums are zero.

    A tensor's ceiling is a power of two above its sum. Each square is then rounded to fp64's spacing at that
    height, by adding the ceiling and taking it away again. No addition of such terms rounds, so their order
    does not matter.
    """
    sums = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    ceilings = torch.zeros_like(sums) if ceilings is None else ceilings
    alike: defaultdict[torch.dtype, list[list[int]]] = defaultdict(list)
    left = []
    for position, tensor in enumerate(tensors):
        if tensor is None or not (count := tensor.numel()):
            continue
        if tensor.dtype in (torch.float32, torch.bfloat16) and _is_plain(tensor, device):
            alike[tensor.dtype].append([count, position, 0, 0, 0, tensor.data_ptr()])
        else:
            left.append(position)
    for dtype, rows in alike.items():
        if torch_private.compile_is_disabled() or (launch := _norm_kernel(dtype, device)) is None:
            left += [position for _, position, *_ in rows]
        else:
            launch(table.build(rows, device), ceilings, sums)
    return sums, left


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    return type(tensor) in _PLAIN and tensor.is_contiguous() and tensor.device == device


def _builder(device: torch.device) -> ModuleType:
    return native if device.type == "cpu" else gpu


@functools.cache
def _update_kernel(
    kernel: Callable[..., None], scalars: type, unbiased: bool, dtypes: Dtypes, device: torch.device
) -> Launch | None:
    try:
        launch = _builder(device).update_kernel(trace_update(kernel, scalars, unbiased, dtypes))
        _try_out(launch, kernel, scalars, unbiased, dtypes, device)
    except Exception as error:  # compilers fail in many ways, and no tensor of the user's has been touched
        cause = str(error).strip().partition("\n")[0]
        warn(
            f"The update kernel cannot be built here ({cause}), so updates run eagerly: the same rule, many "
            f"times slower. It needs {_builder(device).NEEDS}."
        )
        return None
    return launch


@functools.cache
def _norm_kernel(dtype: torch.dtype, device: torch.device) -> Callable[..., None] | None:
    try:
        launch = _builder(device).norm_kernel(dtype)
        ones = torch.ones(table.TILE + 3, dtype=dtype, device=device)
        sums = torch.zeros(1, dtype=torch.float64, device=device)
        launch(table.build([[len(ones), 0, 0, 0, 0, ones.data_ptr()]], device), sums.clone(), sums)
    except Exception:  # torch's own operations give the same norm, and are nearly as fast
        return None
    return launch if sums.item() == len(ones) else None


def _try_out(
    launch: Launch,
    kernel: Callable[..., None],
    scalars: Any,
    unbiased: bool,
    dtypes: Dtypes,
    device: torch.device,
) -> None:
    """Raise unless a newly built kernel gives the eager code's bits here. It costs a process one wait."""
    sample = torch.linspace(0.01, 100, table.TILE + 3, dtype=torch.float32, device="cpu")
    numbers = scalars(*(0.9 / (i + 1) for i in range(len(scalars._fields))))
    expected = [None if dtype is None else sample.roll(1000 * i).to(dtype) for i, dtype in enumerate(dtypes)]
    got = [t if t is None else t.to(device, copy=True) for t in expected]
    key = noise.key(0, 1, "", 0)
    launch_update(launch, [Job(numbers, key, got)], device)
    update_eagerly(kernel, unbiased, Job(numbers, key, expected))
    if not all(a is None or b is None or torch.equal(a.cpu(), b) for a, b in zip(got, expected, strict=True)):
        raise RuntimeError("its results differ from the eager code's")
