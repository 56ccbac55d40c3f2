"""Strays: tensors that a loss trains, but that belong to no wrapped model. Two kinds would go wrong in silence.

- A parameter that wrapping has replaced by a shard. Its gradient reaches no optimizer.
- Under a loss scale, one that a plain optimizer steps. Nothing takes the scale out of its gradient.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.errors import PolicyError
from precisionwrap.runtime import registry

BACKWARDS_CHECKED = 4  # an optimizer's first. That covers a GAN's first step, and costs later ones nothing.

_with_scaled_gradients = WeakIdKeyDictionary()


def check_loss(loss: Tensor, is_scaled: bool) -> None:
    """Before its backward. This walks the whole graph."""
    for leaf in _leaves(loss):
        if name := registry.replaced_name(leaf):
            raise PolicyError(
                f"The loss uses {name} as it was before the model was sharded, so that term would train nothing. "
                "Compute it in the model's forward, use weight_decay for a penalty on the weights, or pass "
                'backend="ddp".'
            )
        if is_scaled and registry.runtime_for(leaf) is None:
            _with_scaled_gradients[leaf] = True


def refuse_scaled_gradient(optimizer: Optimizer, param: Tensor) -> None:
    """For a plain optimizer's parameter that belongs to no wrapped model."""
    if param in _with_scaled_gradients:
        raise PolicyError(
            f"A plain {type(optimizer).__name__} holds a tensor of shape {list(param.shape)} from outside the policy, "
            "whose gradient carries the policy's loss scale. Make it a part of the model. Or wrap its module and "
            "optimizer too, with wrap_optimizer(optimizer, [model, module]) or accelerator.prepare."
        )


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
