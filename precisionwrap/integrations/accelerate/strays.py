"""Strays: tensors that a loss trains, but that belong to no prepared model. Two kinds would go wrong in silence.

- A parameter that `prepare` has replaced by a shard. Its gradient reaches no optimizer.
- Under a loss scale, one that an optimizer of the script's own steps. Nothing takes the scale out of its gradient.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.errors import PolicyError
from precisionwrap.optim.guards import params_of
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.runtime import registry

BACKWARDS_CHECKED = 4  # after each `prepare`. That covers a GAN's first step, and costs later ones nothing.

_with_scaled_gradients = WeakIdKeyDictionary()


def check_loss(loss: Tensor, is_scaled: bool) -> None:
    """Before its backward. This walks the whole graph."""
    for leaf in _leaves(loss):
        if name := registry.replaced_name(leaf):
            raise PolicyError(
                f"The loss uses {name} as it was before prepare sharded it, so that term would train nothing. "
                "Compute it in the model's forward, use weight_decay for a penalty on the weights, or pass "
                'backend="ddp".'
            )
        if is_scaled and registry.runtime_for(leaf) is None:
            _with_scaled_gradients[leaf] = True
            _watch_steps()


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that its backward gives a gradient."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node.name() == "torch::autograd::AccumulateGrad":
            yield node.variable
        waiting += [source for source, _ in node.next_functions]


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_scaled_gradients)


def _refuse_scaled_gradients(optimizer: Optimizer, *_: Any) -> None:
    if isinstance(optimizer, WrappedOptimizer):
        return
    for param in params_of(optimizer):
        if param in _with_scaled_gradients and registry.runtime_for(param) is None:
            raise PolicyError(
                f"A {type(optimizer).__name__} that is not prepared holds a tensor of shape {list(param.shape)}, "
                "whose gradient carries the policy's loss scale. Pass that optimizer and its module to "
                "accelerator.prepare too. A bare parameter must first be put into one."
            )
