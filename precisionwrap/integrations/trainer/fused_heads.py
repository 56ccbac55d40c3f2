"""Losses that read the head's weight and never call the head, so that its place in the policy would be lost.

trl's SFT, DPO, KTO, GRPO and RLOO all score tokens with one chunked kernel, which multiplies in the dtype of
the hidden states that it is given. Its distillation kernel returns fp32 sums as it is, and its other trainers
call the head.
"""

import functools
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules
from precisionwrap.model_libraries.transformers import output_head
from precisionwrap.numerics.products import operand_dtype
from precisionwrap.policy import Policy
from precisionwrap.runtime.runtime import Runtime, runtime_of

_TRL_MODULE, _TRL_KERNEL = "trl.trainer.utils", "_ChunkedLogProbFunction"


def refuse_unhonoured(trainer: Any, policy: Policy) -> None:
    """What would round the logits in spite of `keep_fp32.outputs`."""
    if not policy.keep_fp32.outputs:
        return
    args, classes = trainer.args, {cls.__name__ for cls in type(trainer).__mro__}
    conflicts = {
        "use_liger_kernel computes the loss without calling the head": (
            args.use_liger_kernel
            and (args.liger_kernel_config or {}).get("fused_linear_cross_entropy", True),
            'Set liger_kernel_config={"fused_linear_cross_entropy": False}.',
        ),
        "cast_lm_head_to_fp32 replaces the head's forward": (
            getattr(args, "cast_lm_head_to_fp32", False),
            "Remove it: the policy gives fp32 logits.",
        ),
        "AsyncDistillationTrainer multiplies by the head's weight itself, and autocast rounds that": (
            "AsyncDistillationTrainer" in classes and policy.autocast is not None,
            "Use a policy without autocast, such as fp32_master.",
        ),
    }
    for cause, (found, way_out) in conflicts.items():
        if found:
            raise PolicyError(f"keep_fp32.outputs is set, but {cause}. {way_out}")


def adapt_trl_kernel(model: nn.Module) -> None:
    """Have trl's kernel treat this wrapped model as its head would be treated.

    It gives fp32 logits if the policy gives them to the head, and ranks that share a sequence share its tokens.
    """
    runtime, head = runtime_of(model), output_head(modules.unwrapped(model))
    layers = set() if head is None else set(head.modules())  # peft may have put the real one inside
    is_kept = not layers.isdisjoint(runtime.plan.kept)
    gives_fp32 = is_kept or not layers.isdisjoint(runtime.plan.fp32_outputs)
    utils = sys.modules.get(_TRL_MODULE)
    if gives_fp32 and not hasattr(utils, _TRL_KERNEL):
        raise PolicyError(
            f"keep_fp32 names the model's head, but this trl has no {_TRL_MODULE}.{_TRL_KERNEL}, through which "
            "its losses are given fp32 logits. Install trl 1.20, or take the head out of keep_fp32."
        )
    if hasattr(utils, _TRL_KERNEL) and (gives_fp32 or runtime.ranks.context.size > 1):
        if not isinstance(kernel := getattr(utils, _TRL_KERNEL), _AdaptedKernel):
            setattr(utils, _TRL_KERNEL, kernel := _AdaptedKernel(kernel))
        kernel.heads[runtime] = _Head(gives_fp32, is_kept)


class _Head(NamedTuple):
    gives_fp32: bool
    is_kept: bool


class _AdaptedKernel:
    """Stands in for trl's kernel. Unless one of the models that it knows is running, it changes nothing."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.heads: weakref.WeakKeyDictionary[Runtime, _Head] = weakref.WeakKeyDictionary()

    def apply(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
        """Every tensor in `rest`, such as the labels, has a row for each token, and so has every result."""
        runtime = next((runtime for runtime in self.heads if runtime.running), None)
        if runtime is None:
            return self._kernel.apply(hidden, weight, bias, *rest)
        score = functools.partial(self._score, self.heads[runtime], weight, bias)
        return runtime.context.share(score, hidden, *rest)

    def _score(self, head: _Head, weight: Tensor, bias: Tensor | None, hidden: Tensor, *rest: Any) -> Any:
        if not head.gives_fp32:
            return self._kernel.apply(hidden, weight, bias, *rest)
        dtype = torch.float32 if head.is_kept else operand_dtype(weight)
        bias = None if bias is None else bias.to(dtype)
        # The kernel widens the weight to match, a slice at a time.
        with torch.autocast(hidden.device.type, enabled=False):
            return self._kernel.apply(hidden.to(dtype).float(), weight.to(dtype), bias, *rest)
