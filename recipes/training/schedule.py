"""The learning rate at each step. It follows from the step alone, so there is no state to save."""

import math

import torch
from torch.optim import Optimizer

from recipes.config import Config


def warmup_steps(config: Config, steps: int) -> int:
    return int(config.warmup if config.warmup >= 1 else config.warmup * steps)


def learning_rate(config: Config, step: int, steps: int) -> float:
    """For `step` of `steps`, counted from 1. No step has a rate of zero."""
    warmup = warmup_steps(config, steps)
    if step <= warmup:
        return config.optimizer.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return config.min_lr + (config.optimizer.lr - config.min_lr) * decay[config.schedule]


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):  # torchao's compiled step reads it in place
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
