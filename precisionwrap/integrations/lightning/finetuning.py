"""Lightning's fine-tuning callbacks, which freeze a backbone at the start and unfreeze it midway."""

import dataclasses
import functools
import glob
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch.callbacks import BaseFinetuning
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.internals import modules, patching
from precisionwrap.policy import Policy
from precisionwrap.runtime import registry


def policy_for(policy: Policy, module: nn.Module, callbacks: Iterable[Any]) -> Policy:
    """Nothing says what such a callback will unfreeze. So unless `may_train` does, every frozen weight may train."""
    if not any(isinstance(callback, BaseFinetuning) for callback in callbacks):
        return policy
    _compare_shards_by_identity()
    frozen = [next(iter(slots)) for param, slots in modules.held(module) if not param.requires_grad]
    return dataclasses.replace(policy, may_train=policy.may_train or tuple(map(glob.escape, frozen)))


@functools.cache
def _compare_shards_by_identity() -> None:
    patching.intercept(BaseFinetuning.filter_on_optimizer, _not_in_optimizer)


def _not_in_optimizer(original: Callable[..., Any], optimizer: Optimizer, params: Iterable[Tensor]) -> Any:
    """Lightning looks for a parameter in the optimizer by its values, which on shards differ from rank to rank."""
    params = list(params)
    runtimes = filter(None, map(registry.runtime_for, params))
    if not any(runtime.backend.is_sharded for runtime in runtimes):
        return original(optimizer, params)
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return [param for param in params if id(param) not in held]
