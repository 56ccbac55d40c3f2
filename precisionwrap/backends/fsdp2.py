"""FSDP2: each parameter is a DTensor, split along its first dimension."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Replicate

from precisionwrap.backends.sharded import ShardedBackend
from precisionwrap.base.nested import map_tensors
from precisionwrap.plan.plan import TensorPlan, Unit
from precisionwrap.shards.shard import Shard


class Fsdp2(ShardedBackend):
    @staticmethod
    def to_plain(param: Any) -> Tensor:
        return param.to_local()

    def place(self, unit: Unit) -> list[Shard]:
        if unit.sharded or not unit.name:
            self._wrap(unit)
        return [self._replicated(tensor) if tensor.whole else self._sharded(tensor) for tensor in unit.params]

    def _wrap(self, unit: Unit) -> None:
        is_root = not unit.name
        own = {tensor.get() for tensor in unit.sharded}
        wrapped: Any = fully_shard(
            self.root if is_root else unit.module,
            mesh=self.mesh,
            # Backward starts with the root, which would only gather it again.
            reshard_after_forward=self.config.shard == "zero3" and not is_root,
            mp_policy=MixedPrecisionPolicy(unit.compute, self.policy.reduce_dtype, cast_forward_inputs=False),
            ignored_params={p for p in unit.module.parameters() if p not in own},
        )
        # Otherwise ranks that use different parameters of one shape have their gradients mixed up.
        wrapped.set_reduce_scatter_unused_params(True, recurse=False)
        for group in wrapped._get_fsdp_state()._fsdp_param_groups:
            for param in group.fsdp_params:
                param.__class__ = _GradInComputeDtype
        if is_root:
            self._fsdp = wrapped
        else:
            self.units[wrapped] = unit.name

    def forward(self, call: Callable[[], Any], sync: bool) -> Any:
        try:
            return super().forward(call, sync)
        except Exception:
            self._fsdp.reset_iter_state()
            raise

    def release(self) -> None:
        units: list[Any] = [*self.units, self._fsdp]
        for unit in units:
            unit.reshard()

    def _called(self) -> Iterable[object]:
        return (group._module_fqn for group in self._fsdp._get_fsdp_state()._comm_ctx.post_forward_order)

    def _sharded(self, tensor: TensorPlan) -> Shard:
        rows = tensor.shape[0]
        first = min(rows, math.ceil(rows / self.shard_count) * self.mesh.get_local_rank(self.mesh.ndim - 1))
        param: Any = tensor.get()
        return Shard(tensor, param, first * (tensor.numel // rows), self.first_replica, _local)

    def _replicated(self, tensor: TensorPlan) -> Shard:
        if not tensor.quantised:
            # Plain tensors beside DTensors crash foreach and fused optimizers.
            tensor.put(DTensor.from_local(tensor.get().detach(), self.mesh, [Replicate()] * self.mesh.ndim))
        return self._whole(tensor, _local)


class _GradInComputeDtype(FSDPParam):
    """torch 2.16 lets a gathered weight's gradient arrive in another dtype. The other backends round it first."""

    @property
    def unsharded_grad_dtype(self) -> torch.dtype:
        return self.param_dtype or self.orig_dtype


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _run_locally(op_call: Callable[..., Any], args: Any, kwargs: Any) -> object:
    args, kwargs = map_tensors(_local, (args, kwargs))
    return op_call(*args, **kwargs)


# DTensor has rules for fused Adam, but none for fused SGD, which is just as elementwise.
for _operator in (torch.ops.aten._fused_sgd_.default, torch.ops.aten._fused_sgd_.tensor_lr):
    DTensor._op_dispatcher._custom_op_handlers.setdefault(_operator, _run_locally)
