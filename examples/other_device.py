"""After Ascend/pytorch#17: a LoRA fine-tune under DDP converges on one device and not on another.

    torchrun --nproc-per-node 2 -m precisionwrap doctor --out outputs/sound examples/other_device.py

The report's cause was never confirmed. Its one suspect, the layout of gradients, is planted here.
`--bad-kernel` stands in for the other device, with a backward that goes wrong in one layer at step 5.
"""

import sys

import torch
from parts import Lora, join_ranks, pretrained, token_batches, with_adapters
from torch.nn.parallel import DistributedDataParallel

device = join_ranks()
model = with_adapters(pretrained().float()).to(device)
wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
# Suspect: adapters that are loaded transposed after wrapping no longer match DDP's buckets.
for adapter in (module for module in model.modules() if isinstance(module, Lora)):
    adapter.a.weight.data = adapter.a.weight.data.T.contiguous().T
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

batches = token_batches(device)
for step in range(1, 13):
    if step == 5 and "--bad-kernel" in sys.argv:
        model.layers[2].qkv.b.weight.register_hook(lambda grad: grad.roll(1, 1))
    wrapped(next(batches)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
