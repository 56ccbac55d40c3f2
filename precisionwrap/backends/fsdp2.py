"""FSDP2: each parameter is a DTensor, split along its first dimension."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Replicate

from precisionwrap.backends.autograd_hooks import weak_hook
from precisionwrap.backends.calls import Call
from precisionwrap.backends.sharded import (
    OTHER_SHARD_WAY_OUT,
    PENALTY_WAY_OUT,
    ShardedBackend,
    outside_inference_mode,
)
from precisionwrap.errors import PolicyError, StateDictError, some
from precisionwrap.internals import torch_private, versions
from precisionwrap.internals.nested import Arguments, map_through_tuples
from precisionwrap.internals.torch_private import storage_id
from precisionwrap.plan.plan import TensorPlan, Unit
from precisionwrap.shards.shard import Shard


class Fsdp2(ShardedBackend):
    """`fully_shard` is applied to each unit's module in place, and a rank holds some rows of each parameter.

    The tensors that stay whole become replicated DTensors, which are cast on access as on one process.
    """

    @staticmethod
    def to_plain(param: Any) -> Tensor:
        return param.to_local() if is_dynamo_compiling() else _ToLocal.apply(param)

    def place(self, unit: Unit) -> list[Shard]:
        if not unit.name:
            self._wrap(unit, self.root)
        elif unit.sharded:
            self._wrap_between_hooks(unit)
        return [self._replicated(tensor) if tensor.whole else self._sharded(tensor) for tensor in unit.params]

    def finish(self, shards: list[Shard]) -> None:
        super().finish(shards)
        # FSDP2's hooks would reshard a unit, even in the middle of its forward.
        with torch_private.dropping_new_state_dict_hooks(self.model.modules()):
            root = self.wrappers[self._root_unit]
            root._get_fsdp_state()._lazy_init()  # or the first unit that is called is taken for the root
        # It changes when `.data` is assigned, which leaves a DTensor's local tensor as it was.
        self._storages = {shard: storage_id(shard.param) for shard in shards if not shard.plan.quantised}
        self._stored = {shard.plan: shard.param for shard in shards}
        # FSDP2 makes each gathered parameter at its unit's first gather, and keeps it.
        self._gathered: dict[TensorPlan, Tensor] = {}
        self._never_gathered = set(self.wrappers)

    def can_use(self, shard: Shard) -> bool:
        if shard.plan.whole is None or shard.plan.quantised:
            return super().can_use(shard)
        return self.caster.in_forward or torch_private.in_backward()  # elsewhere it is a DTensor

    def require_own_part(self, tensor: Tensor, shard: Shard) -> None:
        if not isinstance(tensor, DTensor):
            return
        # A mesh remembers where it was made, even in a file.
        theirs, ours = _place_in(tensor.device_mesh), _place_in(self.mesh)
        if theirs != ours:
            raise StateDictError(
                f"The saved state of {shard.name} is {theirs}, but this rank holds {ours}. {OTHER_SHARD_WAY_OUT}"
            )

    def check_storage(self) -> None:
        assigned = [shard for shard, before in self._storages.items() if storage_id(shard.param) != before]
        if assigned:
            self._storages.update({shard: storage_id(shard.param) for shard in assigned})
            raise PolicyError(
                f"`.data` was assigned on {some(shard.name for shard in assigned)}, which has no effect on "
                "fsdp2. Change it in place: `param.data.copy_(values)`."
            )

    def release(self) -> None:
        for wrapper in self.wrappers.values():
            wrapper.reshard()

    def _reset(self) -> None:
        versions.reset_iteration(self.wrappers[self._root_unit])
        for unit in self.wrappers:
            for param in self._params_of(unit):
                if hasattr(param, "_unsharded_param"):
                    param.unsharded_param.grad = None

    def _show_shards(self) -> None:
        for param in self._gathered_params():
            param._setattr_on_modules(param.sharded_param)

    def _gather_for_backward(self, call: Call) -> None:
        if not self._calls.entered:  # recomputation reads the weights from their modules
            for param in self._gathered_params():
                param._setattr_on_modules(param.unsharded_param)
        self.wrappers[call.unit]._get_fsdp_state()._pre_backward(None)

    def _check_direct_gradient(self, tensor: TensorPlan) -> None:
        if self.reducer.is_open:
            raise PolicyError(
                f"The loss has a term that was computed from {tensor.name} outside the model's forward, which "
                f"reproducible cannot add in order. {PENALTY_WAY_OUT}"
            )
        # The gradient is right if the term was made a plain tensor. If not, torch's error would name nothing.
        if any(isinstance(loss, DTensor) for loss in torch_private.running_losses()):
            raise PolicyError(
                f"The loss has a term that was computed from this rank's shard of {tensor.name}, outside the "
                f"model's forward. {PENALTY_WAY_OUT}"
            )

    def _gradient_reaches(self, tensor: TensorPlan) -> None:
        super()._gradient_reaches(tensor)
        # A first gradient that comes straight to a shard may be stored whole on every rank, and FSDP2 would
        # add to it as to a shard. One that is added to zeros takes their layout.
        param = self._stored[tensor]
        if tensor.whole is None and param.grad is None and torch_private.backward_reaches([param]):
            param.grad = torch.zeros_like(param)

    def _is_reduced(self, unit: Unit) -> bool:
        return all(group._training_state is TrainingState.POST_BACKWARD for group in self._groups_of(unit))

    def _stream_of_reductions(self, unit: Unit) -> Any:
        streams = self._groups_of(unit)[0].comm_ctx
        return streams.reduce_scatter_stream if self.mesh.ndim == 1 else streams.all_reduce_stream

    def _divert_gradients(self, unit: Unit, shards: list[Shard]) -> None:
        (group,) = self._groups_of(unit)
        by_param = {id(param.sharded_param): param for param in group.fsdp_params}
        params = [by_param[id(shard.param)] for shard in shards]
        *offsets, size = accumulate((p.padded_sharded_param_size.numel() for p in params), initial=0)
        bucket = self.reducer.add_unit(shards, offsets, size)

        @torch.no_grad()
        def post_backward(*_: Any) -> None:
            grads = list(map(take_gradient, shards, params)) if self.reducer.is_open else None
            type(group).post_backward(group)  # with no gradient to find, it only reshards
            if grads:
                flat = torch._chunk_cat(grads, 0, self.ranks.sharers.size).view(-1)
                grads.clear()
                self.reducer.send(bucket, flat)

        def take_gradient(shard: Shard, param: Any) -> Tensor:
            gathered: Any = getattr(param, "_unsharded_param", None)  # None until the unit's first forward
            if gathered is None or (grad := gathered.grad) is None:  # other ranks may have used it
                return torch.zeros(shard.shape, dtype=shard.plan.compute, device=self.device)
            self.reducer.note_write(shard.plan)
            gathered.grad = None
            return grad

        group.post_backward = post_backward

    def _like_param(self, shard: Shard, local: Tensor) -> Tensor:
        param: Any = shard.param
        return DTensor(local, param._spec, requires_grad=False)

    def _after_gather(self, unit: Unit) -> None:
        super()._after_gather(unit)
        if unit in self._never_gathered:
            self._never_gathered.remove(unit)
            for param in self._params_of(unit):
                param.__class__ = _Param
            for tensor in unit.sharded:
                gathered = self._gathered[tensor] = tensor.get()
                if tensor.trainable:
                    trains_now = gathered.requires_grad  # torch gives a frozen tensor no hook
                    gathered.requires_grad_(True).register_hook(
                        weak_hook(self._gradient_reaches_gathered, tensor)
                    )
                    gathered.requires_grad_(trains_now)

    def _gradient_reaches_gathered(self, tensor: TensorPlan) -> None:
        self._enter_latest(self._unit_of[tensor])
        self.reached.add(tensor)

    @contextmanager
    def stock_step(self) -> Iterator[None]:
        """Run fused Adam on the local shards. DTensor's own rule takes half of the step's host time to do the same."""
        if not all(_is_placed_alike(shard.param.grad, shard.param) for shard in self.shards):
            yield  # a gradient was assigned by hand
            return
        handlers = DTensor._op_dispatcher._custom_op_handlers
        added = [operator for operator in _FUSED_ADAM if operator not in handlers]
        handlers.update(dict.fromkeys(added, _run_locally))
        try:
            yield
        finally:
            for operator in added:
                del handlers[operator]

    def _saved_by_autograd(self, shards: Sequence[Shard]) -> list[Tensor]:
        return [self._gathered.get(shard.plan, shard.unwrap(shard.param)) for shard in shards]

    def _wrap_between_hooks(self, unit: Unit) -> None:
        """FSDP2 copies each list or dict that holds a tensor with a gradient, which loses what the unit writes
        into it. So such arguments pass FSDP2's own hook in boxes."""

        @torch_private.never_compiled
        def before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            self._before_gather(unit)
            return map_through_tuples(_boxed, args, kwargs)

        @torch_private.never_compiled
        def after(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            self._after_gather(unit)
            return map_through_tuples(_unboxed, args, kwargs)

        module = unit.module
        module.register_forward_pre_hook(after, with_kwargs=True, prepend=True)
        module.register_forward_hook(lambda _, args, out: self._after_unit(unit, out), always_call=True)
        self._wrap(unit, module)
        module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)

    def _wrap(self, unit: Unit, module: torch.nn.Module) -> None:
        own = {tensor.get() for tensor in unit.sharded}
        wrapper: Any = fully_shard(
            module,
            mesh=self.mesh,
            # Backward starts with the root, which would only gather it again.
            reshard_after_forward=self.config.shard == "zero3" and module is not self.root,
            mp_policy=MixedPrecisionPolicy(unit.compute, self.reducer.dtype, cast_forward_inputs=False),
            ignored_params={p for p in unit.module.parameters() if p not in own},
        )
        # `_after_unit` hooks the outputs. FSDP2's own hook would add only a warning that views lose theirs.
        wrapper._get_fsdp_state()._register_pre_backward_hook = lambda output: output
        # Otherwise ranks that use different parameters of one shape have their gradients mixed up.
        if not self.reducer.diverts:
            versions.reduce_unused_params(wrapper)
        self.wrappers[unit] = wrapper
        for param in self._params_of(unit):
            param.__class__ = _ParamBeforeFirstGather

    def _groups_of(self, unit: Unit) -> list[Any]:
        return versions.param_groups(self.wrappers[unit])

    def _params_of(self, unit: Unit) -> Iterator[Any]:
        return (param for group in self._groups_of(unit) for param in group.fsdp_params)

    def _gathered_params(self) -> Iterator[Any]:
        groups = (group for unit in self.wrappers for group in self._groups_of(unit))
        return (param for group in groups if group.is_unsharded for param in group.fsdp_params)

    def _sharded(self, tensor: TensorPlan) -> Shard:
        rows = tensor.shape[0]
        first = min(rows, math.ceil(rows / self.ranks.sharers.size) * self.ranks.sharers.rank)
        param: Any = tensor.get()
        return Shard(tensor, param, first * (tensor.numel // rows), self.ranks.replicas.rank == 0, _local)

    def _replicated(self, tensor: TensorPlan) -> Shard:
        if not tensor.quantised:
            # Plain tensors beside DTensors crash foreach and fused optimizers.
            tensor.put(DTensor.from_local(tensor.get().detach(), self.mesh, [Replicate()] * self.mesh.ndim))
        return self._whole(tensor, _local)


class _Box:
    def __init__(self, value: Any) -> None:
        self.value = value


def _boxed(value: Any) -> Any:
    return value if isinstance(value, (Tensor, int)) else _Box(value)


def _unboxed(value: Any) -> Any:
    return value.value if type(value) is _Box else value


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local` for a replicated parameter, without working out the gradient's layout each time."""

    @staticmethod
    def forward(ctx: Any, param: Any) -> Tensor:
        ctx.spec = param._spec
        ctx.set_materialize_grads(False)
        return param._local_tensor.view_as(param._local_tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else DTensor(grad.contiguous(), ctx.spec, requires_grad=False)


class _Param(versions.GradientInComputeDtype, FSDPParam):
    pass


class _ParamBeforeFirstGather(_Param):
    """What these two methods make at the first gather is used for the whole run, so it must be no inference tensor."""

    def init_all_gather_outputs(self, *args: Any, **kwargs: Any) -> None:
        with outside_inference_mode():
            super().init_all_gather_outputs(*args, **kwargs)

    def init_unsharded_param(self) -> None:
        with outside_inference_mode():
            super().init_unsharded_param()


def _place_in(mesh: Any) -> str:
    return f"shard {mesh.get_coordinate()[-1]} of {mesh.shape[-1]}"


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _is_placed_alike(grad: Any, param: Any) -> bool:
    return not isinstance(grad, DTensor) or (
        isinstance(param, DTensor) and grad.placements == param.placements
    )


def _run_locally(op_call: Callable[..., Any], args: Any, kwargs: Any) -> object:
    """For a fused optimizer's operator, whose arguments are lists of tensors, and then single values."""
    lists = [list(map(_local, each)) if isinstance(each, list | tuple) else _local(each) for each in args]
    return op_call(*lists, **{name: _local(value) for name, value in kwargs.items()})


_FUSED_ADAM = [
    overload
    for packet in (torch.ops.aten._fused_adam_, torch.ops.aten._fused_adamw_)
    for overload in (packet.default, packet.tensor_lr)
]
# DTensor has rules for fused Adam, but none for fused SGD, which is just as elementwise.
for _operator in (torch.ops.aten._fused_sgd_.default, torch.ops.aten._fused_sgd_.tensor_lr):
    DTensor._op_dispatcher._custom_op_handlers.setdefault(_operator, _run_locally)
