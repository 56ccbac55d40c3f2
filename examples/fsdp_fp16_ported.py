"""fsdp_fp16.py under a policy. Only the gather is the script's own to mend."""

import torch
import torch.distributed as dist
from parts import contrastive_loss, encoder, join_ranks, view_batches

import precisionwrap as pw


class Gather(torch.autograd.Function):
    """`dist.all_gather`, with a backward."""

    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


device = join_ranks()
policy = pw.load_policy("fp16_master", loss_scale={"init": 1024})
model = pw.wrap_model(encoder(), policy, {"name": "fsdp1", "shard": "zero2"})
optimizer = pw.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), model)

batches = view_batches(device)
for _ in range(12):
    first, second = model(next(batches)).chunk(2)
    optimizer.backward(contrastive_loss(first, Gather.apply(second)))
    optimizer.step()
    optimizer.zero_grad()
