"""How an optimizer rounds 16-bit weights. Unless the arithmetic is torch's own, that has to be measured."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.diagnostics.records import Record, Rounding
from precisionwrap.diagnostics.watch import internals, sampling, updates
from precisionwrap.diagnostics.watch.inventory import Weight
from precisionwrap.optim import lost
from precisionwrap.optim.optimizer import WrappedOptimizer


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    return list(optimizer.optimizers) if isinstance(optimizer, WrappedOptimizer) else [optimizer]


def declared(optimizer: Optimizer, held: dict[str, Weight]) -> dict[str, Rounding]:
    """What can be said of each weight's rounding without looking at it."""
    stepped_by_torch = {
        id(param)
        for inner in inner_optimizers(optimizer)
        if type(inner).step.__module__.startswith("torch.")
        for group in inner.param_groups
        for param in group["params"]
    }

    def of(weight: Weight) -> Rounding:
        if weight.policy is not None and weight.policy.update != "nearest":
            return "unbiased"
        return "nearest" if id(weight.param) in stepped_by_torch else "unknown"

    return {name: of(weight) for name, weight in held.items()}


def snapshot_of(weight: Weight) -> lost.Snapshot | None:
    local, grad = weight.local, weight.grad
    if local is None or grad is None or not grad.numel():
        return None
    return lost.Snapshot.take(local, weight.hidden, grad)


class RoundingWatch:
    def __init__(self) -> None:
        self.snapshots: dict[Weight, lost.Snapshot] = {}

    def before_step(
        self, record: Record, held: dict[str, Weight], earlier: Mapping[int, lost.Snapshot]
    ) -> None:
        """`earlier` is of the weights that have been updated already, by their ids."""
        in_doubt = [
            held[name]
            for name, sample in record.samples.items()
            if sample.rounding in ("unbiased", "unknown") and held[name].param.dtype in sampling.HALVES
        ]
        self.snapshots = {}
        for weight in lost.evenly_chosen(in_doubt):
            if (snapshot := earlier.get(id(weight.param)) or snapshot_of(weight)) is not None:
                self.snapshots[weight] = snapshot

    def after_step(self, record: Record, optimizer: Optimizer) -> None:
        snapshots, self.snapshots = self.snapshots, {}
        now = {weight: local for weight in snapshots if (local := weight.local) is not None}
        # A model may be spread over several devices, and one of them gives evidence enough.
        device = next((local.device for local in now.values()), None)
        now = {weight: local for weight, local in now.items() if local.device == device}
        if not now:
            return
        changes = [snapshots[weight].change(local, weight.hidden) for weight, local in now.items()]
        due = _due_by_adam(optimizer, {weight: snapshots[weight] for weight in now})
        record.tally = lost.count([snapshots[weight] for weight in now], changes, due).tolist()
        record.keeps_remainders = all(
            _keeps_remainder(optimizer, weight, local) for weight, local in now.items()
        )


def _due_by_adam(optimizer: Optimizer, snapshots: dict[Weight, lost.Snapshot]) -> Tensor | None:
    """How far each tensor was due to move, if a policy steps them all for torch's Adam with plain moments.

    That needs no small weights, so it also serves for a tiny model, or for gains that are all near 1.
    """
    if not all(isinstance(inner, torch.optim.Adam) for inner in inner_optimizers(optimizer)):
        return None
    groups, distances = updates.groups_of(optimizer), []
    for weight, snapshot in snapshots.items():
        state, group = optimizer.state.get(weight.param, {}), groups[id(weight.param)]
        first = weight.piece.local(state.get("exp_avg"))
        second = weight.piece.local(state.get("max_exp_avg_sq", state.get("exp_avg_sq")))
        if weight.policy is None or first is None or second is None or not second.is_floating_point():
            return None
        (beta1, beta2), step = group["betas"], float(state["step"])
        mean = first.take(snapshot.positions).float() / (1 - beta1**step)
        root = (second.take(snapshot.positions).float() / (1 - beta2**step)).sqrt()
        distance = group["lr"] * mean.abs() / (root + group["eps"])
        distances.append(distance.where(snapshot.spacing.isfinite(), torch.nan).nanmean())
    return torch.stack(distances).nan_to_num()[:, None]


def _keeps_remainder(optimizer: Optimizer, weight: Weight, local: Tensor) -> bool:
    """Whether the optimizer's state holds what rounding took off, as a Kahan sum or a wider copy does.

    Such a weight may rightly stand still for hundreds of steps. A remainder is known by its size: it has
    either sign, and is nowhere above the spacing, however small the weight.
    """
    if weight.policy is not None and weight.policy.update != "nearest":
        return False
    positions = lost.positions_in(local)
    values, info = local.take(positions).float(), torch.finfo(local.dtype)
    bound = values.abs().clamp(min=info.tiny) * info.eps
    for entry in optimizer.state.get(weight.param, {}).values():
        if not internals.has_values(entry) or (state := weight.piece.local(entry)) is None:
            continue
        if internals.is_readable(state) and state.is_floating_point() and state.device == local.device:
            kept = state.take(positions).float()
            if any((rest.abs() <= bound).all() and (rest < 0).any() for rest in (kept, kept - values)):
                return True
    return False
