"""FSDP1: each unit is one flat tensor, and a parameter is the 1-D piece of it that this rank holds."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import _runtime_utils as fsdp
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from precisionwrap.backends import flat_params
from precisionwrap.backends.autograd_hooks import weak_hook
from precisionwrap.backends.calls import Call
from precisionwrap.backends.sharded import PENALTY_WAY_OUT, ShardedBackend, outside_inference_mode
from precisionwrap.errors import PolicyError, some
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import tensors_in
from precisionwrap.plan.plan import Plan, TensorPlan, Unit, narrow_to_one_dtype
from precisionwrap.reduce.interface import Bucket
from precisionwrap.shards.shard import Shard

_STRATEGIES = {
    ("zero3", 1): ShardingStrategy.FULL_SHARD,
    ("zero2", 1): ShardingStrategy.SHARD_GRAD_OP,
    ("zero3", 2): ShardingStrategy.HYBRID_SHARD,
    ("zero2", 2): ShardingStrategy._HYBRID_SHARD_ZERO2,
}


class Fsdp1(ShardedBackend):
    """Each unit's module is replaced by a `FullyShardedDataParallel` with `use_orig_params`.

    Autograd and the collectives work on the unit's flat tensor, so `flat_params` keeps the parameters in step.
    """

    keeps_shapes = False

    def __init__(self, model: nn.Module, *args: Any) -> None:
        super().__init__(model, *args)
        self._parameter_names = {
            module: list(torch_private.parameters_of(module)) for module in model.modules()
        }

    @classmethod
    def adjust(cls, plan: Plan) -> None:
        for unit in plan.units:
            narrow_to_one_dtype(unit)

    def place(self, unit: Unit) -> list[Shard]:
        starts = {}
        if unit.sharded or not unit.name:
            wrapper = self.wrappers[unit] = self._wrap(unit)
            self._install(wrapper, unit)
            if unit.sharded:
                flat = wrapper._handle.flat_param
                pieces = zip(flat._params, flat._shard_param_infos, strict=True)
                starts = {param: piece.intra_param_start_idx or 0 for param, piece in pieces}
        shards = []
        for tensor in unit.params:
            param: Any = tensor.get()
            if tensor.whole:
                shards.append(self._whole(tensor))
            else:
                shards.append(Shard(tensor, param, starts[param], self.ranks.replicas.rank == 0))
        return shards

    def finish(self, shards: list[Shard]) -> None:
        self._wrapper_of: dict[Bucket, Any] = {}
        super().finish(shards)
        # Left to the first call, this could run under inference_mode, or take an inner unit for the root.
        fsdp._lazy_init(self.root, self.root)
        self._flat_units = [wrapper for unit, wrapper in self.wrappers.items() if unit.sharded]
        self._forms = {shard: (shard.param.shape, shard.param.dtype) for shard in shards}
        self._hooks = flat_params.ReductionHooks([wrapper._handle.flat_param for wrapper in self._flat_units])
        self._freezable = [shard.param for shard in shards if shard.plan.trainable and not shard.plan.whole]
        self._frozen_grads: dict[Tensor, Tensor] = {}
        self._used_up: set[Shard] = set()  # by this backward's updates
        self._order: dict[Unit, list[TensorPlan]] = {}  # of the pieces in each flat tensor
        for unit, wrapper in self.wrappers.items():
            if not unit.sharded:
                continue
            flat, plan_of = wrapper._handle.flat_param, {s.param: s.plan for s in self._shards_in[unit]}
            self._order[unit] = [plan_of[param] for param in flat._params]
            if flat.requires_grad:
                flat.register_hook(weak_hook(self._enter_latest, unit))
        self._showing_true_ndim = [shard for shard in shards if shard.param.shape != shard.shape]
        for shard in self._showing_true_ndim:
            flat_params.show_true_ndim(shard.param, len(shard.shape))

    def forward(self, call: Callable[[], Any]) -> Any:
        self._hooks.before_forward()
        self._before_forward()
        try:
            return super().forward(call)
        finally:
            self._hooks.after_forward()
            self._end_forward()

    @torch_private.never_compiled
    def _end_forward(self) -> None:
        if not torch_private.in_backward():
            self._show_frozen_grads()

    @torch_private.never_compiled
    def _before_forward(self) -> None:
        self._hold_frozen_grads()
        while self._showing_true_ndim and torch.is_grad_enabled():
            flat_params.show_flat_ndim(self._showing_true_ndim.pop().param)

    def can_use(self, shard: Shard) -> bool:
        # A lone rank's parameters keep their shapes.
        return self.ranks.all.size == 1 or super().can_use(shard)

    def check_storage(self) -> None:
        unlike = [s.name for s, form in self._forms.items() if (s.param.shape, s.param.dtype) != form]
        if unlike:
            raise PolicyError(
                f"`.data` of {some(unlike)} was given another shape or dtype, but on fsdp1 a parameter is this "
                "rank's flat piece. To set whole values, use the wrapped model's load_state_dict."
            )

    def order_parameters(self) -> None:
        # FSDP1 registers the parameters anew at each gather, and tied ones last.
        for module, names in self._parameter_names.items():
            held = torch_private.parameters_of(module)
            for name in filter(held.__contains__, names):
                held[name] = held.pop(name)

    def release(self) -> None:
        for wrapper in self._flat_units:
            if flat_params.is_gathered(wrapper._handle):
                flat_params.reshard(wrapper)

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        self._used_up.clear()
        self._hold_frozen_grads()

    def collect(self) -> None:
        super().collect()
        self._show_frozen_grads()

    def _hold_frozen_grads(self) -> None:
        """FSDP1 drops a frozen piece's `.grad` when it reshards, and adds to its place in the flat gradient."""
        for param in self._freezable:
            if not param.requires_grad and param.grad is not None and param not in self._frozen_grads:
                param.grad = self._frozen_grads[param] = param.grad.clone()

    def _show_frozen_grads(self) -> None:
        while self._frozen_grads:
            param, grad = self._frozen_grads.popitem()
            param.grad = grad

    @contextmanager
    def using_up(self, unit: Unit, shards: list[Shard]) -> Iterator[None]:
        with super().using_up(unit, shards):
            _run_gradient_hooks(shards)
            yield
        flat = self.wrappers[unit]._handle.flat_param
        flat_params.drop_gradient(flat)
        flat._post_backward_called = False  # or the end of backward would look for the gradient
        self._used_up.update(shards)

    def end_backward(self, wrote_gradients: bool) -> None:
        super().end_backward(wrote_gradients)
        if wrote_gradients:
            _run_gradient_hooks(shard for shard in self.shards if shard not in self._used_up)

    def abandon_backward(self) -> None:
        root: Any = self.root
        self._hooks.remove_all()
        self._frozen_grads.clear()
        for wrapper in self._flat_units:
            handle, flat = wrapper._handle, wrapper._handle.flat_param
            flat_params.drop_gradient(flat)
            flat._post_backward_called = False
            handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = False
            handle._post_forward_index = None
        root._post_backward_callback_queued = False
        root._exec_order_data.next_iter()
        super().abandon_backward()

    def _reset(self) -> None:
        root: Any = self.root
        for stream in (root._unshard_stream, root._post_backward_stream, root._all_reduce_stream):
            root._device_handle.current_stream().wait_stream(stream)
        for wrapper in self.wrappers.values():
            wrapper.training_state = TrainingState.IDLE
        for wrapper in self._flat_units:
            wrapper._handle._training_state = HandleTrainingState.IDLE
            flat_params.reshard(wrapper)
            flat_params.restore_gradient(wrapper._handle)

    def _after_gather(self, unit: Unit) -> None:
        super()._after_gather(unit)
        if unit.sharded:
            shards = self._shards_in[unit]
            self._calls.running[-1].frozen = [
                s for s in shards if s.plan.trainable and not s.param.requires_grad
            ]
            note = partial(_note_reached, weakref.ref(self), weakref.ref(unit))
            flat_params.watch_pieces(self.wrappers[unit]._handle.flat_param, note)

    def _show_shards(self) -> None:
        for wrapper in self._flat_units:
            if wrapper._handle._skipped_use_sharded_views:  # under zero2; zero3 has done it
                wrapper._handle._use_sharded_views()

    def _gather_for_backward(self, call: Call) -> None:
        if call.made_in != self._calls.round:
            raise PolicyError(
                "fsdp1 reduces one backward after each forward, and this is a second one. "
                "Add the losses and call backward once, run a forward before each backward, or use fsdp2."
            )
        if unfrozen := [shard.name for shard in call.frozen if shard.param.requires_grad]:
            raise PolicyError(
                f"{some(unfrozen)}: frozen in forward and unfrozen before its backward, which fsdp1 cannot follow. "
                "Unfreeze after the backward, or use fsdp2."
            )
        self.changes.require_unchanged(self._shards_in[call.unit], since=call.time)
        if not self._calls.entered:
            self._hooks.before_backward()
        wrapper = self.wrappers[call.unit]
        fsdp._pre_backward_hook(wrapper, wrapper, wrapper._handle, None)

    def _check_direct_gradient(self, tensor: TensorPlan) -> None:
        if self.ranks.all.size > 1 or self._hooks.aside or self._calls.entered:  # FSDP1 would write over it
            raise PolicyError(
                f"The loss has a term that was computed from this rank's piece of {tensor.name}, outside the "
                f"model's forward. Name the method that uses it in wrap_model(..., methods=[...]). {PENALTY_WAY_OUT}"
            )

    def _is_reduced(self, unit: Unit) -> bool:
        return self.wrappers[unit]._handle.flat_param._post_backward_called

    def _stream_of_reductions(self, unit: Unit) -> Any:
        wrapper = self.wrappers[unit]
        is_hybrid = self.mesh.ndim == 2 and wrapper._handle.uses_sharded_strategy
        return wrapper._all_reduce_stream if is_hybrid else wrapper._post_backward_stream

    def _divert_gradients(self, unit: Unit, shards: list[Shard]) -> None:
        flat = self.wrappers[unit]._handle.flat_param
        pieces = {
            id(param): piece for param, piece in zip(flat._params, flat._shard_param_infos, strict=True)
        }
        offsets = [pieces[id(shard.param)].offset_in_shard or 0 for shard in shards]
        bucket = self.reducer.add_unit(shards, offsets, flat.numel())
        self._wrapper_of[bucket] = self.wrappers[unit]
        flat.register_post_accumulate_grad_hook(weak_hook(self._send_to_reducer, bucket))

    @torch.no_grad()
    def _send_to_reducer(self, bucket: Bucket) -> None:
        """Runs just ahead of the hook with which FSDP1 would reduce, and takes its place."""
        wrapper = self._wrapper_of[bucket]
        handle, flat = wrapper._handle, wrapper._handle.flat_param
        self.reducer.note_write(bucket.shards[0].plan)
        self._hooks.skip(flat)
        grad, flat.grad = flat.grad, None
        handle._training_state = HandleTrainingState.BACKWARD_POST
        fsdp._post_backward_reshard(wrapper, handle)
        padding = bucket.size * self.ranks.sharers.size - len(grad)
        self.reducer.send(bucket, nn.functional.pad(grad, (0, padding)) if padding else grad)

    def _show_gradients(self, bucket: Bucket, flat: Tensor | None) -> None:
        super()._show_gradients(bucket, flat)
        if bucket in self._wrapper_of:  # FSDP1 would copy views of any other tensor into a new one
            flat_param = self._wrapper_of[bucket]._handle.flat_param
            flat_params.drop_gradient(flat_param)
            flat_param.grad, flat_param._is_grad_none_mask = flat, [False] * len(flat_param._params)

    def _wrap(self, unit: Unit) -> Any:
        module = unit.module if unit.name else self.root
        own = {tensor.get() for tensor in unit.sharded}
        groups = self.mesh.get_all_groups()
        blank = all(tensor.from_file for tensor in unit.sharded)
        with warnings.catch_warnings(), flat_params.FlattenWithoutCopy() if blank else nullcontext():
            warnings.filterwarnings("ignore", "FSDP is switching to use `NO_SHARD`")  # one rank holds it all
            wrapper = _Wrapper(
                module,
                process_group=groups[0] if len(groups) == 1 else (groups[1], groups[0]),
                device_id=self.device,
                sharding_strategy=_STRATEGIES[self.config.shard, self.mesh.ndim],
                mixed_precision=MixedPrecision(
                    unit.compute, self.reducer.dtype, cast_root_forward_inputs=False
                ),
                ignored_states=[param for param in flat_params.unflattened(module) if param not in own]
                or None,
                use_orig_params=True,
            )
        torch_private.drop_state_dict_hooks(wrapper)  # FSDP1's would gather whole units
        vars(wrapper).update(_backend=self, _unit=unit)
        return wrapper

    def _install(self, wrapper: nn.Module, unit: Unit) -> None:
        """Put the wrapper in every place that holds the unit's module."""
        if not unit.name:
            self.root = wrapper
            return
        for children in map(torch_private.children_of, list(self.root.modules())):
            children.update({name: wrapper for name, child in children.items() if child is unit.module})


class _Wrapper(FullyShardedDataParallel):
    """Takes the steps of FSDP1's own forward, but returns the module's very output. FSDP1 returns a copy of
    each list and dict in it, which parts a mapping that blocks hand on from the one that their caller holds."""

    _backend: Fsdp1
    _unit: Unit

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before(args, kwargs)
        output = None
        try:
            output = self._fsdp_wrapped_module(*args, **kwargs)
        finally:
            self._backend._after_unit(self._unit, output)
        self._after(output)
        return output

    @torch_private.never_compiled
    def _before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_root:
            self._backend._before_gather(self._unit)
        with outside_inference_mode():
            fsdp._root_pre_forward(self, self, (), {})
            fsdp._pre_forward(self, self._handle, fsdp._pre_forward_unshard, self.module, args, kwargs)
        flat_params.hide_gradient(self._handle)
        if not self._is_root:
            self._backend._after_gather(self._unit)

    @torch_private.never_compiled
    def _after(self, output: Any) -> None:
        with outside_inference_mode():
            fsdp._post_forward(self, self._handle, fsdp._post_forward_reshard, self, None, tensors_in(output))
        flat_params.restore_gradient(self._handle)


def _note_reached(
    backend_ref: weakref.ref[Fsdp1], unit_ref: weakref.ref[Unit], has_gradient: list[bool]
) -> None:
    backend, unit = backend_ref(), unit_ref()
    if backend is not None and unit is not None:
        backend._enter_latest(unit)
        backend.reached.update(itertools.compress(backend._order[unit], has_gradient))


def _run_gradient_hooks(shards: Iterable[Shard]) -> None:
    """Autograd writes to the flat tensors, so it never runs a parameter's own hooks. FSDP2 runs them itself."""
    for shard in shards:
        param = shard.param
        if param._post_accumulate_grad_hooks and shard.plan.trainable and not shard.plan.whole:
            if param.grad is None and not param.numel():
                param.grad = torch.zeros_like(param)
            if param.grad is not None:
                for hook in list(param._post_accumulate_grad_hooks.values()):
                    hook(param)
