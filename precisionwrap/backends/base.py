"""What the rest of the package expects of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.backends.autograd_hooks import hook_outputs, weak_hook
from precisionwrap.backends.cast_on_access import Caster
from precisionwrap.backends.changes import Changes
from precisionwrap.backends.edits import Edits
from precisionwrap.errors import StateDictError
from precisionwrap.internals import torch_private
from precisionwrap.plan.plan import Plan, TensorPlan, Unit
from precisionwrap.policy import BackendConfig
from precisionwrap.ranks.meeting import Meetings
from precisionwrap.ranks.purposes import Ranks
from precisionwrap.reduce.interface import Bucket, Reducer
from precisionwrap.shards.shard import Shard


class Root(nn.Module):
    """What torch's wrappers wrap. Every method enters by this forward, so the root unit is gathered for each."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Backend(ABC):
    """Decides where a model's weights and gradients lie on the ranks, and hands forward its compute copies.

    `wrap_model` calls `place` for each unit, inner before outer, and then `finish`. From then on the backend
    calls `on_backward` whenever autograd reaches the model, by any route, before a gradient is written.
    """

    is_sharded: ClassVar[bool] = False
    keeps_shapes: ClassVar[bool] = (
        True  # whether a stored parameter has the shape that it had before wrapping
    )
    keeps_gradient_memory: ClassVar[bool] = False  # even after `.grad` is set to `None`
    to_plain: Any = None  # a function, if modules cannot use a whole weight as it is stored

    def __init__(
        self, model: nn.Module, config: BackendConfig, reducer: Reducer, mesh: DeviceMesh | None
    ) -> None:
        self.model, self.config, self.reducer = model, config, reducer
        self.ranks, self.device = Ranks.unsharded(reducer.group, config.context), reducer.group.device
        self.root: nn.Module = Root(model)
        self.meetings = Meetings(self.ranks.all)
        self.edits = Edits()
        self.caster = Caster(self.edits, self.to_plain)
        self.on_backward: Callable[[], None] = lambda: None
        self.shards: list[Shard] = []
        self.other_gathers: list[Unit] = []  # the units for whose calls other code gathers weights too
        self.description = config.name
        self.reached: set[TensorPlan] = set()  # the parameters that this backward has a gradient for
        self._backward_at_weights = -1  # the id of the latest backward that has reached a parameter
        self.changes = Changes()
        self.scope: object | None = (
            None  # during forward, what `scope_of` gives for the weights that are in place
        )

    @property
    def is_alone(self) -> bool:
        """Whether the weights are plain tensors that no other rank has to agree with."""
        return self.ranks.all.size == 1 and not self.is_sharded

    # Wrapping

    @classmethod
    def adjust(cls, plan: Plan) -> None:
        """Add this backend's own limits to the plan."""

    @abstractmethod
    def place(self, unit: Unit) -> list[Shard]:
        """Shard a unit whose tensors have just been given memory. Returns a shard for each parameter."""

    def finish(self, shards: list[Shard]) -> None:
        self.shards = shards
        trainable = [shard for shard in shards if shard.plan.trainable]
        for shard in trainable:
            shard.param.register_hook(weak_hook(self._gradient_reaches, shard.plan))
        self._outside_units = [shard for shard in trainable if shard.plan.whole or not self.is_sharded]
        self.reducer.attach(trainable, self._outside_units, self._show_gradients, self.meetings)

    # Forward

    def forward(self, call: Callable[[], Any]) -> Any:
        """Run `call` with the compute weights in place."""
        self.edits.begin_forward(self.model.training)
        self.scope = self.model
        try:
            with self.caster.forward():
                output = self.root(call)
        finally:
            self.scope = None
        self._after_forward(output)
        return output

    def scope_of(self, shard: Shard) -> object:
        """While `scope` is this, `can_use(shard)` holds. That spares most modules the question."""
        return self.model

    @abstractmethod
    def can_use(self, shard: Shard) -> bool:
        """Whether a module that read this weight now would get something that it can compute with."""

    def require_own_part(self, tensor: Tensor, shard: Shard) -> None:
        """Raise if a saved tensor is one rank's part of a whole, and not the part that this rank holds."""
        if is_distributed(tensor):
            raise StateDictError(
                f"The saved state of {shard.name} is one rank's shard, as fsdp2 saves it, but this model is on "
                f'{self.config.name}. Pass backend="fsdp2" and load each rank\'s own file. A save_checkpoint from '
                "there loads on any backend."
            )

    def before_other_gather(self, unit: Unit) -> None:
        """One of `other_gathers` is being called. Every rank that shares its weights must do the same."""

    def follow_unfreezing(self) -> None:
        """`requires_grad` has changed on some trainable parameters, alike on all ranks. A forward comes next."""

    def check_storage(self) -> None:
        """Raise if other code has given a parameter new data that this backend would not use."""

    def order_parameters(self) -> None:
        """Put each module's parameters back in the order that they had before wrapping."""

    def release(self) -> None:
        """Drop gathered weights, which a change to the shards would leave stale."""

    @contextmanager
    def stock_step(self) -> Iterator[None]:
        """Around a wrapped optimizer's call of its inner one's `step()`, which holds only wrapped models' weights."""
        yield

    def note_change(self, shards: Sequence[Shard]) -> None:
        """These weights are being updated or loaded, so a backward that still needs the old values must raise."""
        self.changes.note(shards)
        # Kernels write by address, and FSDP gathers into the tensors that autograd has saved.
        torch.autograd.graph.increment_version(self._saved_by_autograd(shards))

    def _saved_by_autograd(self, shards: Sequence[Shard]) -> list[Tensor]:
        return [shard.param for shard in shards]

    def take_call_hash(self) -> int:
        """A small number that differs between ranks if something has gone wrong since it was last taken.

        Ranks may have called different units, which mixes up weights, or one may have lost a change to a weight.
        """
        return self.ranks.all.rank + 1 if self.edits.lost else 0

    # Backward

    def begin_backward(self, sync: bool) -> None:
        """Called before the first gradient is written. Without `sync`, gradients may stay local."""
        self.reached.clear()
        self.caster.before_backward()
        self.reducer.begin(sync)

    @abstractmethod
    def final_gradients(self, unit: Unit, shards: list[Shard]) -> list[Shard]:
        """Of a unit that backward has left for good, the shards whose gradients are complete and averaged."""

    @contextmanager
    def using_up(self, unit: Unit, shards: list[Shard]) -> Iterator[None]:
        """Around an update of `final_gradients` during backward, which sets their `.grad` to `None`."""
        yield

    def collect(self) -> None:
        """Called when autograd has written all that it will."""
        self.reducer.collect()

    @abstractmethod
    def reduce(self) -> None:
        """Finish averaging gradients over ranks, at the end of a backward that began with `sync`."""

    def end_backward(self, wrote_gradients: bool) -> None:
        """Called last, after every backward that reached the model."""

    def abandon_backward(self) -> None:
        """Be ready for a forward, after a backward that raised. What is in `.grad` no longer matters."""
        self.reducer.abandon()

    @abstractmethod
    def _after_forward(self, output: Any) -> None:
        """Report changes to weights that were lost, and have a backward from `output` call `on_backward`."""

    def _follow_output(self, output: Any) -> None:
        hook_outputs(output, partial(self._output_reached, object(), self.changes.now))

    def _output_reached(self, forward: object, time: int, _: Tensor | None = None) -> None:
        self.on_backward()
        self.changes.reach(time)
        self.reducer.note_forward(forward)

    def _gradient_reaches(self, tensor: TensorPlan) -> None:
        """Autograd is about to write to a stored parameter."""
        if (backward := torch_private.backward_id()) != self._backward_at_weights:
            self.on_backward()
            self._backward_at_weights = backward
        self.reached.add(tensor)
        if self.reducer.is_open:
            if not self.is_sharded:  # among FSDP's collectives, ranks might send at different points
                self.reducer.send_what_is_written()
            self.reducer.note_write(tensor)

    def _show_gradients(self, bucket: Bucket, flat: Tensor | None) -> None:
        """Make each `.grad` in the bucket a view of `flat`, or `None`."""
        if flat is None:
            for shard in bucket.shards:
                shard.param.grad = None
            return
        for shard, view in bucket.views(flat):
            shard.param.grad = self._like_param(shard, view.view(shard.unwrap(shard.param).shape))

    def _like_param(self, shard: Shard, local: Tensor) -> Tensor:
        """The reverse of `shard.unwrap`."""
        return local

    def _whole(self, tensor: TensorPlan, unwrap: Callable[[Tensor], Tensor] = lambda t: t) -> Shard:
        param = tensor.get()
        assert isinstance(param, nn.Parameter)
        shard = Shard(tensor, param, start=0, owner=self.ranks.all.rank == 0, unwrap=unwrap)
        self.caster.manage(shard)
        return shard


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is one of torch's tensors that hold only this rank's part. It imports none of them."""
    return any(kind.__module__.startswith("torch.distributed") for kind in type(tensor).__mro__)
