"""The optimizer that a config names."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import precisionwrap as pw
from precisionwrap.tools import shards_of
from recipes.config import OptimizerConfig
from recipes.errors import RecipeError, explained

Group = dict[str, Any]


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> Optimizer | list[Optimizer]:
    """For a wrapped model. With `rest` there are two: one for the hidden matrices, and one for the rest."""
    # FSDP1 shows each weight as a flat piece, so its true shape has to be looked up.
    matrices = {shard.param for shard in shards_of(model) if len(shard.shape) == 2}
    groups = pw.param_groups(model, config.weight_decay)
    optimizers = _build_all(config, groups, matrices - _at_the_ends(model))
    return optimizers[0] if len(optimizers) == 1 else optimizers


def plan_optimizers(config: OptimizerConfig, model: nn.Module) -> list[Optimizer]:
    """For a model that is not wrapped, so that a dry run can count their state."""
    trainable = [param for param in model.parameters() if param.requires_grad]
    matrices = {param for param in trainable if param.ndim == 2}
    return _build_all(config, [{"params": trainable}], matrices - _at_the_ends(model))


def check_optimizer(config: OptimizerConfig) -> None:
    """Build it for two weights, so that a misspelt option is not found only after the model has loaded."""
    hidden, other = (nn.Parameter(torch.zeros(2, 2)) for _ in range(2))
    with explained(f"optimizer {config.target} cannot be built", "Check its options.", Exception):
        _build_all(config, [{"params": [hidden, other]}], {hidden})


def option_names(config: OptimizerConfig) -> set[str]:
    """The options of groups that the config sets."""
    return {"weight_decay", *config.options, *(config.options.get("rest") or ())}


def _at_the_ends(model: Any) -> set[nn.Parameter]:
    """The weights of embeddings and of the output head, with any adapters on them."""
    ends = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends += [model.get_input_embeddings(), model.get_output_embeddings()]
    return {param for module in ends if module is not None for param in module.parameters()}


def _build_all(config: OptimizerConfig, groups: list[Group], hidden: set[nn.Parameter]) -> list[Optimizer]:
    rest = config.options.get("rest")
    if rest is None:
        return [_build(config, groups)]
    if not isinstance(rest, Mapping) or "_target_" not in rest or {"lr", "weight_decay"} & rest.keys():
        raise RecipeError(
            f"optimizer.rest is {rest!r}. Give it a _target_ and that optimizer's options. It shares optimizer.lr "
            "and optimizer.weight_decay."
        )
    second = OptimizerConfig.checked({**rest, "lr": config.lr, "weight_decay": config.weight_decay})

    # Muon's constructor refuses FSDP1's flat pieces, so the weights join their group afterwards.
    first = _build(config, [{**groups[0], "params": []}])
    first.param_groups[0]["params"] += [param for param in groups[0]["params"] if param in hidden]
    others = [{**group, "params": [p for p in group["params"] if p not in hidden]} for group in groups]
    return [first, _build(second, others)]


def _build(config: OptimizerConfig, groups: list[Group]) -> Optimizer:
    options = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in config.options.items()
        if key != "rest"
    }
    return pkgutil.resolve_name(config.target)(groups, lr=config.lr, **options)
