"""fsdp_fp16.py under a policy. Only the gather is the script's own to mend."""

import torch
import torch.distributed as dist
from parts import contrastive_loss, encoder, join_ranks, view_batches
from torch.distributed._functional_collectives import all_gather_single

import precisionwrap as pw

device = join_ranks()
policy = pw.load_policy("fp16_master", loss_scale={"init": 1024})
model = pw.wrap_model(encoder(), policy, {"name": "fsdp1", "shard": "zero2"})
optimizer = pw.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), model)

batches = view_batches(device)
for _ in range(12):
    first, second = model(next(batches)).chunk(2)
    optimizer.backward(contrastive_loss(first, all_gather_single(second, 0, dist.group.WORLD)))
    optimizer.step()
    optimizer.zero_grad()
