"""A small model with a second method and blocks, and its gradients in plain torch."""

import torch
from torch import nn

from tests.helpers import (
    DEVICE,
    rank,
    world_size,
)  # fmt: skip


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks, self.last = (
            nn.Linear(3, 6),
            nn.ModuleList([Block(), Block()]),
            nn.Linear(6, 3),
        )
        self.probe = nn.Parameter(torch.randn(6))

    def encode(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x, scale=1.0):
        code = self.encode(x)
        self.aside = code.detach() @ self.probe
        return self.last(code) * scale


def batch(on_rank=None):
    generator = torch.Generator().manual_seed(rank() if on_rank is None else on_rank)
    return torch.randn(4, 3, generator=generator).to(DEVICE)


def plain_gradients(backward):
    """The mean over ranks of what `backward(model, batch)` gives in plain torch."""
    model = Coder().to(DEVICE)
    for other in range(world_size()):
        backward(model, batch(other))
    return {
        n: (p * 0 if p.grad is None else p.grad).detach().cpu() / world_size()
        for n, p in model.named_parameters()
    }
