"""Stepping an optimizer by its own rule, on the parameters themselves."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.clipping.clip import multiply_
from precisionwrap.internals import torch_private
from precisionwrap.model_libraries import torchao
from precisionwrap.numerics import noise
from precisionwrap.optim import guards
from precisionwrap.optim.granularity import Granularity, granularity_of
from precisionwrap.optim.state.layout import is_device_tensor, is_moment
from precisionwrap.optim.step import chunked, partial_step
from precisionwrap.optim.step.stepper import Batch, Stepper
from precisionwrap.shards.shard import Shard


class StockStepper(Stepper):
    """For a policy with no update rule. Where it can, it calls the optimizer's `step()` just as a script would."""

    def step(self, batch: Batch, count: int) -> None:
        if batch.gates is not None and self._needs_all_at_once:
            _multiply_by_gates(batch.gate_of)  # in a whole step, no gate is NaN
            batch = Batch(batch.factors)
        batch = self._apply_factors(batch)
        if batch.gates is not None or not batch.has_one_factor or len(batch.factors) < len(self.groups):
            with self.hooks():
                self.update(batch, count)
            return
        factor = next(iter(batch.factors.values()), 1.0)
        with (
            guards.trusted(),
            self._on_backend(),
            _scaling_in_kernel(self.optimizer, factor, self.device),
            _same_noise_on_all_ranks(self.optimizer, self.device, self.policy.seed, count),
        ):
            self.optimizer.step()

    @property
    def _needs_all_at_once(self) -> bool:
        return granularity_of(self.optimizer) is Granularity.UNKNOWN

    def _on_backend(self) -> AbstractContextManager[None]:
        """A backend may have a shortcut for one of torch's fused kernels, on its own model's weights."""
        first, *others = self.models
        is_fused = torch_private.takes_grad_scale(self.optimizer)
        return first.backend.stock_step() if is_fused and not others else nullcontext()

    def _apply_factors(self, batch: Batch) -> Batch:
        # torch's fused kernels take one factor a call, so that unscaling and clipping cost no pass of their own.
        is_fused = torch_private.takes_grad_scale(self.optimizer)
        if is_fused and (batch.has_one_factor or not self._needs_all_at_once):
            self.models.mark_unscaled(batch.factors)
            return batch
        return super()._apply_factors(batch)

    def _update(self, batch: Batch, count: int) -> None:
        for factor, shards in batch.by_factor().items():
            with _scaling_in_kernel(self.optimizer, factor, self.device):
                if batch.gates is None:
                    self._step_some(shards)
                    continue
                for run in _runs(shards, chunked.chunk_size(self.device)):  # this bounds the copies
                    self._step_gated({shard: batch.gate_of[shard] for shard in run})

    def _step_some(self, shards: Sequence[Shard]) -> None:
        partial_step.step(self.optimizer, [(shard.param, self.groups[shard]) for shard in shards])

    def _step_gated(self, gates: Mapping[Shard, Tensor]) -> None:
        """Step as usual, and then put the old values back where the gate is NaN."""
        old = {shard: {key: t.clone() for key, t in self._device_tensors(shard).items()} for shard in gates}
        _multiply_by_gates(gates)
        self._step_some(list(gates))
        for shard, gate in gates.items():
            closed = gate.isnan()
            for key, new in self._device_tensors(shard).items():
                if key in old[shard]:
                    torch.where(closed, old[shard][key], new, out=new)

    def _device_tensors(self, shard: Shard) -> dict[str | None, Tensor]:
        """The weight, under the key `None`, and the state that `take_back` does not restore."""
        tensors: dict[str | None, Tensor] = {None: shard.local}
        for key, value in self.optimizer.state.get(shard.param, {}).items():
            if is_device_tensor(value) or is_moment(key, value, shard.param):
                tensors[key] = shard.unwrap(value).detach()
        return tensors


def _multiply_by_gates(gates: Mapping[Shard, Tensor]) -> None:
    for shard, gate in gates.items():
        if (grad := shard.grad) is not None:
            multiply_([grad], gate)


def _runs(shards: Sequence[Shard], limit: int) -> Iterator[list[Shard]]:
    """Runs of at most `limit` local elements, or of one shard that has more."""
    run: list[Shard] = []
    size = 0
    for shard in shards:
        if run and size + shard.stop - shard.start > limit:
            yield run
            run, size = [], 0
        run.append(shard)
        size += shard.stop - shard.start
    if run:
        yield run


@contextmanager
def _scaling_in_kernel(optimizer: Any, factor: float, device: torch.device) -> Iterator[None]:
    if factor == 1:
        yield
        return
    optimizer.grad_scale = torch.full((), 1 / factor, dtype=torch.float32, device=device)
    try:
        yield
    finally:
        del optimizer.grad_scale


@contextmanager
def _same_noise_on_all_ranks(
    optimizer: Optimizer, device: torch.device, seed: int, count: int
) -> Iterator[None]:
    """torchao rounds with the global generator, which would part replicas that are seeded apart."""
    if not torchao.rounds_with_global_generator(optimizer):
        yield
        return
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        module: Any = torch.default_generator if on_cpu else torch.get_device_module(device)
        module.manual_seed(noise.key(seed, count, "", 0)[1] & 0xFFFFFFFF)
        yield
