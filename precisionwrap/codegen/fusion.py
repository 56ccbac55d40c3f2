"""Running an update, or a norm, over many tensors in one launch; or eagerly, where no kernel can be built."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precisionwrap.codegen import gpu, native, table
from precisionwrap.codegen.trace import trace_function, trace_update
from precisionwrap.errors import PolicyError, RankWarning, warn
from precisionwrap.internals import torch_private
from precisionwrap.numerics import noise
from precisionwrap.ranks.devices import constant

_EAGER_CHUNK = 1 << 20  # eager operations each make a temporary of this many elements
_PLAIN = (Tensor, nn.Parameter)

Dtypes = tuple[torch.dtype | None, ...]
Launch = Callable[[table.Table, Tensor], None]


class Job(NamedTuple):
    """The update of one tensor, or of a part that lies within one block of noise."""

    scalars: Any  # the kernel's named tuple, of floats
    noise_key: tuple[int, ...]
    tensors: Sequence[Tensor | None]  # in the kernel's order, the weight first; of any shape
    gate_row: int = 0  # its row of the gates, if the update has any


def jobs_for(
    scalars: Any, tensors: Sequence[Any], start: int, *, seed: int, step: int, name: str, gate_row: int = 0
) -> list[Job]:
    """The jobs for `tensors`, which hold the elements of the tensor `name` from `start` on.

    There is nearly always one job. A GPU idles while this runs, so it then makes no tensor, not even a view.
    """
    count = tensors[0].numel()
    if 0 < count <= noise.BLOCK - start % noise.BLOCK:
        return [Job(scalars, noise.key(seed, step, name, start), tensors, gate_row)]
    jobs = []
    for begin, end in noise.chunks(start, start + count, noise.BLOCK):
        pieces = [t if t is None else t.data.view(-1)[begin - start : end - start] for t in tensors]
        jobs.append(Job(scalars, noise.key(seed, step, name, begin), pieces, gate_row))
    return jobs


def update(
    kernel: Callable[..., None],
    unbiased: bool,
    jobs: Sequence[Job],
    device: torch.device,
    gates: Tensor | None = None,
) -> None:
    """Apply one of `kernels` to each job, with one launch for each mix of dtypes.

    `gates` is an fp32 matrix on the device. A job's row multiplies the first of its scalars, one each. If the very
    first is NaN, the job changes nothing. So a gradient can be bounded or skipped with no host sync.
    """
    alike: defaultdict[Dtypes, list[Job]] = defaultdict(list)
    for job in jobs:
        alike[tuple([t if t is None else t.dtype for t in job.tensors])].append(job)
    for dtypes, some in alike.items():
        launch = None
        if not torch_private.compile_is_disabled():
            scalars: Any = type(some[0].scalars)
            launch = _update_kernel(kernel, scalars, unbiased, dtypes, device)
        for job in some if launch is None else launch_update(launch, some, device, gates):
            update_eagerly(kernel, unbiased, job, gates)


def update_eagerly(
    kernel: Callable[..., None], unbiased: bool, job: Job, gates: Tensor | None = None
) -> None:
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
    if gates is not None:
        scalars[: gates.shape[1]] *= gates[job.gate_row]
    offset, *hashes = job.noise_key
    for start, stop in noise.chunks(0, len(weight), _EAGER_CHUNK):
        drawn = noise.at(
            (offset + start, *hashes), torch.arange(stop - start, dtype=torch.int32, device=weight.device)
        )
        pieces = [t if t is None or len(weight) <= _EAGER_CHUNK else t[start:stop] for t in flat]
        before = [] if gates is None else [(t, t.clone()) for t in pieces if t is not None]
        kernel(type(job.scalars)(*scalars), drawn, unbiased, *pieces)
        for piece, old in before:
            torch.where(scalars[0].isnan(), old, piece, out=piece)


def launch_update(
    launch: Launch, jobs: Sequence[Job], device: torch.device, gates: Tensor | None = None
) -> list[Job]:
    """Launch the jobs, which share their dtypes. Returns those that a kernel cannot reach by address."""
    rows, left, gate_rows = [], [], []
    scalars = array("f")
    slots: dict[int, int] = {}  # by the id of a job's scalars, which jobs without gates may share
    for job in jobs:
        count = job.tensors[0].numel()  # type: ignore[union-attr]
        if (addresses := _addresses(job.tensors, count, device)) is None:
            left.append(job)
        elif count:
            if gates is not None or id(job.scalars) not in slots:
                slots[id(job.scalars)] = len(scalars)
                scalars.extend(job.scalars)
                gate_rows.append(job.gate_row)
            rows.append([count, slots[id(job.scalars)], *job.noise_key, *addresses])
    if rows:
        uploaded = table.on_device(scalars, torch.float32, device)
        if gates is not None:
            if gate_rows != list(range(gates.shape[0])):
                gates = gates.index_select(0, constant(tuple(gate_rows), torch.int64, device))
            # The first few of each job's scalars.
            uploaded.as_strided(gates.shape, (len(scalars) // len(rows), 1)).mul_(gates)
        launch(table.build(rows, device), uploaded)
    return left


def per_element(function: Callable[..., tuple[Tensor, ...]], *vectors: Tensor) -> tuple[Tensor, ...]:
    """`function(*vectors)` in one launch, for a function of many small elementwise operations."""
    count, device = vectors[0].numel(), vectors[0].device
    built = None
    if count and not torch_private.compile_is_disabled():
        built = _function_kernel(function, tuple([vector.dtype for vector in vectors]), device)
    results = None if built is None else launch_function(*built, vectors)
    return function(*vectors) if results is None else results


def launch_function(
    launch: Launch, dtypes: Sequence[torch.dtype], vectors: Sequence[Tensor]
) -> tuple[Tensor, ...] | None:
    """The results, which have these dtypes, or `None` if a kernel cannot reach the vectors by address."""
    count, device = vectors[0].numel(), vectors[0].device
    if (inputs := _addresses(vectors, count, device)) is None:
        return None
    results = tuple([torch.empty(count, dtype=dtype, device=device) for dtype in dtypes])
    row = [count, 0, 0, 0, 0, *inputs, *[result.data_ptr() for result in results]]
    launch(
        table.build([row], device), constant((1.0,), torch.float32, device)
    )  # every kernel has a first scalar
    return results


def sums_of_squares(
    tensors: Sequence[Tensor | None], device: torch.device, ceilings: Tensor | None = None
) -> tuple[Tensor, list[int]]:
    """Each tensor's sum in fp64, and the positions of those that no kernel could take. Their sums are zero.

    A tensor's ceiling is a power of two above its sum. Each square is then rounded to fp64's spacing at that
    height, by adding the ceiling and taking it away again. No addition of such terms rounds, so their order
    does not matter.
    """
    sums = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    ceilings = constant((0.0,) * len(tensors), torch.float64, device) if ceilings is None else ceilings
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


def _addresses(tensors: Sequence[Tensor | None], count: int, device: torch.device) -> list[int] | None:
    """Those of the tensors that are there, unless one is not a plain one of `count` elements."""
    addresses = []
    for tensor in tensors:
        if tensor is not None:
            if not _is_plain(tensor, device) or tensor.numel() != count:
                return None
            addresses.append(tensor.data_ptr())
    return addresses


def _builder(device: torch.device) -> ModuleType:
    return native if device.type == "cpu" else gpu


def warn_of_unbuilt(kernel: str, instead: str, error: Exception, device: torch.device) -> None:
    cause = str(error).strip().partition("\n")[0]
    warn(
        f"{kernel} cannot be built here ({cause}), so {instead}, many times slower. "
        f"It needs {_builder(device).NEEDS}.",
        RankWarning,
    )


@functools.cache
def _update_kernel(
    kernel: Callable[..., None], scalars: type, unbiased: bool, dtypes: Dtypes, device: torch.device
) -> Launch | None:
    try:
        launch = _builder(device).update_kernel(trace_update(kernel, scalars, unbiased, dtypes))
        _try_out(launch, kernel, scalars, unbiased, dtypes, device)
    except Exception as error:  # compilers fail in many ways, and no tensor of the user's has been touched
        warn_of_unbuilt("The update kernel", "updates run eagerly: the same rule", error, device)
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


@functools.cache
def _function_kernel(
    function: Callable[..., tuple[Tensor, ...]], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> tuple[Launch, list[torch.dtype]] | None:
    """The kernel and the dtypes of its results, once it has given the eager code's bits here."""
    sample = torch.linspace(0.01, 0.99, 99, dtype=torch.float32, device="cpu")
    vectors = [sample.roll(30 * i).to(dtype) for i, dtype in enumerate(dtypes)]
    vectors[0][:3] = torch.tensor([0, torch.inf, torch.nan], device="cpu")
    expected = function(*vectors)
    result_dtypes = [result.dtype for result in expected]
    try:
        launch = _builder(device).update_kernel(trace_function(function, dtypes))
        got = launch_function(launch, result_dtypes, [vector.to(device) for vector in vectors])
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
    except Exception:  # the eager code gives the same, in a few more launches
        return None
    return launch, result_dtypes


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
