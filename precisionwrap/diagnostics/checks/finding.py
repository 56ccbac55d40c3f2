"""A finding, and what is said of each code whatever the evidence."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Advice(NamedTuple):
    severity: str  # error: another model is trained. warning: precision is lost. note: only time is.
    fix: str
    policy_fix: str


# In order of harm, which is the order of the report.
CODES = {
    "non-finite": Advice(
        "error",
        "Look there for an overflow, a division by zero, or a log or root of zero. If float16 overflows, "
        "run that module in float32 or the model in bfloat16.",
        'keep_fp32: {names: ["that.module"]}, or the fp32_master preset. wrap_optimizer skips such a step '
        "on all ranks.",
    ),
    "stale-optimizer": Advice(
        "error",
        "Build the optimizer last, from model.parameters(), after sharding and after adding or replacing "
        "layers. If a tensor is meant to stay fixed, call requires_grad_(False) on it.",
        "Build the optimizer after wrap_model. wrap_optimizer refuses one that holds replaced parameters.",
    ),
    "replica-drift": Advice(
        "error",
        "Call the wrapper and not its .module, run the last micro-batch outside no_sync, and broadcast and "
        "all-reduce whatever the wrapper ignores. Seed any noise in the update alike on all ranks.",
        "Any policy: wrap_model starts from rank 0's weights and reduces every gradient. Use keep_fp32 in "
        "place of ignoring a module.",
    ),
    "clip-before-unscale": Advice(
        "error",
        "Call scaler.unscale_(optimizer), or divide by your own scale, before clipping.",
        "The fp16_master preset with clip: {max_norm: ...}. step() unscales, then clips.",
    ),
    "lost-updates": Advice(
        "error",
        "Keep weights and optimizer state in float32, and compute in 16 bits with torch.autocast or FSDP's "
        "mixed precision. Or use an optimizer that rounds stochastically.",
        "The fp32_master preset, or at about half its memory bf16_sr or bf16_master24.",
    ),
    "detached-gather": Advice(
        "error",
        "Gather with torch.distributed._functional_collectives.all_gather_single, or in an autograd.Function "
        "whose backward sums the gradient over ranks and keeps this rank's slice.",
        "No policy changes the script's own collectives: make the same change beside wrap_model.",
    ),
    "local-clip": Advice(
        "error",
        "Clip by the norm over all shards. Under FSDP1 call model.clip_grad_norm_(max_norm). Under FSDP2 "
        "give torch.nn.utils.clip_grad_norm_ the parameters themselves, not their local tensors.",
        "clip: {max_norm: ...} in any policy, and no clipping call in the loop.",
    ),
    "stalled-compute-weights": Advice(
        "warning",
        "After loading, add to each float32 weight uniform noise of less than half its 16-bit spacing, the "
        "same on all ranks. The first forward is unchanged, and the right share of weights then cross over.",
        "The fp32_master preset with dither: true, the default. Hand wrap_model the checkpoint in 16 bits.",
    ),
    "low-precision-sum": Advice(
        "warning",
        "Give FSDP reduce_dtype=torch.float32, drop any compression hook, and hold gradients in float32. "
        "Under FSDP1, accumulate without no_sync.",
        "reduce_dtype: float32 and accumulate_dtype: float32.",
    ),
    "low-precision-buffer": Advice(
        "warning",
        "Cast parameters only: model.to(dtype) and FSDP1's buffer_dtype round buffers too. Rebuild them in "
        "float32, since casting back does not restore their bits.",
        "buffer_dtype: float32, the default.",
    ),
    "low-precision-norm": Advice(
        "warning",
        "Store norm weights in float32, and take statistics from x.float(). FSDP1 spares only torch's own "
        "BatchNorm classes: wrap any other in a unit without mixed precision.",
        "keep_fp32: {norms: true}, the default, which finds custom norms too.",
    ),
    "grad-layout": Advice(
        "note",
        "Make the weight contiguous, or set its memory format, before wrapping. Give a gradient that is set "
        "by hand its weight's strides, as torch.empty_like does.",
        "Any policy: wrap_model stores weights contiguously.",
    ),
}


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    tensors: list[str] = field(default_factory=list)  # or modules, or call sites
    evidence: dict[str, Any] = field(default_factory=dict)

    @property
    def advice(self) -> Advice:
        return CODES[self.code]

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), **self.advice._asdict()}
