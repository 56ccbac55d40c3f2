"""Every private torch name that only the doctor uses, apart from those of the wrappers."""

from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from precisionwrap.backends import observe

# `clip_grad_norm_` looks the first up at each call, so it is seen however the script imported it.
CLIP_FUNCTIONS = (
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
    (torch.nn.utils, "clip_grads_with_norm_"),
)


def unseen_by_modes() -> AbstractContextManager[Any]:
    """Selective checkpointing replays the operators of a forward by their order, so must not see ours."""
    return torch._C._DisableTorchDispatch()


def any_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def is_readable(tensor: Tensor) -> bool:
    """Whether this is a dense tensor with values of its own, outside any transform or tracer."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or torch.jit.is_tracing())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def has_values(value: Any) -> TypeGuard[Tensor]:
    """Whether this is a tensor, or a sharded one, that is safe to read. FSDP frees the memory of some."""
    if not issubclass(type(value), Tensor) or not (is_readable(value) or observe.spans_ranks(value)):
        return False
    local = observe.local_of(value)
    return is_readable(local) and local.untyped_storage().nbytes() > 0


def has_own_forward_hooks(module: nn.Module) -> bool:
    # A compiled module shares its hooks with the module inside, whose graph must not change.
    return bool(module._forward_hooks) and "_orig_mod" not in module._modules


def inside_function_forward() -> bool:
    """Whether a custom `autograd.Function` is running, which brings its own backward."""
    return not torch._C._is_fwd_grad_enabled()


def inside_function_backward() -> bool:
    return is_custom(torch._C._current_autograd_node())


def is_custom(node: object) -> bool:
    """Whether this node of a graph is the backward of an `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def result_count(node: torch.autograd.graph.Node) -> int:
    return len(node._input_metadata)


def result_dtype(node: torch.autograd.graph.Node, output: int = 0) -> torch.dtype:
    """The dtype of what the node's forward returned."""
    return node._input_metadata[output].dtype


def result_shape(node: torch.autograd.graph.Node, output: int) -> list[int] | None:
    """The shape of what the node's forward returned. A nested tensor has none."""
    metadata = node._input_metadata[output]
    return None if metadata.is_nested_tensor else metadata.shape


def is_innermost(mode: TorchFunctionMode) -> bool:
    return torch.overrides._get_current_function_mode() is mode


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer | None) -> bool:
    """Whether `unscale_` has run since the last `update`: for this optimizer, or with None for any."""
    states = scaler._per_optimizer_states
    chosen = (state for key, state in states.items() if optimizer is None or key == id(optimizer))
    return any(state["stage"].name != "READY" for state in chosen)
