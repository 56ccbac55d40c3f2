"""other_device.py under a policy."""

import torch
from parts import join_ranks, pretrained, token_batches, with_adapters

import precisionwrap as pw

device = join_ranks()
model = pw.wrap_model(with_adapters(pretrained().float()), "fp32", "ddp")
optimizer = pw.wrap_optimizer(
    torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3), model
)

batches = token_batches(device)
for _ in range(12):
    optimizer.backward(model(next(batches)))
    optimizer.step()
    optimizer.zero_grad()
