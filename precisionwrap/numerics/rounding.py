"""Narrow formats, and unbiased rounding into them. `noise` is always int32, uniform over 16 bits."""

import torch
from torch import Tensor

_BF16_MAX = torch.finfo(torch.bfloat16).max
_FP16 = torch.finfo(torch.float16)

# sqrt(v) is stored as the exponent and top three mantissa bits of `sqrt(v) + _ROOT_OFFSET`: eight codes an
# octave up to 240, and evenly spaced codes down to an exact zero.
_ROOT_OFFSET = 2.0**-24
_ROOT_BIAS = (127 - 24) << 3
_ONE_CODE = 1 << 20
_ROOT_STEP = _ROOT_OFFSET / 8
_RATIO_CODES = 127


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded, as a kernel's is. torch's own may be off in the last bit on a CPU."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


def _uniform(noise: Tensor) -> Tensor:
    return _float((noise << 7) | 0x3F800040) - 1


def to_bf16(x: Tensor, noise: Tensor) -> Tensor:
    """One of the two bf16 neighbours of `x`, the nearer the likelier. The result is still fp32."""
    return _float((_bits(x.clamp(-_BF16_MAX, _BF16_MAX)) + noise) & -0x10000)


def to_fp16(x: Tensor, noise: Tensor) -> Tensor:
    """As `to_bf16`. Subnormals are evenly spaced, so they are rounded in the lowest normal octave."""
    size = x.abs().clamp(max=_FP16.max)
    subnormal = size < _FP16.tiny
    lifted = torch.where(subnormal, size + _FP16.tiny, size)
    rounded = _float((_bits(lifted) + (noise >> 3)) & -0x2000)
    size = torch.where(subnormal, rounded - _FP16.tiny, rounded)
    return torch.where(x < 0, -size, size)


def narrow(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """`x` in a 16-bit dtype, rounded stochastically. What overflows it becomes infinite, as in a plain cast."""
    nearest = x.to(dtype)
    rounded = (to_bf16 if dtype == torch.bfloat16 else to_fp16)(x.float(), noise).to(dtype)
    return rounded.where(nearest.isfinite() & (x != 0), nearest)


def to_master24(x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Round to 24 bits. Returns the nearest bf16 of that, and the signed byte that is left over."""
    bits = (_bits(x.clamp(-_BF16_MAX, _BF16_MAX)) + (noise >> 8)) & -0x100
    visible = (bits + 0x8000) & -0x10000
    return _float(visible), (bits - visible) >> 8


def split_master24(x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The visible weight that a plain cast would give, and the next 8 bits, which are rounded stochastically."""
    visible = x.bfloat16()
    return visible, ((_bits(x.float()) - _bits(visible.float()) + (noise >> 8)) >> 8).clamp(-128, 127)


def from_master24(visible: Tensor, hidden: Tensor) -> Tensor:
    wide = visible.float()
    # Below a weight that a user has zeroed, a leftover negative byte would read as NaN.
    return torch.where(wide == 0, wide, _float(_bits(wide) + (hidden.int() << 8)))


def widen(weight: Tensor, hidden: Tensor | None) -> Tensor:
    """A stored weight in fp32, with master24's hidden bits if it has them."""
    return weight.float() if hidden is None else from_master24(weight, hidden)


def dither(x: Tensor, cell: torch.dtype, seen_in: torch.dtype, noise: Tensor) -> Tensor:
    """Move each fp32 value anywhere strictly inside the range that rounds to it in the dtype `cell`.

    No value leaves its cell of `seen_in`, in which forward sees it. Zeros stay zero.
    """
    dropped = 16 if cell == torch.bfloat16 else 13
    half = 1 << (dropped - 1)
    offset = ((noise >> (16 - dropped)) - half).clamp(min=1 - half)
    moved = _float(_bits(x) + offset)
    if cell == torch.float16:  # its subnormals are evenly spaced
        moved = torch.where(x.abs() < _FP16.tiny, x + offset * (2.0**-24 / 2**dropped), moved)
    if cell != seen_in:  # an fp16 value may lie on the very edge of a bf16 cell
        moved = moved.where(moved.to(seen_in) == x.to(seen_in), 2 * x - moved)
    return moved.where((moved.to(seen_in) == x.to(seen_in)) & (x != 0) & x.isfinite(), x)


def to_int8_moments(
    m: Tensor, v: Tensor, bound: Tensor, m_noise: Tensor, v_noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Codes for Adam's moments, unbiased in both `m` and `v`. They need no block scales, so any sharding
    gives the same bits: `m` is stored relative to sqrt(v), whose ratio lies within `bound`."""
    # The two codes around sqrt(v), as the bits of the floats that they stand for.
    below = (_bits(sqrt(v) + _ROOT_OFFSET) & -_ONE_CODE).clamp(max=(_ROOT_BIAS + 254) * _ONE_CODE)
    above = below + _ONE_CODE
    low, high = _float(below) - _ROOT_OFFSET, _float(above) - _ROOT_OFFSET
    up = _uniform(v_noise) * (high * high - low * low) < v - low * low
    root = torch.where(up, high, low)

    # Code c stands for (c / 127)² of the bound, which spends the codes where the ratios are.
    target = (m.abs() / ((root + _ROOT_STEP) * bound)).clamp(max=1) * _RATIO_CODES**2
    code = sqrt(target).floor()
    code = torch.where(_uniform(m_noise) * (2 * code + 1) < target - code * code, code + 1, code)
    return torch.where(m < 0, -code, code), (torch.where(up, above, below) >> 20) - (_ROOT_BIAS + 128)


def from_int8_moments(m_code: Tensor, v_code: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
    root, code = _root(v_code.int() + 128), m_code.float()
    return code * code.abs() * (1 / _RATIO_CODES**2) * ((root + _ROOT_STEP) * bound), root * root


INT8_ZERO_V = -128  # the code of v = 0


def _root(code: Tensor) -> Tensor:
    return _float((code + _ROOT_BIAS) << 20) - _ROOT_OFFSET
