"""Tracing and reading ranges, against the same operations on real tensors."""

import dataclasses
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from precisionwrap.shards.arrangement import Arrangement
from precisionwrap.shards.tracing import NeedsValues, Tracer

STEPS = {
    "transpose": lambda x, other, dim: x.transpose(0, dim),
    "copy": lambda x, other, dim: x.contiguous(),
    "chunk": lambda x, other, dim: x.chunk(2, dim)[-1],
    "stride": lambda x, other, dim: x[..., ::2],
    "reshape": lambda x, other, dim: x.reshape(-1, x.shape[dim]),
    "join": lambda x, other, dim: torch.cat([x, other.narrow(dim, 0, 1), other], dim),
    "stack": lambda x, other, dim: torch.stack([other, x], dim),
}


def rearranged(first, second, steps):
    for name, dim in steps:
        dim = max(-first.ndim, min(dim, first.ndim - 1))
        first, second = STEPS[name](first, second, dim), STEPS[name](second, first, dim)
    return first


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(-2, 2)), max_size=5),
    st.data(),
)
def test_any_range_of_any_rearrangement(shape, steps, data):
    count = torch.Size(shape).numel()
    sources = {"a": torch.arange(count), "b": torch.arange(count) + 1000}
    expected = rearranged(*(values.view(shape) for values in sources.values()), steps)
    tracer = Tracer()
    stand_ins = [tracer.stand_in(name, shape, torch.int64) for name in sources]
    with tracer:
        result = rearranged(*stand_ins, steps)
    arrangement = Arrangement.from_plain(
        json.loads(json.dumps(dataclasses.asdict(tracer.arrangement(result))))
    )

    start = data.draw(st.integers(0, expected.numel() - 1))
    stop = data.draw(st.integers(start + 1, expected.numel()))
    values = arrangement.read(start, stop, lambda name, begin, end: sources[name][begin:end])
    assert arrangement.shape == expected.shape and torch.equal(values, expected.flatten()[start:stop])


@pytest.mark.parametrize("change", [lambda x: x + 1, lambda x: x[0].neg_(), lambda x: x.view(torch.int32)])
def test_arithmetic_is_not_taken_for_a_rearrangement(change):
    tracer = Tracer()
    stand_in = tracer.stand_in("a", (2, 2), torch.float32)
    with pytest.raises(NeedsValues, match="of a are"), tracer:
        change(stand_in)
