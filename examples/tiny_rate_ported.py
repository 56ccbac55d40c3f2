"""tiny_rate.py under a policy that keeps every update, for one more byte a parameter."""

import torch
from parts import local_device, pretrained, token_batches

import precisionwrap as pw

MICRO_BATCHES = 8

model = pw.wrap_model(pretrained(), "bf16_master24")
optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), lr=6e-7), model)

batches = token_batches(local_device())
for _ in range(12):
    for _ in range(MICRO_BATCHES):
        optimizer.backward(model(next(batches)) / MICRO_BATCHES)
    optimizer.step()
    optimizer.zero_grad()
