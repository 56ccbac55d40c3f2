"""Which rank writes a range that several hold, as all do on ddp."""

import heapq

from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


def shards_to_write(runtime: Runtime) -> set[Shard]:
    """Those whose weights, optimizer state and averages this rank saves. Collective.

    What the first replica owns is dealt out among all replicas, each tensor to the one that has least so far.
    """
    replicas, shards = runtime.ranks.replicas, runtime.shards()
    is_owned = replicas.from_rank_0([shard.owner for shard in shards])
    owned = [shard for shard, owns in zip(shards, is_owned, strict=True) if owns]
    owned.sort(key=lambda shard: -shard.plan.numel)
    mine = set()
    # Each kind on its own, since frozen weights have no optimizer state, and may be left out.
    for trainable in (True, False):
        loads = [(0, rank) for rank in range(replicas.size)]
        for shard in owned:
            if shard.plan.trainable == trainable:
                load, rank = loads[0]
                heapq.heapreplace(loads, (load + shard.plan.numel, rank))
                if rank == replicas.rank:
                    mine.add(shard)
    return mine
