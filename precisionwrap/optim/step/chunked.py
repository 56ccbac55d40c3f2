"""Stepping an elementwise optimizer on stand-ins, a bounded piece of this rank's shards at a time."""

import math
from collections.abc import Iterator

from precisionwrap.numerics import noise
from precisionwrap.optim.step import stand_ins
from precisionwrap.optim.step.stand_ins import Piece, Task
from precisionwrap.shards.shard import Shard

# Elements at a time. A CPU is fastest within its cache, and an accelerator with few, long operations.
CPU_CHUNK, ACCELERATOR_CHUNK = 1 << 18, 1 << 23


def step(task: Task) -> None:
    batch: list[Piece] = []
    size = 0
    for shard in task.factors:
        limit = ACCELERATOR_CHUNK if shard.param.device.type != "cpu" else CPU_CHUNK
        for piece in _pieces(task, shard, limit):
            if size + math.prod(piece.shape) > limit:
                _step_batch(task, batch)
                batch, size = [], 0
            batch.append(piece)
            size += math.prod(piece.shape)
    if batch:
        _step_batch(task, batch)


def _pieces(task: Task, shard: Shard, limit: int) -> Iterator[Piece]:
    """The shard, cut at the multiples of `limit` in the whole tensor."""
    if (grad := shard.grad) is None:
        return
    weight, hidden = shard.local, shard.hidden
    moments, rest = stand_ins.stored_moments(task, shard)
    # A CPU's kernel may round differently in a loop's vector body and in its scalar tail. So a piece takes the
    # place that it would have in a chunk of the whole tensor, and gives the same bits however that is sharded.
    keeps_place = weight.is_cpu or task.policy.reproducible
    for start, stop in noise.chunks(shard.start, shard.stop, limit):
        here = slice(start - shard.start, stop - shard.start)
        offset = start % limit if keeps_place else 0
        length = min(limit, shard.plan.numel - (start - offset)) if keeps_place else stop - start
        yield Piece(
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


def _step_batch(task: Task, batch: list[Piece]) -> None:
    known = [set(piece.moments) for piece in batch]
    stand_ins.step(task, batch)
    for piece, old_keys in zip(batch, known, strict=True):
        shard, first = piece.shard, piece.start - piece.shard.start
        for key, moment in piece.moments.items():
            if key not in old_keys:
                stand_ins.moment_of(task, shard, key, moment.dtype)[first : first + len(moment)] = moment
        stand_ins.keep_rest(task, piece)
