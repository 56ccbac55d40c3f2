"""The private torch names used outside the backends, so that an upgrade has one place to look."""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# What torch.compile, checkpoint_wrapper and FSDP1 insert into a module's path.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
NORM_BASES = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LocalResponseNorm)

_DCP = "torch.distributed.checkpoint"
DCP_RECORDS = frozenset(
    {"torch.Size", "torch.serialization._get_layout", f"{_DCP}.filesystem._StorageInfo"}
    | {f"{_DCP}.metadata.{name}" for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")}
    | {
        f"{_DCP}.metadata.{name}"
        for name in ("TensorStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING")
    }
)

_STATE_DICT_HOOKS = (
    "_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip
EXTRA_STATE = nn.modules.module._EXTRA_STATE_KEY_SUFFIX

DispatchMode = TorchDispatchMode
without_dispatch_modes = _disable_current_modes
IncompatibleKeys = nn.modules.module._IncompatibleKeys
# Like `torch.compiler.disable`, but it imports the compiler at the first call, not at the definition.
never_compiled = torch._disable_dynamo
# The attributes through which `module(...)` reaches its hooks and `forward`. An instance can override them.
CALL_ATTRIBUTES = ("_call_impl", "_compiled_call_impl")
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
DATA: Any = torch._C.TensorBase.data  # the descriptor behind `tensor.data`
backward_id = torch._C._current_graph_task_id  # names the backward on this thread; -1 outside one
will_execute = torch._C._will_engine_execute_node
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameters_of(module: nn.Module, parameters: dict[str, Any]) -> None:
    module.__dict__["_parameters"] = parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this lists a child under each of its names."""
    return module._modules


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def share_members(wrapper: nn.Module, module: nn.Module) -> None:
    names = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", *_STATE_DICT_HOOKS)
    vars(wrapper).update({name: vars(module)[name] for name in names})


def drop_state_dict_hooks(module: nn.Module) -> None:
    for name in _STATE_DICT_HOOKS:
        vars(module)[name].clear()


@contextmanager
def dropping_new_state_dict_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    before = [(vars(m)[name], set(vars(m)[name])) for m in modules for name in _STATE_DICT_HOOKS]
    yield
    for hooks, old in before:
        for key in hooks.keys() - old:
            del hooks[key]


def add_first_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """A hook that runs after the module's part of `state_dict()`, but before its other hooks."""
    vars(module)["_state_dict_hooks"].move_to_end(module.register_state_dict_post_hook(hook).id, last=False)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def flat_group(mesh: DeviceMesh) -> ProcessGroup:
    return mesh._flatten().get_group()


def abort_process_group(group: ProcessGroup | None) -> None:
    """Leave a group without waiting for its other ranks."""
    torch.distributed.distributed_c10d._abort_process_group(group)


def in_backward() -> bool:
    return backward_id() != -1


def add_gradient_hook(tensor: Tensor, node: Any, hook: Callable[[Tensor], None]) -> None:
    """`tensor.register_hook(hook)` at a third of its cost, since it makes no handle. `node` is its `grad_fn`."""
    if type(tensor) is Tensor and tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict({-1: hook})  # the keys of torch's handles count up from 0
        node._register_hook_dict(tensor)
    else:
        tensor.register_hook(hook)


def running_losses() -> list[Tensor]:
    """The tensors that running backwards started from. A hook may run on another thread than its caller."""
    engine = torch.autograd.graph._engine_run_backward.__code__
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    return [loss for frame in frames if frame.f_code is engine for loss in frame.f_locals["t_outputs"]]


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Changes through `.data` are not counted."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has no count
        return 0


def storage_id(tensor: Tensor) -> int | None:
    """Equal for tensors that share their memory. A sparse tensor has none."""
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


def saved_tensor_hooks() -> Any:
    """The pack and unpack hooks that are in force, or `None`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def tensor_without_memory(cls: Any, form: Tensor, device: torch.device) -> Any:
    """Of a subclass that defines `__torch_dispatch__`, with the shape, strides and dtype of `form`."""
    return Tensor._make_wrapper_subclass(
        cls, form.shape, form.stride(), form.storage_offset(), dtype=form.dtype, device=device
    )


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator of `torch.ops` changes in place."""
    written = []
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.append(args[index] if index < len(args) else kwargs.get(argument.name))
    return written


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when this backward ends, after the callbacks that DDP and FSDP queue during it."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def backward_reaches(params: Iterable[Tensor]) -> bool:
    """Whether the running backward writes `.grad`, which `torch.autograd.grad` does not."""
    if torch.autograd._is_checkpoint_valid():  # a backward over the whole graph
        return True
    try:
        with torch.enable_grad():
            nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in params if p.requires_grad]
        return any(map(will_execute, nodes))
    except RuntimeError:  # raised for a leaf whose gradient `torch.autograd.grad` returns
        return False


def init_optimizer_hooks(optimizer: torch.optim.Optimizer) -> None:
    """The part of `Optimizer.__init__` that an optimizer without groups of its own needs."""
    torch.optim.Optimizer.__setstate__(optimizer, {})


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler that was built on the inner optimizer from warning that it never stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks that run before its step and after it, torch's global ones included, each in their order."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    return (
        [*module._global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()],
        [*optimizer._optimizer_step_post_hooks.values(), *module._global_optimizer_post_hooks.values()],
    )


@contextmanager
def without_step_hooks(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    module = sys.modules[torch.optim.Optimizer.__module__]
    places: list[tuple[object, str]] = [
        (optimizer, f"_optimizer_step_{when}_hooks") for when in ("pre", "post")
    ]
    places += [(module, f"_global_optimizer_{when}_hooks") for when in ("pre", "post")]
    hooks = [getattr(owner, name) for owner, name in places]
    for owner, name in places:
        setattr(owner, name, OrderedDict())
    try:
        yield
    finally:
        for (owner, name), own in zip(places, hooks, strict=True):
            setattr(owner, name, own)


def takes_grad_scale(optimizer: torch.optim.Optimizer) -> bool:
    """Whether every group's kernel can divide gradients by `optimizer.grad_scale` as it reads them."""
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return fused and getattr(optimizer, "_step_supports_amp_scaling", False)


def graph_break_errors() -> tuple[type[Exception], ...]:
    """What `torch.compile(fullgraph=True)` raises for code that does not trace as one graph."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError


def allow_side_effects_in_compiled_checkpoints() -> None:
    """They then happen in forward alone. Otherwise each one is a graph break."""
    import torch._dynamo

    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def let_compiled_code_take(*classes: type) -> None:
    """The first run of a compiled graph refuses every tensor subclass, even one that leaves its operators alone."""
    import torch._dynamo  # noqa: F401  (without it, the next import runs into a circle inside torch)
    from torch._functorch._aot_autograd import runtime_wrappers

    handled = vars(runtime_wrappers).get("HANDLED_TYPES", ())
    vars(runtime_wrappers)["HANDLED_TYPES"] = (*handled, *(cls for cls in classes if cls not in handled))


def state_dict_helpers_check() -> Callable[..., Any]:
    """What each of torch's distributed state-dict helpers calls first, with its model and its optimizers."""
    from torch.distributed.checkpoint.state_dict import _verify_options

    return _verify_options


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Have TorchScript take a Python function for the operator that it stands in for."""
    torch.jit._builtins._register_builtin(function, operator)


def compile_is_disabled() -> bool:
    """Whether the user has asked for eager code, by `TORCH_COMPILE_DISABLE` or `torch.compiler.set_stance`."""
    import torch._dynamo

    return compile_is_switched_off() or torch._dynamo.eval_frame._stance.stance == "force_eager"


def compile_is_switched_off() -> bool:
    """By `TORCH_COMPILE_DISABLE` alone. Scripts set a stance around `generate`, only to avoid recompiling."""
    import torch._dynamo

    return bool(torch._dynamo.config.disable)


def compile_every_cast() -> None:
    """From now on, Inductor rounds between fused operations wherever eager code does."""
    import torch._inductor.config

    torch._inductor.config.emulate_precision_casts = True


class MetaReadsAsOne(TorchDispatchMode):
    """Inside it, `.item()` of a meta tensor is 1, so that code which reads a norm can run without data."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        return func(*args, **(kwargs or {}))


def running_eagerly() -> AbstractContextManager[object]:
    """Inside this, compiled functions run as they were written. If there are none, it imports no compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
