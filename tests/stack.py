"""A tiny language model with sizes that no number of ranks divides, for tests that compare many runs."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from tests.helpers import DEVICE

VOCAB, WIDTH = 23, 13


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 5), nn.Linear(5, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    """The head is tied to the embedding. `order` lists the blocks to call, and may repeat one."""

    def __init__(self, order=(0, 1, 2), reentrant=None, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.order, self.reentrant = order, reentrant
        self.embed, self.head = nn.Embedding(VOCAB, width), nn.Linear(width, VOCAB, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(max(order) + 1))
        self.extra = nn.Linear(width, width)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids, use_extra=True):
        x = self.embed(ids)
        for block in (self.blocks[i] for i in self.order):
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        x = x + self.extra(x) if use_extra else x
        return F.cross_entropy(self.head(x).float().flatten(0, 1), ids.roll(1, 1).flatten())


def batch(number):
    return torch.randint(VOCAB, (2, 5), generator=torch.Generator().manual_seed(number)).to(DEVICE)


def adamw(params, **options):
    return torch.optim.AdamW(params, lr=1e-2, **options)


def wrapped(policy, backend, model=None, make=adamw, mesh=None, **overrides):
    model = pw.wrap_model(model or Stack(), pw.load_policy(policy, **overrides), backend, mesh=mesh)
    return model, pw.wrap_optimizer(make(model.parameters()), model)
