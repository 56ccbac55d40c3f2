"""The optimizer that a config names, and its learning rate at each step."""

import math
import pkgutil

import torch
from torch import nn
from torch.optim import Optimizer

import precisionwrap as pw
from recipes.config import Config, OptimizerConfig
from recipes.errors import explained


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> Optimizer:
    return _build(config, pw.param_groups(model, config.weight_decay))


def check_optimizer(config: OptimizerConfig) -> None:
    """Build it for one weight, so that a misspelt option is not found only after the model has loaded."""
    with explained(f"optimizer {config.target} cannot be built", "Check its options.", Exception):
        _build(config, [{"params": [nn.Parameter(torch.zeros(2, 2))]}])


def _build(config: OptimizerConfig, groups: list[dict]) -> Optimizer:
    options = {
        key: tuple(value) if isinstance(value, list) else value for key, value in config.options.items()
    }
    return pkgutil.resolve_name(config.target)(groups, lr=config.lr, **options)


def warmup_steps(config: Config, steps: int) -> int:
    return int(config.warmup if config.warmup >= 1 else config.warmup * steps)


def learning_rate(config: Config, step: int, steps: int) -> float:
    """For `step` of `steps`, counted from 1. No step has a rate of zero, and there is no state to save."""
    warmup = warmup_steps(config, steps)
    if step <= warmup:
        return config.optimizer.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    decay = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return config.optimizer.lr * decay[config.schedule]


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):  # torchao's compiled step reads it in place
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
