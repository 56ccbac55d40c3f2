"""Properties of the noise and of the narrow formats."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from precisionwrap.numerics import noise, rounding
from precisionwrap.optim.state.int8_moments import steady_span
from tests.helpers import DEVICE

BF16 = torch.finfo(torch.bfloat16)
EVERY_NOISE = torch.arange(1 << 16, dtype=torch.int32, device=DEVICE)
EVERY_BF16 = EVERY_NOISE.to(torch.int16).view(torch.bfloat16)
in_range = st.floats(-BF16.max, BF16.max, width=32)


def filled(value):
    return torch.full((1 << 16,), value, device=DEVICE)


def draw(seed=0, step=1, name="w", start=0, count=1 << 18):
    return noise.draw(
        torch.tensor(noise.key(seed, step, name, start), dtype=torch.int32, device=DEVICE), count
    )


def correlation(a, b):
    return torch.corrcoef(torch.stack([a, b]).double())[0, 1].abs().item()


@given(in_range)
def test_bf16_rounding_is_exactly_unbiased_between_neighbours(x):
    rounded = rounding.to_bf16(filled(x), EVERY_NOISE)
    assert torch.equal(rounded, rounded.bfloat16().float()) and len(rounded.unique()) <= 2
    assert rounded.double().mean().item() == x


@given(in_range.filter(lambda x: abs(x) >= BF16.tiny))
def test_master24_is_exactly_unbiased_and_shows_the_nearest_bf16(x):
    visible, hidden = rounding.to_master24(filled(x), EVERY_NOISE)
    exact = rounding.from_master24(visible.bfloat16(), hidden.to(torch.int8)).double()
    assert exact.mean().item() == x and (exact - x).abs().max() <= abs(x) * 2**-15
    assert ((visible - exact).abs() <= (exact.float().bfloat16() - exact).abs()).all()


@pytest.mark.parametrize("amount", [0, 0x8000, 0xFFFF])
def test_every_finite_bf16_survives(amount):
    values = EVERY_BF16[EVERY_BF16.isfinite()].float()  # zeros, subnormals and the largest among them
    amounts = torch.full_like(values, amount, dtype=torch.int32)
    visible, hidden = rounding.to_master24(values, amounts)
    for result in (rounding.to_bf16(values, amounts), visible):
        assert torch.equal(result.view(torch.int32), values.view(torch.int32))
    assert not hidden.any()
    assert rounding.to_bf16(filled(torch.finfo(torch.float32).max), EVERY_NOISE).eq(BF16.max).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("amount", [0, 0x8000, 0xFFFF])
def test_dither_stays_inside_every_cell(dtype, amount):
    values = EVERY_BF16.view(dtype)[~EVERY_BF16.view(dtype).isnan()]
    amounts = torch.full_like(values, amount, dtype=torch.int32)
    dithered = rounding.dither(values.float(), dtype, dtype, amounts)
    assert torch.equal(dithered.to(dtype), values) and not dithered[values == 0].any()
    if dtype == torch.bfloat16:
        assert torch.equal(rounding.split_master24(dithered, amounts)[0], values)
    else:  # under bf16 compute, a value stays in both of its cells
        dithered = rounding.dither(values.float(), dtype, torch.bfloat16, amounts)
        assert torch.equal(dithered.to(dtype), values) and torch.equal(dithered.bfloat16(), values.bfloat16())


@given(st.floats(1e-8, 100), st.floats(-6, 6))
def test_8_bit_moments_are_unbiased(root, ratio):
    span = torch.tensor(steady_span(0.9, 0.999), device=DEVICE)
    shuffled = (EVERY_NOISE * 40503) & 0xFFFF
    codes = rounding.to_int8_moments(filled(root * ratio), filled(root**2), span, shuffled, EVERY_NOISE)
    assert all(code.min() >= -128 and code.max() <= 127 for code in codes)
    m, v = rounding.from_int8_moments(*(code.to(torch.int8) for code in codes), span)
    assert v.double().mean().item() / root**2 == pytest.approx(1, abs=1e-4)
    assert m.double().mean().item() / root == pytest.approx(ratio, abs=1e-3)


def test_8_bit_moments_keep_zero_and_saturate():
    span = torch.tensor(9.0, device=DEVICE)
    for value, expected in [(0.0, 0), (torch.inf, 240**2)]:
        codes = rounding.to_int8_moments(filled(0.0), filled(value), span, EVERY_NOISE, EVERY_NOISE)
        m, v = rounding.from_int8_moments(*(code.to(torch.int8) for code in codes), span)
        assert not m.any() and v.eq(expected).all()


@given(st.integers(0, 2**40), st.integers(1, 10**7), st.integers(0, 2**33))
def test_noise_is_uniform_and_uncorrelated(seed, step, start):
    start, count = start >> 16 << 16, 1 << 16
    streams = draw(seed, step, "w", start, count)
    others = [
        draw(*key, count)
        for key in [
            (seed + 1, step, "w", start),
            (seed, step + 1, "w", start),
            (seed, step, "v", start),
            (seed, step, "w", start + 2**30),
        ]
    ]
    bound = 5 / count**0.5
    for index, stream in enumerate(streams):
        assert (torch.bincount(stream >> 12, minlength=16) * 16 / count - 1).abs().max() < 4 * bound
        unrelated = (
            [stream.roll(lag) for lag in (1, 2, 64, 4096)] + [streams[index - 1]] + [o[index] for o in others]
        )
        assert max(correlation(stream, other) for other in unrelated) < bound


@given(st.integers(0, 999), st.integers(0, 999))
def test_noise_does_not_depend_on_where_a_shard_starts(start, count):
    assert torch.equal(draw(start=start, count=count)[0], draw(count=2000)[0][start : start + count])
