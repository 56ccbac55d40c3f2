"""Finds what a loss computes in 16 bits, by walking its graph back as far as the model's last layer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from precisionwrap.diagnostics.watch import internals, sampling
from precisionwrap.policy.fields import dtype_name

# Autograd's names for operators, less the `Backward0` at their end. What lies behind a layer is the model.
_LAYERS = {"Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Addmv", "Linear", "Matmul", "Convolution", "Embedding"}
_LOG_SOFTMAXES = {"LogSoftmax", "Logsumexp"}
_PICKS = {"Select", "Slice", "Index", "AsStrided"}


class _Step(NamedTuple):
    """A tensor on the way back from the loss, and what lies between the two."""

    node: Node
    output: int  # which of the node's results it is
    only_scalars: bool = True  # if so, this tensor is the loss or one of its terms
    rounded_to: torch.dtype | None = None  # the 16-bit dtype of one of those scalars
    under_log: bool = False


def half_parts(loss: Tensor) -> dict[str, str]:
    """The dtypes of the loss's `value` and of its `softmax`, for those that have 16 bits."""
    found = {}
    for step, dtype in _walk(loss):
        name = _operator(step.node)
        if dtype in sampling.HALVES:
            # Attention and routers take a softmax too, but not its logarithm.
            if name in _LOG_SOFTMAXES or (name == "Softmax" and step.under_log):
                found["softmax"] = dtype_name(dtype)
            elif _is_torchs_loss(step.node):
                found["value"] = dtype_name(dtype)
        if step.only_scalars and step.rounded_to is not None and _reduces(step.node):
            found["value"] = dtype_name(step.rounded_to)
    return found


def _walk(loss: Tensor) -> Iterator[tuple[_Step, torch.dtype]]:
    pending = [] if loss.grad_fn is None else [_Step(loss.grad_fn, loss.output_nr)]
    seen = set(pending)
    while pending:
        step = pending.pop()
        if (name := _operator(step.node)) in _LAYERS:
            continue
        dtype = internals.result_dtype(step.node, step.output)
        if not (step.only_scalars and _is_scalar(step.node, step.output)):
            step = step._replace(only_scalars=False, rounded_to=None)
        elif dtype in sampling.HALVES:
            step = step._replace(rounded_to=dtype)
        yield step, dtype
        # Only a softmax of its own makes a logarithm a log-softmax, and not one that lies further back.
        under_log = name == "Log" or (step.under_log and name != "Softmax")
        for node, output in step.node.next_functions:
            if node is not None:
                source = step._replace(node=node, output=output, under_log=under_log)
                if source not in seen:
                    seen.add(source)
                    pending.append(source)


def _is_torchs_loss(node: Node) -> bool:
    """A custom function's name proves nothing: some that add an auxiliary loss return the activations."""
    name = _operator(node)
    return ("Loss" in name or name.startswith("BinaryCrossEntropy")) and not internals.is_custom(node)


def _reduces(node: Node) -> bool:
    """Whether a scalar sums up a larger tensor. A learned temperature does not, nor does one logit."""
    name = _operator(node)
    # Wrappers hand out all their weights from one node, and compiled code all its results.
    if name in _PICKS or (internals.result_count(node) > 1 and name != "CompiledFunction"):
        return False
    sources = [(source, output) for source, output in node.next_functions if source is not None]
    return not all(_is_scalar(*source) for source in sources)


def _is_scalar(node: Node, output: int) -> bool:
    shape = internals.result_shape(node, output)
    return shape is not None and math.prod(shape) == 1


def _operator(node: Node) -> str:
    return node.name().partition("Backward")[0]
