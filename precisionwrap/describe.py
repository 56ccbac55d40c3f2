"""The plan as a table."""

from torch import nn

from precisionwrap.backends import backend_class
from precisionwrap.base import modules
from precisionwrap.errors import some
from precisionwrap.plan import float8
from precisionwrap.plan.plan import Plan, TensorPlan, make_plan
from precisionwrap.policy import DynamicScale, Policy
from precisionwrap.policy.fields import dtype_name
from precisionwrap.policy.sources import BackendSource, PolicySource, load_backend, load_policy
from precisionwrap.runtime.accumulate import held_aside_in
from precisionwrap.runtime.runtime import runtime_of


class Table(str):
    def __repr__(self) -> str:  # so that it reads as a table at a prompt
        return str(self)


def describe(model: nn.Module) -> str:
    """A table of the model's tensors: their dtypes, the reason for each exclusion, and the memory."""
    runtime = runtime_of(model)
    backend = runtime.backend
    shard_count = backend.shard_count if backend.is_sharded else None
    return _render(
        runtime.model, runtime.plan, runtime.policy, backend.description, runtime.world.size, shard_count
    )


def preview(
    model: nn.Module,
    policy: PolicySource,
    backend: BackendSource,
    world_size: int,
    shard_count: int | None = None,
) -> str:
    """What `describe` would say on `world_size` ranks, of which `shard_count` share one copy (by default, all).

    It needs no process group and no weights, and leaves the model as it is.
    """
    policy, config = load_policy(policy), load_backend(backend, world_size)
    plan, kind = make_plan(model, policy, config), backend_class(config.name)
    kind.adjust(plan)
    if policy.float8:
        plan.notes += float8.choose_linears(model, policy)[1]
    if not kind.is_sharded:
        return _render(model, plan, policy, config.name, world_size, None)
    return _render(
        model, plan, policy, f"{config.name} ({config.shard})", world_size, shard_count or world_size
    )


def _render(
    model: nn.Module, plan: Plan, policy: Policy, layout: str, ranks: int, shard_count: int | None
) -> Table:
    groups: dict[tuple[str, ...], list[TensorPlan]] = {}
    for tensor in plan.tensors:
        groups.setdefault(_columns(tensor, policy, sharded=shard_count is not None), []).append(tensor)
    rows: list[tuple[str, ...]] = [("", "tensors", "elements", "stored", "computed", "notes")]
    examples = [""]
    for (kind, *rest), tensors in groups.items():
        rows.append((kind, str(len(tensors)), f"{sum(t.numel for t in tensors):,}", *rest))
        examples.append(some(dict.fromkeys(modules.starred(t.name) for t in tensors), limit=2))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    units = f", {sum(bool(unit.sharded) for unit in plan.units)} units" if shard_count else ""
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
        "\n".join([*lines, "", *_settings(policy), *plan.notes, *_memory(plan, policy, shard_count)])
    )


def _columns(tensor: TensorPlan, policy: Policy, sharded: bool) -> tuple[str, ...]:
    kind = "buffers" if tensor.is_buffer else "trainable" if tensor.trainable else "frozen"
    stored = f"{dtype_name(tensor.storage)} + 8 bits" if tensor.hidden_bits else dtype_name(tensor.storage)
    notes = [reason for reason in (tensor.kept, tensor.fp32_output) if reason]
    if tensor.quantised:
        notes.append("quantised")
    if tensor.dithered:
        notes.append("dithered")
    if sharded and tensor.whole and not tensor.is_buffer:
        notes.append("whole on every rank")
    return kind, stored, dtype_name(tensor.compute), "; ".join(notes)


def _settings(policy: Policy) -> list[str]:
    clip, scale = policy.clip, policy.loss_scale
    gradients = [
        f"reduced in {dtype_name(policy.reduce_dtype)}",
        f"accumulated in {dtype_name(policy.accumulate_dtype or policy.param_dtype)}",
        f"clipped to {clip.norm_type:g}-norm {clip.max_norm:g}" if clip.max_norm else "not clipped",
    ]
    if scale is not None:
        gradients.append(
            f"loss scale {f'from {scale.init:g}' if isinstance(scale, DynamicScale) else f'{scale:g}'}"
        )
    return [
        *([f"autocast: {dtype_name(policy.autocast)}"] if policy.autocast else []),
        f"gradients: {', '.join(gradients)}",
        f"update: {policy.update}, moments in {dtype_name(policy.state_dtype or policy.param_dtype)}",
    ]


def _memory(plan: Plan, policy: Policy, shard_count: int | None) -> list[str]:
    def line(with_sums: bool) -> str:
        total = per_rank = 0.0
        for tensor in plan.params:
            size = tensor.numel * _bytes_per_element(tensor, policy, with_sums)
            total += size
            per_rank += size / shard_count if shard_count and not tensor.whole else size
        count = max(1, sum(tensor.numel for tensor in plan.params))
        unit, scale = ("GiB", 2**30) if per_rank >= 2**30 else ("MiB", 2**20)
        return f"{total / count:.1f} bytes per parameter, {per_rank / scale:.1f} {unit} per rank"

    alone, with_sums = line(with_sums=False), line(with_sums=True)
    lines = [f"weights, gradients and AdamW state: {alone}"]
    if with_sums != alone:
        lines.append(f"with several micro-batches a step: {with_sums}")
    return lines


def _bytes_per_element(tensor: TensorPlan, policy: Policy, with_sums: bool) -> int:
    size = tensor.storage.itemsize
    if tensor.trainable:
        size += tensor.storage.itemsize + 2 * tensor.state_dtype.itemsize  # the gradient and two moments
        size += 1 if tensor.hidden_bits else 0
        if with_sums and (dtype := held_aside_in(tensor, policy)) is not None:
            size += dtype.itemsize
    return size
