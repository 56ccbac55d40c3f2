"""Cross-entropy of a linear head, which holds only a few of the logits at a time.

The logits are cut into tiles: a slice of the vocabulary by a block of tokens. Neither side of a tile depends on the
batch once it fills a block, so the time grows in step with the tokens. The vocabulary is the outer loop, so that the
head's gradient is added up in fp32 for one slice at a time, with no fp32 copy of the head.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from precisionwrap.tools import operand_dtype, unrounded_product

# An accelerator needs large tiles to hide its launches. On a CPU, they only cost memory.
LOGITS_AT_A_TIME = 2**24
CPU_LOGITS_AT_A_TIME = 2**21
TOKENS_AT_A_TIME = 4096


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: `cap * tanh(scale * logits / cap)`, or only the scaling."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, squashed: Tensor) -> Tensor | float:
        """The derivative, at the logits that `apply_` turned into these."""
        if self.cap is None:
            return self.scale
        return (squashed / self.cap).square_().neg_().add_(1).mul_(self.scale)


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
        head = _Head(weight, bias, squash, unrounded)
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        normaliser = torch.full_like(chosen, -torch.inf)
        slices, blocks = _tiling(hidden, weight)
        for rows, tokens in itertools.product(slices, blocks):
            logits = head.logits(hidden[tokens], rows)
            column, is_here = _locate(targets[tokens], rows)
            chosen[tokens] = torch.where(is_here, logits.gather(1, column), chosen[tokens])
            normaliser[tokens] = normaliser[tokens].logaddexp(_logsumexp_(logits))
        ctx.save_for_backward(hidden, weight, bias, targets, normaliser)
        ctx.squash, ctx.unrounded = squash, unrounded
        return (normaliser - chosen).squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser = ctx.saved_tensors
        head = _Head(weight, bias, ctx.squash, ctx.unrounded)
        to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        to_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        slices, blocks = _tiling(hidden, weight)
        for rows in slices:
            to_rows = None
            for tokens in blocks:
                logits = head.logits(hidden[tokens], rows)
                slope = ctx.squash.slope(logits)
                column, is_here = _locate(targets[tokens], rows)
                # The softmax, less 1 at each target.
                grad = logits.sub_(normaliser[tokens]).exp_().scatter_add_(1, column, -is_here.float())
                grad = grad.mul_(outer[tokens, None] * slope).to(hidden.dtype)
                # The tiles' products nearly cancel in their sums, which would magnify any rounding of each.
                to_hidden[tokens].add_(unrounded_product(grad, weight[rows]))
                if to_weight is not None:
                    part = unrounded_product(grad.T, hidden[tokens])
                    to_rows = part if to_rows is None else to_rows.add_(part)
                if to_bias is not None:
                    to_bias[rows].add_(grad.sum(0, dtype=torch.float32))
            if to_weight is not None and to_rows is not None:
                to_weight[rows] = to_rows
        # autograd rounds each gradient to its input's dtype.
        return to_hidden, to_weight, to_bias, None, None, None


@dataclass(frozen=True)
class _Head:
    weight: Tensor
    bias: Tensor | None
    squash: Squash
    unrounded: bool

    def logits(self, hidden: Tensor, rows: slice) -> Tensor:
        """In fp32, for these rows of the head."""
        bias = None if self.bias is None else self.bias[rows]
        if self.unrounded:
            return self.squash.apply_(unrounded_product(hidden, self.weight[rows].T, bias))
        return self.squash.apply_(F.linear(hidden, self.weight[rows], bias).float())


def _tiling(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    """The slices of the vocabulary, and the blocks of tokens. A smaller batch gets wider slices."""
    budget = CPU_LOGITS_AT_A_TIME if hidden.is_cpu else LOGITS_AT_A_TIME
    height = min(len(hidden), TOKENS_AT_A_TIME)
    width = max(1, budget // height // 128) * 128
    return _cut(len(weight), width), _cut(len(hidden), height)


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _locate(targets: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the logits of these rows, and whether it is there at all."""
    place = targets[:, None] - rows.start
    column = place.clamp(0, rows.stop - rows.start - 1)
    return column, column == place


def _logsumexp_(logits: Tensor) -> Tensor:
    """Of each row. It overwrites the logits, where torch's own would copy them."""
    top = logits.amax(1, keepdim=True)
    return logits.sub_(top).exp_().sum(1, keepdim=True).log_() + top
