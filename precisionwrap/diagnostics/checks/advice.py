"""What to do about each finding, in the terms of the script that was watched."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.records import Framework
from precisionwrap.diagnostics.run import Run
from precisionwrap.optim.granularity import ELEMENTWISE


@dataclass(frozen=True)
class Advice:
    fix: str  # without precisionwrap
    policy_fix: str  # `{preset}` stands for the preset that suits the run
    # What it takes: any policy, the right preset, or nothing that a policy can give.
    needs: Literal["policy", "preset", "nothing"] = "policy"
    settings: dict[str, Any] = field(default_factory=dict)  # what to change in a policy that has the fault
    fix_in: dict[Framework, str] = field(default_factory=dict)  # in place of `fix`
    in_loop: tuple[str, ...] = ()  # further lines, for a script that has a loop of its own


ADVICE = {
    "non-finite": Advice(
        "Look there for an overflow, a division by zero, or a log or root of zero. If float16 overflows, "
        "run that module in float32 or the model in bfloat16.",
        "A policy skips such a step on all ranks, and runs the modules in its keep_fp32.names in float32.",
    ),
    "stale-optimizer": Advice(
        "Build the optimizer last, from model.parameters(), after sharding and after adding or replacing "
        "layers. If a tensor is meant to stay fixed, call requires_grad_(False) on it.",
        "A policy refuses an optimizer that holds replaced parameters.",
    ),
    "replica-drift": Advice(
        "Call the wrapper and not its .module, run the last micro-batch outside no_sync, and broadcast and "
        "all-reduce whatever the wrapper ignores. Seed any noise in the update alike on all ranks.",
        "A policy starts from rank 0's weights and reduces every gradient. Use keep_fp32 in place of "
        "ignoring a module.",
    ),
    "clip-before-unscale": Advice(
        "Call scaler.unscale_(optimizer), or divide by your own scale, before clipping.",
        "Under a policy, torch's clip_grad_norm_ and clip_grad_value_ unscale first, so the script can keep "
        "its call and its threshold. Put one of them in place of any clip that is written by hand.",
    ),
    "lost-updates": Advice(
        "Keep weights and optimizer state in float32, and compute in 16 bits with torch.autocast or FSDP's "
        "mixed precision. Or use an optimizer that rounds stochastically.",
        "{preset} keeps these updates. With Adam, training takes 8 bytes a parameter under bf16_sr, and 16 "
        "under fp32_master.",
        needs="preset",
        fix_in={
            "accelerate": 'Keep the model in float32, and set mixed_precision="bf16" or "fp16".',
            "trainer": "Load the model with dtype=torch.float32, and set bf16=True or fp16=True.",
            "lightning": 'Keep the model in float32, and set precision="bf16-mixed" or "16-mixed".',
        },
    ),
    "underflow": Advice(
        "Scale the loss with torch.amp.GradScaler, or raise its scale, and keep the weights in float32. Or "
        "compute in bfloat16, which has float32's range.",
        "{preset} scales the loss, and keeps the scale as high as float16 allows.",
        needs="preset",
        fix_in={
            "accelerate": 'Keep the model in float32, and set mixed_precision="fp16", which scales the loss.',
            "trainer": "Load the model with dtype=torch.float32, and set fp16=True, which scales the loss.",
            "lightning": 'Keep the model in float32, and set precision="16-mixed", which scales the loss.',
        },
    ),
    "detached-gather": Advice(
        "Gather in a torch.autograd.Function whose backward sums the gradient over ranks and keeps this "
        "rank's slice. Or have every rank put its own slice back, compute the loss of all examples, and "
        "multiply it by the number of ranks.",
        "No policy changes the script's own collectives.",
        needs="nothing",
    ),
    "local-clip": Advice(
        "Clip by the norm over all shards. Under FSDP1 call model.clip_grad_norm_(max_norm). Under FSDP2 "
        "give torch.nn.utils.clip_grad_norm_ the parameters themselves, not their local tensors.",
        "Under a policy, torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm) clips by the whole "
        "gradient's norm. Keep that call, or put it in place of a clip that is written by hand.",
    ),
    "stalled-average": Advice(
        "Hold the average in float32, and cast it only to evaluate or save it. A copy of a 16-bit model "
        "starts in 16 bits: call .to(dtype=torch.float32) on it.",
        "Use precisionwrap.Ema in its place, which is sharded as the weights are, and keeps moving in float32 "
        "or bfloat16.",
        in_loop=(
            "ema = pw.Ema(model, decay=0.999)  # in place of the script's own average",
            "ema.update()  # after each step; evaluate and export inside `with ema.applied():`",
        ),
    ),
    "stalled-compute-weights": Advice(
        "After loading, add to each float32 weight uniform noise of less than half its 16-bit spacing, the "
        "same on all ranks. The first forward is unchanged, and the right share of weights then cross over.",
        "bf16_sr has no masters to wait for. fp32_master and fp16_master add that noise, if dither is on and "
        "the model is loaded in 16 bits.",
        needs="preset",
    ),
    "low-precision-sum": Advice(
        "Give FSDP reduce_dtype=torch.float32, drop any compression hook, and hold gradients in float32. "
        "Under FSDP1, accumulate without no_sync.",
        "A policy sums over ranks in its reduce_dtype, and over micro-batches in its accumulate_dtype.",
        settings={"reduce_dtype": "float32", "accumulate_dtype": "float32"},
        fix_in={
            "trainer": "Load the model with dtype=torch.float32, so that gradients are held in float32. "
            "Have FSDP reduce them in float32 too.",
            "lightning": 'Use a "mixed" precision, so that gradients are held in float32. Have FSDP reduce '
            "them in float32 too.",
        },
    ),
    "low-precision-loss": Advice(
        "Call .float() on the model's output before the loss or its softmax, and not on the loss afterwards. "
        "Or call torch's loss function inside torch.autocast.",
        "A policy computes torch's loss functions and log_softmax in float32 inside the model's forward, and "
        "returns outputs in its output_dtype. A loss that is written by hand inside forward still needs "
        ".float().",
        settings={"output_dtype": "float32"},
        fix_in={
            "trainer": "Set bf16=True or fp16=True, which runs the model's loss under autocast. In a loss of "
            "your own, call .float() on the logits first.",
            "lightning": "Call .float() on the model's output before the loss or its softmax. Or use a "
            '"mixed" precision, which runs torch\'s loss functions under autocast.',
        },
    ),
    "low-precision-buffer": Advice(
        "Cast parameters only: model.to(dtype) and FSDP1's buffer_dtype round buffers too. Rebuild them in "
        "float32, since casting back does not restore their bits.",
        "A policy holds buffers in its buffer_dtype. Take the script's own cast of the model out.",
        settings={"buffer_dtype": "float32"},
    ),
    "low-precision-norm": Advice(
        "Store norm weights in float32, and take statistics from x.float(). FSDP1 spares only torch's own "
        "BatchNorm classes: wrap any other in a unit without mixed precision.",
        "A policy keeps norm layers in float32, custom ones too.",
        settings={"keep_fp32": {"norms": True}},
    ),
    "grad-layout": Advice(
        "Make the weight contiguous, or set its memory format, before wrapping. Give a gradient that is set "
        "by hand its weight's strides, as torch.empty_like does.",
        "A policy stores weights contiguously.",
    ),
}
_TOO_SMALL_FOR_FLOAT32 = Advice(
    "Raise the learning rate, or look for what makes the gradients so small.",
    "No policy stores weights wider than float32.",
    needs="nothing",
)
_IMPORT = "import precisionwrap as pw"
# The optimizers that `bf16_sr` is sure to take.
_WITH_AN_UPDATE_RULE = {"AdamW", "Muon", "Adafactor", *(kind.__name__ for kind in ELEMENTWISE)}


def with_advice(findings: list[Finding], run: Run) -> list[Finding]:
    preset = _preset(findings, run)
    advised = []
    for finding in findings:
        advice = ADVICE[finding.code]
        if finding.code == "lost-updates" and finding.evidence["dtype"] == "float32":
            advice = _TOO_SMALL_FOR_FLOAT32
        fix = advice.fix_in.get(run.framework, advice.fix)
        lines = _lines(finding, advice, preset, run)
        if run.framework in ("loop", "accelerate") and advice.in_loop:
            lines = (*(lines or [_IMPORT]), *advice.in_loop)
        advised.append(
            replace(finding, fix=fix, policy_fix=advice.policy_fix.format(preset=preset), lines=lines)
        )
    return advised


def _preset(findings: list[Finding], run: Run) -> str:
    """The preset that is nearest to how the script computes, and has none of its faults."""
    stored = {series.spec.stored for series in run.tensors.values()}
    dtypes = stored | {series.spec.compute for series in run.tensors.values()}
    if "float16" in dtypes:
        return "fp16_master"
    if "bfloat16" not in dtypes:
        return "fp32"
    codes = {finding.code for finding in findings}
    failed = "lost-updates" in codes and any(series.rounding == "unbiased" for series in run.tensors.values())
    usable = not failed and set(run.setup["optimizer"].split(", ")) <= _WITH_AN_UPDATE_RULE
    wanted = "bfloat16" in stored or "stalled-compute-weights" in codes
    return "bf16_sr" if usable and wanted else "fp32_master"


def _lines(finding: Finding, advice: Advice, preset: str, run: Run) -> tuple[str, ...]:
    if advice.needs == "nothing":
        return ()
    if advice.needs == "policy" and run.setup.get("policy") == "yes":
        return _code(run.framework, None, advice.settings) if advice.settings else ()
    # This preset holds gradients in bfloat16 unless it is told otherwise.
    accumulates = preset == "bf16_sr" and finding.evidence.get("micro_batches")
    return _code(run.framework, preset, {"accumulate_dtype": "float32"} if accumulates else {})


def _code(framework: Framework, preset: str | None, settings: dict[str, Any]) -> tuple[str, ...]:
    """What puts the script under `preset` with `settings`. None stands for the policy that it has."""
    if framework == "recipe":
        return (" ".join([f"+policy={preset}"] if preset else _overrides("policy", settings)),)

    policy = f'"{preset}"' if preset else "policy"
    if settings:
        keywords = ", ".join(f"{name}={value!r}" for name, value in settings.items()).replace("'", '"')
        policy = f"pw.load_policy({policy}, {keywords})"
    if framework == "accelerate":
        return _IMPORT, f"pw.wrap_accelerator(accelerator, {policy})  # before prepare()"
    if framework == "trainer":
        return _IMPORT, f"pw.wrap_trainer(trainer, {policy})  # before train()"
    if framework == "lightning":
        return (
            *([_IMPORT] if settings else []),
            "from precisionwrap.integrations.lightning import PolicyStrategy",
            f"trainer = lightning.Trainer(strategy=PolicyStrategy({policy}), ...)  # and no precision=",
        )
    return (
        _IMPORT,
        f"model = pw.wrap_model(model, {policy})  # in place of DDP, FSDP and autocast",
        "optimizer = pw.wrap_optimizer(optimizer, model)  # build the optimizer after wrap_model",
        "optimizer.backward(loss)  # in place of loss.backward() and a scaler",
    )


def _overrides(key: str, value: Any) -> list[str]:
    """Nested settings, as Hydra's command line takes them."""
    if isinstance(value, dict):
        return [override for name, inner in value.items() for override in _overrides(f"{key}.{name}", inner)]
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
