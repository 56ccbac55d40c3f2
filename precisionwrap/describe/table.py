"""The plan as a table."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from precisionwrap.averages.ema import averages_of
from precisionwrap.backends.choice import backend_class
from precisionwrap.clipping.clip import why_auto_adds_no_clip
from precisionwrap.context import setup as context
from precisionwrap.describe.footprint import Footprint, Size, amount
from precisionwrap.errors import some
from precisionwrap.internals import modules
from precisionwrap.packed.choice import choose_packed, scale_dtype
from precisionwrap.packed.formats import RUN
from precisionwrap.plan import float8
from precisionwrap.plan.plan import TensorPlan, make_plan
from precisionwrap.policy import DynamicScale, Policy
from precisionwrap.policy.fields import dtype_name
from precisionwrap.policy.sources import BackendSource, PolicySource, load_backend, load_policy
from precisionwrap.reduce.micro_batches import SHORT_SUM
from precisionwrap.runtime.runtime import runtime_of


class Table(str):
    def __repr__(self) -> str:  # so that it reads as a table at a prompt
        return str(self)


def describe(model: nn.Module) -> str:
    """A table of the model's tensors: their dtypes, the reason for each exclusion, and the memory.

    The memory includes the optimizers and averages that the model has by now. With no optimizer, it is AdamW's.
    An optimizer of an unknown kind counts as two moments until it has state.
    """
    runtime = runtime_of(model)
    backend = runtime.backend
    footprint = Footprint(
        runtime.plan,
        runtime.policy,
        backend.config,
        type(backend),
        runtime.ranks.all.size,
        backend.ranks.sharers.size,
        list(runtime.optimizers),
        averages_of(runtime),
    )
    dithered = {shard.plan for shard in backend.shards if shard.dithered_in}
    steppers = [optimizer for optimizer, is_wrapped in runtime.optimizers.items() if is_wrapped]
    clipping = _clipping(runtime.policy, why_auto_adds_no_clip([runtime], steppers), bool(steppers))
    if runtime.optimizers and not steppers:
        clipping = ["clipped only by the loop, since the optimizer is not wrapped"]
    return _render(runtime.model, backend.description, footprint, None, dithered, clipping, runtime.device)


def preview(
    model: nn.Module,
    policy: PolicySource,
    backend: BackendSource,
    world_size: int,
    shard_count: int | None = None,
    *,
    optimizers: Sequence[Optimizer] = (),
    micro_batches: int | None = None,
) -> str:
    """What `describe` would say on `world_size` ranks, of which `shard_count` share one copy (by default, all).

    It needs no process group and no weights, and leaves the model as it is. `optimizers` hold the model's own
    parameters. Without `micro_batches`, it gives the memory both for one a step and for several.
    """
    policy, config = load_policy(policy), load_backend(backend, world_size)
    plan, kind = make_plan(model, policy, config), backend_class(config.name)
    linears, notes = float8.choose_linears(model, policy) if policy.float8 else (set(), [])
    choose_packed(plan, model, policy, linears)
    kind.adjust(plan)
    context.probe(model, policy, config, torch.device("cpu"))
    plan.notes += notes + context.notes(config, world_size)
    sharers = (shard_count or world_size) if kind.is_sharded else 1
    layout = f"{config.name} ({config.shard})" if kind.is_sharded else config.name
    footprint = Footprint(plan, policy, config, kind, world_size, sharers, optimizers)
    # The values have not been seen, so only a 16-bit dtype tells that they will be dithered.
    dithered = {tensor for tensor in plan.params if tensor.seen_in and tensor.original_dtype.itemsize == 2}
    clipping = _clipping(policy, why_auto_adds_no_clip([], optimizers), bool(optimizers))
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return _render(model, layout, footprint, micro_batches, dithered, clipping, device)


def _render(
    model: nn.Module,
    layout: str,
    footprint: Footprint,
    micro_batches: int | None,
    dithered: set[TensorPlan],
    clipping: list[str],
    device: torch.device,
) -> Table:
    plan, policy, ranks = footprint.plan, footprint.policy, footprint.ranks
    sharded = footprint.backend.is_sharded
    groups: dict[tuple[str, ...], list[TensorPlan]] = {}
    for tensor in plan.tensors:
        groups.setdefault(_columns(tensor, tensor in dithered, sharded), []).append(tensor)
    rows: list[tuple[str, ...]] = [("", "tensors", "elements", "stored", "computed", "notes")]
    examples = [""]
    for (kind, *rest), tensors in groups.items():
        rows.append((kind, str(len(tensors)), f"{sum(t.numel for t in tensors):,}", *rest))
        examples.append(some(dict.fromkeys(modules.starred(t.name) for t in tensors), limit=2))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    units = f", {sum(bool(unit.sharded or unit.packed) for unit in plan.units)} units" if sharded else ""
    lines = [
        f"{type(modules.unwrapped(model)).__name__} on {layout}, {ranks} {'rank' if ranks == 1 else 'ranks'}{units}",
        "",
    ]
    for row, example in zip(rows, examples, strict=True):
        cells = [
            c.rjust(w) if i in (1, 2) else c.ljust(w)
            for i, (c, w) in enumerate(zip(row, widths, strict=True))
        ]
        lines += ["  ".join(cells).rstrip(), *([f"  {example}"] if example else [])]
    return Table(
        "\n".join(
            [
                *lines,
                "",
                *_settings(policy, clipping),
                *_products(policy, device),
                *plan.notes,
                *_memory(footprint, micro_batches),
            ]
        )
    )


def _columns(tensor: TensorPlan, is_dithered: bool, sharded: bool) -> tuple[str, ...]:
    kind = "buffers" if tensor.is_buffer else "trainable" if tensor.trainable else "frozen"
    kind = "may train" if tensor.starts_frozen else kind
    stored = f"{dtype_name(tensor.storage)} + 8 bits" if tensor.hidden_bits else dtype_name(tensor.storage)
    if tensor.packed:
        scales = f"packed, with a {dtype_name(scale_dtype(tensor))} scale for each {RUN}"
        return kind, tensor.packed, dtype_name(tensor.compute), scales
    notes = [reason for reason in (tensor.kept, tensor.fp32_output) if reason]
    if tensor.quantised:
        notes.append("quantised")
    if tensor.not_packed:
        notes.append(f"not packed: {tensor.not_packed}")
    if is_dithered:
        notes.append("dithered")
    if sharded and tensor.whole and not tensor.is_buffer:
        notes.append("whole on every rank")
    return kind, stored, dtype_name(tensor.compute), "; ".join(notes)


def _clipping(policy: Policy, why_none: str | None, knows_optimizer: bool) -> list[str]:
    clip, words = policy.clip, []
    if clip.max_norm == "auto" and why_none:
        words.append(f"not clipped by step(): {why_none}")
    elif clip.max_norm is not None:
        unless = (
            ""
            if clip.max_norm != "auto"
            else " unless the loop clips" + " or uses SGD" * (not knows_optimizer)
        )
        words.append(f"clipped to {clip.norm_type:g}-norm {clip.limit:g}{unless}")
    if clip.max_growth:
        words.append(f"each bounded by {clip.max_growth:g} times its running norm")
    return words or ["not clipped"]


def _settings(policy: Policy, clipping: list[str]) -> list[str]:
    scale = policy.loss_scale
    accumulated = dtype_name(policy.accumulate_dtype or policy.param_dtype)
    if policy.accumulate_dtype is None and policy.update != "nearest":
        accumulated += f" (float32 beyond {SHORT_SUM} micro-batches)"
    gradients = [f"reduced in {dtype_name(policy.reduce_dtype)}", f"accumulated in {accumulated}"]
    if policy.reproducible:
        gradients = ["added in float32, in the order of their micro-batches"]
    gradients += clipping
    if scale is not None:
        gradients.append(
            f"loss scale {f'from {scale.init:g}' if isinstance(scale, DynamicScale) else f'{scale:g}'}"
        )
    return [
        *([f"autocast: {dtype_name(policy.autocast)}"] if policy.autocast else []),
        f"gradients: {', '.join(gradients)}",
        f"update: {policy.update}, moments in {dtype_name(policy.state_dtype or policy.param_dtype)}",
    ]


def _products(policy: Policy, device: torch.device) -> list[str]:
    """torch's own switches, which decide what "computed in" a dtype means inside a product. No policy sets them."""
    if device.type == "cpu":
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        is_reduced = precision in ("tf32", "bf16")
        return [f"products: float32 matmuls in {precision}, where the processor has it"] if is_reduced else []
    if device.type != "cuda":
        return []
    cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    matmuls, convolutions = (
        "TF32" if switch.fp32_precision == "tf32" else "float32"
        for switch in (cublas, cudnn.conv)  # type: ignore[attr-defined]
    )
    line = f"products: float32 matmuls in {matmuls}, float32 convolutions in {convolutions}"
    may_be_narrow = {
        torch.bfloat16: cublas.allow_bf16_reduced_precision_reduction,
        torch.float16: cublas.allow_fp16_reduced_precision_reduction or cublas.allow_fp16_accumulation,
    }
    if (dtype := policy.autocast or policy.compute_dtype) in may_be_narrow:
        sums = f"may add partial sums in {dtype_name(dtype)}" if may_be_narrow[dtype] else "add in float32"
        line += f"; {dtype_name(dtype)} matmuls {sums}"
    return [line]


def _memory(footprint: Footprint, micro_batches: int | None) -> list[str]:
    accumulates = micro_batches is not None and micro_batches > 1
    count = max(1, sum(tensor.numel for tensor in footprint.plan.params))

    def total(parts: dict[str, Size]) -> str:
        whole, per_rank = map(sum, zip(Size(0, 0), *parts.values(), strict=True))
        return f"{whole / count:.1f} bytes per parameter, {amount(per_rank)} per rank"

    parts = footprint.state(micro_batches or 1)
    *first, last = [f"{name} ({size.whole / count:.1f})" for name, size in parts.items()] or ["no weights"]
    listed = f"{', '.join(first)} and {last}" if first else last
    lines = [f"{listed}: {total(parts)}"]
    if footprint.packed:
        each = parts["packed weights"].whole / sum(tensor.numel for tensor in footprint.packed)
        by_name = ", ".join(f"{name} {amount(size.per_rank)}" for name, size in parts.items())
        lines.append(f"a packed weight takes {each:.2f} bytes; on each rank: {by_name}")
    if micro_batches is None:
        several, many = footprint.state(2), footprint.state(SHORT_SUM + 1)
        if several != parts:
            lines.append(f"with several micro-batches a step: {total(several)}")
        if many != several:
            lines.append(f"with over {SHORT_SUM} micro-batches a step: {total(many)}")
    return lines + _within_a_step(footprint, accumulates)


def _within_a_step(footprint: Footprint, accumulates: bool) -> list[str]:
    lines = []
    if footprint.frees_gradients(accumulates):
        lines.append(
            f"gradients that wait for their update: up to {amount(footprint.waiting_gradients())} more"
        )
    elif footprint.policy.update_in_backward:
        lines.append(f"update_in_backward frees no gradient: {footprint.why_gradients_stay(accumulates)}")
    if copies := footprint.compute_copies():
        lines.append(f"copies of the weights for forward and backward: up to {amount(copies)} more")
    if footprint.packed:
        lines.append(
            f"packed weights that are widened at once: up to {amount(footprint.widened_at_once())} more"
        )
    if footprint.backend.is_sharded:
        unit, size = footprint.largest_unit()
        lines.append(
            f"largest gathered unit: {amount(size)} ({unit.name or 'the root'}); "
            f"all that is gathered at once: about {amount(footprint.gathered_at_once())} more"
        )
    return lines
