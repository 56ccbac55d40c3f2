"""Stepping an elementwise optimizer on stand-ins, a bounded chunk of this rank's shards at a time."""

import math
from collections.abc import Iterator

import torch

from precisionwrap.numerics import noise
from precisionwrap.optim.step.stand_ins import Span, StandIns
from precisionwrap.optim.step.stepper import Batch, Stepper
from precisionwrap.shards.shard import Shard

# Elements at a time. A CPU is fastest within its cache, and an accelerator with few, long operations.
CPU_CHUNK, ACCELERATOR_CHUNK = 1 << 18, 1 << 23


def chunk_size(device: torch.device) -> int:
    return CPU_CHUNK if device.type == "cpu" else ACCELERATOR_CHUNK


class ChunkedStepper(Stepper):
    """For an elementwise optimizer that has no kernel. Its fp32 copies never exceed one chunk."""

    def _update(self, batch: Batch, count: int) -> None:
        stand_ins, limit = StandIns(self, batch, count), chunk_size(self.device)
        chunk: list[Span] = []
        size = 0
        for shard in batch.factors:
            for span in self._spans(stand_ins, shard, limit):
                if size + math.prod(span.shape) > limit:
                    _step_chunk(stand_ins, chunk)
                    chunk, size = [], 0
                chunk.append(span)
                size += math.prod(span.shape)
        if chunk:
            _step_chunk(stand_ins, chunk)

    def _spans(self, stand_ins: StandIns, shard: Shard, limit: int) -> Iterator[Span]:
        """The shard, cut at the multiples of `limit` in the whole tensor."""
        if (grad := shard.grad) is None:
            return
        weight, hidden = shard.local, shard.hidden
        moments, rest = stand_ins.stored_state(shard)
        # A CPU's kernel may round differently in a loop's vector body and in its scalar tail. So a span takes the
        # place that it would have in a chunk of the whole tensor, and gives the same bits however that is sharded.
        keeps_place = weight.is_cpu or self.policy.reproducible
        for start, stop in noise.chunks(shard.start, shard.stop, limit):
            here = slice(start - shard.start, stop - shard.start)
            offset = start % limit if keeps_place else 0
            length = min(limit, shard.plan.numel - (start - offset)) if keeps_place else stop - start
            yield Span(
                shard,
                start,
                weight[here],
                None if hidden is None else hidden[here],
                grad[here],
                {key: moment[here] for key, moment in moments.items()},
                rest,
                shape=(length,),
                offset=offset,
            )


def _step_chunk(stand_ins: StandIns, chunk: list[Span]) -> None:
    known = [set(span.moments) for span in chunk]
    stand_ins.step(chunk)
    for span, old_keys in zip(chunk, known, strict=True):
        first = span.start - span.shard.start
        for key, moment in span.moments.items():
            if key not in old_keys:  # the others were updated where they are stored
                stand_ins.stored_moment(span.shard, key, moment.dtype)[first : first + len(moment)] = moment
        stand_ins.store_rest(span)
