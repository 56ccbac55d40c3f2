"""A small model, and a training loop with a place for each mistake."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from tests.diagnostics.harness import STEPS
from tests.helpers import DEVICE

WIDTH = 32


class Block(nn.Module):
    def __init__(self, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.norm, self.fc, self.act = norm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()

    def forward(self, x: Tensor) -> Tensor:
        return x + self.act(self.fc(self.norm(x)))


class Net(nn.Module):
    def __init__(
        self, norm: Callable[[int], nn.Module] = nn.LayerNorm, layers: int = 3, seed: int = 0
    ) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Block(norm) for _ in range(layers))
        self.head = nn.Linear(WIDTH, 5)
        self.to(DEVICE)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x.to(self.stem.weight.dtype))
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class HandNorm(nn.Module):
    def __init__(self, width: int, widen: bool) -> None:
        super().__init__()
        self.weight, self.widen = nn.Parameter(torch.ones(width)), widen

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float() if self.widen else x
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-4) * self.weight).to(x.dtype)


def batches(seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(100 * seed + (dist.get_rank() if dist.is_initialized() else 0))
    while True:
        x = torch.randn(16, WIDTH, generator=generator).to(DEVICE)
        yield x, x[:, :5].argmax(1)


def adamw(model: nn.Module, lr: float = 1e-3, **options: object) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, **options)


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.float(), target)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    autocast: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    micro_batches: int = 1,
    data_seed: int = 0,
    steps: int = STEPS,
    loss_of: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
    before_forward: Callable[[int], object] = lambda step: None,
    before_step: Callable[[int], object] = lambda step: None,
) -> nn.Module:
    optimizer = optimizer or adamw(model)
    scaler = scaler or torch.amp.GradScaler(DEVICE.type, enabled=False)
    backward = getattr(optimizer, "backward", lambda loss: scaler.scale(loss).backward())
    data = batches(data_seed)
    for step in range(1, steps + 1):
        before_forward(step)
        for _ in range(micro_batches):
            x, y = next(data)
            with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
                loss = loss_of(model(x), y)
            backward(loss / micro_batches)
        before_step(step)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


def clip_by_hand(model: nn.Module, max_norm: float, reduce: bool = False) -> None:
    grads = [
        getattr(p.grad, "to_local", lambda p=p: p.grad)() for p in model.parameters() if p.grad is not None
    ]
    squares = sum(grad.square().sum() for grad in grads)
    if reduce:
        dist.all_reduce(squares)
    for grad in grads:
        grad.mul_((max_norm / squares.sqrt()).clamp(max=1))
