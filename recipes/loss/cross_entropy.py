"""Cross-entropy of a linear head, which holds only a slice of the logits at a time.

The slices are of the vocabulary, not of the tokens. Each row of the head's gradient then comes from one
matrix product, as in the plain loss. Slices of tokens would each give a whole gradient, to be added up
in bf16 or in an fp32 copy of the head.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from precisionwrap.tools import operand_dtype, unrounded_product

# An accelerator needs large slices to hide its launches. On a CPU, they only cost memory.
LOGITS_AT_A_TIME = 2**24
CPU_LOGITS_AT_A_TIME = 2**21


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: `cap * tanh(scale * logits / cap)`, or only the scaling."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    squash: Squash,
    unrounded: bool = False,
) -> Tensor:
    """Each token's loss in fp32, from `hidden` of shape (tokens, width).

    The logits are rounded to the operands' dtype, as a linear layer's are, unless `unrounded` is set.
    """
    dtype = operand_dtype(weight)
    with torch.autocast(hidden.device.type, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        return _CrossEntropy.apply(hidden.to(dtype), weight.to(dtype), bias, targets, squash, unrounded)


class _CrossEntropy(torch.autograd.Function):
    """Backward makes the logits again. Gradients made in forward would miss fp16's loss scale."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        squash: Squash,
        unrounded: bool,
    ) -> Tensor:
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        normaliser = torch.full_like(chosen, -torch.inf)
        for _, logits, column, here in _slices(hidden, weight, bias, targets, squash, unrounded):
            chosen = torch.where(here, logits.gather(1, column), chosen)
            top = logits.amax(1, keepdim=True)  # logsumexp would copy the slice
            normaliser = normaliser.logaddexp(logits.sub_(top).exp_().sum(1, keepdim=True).log_() + top)
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser)
        ctx.squash, ctx.unrounded = squash, unrounded
        return (normaliser - chosen).squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser = ctx.saved_tensors
        squash = ctx.squash
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        to_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for rows, logits, column, here in _slices(hidden, weight, bias, targets, squash, ctx.unrounded):
            slope = None if squash.cap is None else (logits / squash.cap).square_().neg_().add_(1)
            grad = logits.sub_(normaliser).exp_().scatter_add_(1, column, -here.float())
            grad *= outer[:, None] * squash.scale
            grad = (grad if slope is None else grad.mul_(slope)).to(hidden.dtype)
            # The slices' products nearly cancel in their sum, which would magnify any rounding of each.
            to_hidden += unrounded_product(grad, weight[rows])
            if to_weight is not None:
                torch.mm(grad.T, hidden, out=to_weight[rows])
            if to_bias is not None:
                to_bias[rows] = grad.sum(0)
        return to_hidden.to(hidden.dtype), to_weight, to_bias, None, None, None


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash, unrounded: bool
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Rows of the head, their fp32 logits, each target's column in them, and whether it is there at all."""
    budget = CPU_LOGITS_AT_A_TIME if hidden.is_cpu else LOGITS_AT_A_TIME
    width = max(1, budget // len(hidden) // 128) * 128
    for start in range(0, len(weight), width):
        rows = slice(start, start + width)
        offsets = None if bias is None else bias[rows]
        if unrounded:
            logits = unrounded_product(hidden, weight[rows].T, offsets)
        else:
            logits = F.linear(hidden, weight[rows], offsets).float()
        place = targets[:, None] - start
        column = place.clamp(0, logits.shape[1] - 1)
        yield rows, squash.apply_(logits), column, column == place
