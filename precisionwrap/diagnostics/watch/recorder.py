"""Turns the events of a training loop into one record for each optimizer step."""

import gc
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.backends import observe
from precisionwrap.diagnostics.records import Framework, Record
from precisionwrap.diagnostics.watch import internals, rounding, sampling, script, updates
from precisionwrap.diagnostics.watch.averages import AverageWatch
from precisionwrap.diagnostics.watch.collectives import GatherWatch, note_sum
from precisionwrap.diagnostics.watch.forward import ForwardWatch
from precisionwrap.diagnostics.watch.gradients import GradientWatch
from precisionwrap.diagnostics.watch.in_backward import InBackwardWatch
from precisionwrap.diagnostics.watch.inventory import Inventory, on_the_heap
from precisionwrap.diagnostics.watch.loss import half_parts
from precisionwrap.internals.nested import tensors_in
from precisionwrap.policy.fields import dtype_name

Optimizer = torch.optim.Optimizer


def rank_and_world() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class _Known:
    number: int
    size: int = -1  # how many parameters it held when last looked at
    orphans: int = 0


class Recorder:
    def __init__(self, write: Callable[[Record], None], guard: Callable[[Any], Any]) -> None:
        self.write = write
        self.inventory = Inventory()
        self.forward = ForwardWatch(self.inventory, guard)
        self.gradients = GradientWatch(self.inventory)
        self.gathers = GatherWatch(guard)
        self.rounding = rounding.RoundingWatch()
        self.averages = AverageWatch(self.inventory)
        self.in_backward = InBackwardWatch()
        self.record = Record(0, 0, 1)
        self.optimizers: dict[Optimizer, _Known] = {}
        self.described: set[str] = set()
        self.searched = False
        self.half_sums = False
        self.framework: Framework | None = None

    def before_backward(self) -> None:
        self.framework = self.framework or script.framework()
        self.record.backwards += 1
        self.half_sums |= any(observe.sums_in_compute_dtype(model.root) for model in self.inventory.models)

    def after_backward(self, roots: Any) -> None:
        if not self.searched:
            self.searched = True
            self.inventory.search(set())
        record = self.record
        self.forward.after_backward(record)
        self.gradients.after_backward()
        record.loss_scale = self.gradients.scale()
        record.autocast = self.inventory.autocast is not None
        for root in tensors_in(roots):
            record.half_loss |= half_parts(root)
        losses = [
            root.detach() for root in tensors_in(roots) if root.numel() == 1 and internals.is_readable(root)
        ]
        if losses:
            loss = sum(map(float, losses)) * self._ranks_summed_over() / record.loss_scale
            record.loss = (record.loss or 0.0) + loss

    def _ranks_summed_over(self) -> int:
        """A run's loss is the mean over ranks. Under `reproducible`, each backward is given a part of a sum."""
        runtimes = [model.runtime for model in self.inventory.models if model.runtime]
        return max(
            (runtime.ranks.data.size for runtime in runtimes if runtime.policy.reproducible), default=1
        )

    def before_all_reduce(self, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.record.backwards:
            note_sum(self.record, tensor, *args, **kwargs)

    @np.errstate(all="ignore")  # inf and NaN are what it is there to record
    def before_step(self, optimizer: Optimizer, step: int) -> None:
        self.gathers.end_step()
        record, groups = self.record, updates.groups_of(optimizer)
        known = self.optimizers.setdefault(optimizer, _Known(len(self.optimizers) + 1))
        if known.size != len(groups):
            known.size, known.orphans = (
                len(groups),
                self.inventory.admit(optimizer, f"optimizer#{known.number}"),
            )
        record.step, record.orphans, record.samples = step, known.orphans, {}
        record.optimizer = known.number

        weights = self.inventory.weights
        held = {name: weight for name, weight in weights.items() if id(weight.param) in groups}
        divisor = self.gradients.before_step(record, optimizer, held)
        # The first optimizer's record also covers the weights that none holds.
        sampled = weights if known.number == 1 else held
        record.samples = updates.sample_before(sampled, groups, divisor, self.in_backward.looks)
        declared = rounding.declared(optimizer, held)
        for name, sample in record.samples.items():
            sample.rounding = declared.get(name)
            if name not in self.described:
                self.described.add(name)
                record.specs[name] = weights[name].spec(self.inventory.autocast)
            if self.half_sums and (compute := weights[name].piece.compute) in sampling.HALVES:
                sample.summed_in = dtype_name(compute)
        self.rounding.before_step(record, held, self.in_backward.snapshots)
        if known.number == 1:
            self.averages.before_step(record)
        if step == 1:
            record.setup, record.buffers = self._setup(optimizer), self.inventory.half_buffers()

    @np.errstate(all="ignore")
    def after_step(self, optimizer: Optimizer) -> None:
        updates.sample_after(self.inventory.weights, self.record.samples, optimizer)
        self.rounding.after_step(self.record, optimizer)
        self.in_backward.forget(updates.groups_of(optimizer))
        self._send()

    def idle_weights(self) -> dict[str, int]:
        """The weights that only an optimizer that has yet to step holds: their names and ids."""
        stepped = {param for optimizer in self.optimizers for param in updates.groups_of(optimizer)}
        left = {name: id(w.param) for name, w in self.inventory.weights.items() if id(w.param) not in stepped}
        if not left:
            return {}
        gc.collect()
        # A wrapper has no groups of its own, and is found through the optimizer inside it.
        optimizers = [optimizer for optimizer in on_the_heap(Optimizer) if "param_groups" in vars(optimizer)]
        held = {param for optimizer in optimizers for param in updates.groups_of(optimizer)}
        return {name: param for name, param in left.items() if param in held}

    def abandon(self, step: int) -> None:
        """The script ends within a step. An inf or a NaN may be why."""
        self.gathers.end_step()
        if self.forward.points and not self.searched:
            self.inventory.search(set())
        self.forward.after_backward(self.record)
        if self.record.origin is not None:
            self.record.step, self.record.samples = step, {}
            self._send()

    def _send(self) -> None:
        record, self.record, self.half_sums = self.record, Record(0, 0, 1), False
        record.rank, record.world = rank_and_world()
        record.script, record.framework = script.script_name(), self.framework or "loop"
        record.gathers, self.gathers.in_loss = self.gathers.in_loss, []
        for module, dtype in self.forward.half_statistics.items():
            if (name := self.inventory.module_name(module)) is not None:
                record.statistics[name] = dtype_name(dtype)
        self.write(record)

    def _setup(self, optimizer: Optimizer) -> dict[str, str]:
        weights, models = list(self.inventory.weights.values()), self.inventory.models
        runtime = models[0].runtime if models else None
        backend = models and observe.backend_of(runtime.backend.root if runtime else models[0].root)
        float8 = any("Float8" in type(weight.module).__name__ for weight in weights)
        device = weights[0].param.device if weights else torch.device("cpu")
        matmul = observe.matmul_dtype(device, [module for model in models for module in model.root.modules()])
        return {
            "torch": torch.__version__,
            "device": device.type,
            "backend": backend or "none",
            "optimizer": ", ".join(type(inner).__name__ for inner in rounding.inner_optimizers(optimizer)),
            "policy": "yes" if runtime else "no",
            "moments": dtype_name((runtime and runtime.policy.state_dtype) or torch.float32),
            "matmul": "float8_e4m3fn" if float8 else dtype_name(matmul),
        }
