"""`wrap_model`: the order of operations, the same for one process as for many."""

import dataclasses
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.auto import Chosen, choose_backend
from precisionwrap.averages import stock_averages
from precisionwrap.backends.choice import backend_class
from precisionwrap.backends.foreign import forbid_outer_ddp, refuse_parallel
from precisionwrap.clipping import torch_clip
from precisionwrap.clipping.norm import require_exact_norm
from precisionwrap.context import interface as attention_interface
from precisionwrap.context import setup as context
from precisionwrap.errors import PolicyError, warn
from precisionwrap.model_libraries import accelerate, torchao
from precisionwrap.optim.guards import watch_stock_optimizers
from precisionwrap.optim.state import state_dicts
from precisionwrap.packed.base import PackedBase
from precisionwrap.packed.choice import choose_packed
from precisionwrap.plan import float8
from precisionwrap.plan.plan import Plan, make_plan, start_like
from precisionwrap.policy import BackendConfig, Policy, as_plain
from precisionwrap.policy.fields import dtype_name
from precisionwrap.policy.sources import BackendSource, PolicySource, load_policy, read_backend
from precisionwrap.ranks.devices import has_float8
from precisionwrap.ranks.group import Group
from precisionwrap.ranks.startup import connect
from precisionwrap.reduce.choice import reducer_for
from precisionwrap.runtime import moves, registry
from precisionwrap.runtime.casting import install_casts
from precisionwrap.runtime.entry import check_methods, install_entries
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.files import find_stored
from precisionwrap.shards.loader import Loader, Weights
from precisionwrap.wrapped import WrappedModel


def wrap_model(
    model: nn.Module,
    policy: PolicySource,
    backend: BackendSource = "auto",
    *,
    mesh: DeviceMesh | None = None,
    weights: Weights = None,
    methods: Iterable[str] = (),
) -> WrappedModel:
    """Put a model under a policy, on this rank's device. Collective, and it changes `model` in place.

    Add adapters, freeze weights and turn on activation checkpointing before this; build optimizers after.

    Args:
        policy: Anything that `load_policy` takes.
        backend: A name, a mapping or a `BackendConfig`.
        mesh: A 1-D or (replicate, shard) mesh. The default is all ranks.
        weights: Values for a model on the meta device: a safetensors file or folder, or a function that
            fills one module's own tensors in place.
        methods: Names of further methods that run under the policy, as `forward` and `generate` do.
    """
    return wrap(model, policy, backend, mesh=mesh, weights=weights, methods=methods)


def wrap(
    model: nn.Module,
    policy: PolicySource,
    backend: BackendSource,
    *,
    mesh: DeviceMesh | None = None,
    weights: Weights = None,
    methods: Iterable[str] = (),
    reference_of: Runtime | None = None,
    in_framework: bool = False,
) -> WrappedModel:
    """`wrap_model`, with what the integrations add.

    Args:
        reference_of: A trained model, whose rounding this frozen one follows.
        in_framework: Under `clip.max_norm: auto`, leave clipping to the framework's own setting. The framework
            may also run code of its own in the model's forward.
    """
    world = connect(mesh)

    # Whatever can be refused is refused first: on every rank, and with the model untouched.
    with world.together():
        policy, config = load_policy(policy), read_backend(backend, world.size)
        if reference_of is not None:
            policy = dataclasses.replace(policy, may_train=())
        _refuse_wrapped(model)
        methods = check_methods(model, methods)
        runs_only_own_code = not in_framework and not methods
        _require_float8_hardware(policy, world.device)
        if policy.reproducible:
            _require_reproducible(policy, config, mesh, world.device)
        layout = context.probe(model, policy, config, world.device)
        linears, notes = float8.choose_linears(model, policy) if policy.float8 else (set(), [])
        stored = {} if weights is None or callable(weights) else find_stored(weights, model)
        in_files = {name: entry.dtype for name, entry in stored.items()}
        trained = reference_of.plan if reference_of else None
        plan = make_plan(model, policy, config, in_files, runs_only_own_code)
        choose_packed(plan, model, policy, linears, like=trained)
    _require_agreement(world, policy, config, plan, weights)
    config = choose_backend(config, model, policy, world, mesh)
    loader = Loader(plan, policy, world, stored, weights)
    _warn_of_losses(policy, plan)

    if policy.float8:  # this replaces modules, so the plan is made again
        torchao.convert_to_float8(model, linears, recipe=policy.float8.recipe, emulate=policy.float8.emulate)
        plan = make_plan(model, policy, config, in_files, runs_only_own_code)
        choose_packed(plan, model, policy, like=trained)
        plan.notes += notes
    if trained is not None:
        start_like(plan, trained)
    if isinstance(config, Chosen):
        plan.notes.append(f"backend: auto chose {config.name}, since {config.reason}")
    plan.notes += context.notes(config, world.size)
    for tensor in plan.params:
        registry.note_unwrapped(tensor.get(), tensor.name)
        if tensor.starts_frozen:  # hooks and torch's wrappers are set up for it as for any trainable weight
            tensor.get().requires_grad_(True)
    install_casts(plan, policy, world.device)

    # One unit is whole at a time, and files are read after sharding, when each rank knows its ranges.
    wrapper = backend_class(config.name)(model, config, reducer_for(policy, world), mesh)
    wrapper.adjust(plan)
    packed, shards = PackedBase(wrapper), {}
    for unit in plan.units:
        loader.materialise(unit)
        packed.pack(unit, loader.source_of)
        placed = wrapper.place(unit)
        loader.fill(placed)
        shards.update({shard.plan: shard for shard in placed})
    wrapper.finish([shards[tensor] for tensor in plan.params])
    packed.finish()
    for tensor in plan.params:
        if tensor.starts_frozen:
            shards[tensor].param.requires_grad_(False)

    # No way round: the user's own object enters the policy too, and what would ignore the policy is refused.
    runtime = Runtime(model, policy, plan, wrapper, packed)
    runtime.gradients.loop_clips = in_framework
    registry.register(runtime)
    attention_interface.watch(model)
    if layout is not None:
        runtime.context = context.split(layout, runtime.ranks)
    install_entries(runtime, methods)
    moves.guard(runtime)
    watch_stock_optimizers()
    state_dicts.watch()
    torch_clip.make_exact()
    stock_averages.follow(runtime)
    accelerate.forbid_plain_prepare(model)
    if world.size > 1:
        forbid_outer_ddp(model)
    return WrappedModel(runtime)


def no_sync(model: nn.Module, enabled: bool = True) -> AbstractContextManager[None]:
    """Put this around forward and backward of all but a step's last micro-batch, to save communication.

    It is a hint: it never keeps an unsharded gradient, and never changes the dtype of a sum.
    """
    return runtime_of(model).gradients.without_sync(enabled)


def data_split(model: nn.Module) -> tuple[int, int]:
    """`(index, count)` for a sampler: which of how many shares of the data this rank reads.

    The ranks of a context group read the same share. Without `context`, it is the rank and the world size.
    """
    data = runtime_of(model).ranks.data
    return data.rank, data.size


def _refuse_wrapped(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise PolicyError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    # FSDP2 puts another parameter in a weight's place, so a second model that still holds it would train it apart.
    is_taken = any(
        registry.was_wrapped(param) or (param.requires_grad and registry.replaced_name(param))
        for param in model.parameters()
    )
    if is_taken or any(isinstance(module, WrappedModel) for module in model.modules()):
        raise PolicyError(
            "This model, or a part of it, is already wrapped. Call wrap_model once; "
            "for another policy or backend, build the model again."
        )
    refuse_parallel(model)


def _require_float8_hardware(policy: Policy, device: torch.device) -> None:
    if policy.float8 is not None and not policy.float8.emulate and not has_float8(device):
        raise PolicyError(
            f"float8 is set, but {device} has no float8 arithmetic. "
            "Set float8.emulate=true to study its numbers, or use fp32_master."
        )


def _require_reproducible(
    policy: Policy, config: BackendConfig, mesh: DeviceMesh | None, device: torch.device
) -> None:
    require_exact_norm(policy.clip.norm_type, device)
    if mesh is not None and mesh.ndim == 2 and config.name not in ("single", "ddp"):
        raise PolicyError(
            "reproducible adds each element on one rank, but on a (replicate, shard) mesh several ranks hold it. "
            "Leave the mesh out to shard over all ranks, or use ddp."
        )


def _require_agreement(
    world: Group, policy: Policy, config: BackendConfig, plan: Plan, weights: Weights
) -> None:
    facts = {f"policy.{key}": value for key, value in as_plain(policy).items()}
    facts |= {f"backend.{key}": value for key, value in as_plain(config).items()}
    if weights is not None:
        facts["weights"] = "a function" if callable(weights) else "files"
    for tensor in plan.tensors:
        form = f"{dtype_name(tensor.original_dtype)} {list(tensor.shape)}"
        facts[tensor.name] = f"trainable {form}" if tensor.trainable else form
    first, *others = world.gather(facts)
    for rank, theirs in enumerate(others, start=1):
        for key in {**first, **theirs}:
            if first.get(key) != theirs.get(key):
                raise PolicyError(
                    f"{key} is {first.get(key)} on rank 0, but {theirs.get(key)} on rank {rank}. "
                    "Give every rank the same policy, backend and model."
                )


def _warn_of_losses(policy: Policy, plan: Plan) -> None:
    if policy.update == "nearest" and any(t.trainable and t.storage != torch.float32 for t in plan.params):
        warn(
            f"Weights are stored in {dtype_name(policy.param_dtype)} with update: nearest, so every update "
            "under half a rounding step is lost. bf16_sr keeps them in the same memory."
        )
    if policy.keep_fp32.outputs and policy.output_dtype in (torch.bfloat16, torch.float16):
        warn(
            "keep_fp32.outputs is set, but output_dtype rounds what the model returns to "
            f"{dtype_name(policy.output_dtype)}, logits included. Set output_dtype to float32 or null."
        )
