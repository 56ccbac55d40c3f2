"""The formats of `frozen_dtype`, as eager code. It is the specification of their kernels.

Weights are packed in *runs* of 64 neighbours. A run's *scale* is the largest size in it. That is one of the file's own
values, so the file's dtype holds it exactly. Each weight becomes a *code*, which names a *level* from -1 to 1. Its
dequantised value is its level times its scale, multiplied in fp32 and rounded to the file's dtype.

No run depends on another, so a tensor can be cut between any two of them, and its parts packed on different ranks.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from precisionwrap.errors import PolicyError
from precisionwrap.ranks.devices import constant

RUN = 64
_CHUNK = 1 << 12  # runs. Each eager operation makes a temporary for this many: at most 1 MiB.


class Format(ABC):
    """A way to store a run of weights as `code_bytes` bytes and a scale."""

    name: str
    code_bytes: int  # for each run
    levels: tuple[float, ...] | float  # each code's level, or the step between them

    def pack(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Flat uint8 codes for whole runs of flat values, and a scale for each run in the values' dtype."""
        runs = values.detach().reshape(-1, RUN)
        codes = torch.empty(len(runs), self.code_bytes, dtype=torch.uint8, device=runs.device)
        scales = torch.empty(len(runs), dtype=runs.dtype, device=runs.device)
        for start in range(0, len(runs), _CHUNK):
            part = slice(start, start + _CHUNK)
            wide = runs[part].float()
            largest = wide.abs().amax(dim=1, keepdim=True)
            codes[part] = self._encode(wide, largest)
            scales[part] = largest.view(-1)
        if not scales.isfinite().all():
            raise PolicyError(
                f'frozen_dtype="{self.name}" cannot pack a weight that holds NaN or infinity. Its file may be '
                "damaged, or it overflowed in a cast to fp16. Load finite weights."
            )
        return codes.view(-1), scales

    def unpack(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The flat dequantised values, cast to `dtype`."""
        out = torch.empty(len(scales) * RUN, dtype=dtype, device=codes.device)
        self.unpack_into(codes, scales, out)
        return out

    def unpack_into(self, codes: Tensor, scales: Tensor, out: Tensor) -> None:
        """As `unpack`, into a contiguous tensor. Autograd does not see the write."""
        codes, runs = codes.view(-1, self.code_bytes), out.data.view(-1, RUN)
        for start in range(0, len(runs), _CHUNK):
            part = slice(start, start + _CHUNK)
            values = self._decode(codes[part]).mul_(scales[part, None].float())
            runs[part] = values.to(scales.dtype)

    @abstractmethod
    def _encode(self, runs: Tensor, scales: Tensor) -> Tensor:
        """A row of bytes for each row of fp32 values. `scales` is an fp32 column."""

    @abstractmethod
    def _decode(self, codes: Tensor) -> Tensor:
        """A new row of fp32 levels for each row of bytes."""


class Nf4(Format):
    """QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), with the codes and values that bitsandbytes gives.

    The levels are quantiles of a normal distribution. A byte holds two codes, the first in its high bits.
    """

    name = "nf4"
    code_bytes = RUN // 2
    levels: tuple[float, ...] = (
        -1.0,
        -0.6961928009986877,
        -0.5250730514526367,
        -0.39491748809814453,
        -0.28444138169288635,
        -0.18477343022823334,
        -0.09105003625154495,
        0.0,
        0.07958029955625534,
        0.16093020141124725,
        0.24611230194568634,
        0.33791524171829224,
        0.44070982933044434,
        0.5626170039176941,
        0.7229568362236023,
        1.0,
    )

    def _encode(self, runs: Tensor, scales: Tensor) -> Tensor:
        levels = constant(self.levels, torch.float32, runs.device)
        # As in bitsandbytes: a product with the reciprocal, which rounds differently from a quotient; a floor
        # that keeps the reciprocal finite; and a tie goes to the lower level.
        scaled = runs * scales.clamp(min=1e-38).reciprocal()
        codes = _count_below(scaled, (levels[:-1] + levels[1:]) / 2)
        return (codes[:, 0::2] << 4) | codes[:, 1::2]

    def _decode(self, codes: Tensor) -> Tensor:
        levels = constant(self.levels, torch.float32, codes.device)
        halves = torch.stack([codes >> 4, codes & 15], dim=2)
        return levels.index_select(0, halves.view(-1).int()).view(-1, RUN)


class Int8(Format):
    """Signed bytes from -127 to 127, so that neighbouring values are a 127th of the run's largest size apart.

    That quotient is not what is stored. In bf16 it would be rounded, and move every weight of its run.
    """

    name = "int8"
    code_bytes = RUN
    levels: float = 1 / 127  # In fp32, 127 times this is exactly 1.

    def _encode(self, runs: Tensor, scales: Tensor) -> Tensor:
        scaled = runs / scales.where(scales > 0, 1)
        return scaled.mul_(127).round_().to(torch.int8).view(torch.uint8)

    def _decode(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float().mul_(self.levels)


def _count_below(values: Tensor, bounds: Tensor) -> Tensor:
    """How many of the sorted bounds lie below each value, in uint8."""
    if not values.is_cpu:
        return torch.bucketize(values, bounds, out_int32=True).to(torch.uint8)
    # A CPU mispredicts the branches of that search, and is several times as fast comparing with every bound.
    counts, is_above = torch.zeros_like(values), torch.empty_like(values)
    for bound in bounds:
        counts += torch.gt(values, bound, out=is_above)
    return counts.to(torch.uint8)


FORMATS: dict[str, Format] = {"nf4": Nf4(), "int8": Int8()}
