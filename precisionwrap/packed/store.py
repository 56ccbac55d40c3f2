"""The codes and scales that one rank holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.errors import PolicyError
from precisionwrap.internals import versions
from precisionwrap.packed.choice import scale_dtype
from precisionwrap.packed.formats import FORMATS, RUN
from precisionwrap.packed.widen import widen
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.ranks.group import Group
from precisionwrap.shards.values import Read

# Runs that are read and packed at a time, which bounds the temporaries.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 12, 1 << 16


class Runs(NamedTuple):
    """Neighbouring runs of one weight."""

    first: int  # counted from the weight's start
    codes: Tensor  # a row of bytes for each
    scales: Tensor

    @property
    def start(self) -> int:
        return self.first * RUN

    @property
    def stop(self) -> int:
        return (self.first + len(self.scales)) * RUN


class Gather(NamedTuple):
    """All of a store's runs. They are on their way until `wait` has returned."""

    codes: Tensor
    scales: Tensor
    works: list[Any]

    def wait(self) -> None:
        """On an accelerator it is the current stream that waits, and not the host."""
        for work in self.works:
            work.wait()


class Store:
    """Weights of one unit and one dtype, as one sequence of runs. Each of the `sharers` holds an equal range of it."""

    def __init__(self, tensors: list[TensorPlan], sharers: Group) -> None:
        self.format, self.sharers = FORMATS[str(tensors[0].packed)], sharers
        self._stored_in = tensors[0].storage
        self.first_run: dict[TensorPlan, int] = {}
        self.runs = 0
        for tensor in tensors:
            self.first_run[tensor] = self.runs
            self.runs += tensor.numel // RUN
        share = -(-self.runs // sharers.size)
        self._own_first = share * sharers.rank
        self._codes = torch.zeros(share, self.format.code_bytes, dtype=torch.uint8, device=sharers.device)
        self._scales = torch.zeros(share, dtype=scale_dtype(tensors[0]), device=sharers.device)

    # This rank's part of a weight

    def own(self, tensor: TensorPlan, first: int = 0, last: int | None = None) -> Runs:
        """Those of the weight's runs `first:last` that this rank holds. They share the store's memory."""
        offset = self.first_run[tensor] - self._own_first
        first = max(first, -offset)
        last = min(tensor.numel // RUN if last is None else last, len(self._scales) - offset)
        rows = slice(first + offset, last + offset) if first < last else slice(0)
        return Runs(first, self._codes[rows], self._scales[rows])

    def own_chunks(self, tensor: TensorPlan) -> Iterator[Runs]:
        size = _CPU_CHUNK if self._codes.is_cpu else _ACCELERATOR_CHUNK
        size = min(size, self.runs // 8 + 1)  # so that the temporaries of a small unit are small too
        own = self.own(tensor)
        for first in range(own.first, own.first + len(own.scales), size):
            yield self.own(tensor, first, min(first + size, tensor.numel // RUN))

    def fill(self, tensor: TensorPlan, read: Read) -> None:
        """Read and pack this rank's part."""
        for part in self.own_chunks(tensor):
            try:
                codes, scales = self._pack(read(part.start, part.stop))
            except PolicyError as error:
                raise PolicyError(f"{tensor.name}: {error}") from None
            part.codes.copy_(codes)
            part.scales.copy_(scales)

    def matches(self, tensor: TensorPlan, values: Tensor) -> bool:
        """Whether this rank's part of the whole `values` is what it holds, or would be packed to that."""
        flat = values.detach().reshape(-1)
        for part in self.own_chunks(tensor):
            given = flat[part.start : part.stop].to(self._codes.device)
            if torch.equal(given, self.dequantised(part).to(given.dtype)):
                continue
            if not given.to(self._scales.dtype).isfinite().all():
                return False
            codes, scales = self._pack(given)
            if not (torch.equal(codes, part.codes) and torch.equal(scales, part.scales)):
                return False
        return True

    def dequantised(self, runs: Runs) -> Tensor:
        """Their flat values, in the dtype that the policy would store them in if they were not packed."""
        values = torch.empty(runs.stop - runs.start, dtype=self._stored_in, device=self._codes.device)
        widen(self.format, runs.codes.view(-1), runs.scales, values)
        return values

    def _pack(self, values: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = self.format.pack(values.to(self._scales.device, self._scales.dtype))
        return codes.view(-1, self.format.code_bytes), scales

    # All ranks' parts. These are collective among the sharers.

    def read(self, tensor: TensorPlan, start: int, stop: int) -> Tensor:
        """The dequantised elements `start:stop` of the flattened weight."""
        first, last = start // RUN, -(-stop // RUN)
        runs = own = self.own(tensor, first, last)
        if self.sharers.size > 1:
            count = last - first
            runs = Runs(
                first, own.codes.new_zeros(count, self.format.code_bytes), own.scales.new_zeros(count)
            )
            for whole, part in ((runs.codes, own.codes), (runs.scales, own.scales)):
                whole[own.first - first :][: len(part)] = part
                # Each byte has one owner, so their sum is exact.
                dist.all_reduce(whole.view(torch.uint8), group=self.sharers.group)
        return self.dequantised(runs)[start - first * RUN : stop - first * RUN]

    def gather(self) -> Gather:
        """Start to gather all the runs, and do not wait."""
        if self.sharers.size == 1:
            return Gather(self._codes.view(-1), self._scales, [])
        # Codes and scales travel apart, so that each arrives as one array, which one kernel can widen.
        wholes, works = [], []
        for part in (self._codes.view(-1), self._scales):
            whole = part.new_empty(self.sharers.size * len(part))
            as_bytes = whole.view(torch.uint8), part.view(torch.uint8)
            works.append(versions.all_gather(*as_bytes, self.sharers.group, async_op=True))
            wholes.append(whole)
        codes, scales = wholes
        return Gather(codes[: self.runs * self.format.code_bytes], scales[: self.runs], works)

    def widen_into(self, out: Tensor, gather: Gather) -> None:
        gather.wait()
        if self._stored_in in (out.dtype, torch.float32):
            widen(self.format, gather.codes, gather.scales, out)
        else:  # an unpacked weight would be rounded to its storage first
            out.copy_(self.dequantised(Runs(0, gather.codes, gather.scales)))
