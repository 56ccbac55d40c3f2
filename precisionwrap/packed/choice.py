"""Which weights `frozen_dtype` packs. It goes by the model and the policy alone, so every backend packs the same."""

import re
from collections.abc import Collection

import torch
from torch import nn

from precisionwrap.errors import PolicyError, some
from precisionwrap.internals import modules, torch_private
from precisionwrap.model_libraries import peft, transformers
from precisionwrap.packed.formats import FORMATS, RUN
from precisionwrap.plan.exclusions import is_norm
from precisionwrap.plan.plan import Plan, TensorPlan, make_plan
from precisionwrap.plan.quantised import is_quantised
from precisionwrap.plan.units import repeated_blocks
from precisionwrap.policy import BackendConfig, Policy, fields

# Parameters with a matrix's shape that no matrix product uses, such as experts' biases and Mamba's decay rates.
_NOT_MULTIPLIED = re.compile(r"bias|table|embed|scale|^(A_log|D)$")
_OTHER_LAYERS = (nn.Conv1d, nn.ConvTranspose1d, nn.RNNBase)
_GATE = re.compile(r"gat(e|ing)(?!_up|_proj)")


def choose_packed(
    plan: Plan,
    model: nn.Module,
    policy: Policy,
    float8_linears: Collection[nn.Module] = (),
    like: Plan | None = None,
) -> None:
    """Note in the plan which weights are packed, and why each other frozen one is not.

    A reference model packs no weight that the trained model, `like`, holds unpacked. So the two start alike.
    """
    if policy.frozen_dtype is None:
        return
    _refuse_quantised(plan, policy)
    chosen = _choose(plan, model)
    if like is not None:
        unpacked = {tensor.name for tensor in like.params if not tensor.packed}
        for tensor in chosen:
            if tensor.name in unpacked:
                tensor.not_packed = "nor is it in the trained model"
        chosen = [tensor for tensor in chosen if tensor.not_packed is None]
    elif not chosen:
        raise PolicyError(
            f"frozen_dtype is {policy.frozen_dtype}, but there is nothing to pack: it takes the frozen matrices in a "
            f"model's blocks, and {_what_there_is(plan)}. Add adapters or freeze weights before wrap_model, or set "
            "frozen_dtype: null."
        )
    _refuse_float8(chosen, float8_linears)
    for tensor in chosen:
        tensor.packed, tensor.quantised, tensor.whole = policy.frozen_dtype, True, "packed"


def has_weights_to_pack(model: nn.Module, policy: Policy) -> bool:
    return bool(_choose(make_plan(model, policy, BackendConfig()), model))


def scale_dtype(tensor: TensorPlan) -> torch.dtype:
    """The file's, which holds a scale exactly. No policy computes in more than fp32."""
    return tensor.original_dtype if tensor.original_dtype in fields.FLOATS else torch.float32


def packed_bytes(tensor: TensorPlan) -> int:
    assert tensor.packed is not None
    return tensor.numel // RUN * (FORMATS[tensor.packed].code_bytes + scale_dtype(tensor).itemsize)


def _choose(plan: Plan, model: nn.Module) -> list[TensorPlan]:
    roles = _roles(model)
    in_blocks = {module for block in repeated_blocks(model) for module in block.modules()}
    frozen = [t for t in plan.params if not (t.trainable or t.kept or t.quantised)]
    for tensor in frozen:
        reasons = (_why_not(tensor, *slot, roles, in_blocks) for slot in tensor.slots.values())
        tensor.not_packed = next(filter(None, reasons), None)
    return [tensor for tensor in frozen if tensor.not_packed is None]


def _why_not(
    tensor: TensorPlan,
    module: nn.Module,
    attribute: str,
    roles: dict[nn.Module, str],
    in_blocks: set[nn.Module],
) -> str | None:
    is_matrix = len(tensor.shape) in (2, 3) and min(tensor.shape[-2:]) > 1 and tensor.numel > 0
    if is_matrix and module in roles:
        return roles[module]
    if not is_matrix or _NOT_MULTIPLIED.search(attribute) or is_norm(module):
        return "not a layer's matrix"
    if _is_router(attribute, module):
        return "router"
    if module not in in_blocks:
        return "outside the blocks"
    if tensor.numel % RUN:
        return f"not a multiple of {RUN} elements"
    return None


def _roles(model: nn.Module) -> dict[nn.Module, str]:
    """The modules whose matrices are never packed, and what each is."""
    found: list[tuple[nn.Module, str]] = []
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            found.append((module, "embedding"))
        elif isinstance(module, _OTHER_LAYERS):
            found.append((module, "convolution or recurrent layer"))
        found += [(child, "router") for name, child in module.named_children() if _is_router(name, module)]
        found += [(part, "adapter") for part in peft.adapter_parts(module)]
    found += [(head, "head") for head in _heads(model)]
    roles: dict[nn.Module, str] = {}
    for outer, role in found:
        for module in outer.modules():
            roles.setdefault(module, role)
    return roles


def _heads(model: nn.Module) -> list[nn.Module]:
    if (head := transformers.output_head(model)) is not None:
        return [head]
    # In a plain stack of linear layers, each is a block, and the last is the head.
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [linear for linear in linears[-1:] if linear in repeated_blocks(model)]


def _is_router(name: str, parent: nn.Module) -> bool:
    """Whether the module or parameter of this name chooses experts. A small change there changes the choice."""
    if "router" in name or "Router" in type(parent).__name__:
        return True
    if not _GATE.search(name):
        return False
    # A plain MLP may have a layer of this name too, but no experts beside it.
    own = [param for param in torch_private.parameters_of(parent).values() if param is not None]
    stacks = [param for param in own if param.ndim == 3]
    is_a_stack = any(param is torch_private.parameters_of(parent).get(name) for param in stacks)
    has_experts = bool(stacks) or any("expert" in other for other, _ in parent.named_children())
    return has_experts and not is_a_stack


def _what_there_is(plan: Plan) -> str:
    left = {modules.starred(t.name): t.not_packed or t.kept for t in plan.params if not t.trainable}
    if not left:
        return "every weight of this one trains, or is in may_train"
    return f"this one has only {some((f'{name} ({why})' for name, why in left.items()), 3)}"


def _refuse_quantised(plan: Plan, policy: Policy) -> None:
    def holds_codes(tensor: TensorPlan) -> bool:
        if tensor.original_dtype in (torch.bool, torch.int64):  # a mask, or a table of indices
            return False
        in_file = torch.empty(0, dtype=tensor.original_dtype)
        is_weight = not tensor.is_buffer or "weight" in tensor.name.rpartition(".")[2]
        return is_weight and (is_quantised(tensor.get()) or is_quantised(in_file))

    if names := dict.fromkeys(modules.starred(t.name) for t in plan.tensors if holds_codes(t)):
        raise PolicyError(
            f"frozen_dtype is {policy.frozen_dtype}, but the model is quantised already, in {some(names, 2)}. "
            "Load its unquantised version, with no quantization_config, or set frozen_dtype: null."
        )


def _refuse_float8(chosen: list[TensorPlan], linears: Collection[nn.Module]) -> None:
    both = [t.name for t in chosen if any(module in linears for module, _ in t.slots.values())]
    if both:
        raise PolicyError(
            f"frozen_dtype and float8 would both quantise {some(dict.fromkeys(map(modules.starred, both)), 2)}. "
            "Set one of the two to null."
        )
