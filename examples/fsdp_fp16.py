"""After pytorch/pytorch#91879: FSDP1 in float16 ends less accurate than apex O2 with DDP.

    torchrun --nproc-per-node 2 -m precisionwrap doctor --out outputs/fsdp_fp16 examples/fsdp_fp16.py

The report's cause was never confirmed. Every suspect is planted here.
"""

import torch
import torch.distributed as dist
from parts import contrastive_loss, encoder, join_ranks, view_batches
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

device = join_ranks()
model = FullyShardedDataParallel(
    encoder(),
    sharding_strategy=ShardingStrategy.SHARD_GRAD_OP,
    # Suspects: 16-bit reduction, 16-bit buffers, and a norm layer that FSDP does not recognise.
    mixed_precision=MixedPrecision(torch.float16, reduce_dtype=torch.float16, buffer_dtype=torch.float16),
    device_id=device,
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = ShardedGradScaler(device.type, init_scale=1024)

batches = view_batches(device)
for _ in range(12):
    first, second = model(next(batches)).chunk(2)
    # Suspect: the gathered outputs carry no gradient.
    gathered = [torch.empty_like(second) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, second)
    scaler.scale(contrastive_loss(first, torch.cat(gathered))).backward()
    # Suspects: each shard is clipped by its own norm, and before it is unscaled.
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()

# The last suspect shows in no training step, so the doctor cannot see it:
# `if rank == 0: torch.save(optimizer.state_dict(), ...)` would save one shard of the state.
