"""What FSDP1 and FSDP2 share: the mesh, the tensors left whole, and following each call of a unit."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from precisionwrap.backends import lockstep
from precisionwrap.backends.autograd_hooks import hook_outputs
from precisionwrap.backends.base import Backend
from precisionwrap.backends.calls import Call, Calls
from precisionwrap.backends.edits import refuse_lost, watch_gathered
from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.internals.owners import Owners
from precisionwrap.plan.plan import TensorPlan, Unit
from precisionwrap.policy import BackendConfig
from precisionwrap.ranks.startup import ensure_group
from precisionwrap.reduce.interface import Reducer
from precisionwrap.shards.shard import Shard

SHARDED_WAY_OUT = 'Each rank holds only shards, so make that call on every rank, or pass backend="ddp".'
OTHER_SHARD_WAY_OUT = (
    "Have each rank save and load a file of its own, or use save_checkpoint, which loads on any layout. For rank "
    '0 to save alone, pass backend="ddp".'
)
PENALTY_WAY_OUT = (
    "For a penalty on the weights, use the optimizer's weight_decay, or add the penalty's gradient, "
    "`2 * strength * param.detach()`, to each `param.grad` after backward."
)
_AS_IT_IS = nullcontext()


class ShardedBackend(Backend):
    """A subclass calls `_before_gather`, `_after_gather` and `_after_unit` around each unit but the root.
    It calls the first two from code that is never compiled.

    FSDP gathers a unit for backward when a gradient reaches the unit's outputs. A loss may also start from a
    feature inside the unit, so here the output of any module with weights leads to the same gather.
    """

    is_sharded = True

    def __init__(
        self, model: nn.Module, config: BackendConfig, reducer: Reducer, mesh: DeviceMesh | None
    ) -> None:
        super().__init__(model, config, reducer, mesh)
        ensure_group(self.ranks.all)
        if mesh is None:
            mesh = init_device_mesh(self.device.type, (self.ranks.all.size,))
        elif mesh.ndim == 2 and not mesh.mesh_dim_names:  # FSDP2 insists on names
            names = ("replicate", "shard")
            mesh = DeviceMesh.from_group(
                mesh.get_all_groups(), mesh.device_type, mesh.mesh, mesh_dim_names=names
            )
        self.mesh = mesh
        self.ranks = self.ranks.sharded_over(mesh)
        self.description = f"{config.name} ({config.shard}, mesh {' x '.join(map(str, self.mesh.shape))})"
        self.wrappers: dict[Unit, Any] = {}  # FSDP's module for each unit; the root is last
        self._calls = Calls()
        self._updating_stream: Any = None  # the one in which this backward has updated weights

    def finish(self, shards: list[Shard]) -> None:
        super().finish(shards)
        *inner, self._root_unit = self.wrappers
        names = [unit.name for unit in (*inner, *self.other_gathers)]
        self._lockstep = lockstep.Lockstep(self.ranks.all, names, self.config.name)
        shard_of = {shard.plan: shard for shard in shards}
        self._shards_in = {unit: [shard_of[tensor] for tensor in unit.sharded] for unit in self.wrappers}
        self._unit_of = {tensor: unit for unit in self.wrappers for tensor in unit.params}
        for module in {module for shard in shards for module, _ in shard.plan.slots.values()}:
            _backends.add(module, self)
            module.register_forward_hook(_after_module)
        for unit, own in self._shards_in.items():
            if self.reducer.diverts and (trainable := [shard for shard in own if shard.plan.trainable]):
                self._divert_gradients(unit, trainable)

    def forward(self, call: Callable[[], Any]) -> Any:
        if not torch_private.in_backward():
            self._meet_for_a_new_mode()
            self.release()  # an earlier forward may have left weights gathered, which have changed since
        try:
            return super().forward(partial(self._run_root, call))
        except BaseException:
            self._calls.running.clear()
            if not torch_private.in_backward():
                self._reset()
            refuse_lost(self.edits.take_lost())  # such a change often makes autograd raise
            raise

    @torch_private.never_compiled
    def _meet_for_a_new_mode(self) -> None:
        """Scripts that were written for DDP often evaluate on rank 0 alone."""
        if not self.edits.has_seen(self.model.training):
            mode = "training" if self.model.training else "evaluation"
            self.meetings.meet(f"the first forward in {mode} mode", SHARDED_WAY_OUT)

    def scope_of(self, shard: Shard) -> object:
        return self._unit_of.get(shard.plan, shard)  # `scope` is never a shard

    def can_use(self, shard: Shard) -> bool:
        return shard.plan.whole is not None or shard.plan.get() is not shard.param

    def before_other_gather(self, unit: Unit) -> None:
        if unit not in self.wrappers:
            self._before_gather(unit)

    def take_call_hash(self) -> int:
        return self._lockstep.take_hash() + super().take_call_hash()

    def reduce(self) -> None:
        self.reducer.average_whole(self._outside_units)

    def final_gradients(self, unit: Unit, shards: list[Shard]) -> list[Shard]:
        return shards if shards and not self.reducer.diverts and self._is_reduced(unit) else []

    @contextmanager
    def using_up(self, unit: Unit, shards: list[Shard]) -> Iterator[None]:
        """The update follows the reduction in its stream, so the rest of backward waits for neither."""
        module: Any = torch.get_device_module(self.device)
        stream = self._updating_stream = self._stream_of_reductions(unit)
        stream.wait_stream(module.current_stream())
        for shard in shards:
            if (grad := shard.grad) is not None and not grad.is_cpu:
                grad.record_stream(stream)  # an earlier micro-batch may have made it in another stream
        with module.stream(stream):
            yield

    def collect(self) -> None:
        self._wait_for_updates()
        super().collect()

    def _wait_for_updates(self) -> None:
        stream, self._updating_stream = self._updating_stream, None
        if stream is not None:
            torch.get_device_module(self.device).current_stream().wait_stream(stream)

    def end_backward(self, wrote_gradients: bool) -> None:
        if self._calls.entered:
            self._calls.next_round()

    def abandon_backward(self) -> None:
        self._calls.next_round()
        self._calls.running.clear()
        self._wait_for_updates()
        self._reset()
        super().abandon_backward()

    # What each FSDP does in its own way

    @abstractmethod
    def _reset(self) -> None:
        """Reshard every unit, and clear the state that an interrupted pass left in FSDP. No collective."""

    @abstractmethod
    def _show_shards(self) -> None:
        """Put the stored parameters back in their modules, while gathered ones wait for backward."""

    @abstractmethod
    def _gather_for_backward(self, call: Call) -> None:
        """Gather the unit's weights again, as FSDP would when a gradient reaches its output."""

    @abstractmethod
    def _check_direct_gradient(self, tensor: TensorPlan) -> None:
        """Raise unless a gradient that goes straight to a shard, and not to its gathered weight, is right."""

    @abstractmethod
    def _is_reduced(self, unit: Unit) -> bool:
        """Whether this backward has begun to reduce the unit's gradients."""

    @abstractmethod
    def _stream_of_reductions(self, unit: Unit) -> Any:
        """The one in which a unit's reduced gradient is written."""

    @abstractmethod
    def _divert_gradients(self, unit: Unit, shards: list[Shard]) -> None:
        """Have the unit's gradients sent to the reducer, at the moment when FSDP would reduce them."""

    # Following calls

    def _run_root(self, call: Callable[[], Any]) -> Any:
        self._begin_root()
        output = None
        try:
            output = call()
        finally:
            self._after_unit(self._root_unit, output)
        self._end_root()
        return output

    @torch_private.never_compiled
    def _begin_root(self) -> None:
        self._after_gather(self._root_unit)

    @torch_private.never_compiled
    def _end_root(self) -> None:
        self._reach(lockstep.END)

    @torch_private.never_compiled
    def _after_forward(self, output: Any) -> None:
        if torch_private.in_backward():
            return
        if torch.is_grad_enabled():
            self._show_shards()
            if self.reducer.diverts:  # otherwise it is enough that the root unit is followed
                self._follow_output(output)
        else:
            self.release()  # no backward will do it
        if self.edits.is_first or self.ranks.all.size == 1:  # otherwise the step raises, on all ranks
            refuse_lost([name for names in self.ranks.all.gather(self.edits.take_lost()) for name in names])

    def _before_gather(self, unit: Unit) -> None:
        if self._calls.running:
            self._reach(unit.name)
        elif torch.is_grad_enabled() and not torch_private.in_backward():
            raise PolicyError(
                f"{unit.name} was called from outside the model, where {self.config.name} cannot follow its "
                "gradients. Call it from the model's forward, or from a method named in "
                "wrap_model(..., methods=[...])."
            )

    def _reach(self, name: str) -> None:
        if not torch_private.in_backward():
            self._lockstep.reach(name)

    def _after_gather(self, unit: Unit) -> None:
        call = self._calls.begin(unit, self.changes.now, torch.is_grad_enabled())
        self.scope = unit if self.caster.in_forward else None
        if not torch_private.in_backward():
            call.marks = [watch_gathered(shard.plan.get()) for shard in self._shards_in[unit]]

    @torch_private.never_compiled
    def _after_unit(self, unit: Unit, output: Any) -> None:
        """Also called if the unit has raised."""
        if (call := self._calls.end(unit)) is not None:
            self.scope = call.outer.unit if call.outer and self.caster.in_forward else None
            for shard, before in zip(self._shards_in[unit], call.marks, strict=False):
                if (gathered := shard.plan.get()) is None:
                    raise PolicyError(
                        f"forward took {shard.name} out of its module's parameters, as peft's target_parameters "
                        f"does, and {self.config.name} cannot follow that. Use fsdp2 or ddp."
                    )
                self.edits.inspect_gathered(gathered, shard, before)
            hook_outputs(output, partial(self._enter, call))

    def _enter_latest(self, unit: Unit) -> None:
        """For a backward that reaches a gathered weight with no module's output on the way."""
        if unit not in self._calls.entered and unit in self._calls.latest:
            self._enter(self._calls.latest[unit])

    def _enter(self, call: Call, _: Tensor | None = None) -> None:
        """Backward has reached something that `call` computed."""
        if not self._calls.needs_gather(call):
            return
        if torch.is_grad_enabled():
            raise PolicyError(
                f"create_graph=True, as in a gradient penalty, needs the weights again after {self.config.name} "
                "has freed them. Use ddp for this model."
            )
        self.on_backward()
        self.changes.reach(call.time)
        if call.outer is not None:
            self._enter(call.outer)
        self._gather_for_backward(call)
        self._calls.note_entered(call)

    def _gradient_reaches(self, tensor: TensorPlan) -> None:
        if tensor.whole is None:
            self._check_direct_gradient(tensor)
        super()._gradient_reaches(tensor)


def outside_inference_mode() -> AbstractContextManager[object]:
    """For FSDP's own bookkeeping, whose tensors outlive the forward and must then be usable in training."""
    if not torch.is_inference_mode_enabled():
        return _AS_IT_IS
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    return stack


_backends: Owners[ShardedBackend] = Owners()


def _after_module(module: nn.Module, args: Any, output: Any) -> None:
    if is_dynamo_compiling():
        return
    backend = _backends.get(module)
    if backend is not None and backend._calls.running:
        hook_outputs(output, partial(backend._enter, backend._calls.running[-1]))
