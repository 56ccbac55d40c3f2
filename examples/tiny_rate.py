"""After pytorch/torchtune#2254: a model in pure bfloat16 barely learns at a rate of 6e-7.

    python -m precisionwrap doctor --out outputs/tiny_rate examples/tiny_rate.py

With `--fp32-weights` it tries the usual cure, which is only half of one.
"""

import sys

import torch
from parts import local_device, pretrained, token_batches

MICRO_BATCHES = 8
masters = "--fp32-weights" in sys.argv

device = local_device()
model = pretrained().to(device, torch.float32 if masters else torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-7)

batches = token_batches(device)
for _ in range(12):
    for _ in range(MICRO_BATCHES):
        with torch.autocast(device.type, torch.bfloat16, enabled=masters):
            loss = model(next(batches))
        (loss / MICRO_BATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
