"""The check that the ranks of a context group have been given the same batch.

Slices of different batches would make one sequence of nonsense, or hang a trade. A sampler can part ways at any
step, so every forward is checked. That is one small all-gather and one read, before the first block.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precisionwrap.errors import PolicyError
from precisionwrap.internals.nested import tensors_in
from precisionwrap.ranks.meeting import Meetings
from precisionwrap.ranks.purposes import Ranks

_PRIME = 65_521


class SameBatch:
    """Making it is collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._meetings = Meetings(ranks.context)
        self._modes_seen: set[bool] = set()

    def require(self, arguments: Mapping[str, Any], training: bool) -> None:
        size, group = self._ranks.context.size, self._ranks.context
        if training not in self._modes_seen:
            mode = "training" if training else "evaluation"
            self._meetings.meet(
                f"the first forward in {mode} mode",
                f"With backend.context={size}, that many ranks share each sequence, so make the call on all.",
            )
            if training and torch.is_grad_enabled():  # all groups are here, so all can hear of one's fault
                group = self._ranks.all
        sums = group.stack(self._checksum(arguments, training)).flatten().tolist()
        self._modes_seen.add(training)

        offset = self._ranks.all.rank - group.rank
        for rank, checksum in enumerate(sums):
            if checksum != sums[leader := rank - rank % size]:
                raise PolicyError(
                    f"Ranks {offset + leader} and {offset + rank} were given different batches, but with "
                    f"backend.context={size} they share each sequence. Split the data by `index, count = "
                    "data_split(model)`, as in DistributedSampler(data, count, index), and seed any shuffling or "
                    "augmentation by `index`, not by the rank."
                )

    def _checksum(self, arguments: Mapping[str, Any], training: bool) -> Tensor:
        tensors = tensors_in([arguments[name] for name in sorted(arguments)])
        form = repr([training, *(tuple(tensor.shape) for tensor in tensors)])
        total = torch.full((1,), zlib.crc32(form.encode()), device=self._ranks.all.device)
        # Token ids say which batch it is. Floats beside them may differ by rounding, or by a prompt's dropout.
        has_ids = any(arguments.get(name) is not None for name in ("input_ids", "labels"))
        for tensor in tensors:
            if tensor.is_floating_point():
                if has_ids:
                    continue
                tensor = tensor.detach().float().sum(-1).contiguous().view(torch.int32)
            values = tensor.flatten().to(total.device, torch.int64)
            total += (values * (torch.arange(len(values), device=total.device) % _PRIME + 1)).sum()
        return total
