"""All that differs between the supported versions of torch and transformers.

Each function asks for the feature, not for a version number, since vendors' builds and nightlies mix them. The
comments name the versions, so that a branch can go when its last version does.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import checkpoint

# torch.distributed

# The names under which a script can gather. torch 2.13 added the first, and warns of the second.
_TENSOR_GATHERS = [name for name in ("all_gather_single", "all_gather_into_tensor") if hasattr(dist, name)]
GATHERS = ("all_gather", *_TENSOR_GATHERS)


def all_gather(
    whole: Tensor, part: Tensor, group: dist.ProcessGroup | None = None, async_op: bool = False
) -> Any:
    """Fill `whole` with every rank's `part`, in order."""
    return getattr(dist, _TENSOR_GATHERS[0])(whole, part, group=group, async_op=async_op)


def stop_buffer_sync(ddp: Any) -> None:
    """Keep DDP from broadcasting rank 0's buffers before each forward. torch 2.13 renamed the switch."""
    setattr(
        ddp, "forward_sync_buffers" if hasattr(ddp, "forward_sync_buffers") else "broadcast_buffers", False
    )


# FSDP2. A `module` is one that `fully_shard` has been applied to.


def param_groups(module: Any) -> list[Any]:
    """FSDP2's groups of the module's own parameters. torch 2.11 holds at most one, and not in a list."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def reduce_unused_params(module: Any) -> None:
    """Have FSDP2 send zeros for the module's parameters that got no gradient. torch 2.13 added the switch."""
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in param_groups(module):
        group.post_backward = partial(_post_backward_with_zeros, group)


def _post_backward_with_zeros(group: Any, *unused: Any) -> None:
    for param in group.fsdp_params:
        gathered = getattr(param, "_unsharded_param", None)  # None until the unit's first forward
        if gathered is not None and gathered.requires_grad and gathered.grad is None:
            gathered.grad = torch.zeros_like(gathered)
    type(group).post_backward(group)


def reset_iteration(root: Any) -> None:
    """Reshard every unit, and clear what an interrupted pass left in FSDP2. The shards keep their gradients."""
    if not hasattr(root, "reset_iter_state"):  # torch 2.13 added it
        _reset_by_hand(root._get_fsdp_state())
        return
    grads = [(param, param.grad) for param in _stored_params(root)]
    root.reset_iter_state()
    for param, grad in grads:  # torch 2.16 drops them
        param.grad = grad


def _stored_params(root: Any) -> list[Tensor]:
    states = root._get_fsdp_state()._state_ctx.all_states
    groups = (group for state in states for group in state._fsdp_param_groups)
    return [param.sharded_param for group in groups for param in group.fsdp_params]


def _reset_by_hand(root_state: Any) -> None:
    shared, comm = root_state._state_ctx, root_state._comm_ctx
    # Collectives may still be using the buffers that are dropped below.
    current = root_state._device_handle.current_stream()
    for stream in (comm.all_gather_stream, comm.reduce_scatter_stream, comm.all_reduce_stream):
        current.wait_stream(stream)
    comm.all_gather_state = None
    if hasattr(comm, "reduce_scatter_states"):  # torch 2.12
        comm.reduce_scatter_states.clear()
    else:
        comm.reduce_scatter_state = None
    comm.post_forward_order.clear()

    idle = type(root_state._training_state).IDLE
    for state in shared.all_states:
        state._training_state = idle
        for group in param_groups(state._modules[0]):
            group._training_state = idle
            group.finalize_backward()  # drops a prefetched gather, and the records of forwards
            group.reshard()
    shared.iter_forward_root = None
    shared.post_backward_final_callback_queued = False


class GradientInComputeDtype:
    """A base for FSDP2's parameters. torch 2.16 lets a gathered weight's gradient arrive in the dtype of the
    reduction, while older versions and the other backends round it to the weight's dtype first."""

    param_dtype: torch.dtype | None
    orig_dtype: torch.dtype

    @property
    def unsharded_grad_dtype(self) -> torch.dtype:
        return self.param_dtype or self.orig_dtype


# torch.optim


def state_before_a_step(optimizer: torch.optim.Optimizer, weight: Tensor) -> dict[str, Any]:
    """What `step` expects to find for a new weight. In torch 2.11 only Adagrad's constructor makes its state."""
    if not isinstance(optimizer, torch.optim.Adagrad):
        return {}
    start = optimizer.defaults["initial_accumulator_value"]
    return torch.optim.Adagrad([weight], initial_accumulator_value=start).state[weight]


# torch.compile


def function_output(output: Tensor) -> Tensor:
    """What the forward of an `autograd.Function` should return, if it may be compiled.

    torch 2.11 gives zero gradients, with no error, if the output is also an earlier result, as after `add_`.
    A copy is a tensor of its own while it is traced, and Inductor then removes it.
    """
    return output.clone() if torch.compiler.is_compiling() else output


# Activation checkpointing


def selective_contexts(policy: Callable[..., checkpoint.CheckpointPolicy]) -> Any:
    """torch's contexts for selective checkpointing, with a policy that is shown `context.op_output`.

    torch 2.11 asks the policy before an operator runs. There the output is None, and the policy is called a
    second time with it.
    """
    if _POLICY_SEES_OUTPUT:
        return checkpoint.create_selective_checkpoint_contexts(policy)

    def before(context: Any, *args: Any, **kwargs: Any) -> checkpoint.CheckpointPolicy:
        return policy(SimpleNamespace(**{"op_output": None} | vars(context)), *args, **kwargs)

    forward, recompute = checkpoint.create_selective_checkpoint_contexts(before)
    forward.__class__ = _ShowsOutput
    return forward, recompute


_POLICY_SEES_OUTPUT = "op_output" in inspect.signature(checkpoint.SelectiveCheckpointContext).parameters


class _ShowsOutput(checkpoint._CachingTorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = super().__torch_dispatch__(func, types, args, kwargs)
        self.policy_fn(SimpleNamespace(is_recompute=False, op_output=output), func, *args, **(kwargs or {}))
        return output


# transformers


def enable_checkpointing(model: Any, options: dict[str, Any], offload: bool = False) -> None:
    """Have each block run under `torch.utils.checkpoint`. Later versions warn of the name that 5.17 has."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options, offload=offload)
