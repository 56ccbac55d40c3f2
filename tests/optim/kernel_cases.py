"""Tables of awkward tensors, and the eager code's results on them, for the C and Triton kernels alike."""

import itertools

import torch

from precisionwrap.codegen import fusion, table
from precisionwrap.codegen.trace import trace_function, trace_update
from precisionwrap.numerics import averaging, gates, kernels, noise

DTYPES = {"b": torch.bfloat16, "h": torch.float16, "f": torch.float32, "i": torch.int8, "-": None}
# The kernel, whether it rounds without bias, and the dtypes of weight, hidden bits, gradient and moments.
MIXES = {
    "bf16_sr": (kernels.adam, True, "b-bbb"),
    "bf16_master24": (kernels.adam, True, "bibbb"),
    "bf16_8bit": (kernels.adam, True, "b-bii"),
    "kept": (kernels.adam, True, "f-fff"),
    "amsgrad": (kernels.adam, True, "b-bbbb"),
    "nearest": (kernels.adam, False, "b-bff"),
    "fp16": (kernels.adam, False, "h-hff"),
    "sgd": (kernels.sgd, True, "bib"),
    "momentum": (kernels.sgd, True, "b-bb"),
    # For these, the dtypes of the target, the source and their hidden bits.
    "average": (averaging.move, True, "f-bi"),
    "bf16_average": (averaging.move, True, "b-f-"),
    "applied": (averaging.move, True, "bif-"),
    "fp16_applied": (averaging.move, True, "h-f-"),
}
# Elements, and how many lie before the first in its allocation.
SHAPES = [(0, 0), (1, 0), (77, 3), (2048, 0), (0, 1), (2500, 1), (table.TILE + 2100, 0), (5, 0)]
EDGES = [0.0, -0.0, 1e-40, -1e-38, 1e-20, 1e19, 3.38e38, -3.38e38]
GUARD = 40  # elements after the last, which must stay as they are


def trace_of(mix):
    kernel, unbiased, letters = MIXES[mix]
    return trace_update(kernel, type(scalars_of(kernel, 1)), unbiased, tuple(DTYPES[c] for c in letters))


def scalars_of(kernel, row):
    if kernel is averaging.move:
        return averaging.Scalars(1.0 if row == 4 else 1e-3 * row)
    if kernel is kernels.sgd:
        return kernels.SgdScalars(0.7, 0.01 * (row % 2), 1e-3 * row, 0.9, 0.8, 1.0, 0.9)
    return kernels.AdamScalars(
        0.7, 4.0, 0.5, 0.01 * (row % 2), 1e-5, 1e-3 * row, 0.1, 0.999, 0.001, 3.0, 1e-8, 8.0, 9.0, 1 / 9, 0.3
    )


def filled(dtype, count, signed=True, edges=()):
    if dtype == torch.int8:
        return torch.randint(-128, 128, (count,), dtype=dtype).where(torch.rand(count) < 0.9, -128)
    values = torch.randn(count) * 10 ** torch.empty(count).uniform_(-12, 3)
    for place, edge in enumerate(edges):
        values[place + 4 :: 50] = edge
    return (values if signed else values.abs()).to(dtype)


def assert_updates_as_eager(builder, mix, device, shapes=SHAPES, gated=False):
    kernel, unbiased, letters = MIXES[mix]
    torch.manual_seed(0)
    jobs, pairs = [], []
    numbers = range(len(shapes) + 1)
    gate_rows = (
        torch.tensor([[0.3 * row if row % 3 else torch.nan, 2.0**row] for row in numbers]) if gated else None
    )
    for row, (count, before) in enumerate(shapes, 1):
        expected = [
            DTYPES[c] and filled(DTYPES[c], before + count + GUARD, i < 4, EDGES if i < 3 else ())
            for i, c in enumerate(letters)
        ]
        got = [t if t is None else t.to(device, copy=True) for t in expected]
        mine, theirs = (
            [t if t is None else t[before : before + count] for t in ts] for ts in (got, expected)
        )
        job = fusion.Job(
            scalars_of(kernel, row), noise.key(0, row, "w", noise.BLOCK - count - row), mine, row
        )
        fusion.update_eagerly(kernel, unbiased, job._replace(tensors=theirs), gate_rows)
        if gated:
            assert torch.equal(mine[0].cpu(), theirs[0]) == (not row % 3) or count < 100
        jobs.append(job)
        pairs += [(a, b) for a, b in zip(got, expected, strict=True) if a is not None]
    assert not fusion.launch_update(
        builder.update_kernel(trace_of(mix)), jobs, device, gate_rows.to(device) if gated else None
    )
    for got, expected in pairs:
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[got.itemsize]
        same = (got.cpu().view(bits) == expected.view(bits)) | (got.cpu().isnan() & expected.isnan())
        assert same.all(), f"{mix}: {(~same).sum()} of {len(same)} {got.dtype} elements differ"


def gate_cases():
    """Each function of `numerics.gates`, with every mix of some awkward arguments."""
    norms = [0.0, 1e-45, 1e-20, 0.25, 0.5 - 1e-12, 1.0, 3.7, 1e38, 1e60, torch.inf, torch.nan]
    means = [0.0, 1e-40, -1e-30, -1.0, -0.3, 0.3, 1.0, 3e38, -3e38]
    wide, narrow = torch.float64, torch.float32
    for_bound = [(norms, wide), (means, narrow), ([1.1, 2.0], wide), ([0.0, 1.0], narrow)]
    for_sizes = [(norms, wide), ([abs(m) for m in means], narrow), ([0.0, 0.999], wide), ([0.0, 0.01], wide)]
    cases = {gates.skip: for_bound[:1], gates.bound: for_bound, gates.bound_or_skip: for_bound}
    for function, arguments in (cases | {gates.advance_sizes: for_sizes}).items():
        columns = zip(*itertools.product(*(values for values, _ in arguments)), strict=True)
        yield (
            function,
            [torch.tensor(c, dtype=dtype) for c, (_, dtype) in zip(columns, arguments, strict=True)],
        )


def trace_of_function(function, vectors):
    return trace_function(function, tuple(vector.dtype for vector in vectors))


def assert_gates_as_eager(builder, device):
    for function, vectors in gate_cases():
        expected, launch = function(*vectors), builder.update_kernel(trace_of_function(function, vectors))
        got = fusion.launch_function(launch, [t.dtype for t in expected], [t.to(device) for t in vectors])
        torch.testing.assert_close([t.cpu() for t in got], list(expected), rtol=0, atol=0, equal_nan=True)


def assert_sums_as_eager(builder, dtype, device, shapes=SHAPES):
    torch.manual_seed(0)
    tensors = [
        (filled(dtype, before + count + GUARD) * size).to(device)[before : before + count]
        for (count, before), size in itertools.product(shapes, (1e-25, 1e30))
        if count
    ]
    tensors[2][-1], tensors[3][0] = torch.inf, torch.nan
    rows = [[len(t), slot, 0, 0, 0, t.data_ptr()] for slot, t in enumerate(tensors, 1)]
    sums = torch.zeros(len(rows) + 1, dtype=torch.float64, device=device)
    builder.norm_kernel(dtype)(table.build(rows, device), sums.clone(), sums)
    expected = torch.stack([sums.new_zeros(()), *(t.double().square().sum() for t in tensors)])
    torch.testing.assert_close(sums, expected, rtol=1e-13, atol=0, equal_nan=True)

    # Under a ceiling the sum is exact, so it is the same backwards.
    ceilings, exact = sums.log2().ceil().exp2(), torch.zeros_like(sums)
    builder.norm_kernel(dtype)(table.build(rows, device), ceilings, exact)
    terms = [(t.double().square().flip(0) + c) - c for t, c in zip(tensors, ceilings[1:], strict=True)]
    torch.testing.assert_close(
        exact[1:], torch.stack([t.sum() for t in terms]), rtol=0, atol=0, equal_nan=True
    )
    return sums
