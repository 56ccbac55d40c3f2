"""The plan: each tensor's dtypes and unit, and the reason. A pure function of a model and a policy."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules, torch_private
from precisionwrap.plan.exclusions import Exclusions, find_exclusions, is_norm
from precisionwrap.plan.may_train import find_may_train
from precisionwrap.plan.outputs import find_outputs
from precisionwrap.plan.quantised import is_opaque, is_quantised, is_scale
from precisionwrap.plan.units import find_units
from precisionwrap.policy import BackendConfig, Policy, is_pure_16_bit

Returns = Literal["caller", "compute", "fp32"]


@dataclass(eq=False)
class TensorPlan:
    """One parameter or buffer. It holds slots, not the tensor, which loading and sharding replace."""

    slots: dict[str, modules.Slot]
    shape: torch.Size
    original_dtype: torch.dtype  # in the model or the files, before wrapping
    storage: torch.dtype
    compute: torch.dtype
    state_dtype: torch.dtype = torch.float32  # of the optimizer's moments
    memory_format: torch.memory_format | None = None  # of its compute copy, if that is not contiguous
    hidden_bits: bool = False  # master24 holds one more byte of each element
    # If it is stored wider than forward sees it, and may be dithered: the dtype that forward rounds it to.
    seen_in: torch.dtype | None = None
    narrows_stochastically: bool = False  # when it is given values that its storage cannot hold
    is_buffer: bool = False
    is_late: bool = False  # a buffer that the model made after it was wrapped
    trainable: bool = False  # at some time: a script may freeze and unfreeze it between steps
    starts_frozen: bool = False  # it is trainable only because `may_train` names it
    quantised: bool = False  # so no backend casts or shards it
    packed: str | None = None  # its format, if `frozen_dtype` is what quantises it
    not_packed: str | None = None  # why `frozen_dtype` leaves it out, though it is frozen
    opaque: bool = False  # a quantised tensor subclass, whose memory layout is its own
    kept: str | None = None  # why it stays in fp32
    fp32_output: str | None = None  # why a linear layer that holds it returns fp32
    from_file: bool = False  # its value is read after sharding, so until then its memory holds nothing
    whole: str | None = None  # why a sharded backend leaves it whole on every rank

    @cached_property
    def name(self) -> str:
        return next(iter(self.slots))

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def came_quantised(self) -> bool:
        """Whether it is in another library's format, which no policy touches."""
        return self.quantised and not self.packed

    @property
    def saved_names(self) -> list[str]:
        """Its keys in a state dict."""
        return [
            n for n, slot in self.slots.items() if not self.is_buffer or torch_private.is_persistent(*slot)
        ]

    def get(self) -> Tensor:
        module, attribute = self.slots[self.name]
        return self._holder(module).get(attribute)  # type: ignore[return-value]

    def put(self, tensor: Tensor) -> None:
        """Replace it under all its names, so that ties survive."""
        if not self.is_buffer and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=self.trainable)
        for module, attribute in self.slots.values():
            setattr(module, attribute, tensor)

    def _holder(self, module: nn.Module) -> dict[str, Tensor]:
        return torch_private.buffers_of(module) if self.is_buffer else torch_private.parameters_of(module)


@dataclass(eq=False)
class Unit:
    """A module whose tensors are loaded, gathered and sharded together."""

    name: str
    module: nn.Module
    storage: torch.dtype
    compute: torch.dtype
    tensors: list[TensorPlan] = field(default_factory=list)

    @property
    def params(self) -> list[TensorPlan]:
        return [tensor for tensor in self.tensors if not tensor.is_buffer]

    @property
    def sharded(self) -> list[TensorPlan]:
        return [tensor for tensor in self.params if tensor.whole is None]

    @property
    def packed(self) -> list[TensorPlan]:
        return [tensor for tensor in self.tensors if tensor.packed]


@dataclass
class Plan:
    params: list[TensorPlan]
    buffers: list[TensorPlan]
    units: list[Unit]  # inner before outer; the root is last
    kept: dict[nn.Module, Returns]  # the outermost kept modules, and the dtype that each returns
    casts_inputs: dict[nn.Module, str]  # each leaf, and the weight whose dtype its inputs take
    fp32_outputs: list[nn.Module]  # linear layers that return their product unrounded
    notes: list[str] = field(default_factory=list)

    @property
    def tensors(self) -> list[TensorPlan]:
        return self.params + self.buffers

    def notice_buffers(self, model: nn.Module) -> None:
        """A model may fill, add or drop a buffer at any time. One that it adds keeps the dtype that it has."""
        known = {tuple(buffer.slots): buffer for buffer in self.buffers}
        self.buffers = [
            known.get(tuple(slots))
            or TensorPlan(
                slots, buffer.shape, buffer.dtype, buffer.dtype, buffer.dtype, is_buffer=True, is_late=True
            )
            for buffer, slots in modules.held(model, buffers=True)
        ]


def make_plan(
    model: nn.Module,
    policy: Policy,
    config: BackendConfig,
    in_files: Mapping[str, torch.dtype] | None = None,
    runs_only_own_code: bool = True,
) -> Plan:
    """`in_files` gives the dtypes of the tensors whose values will come from a file.

    `runs_only_own_code` is false if other code may run under the policy, as trl's losses and `methods` do.
    """
    may_train = find_may_train(model, policy)
    _refuse_unsupported(model, may_train)
    kept, in_files = find_exclusions(model, policy), in_files or {}
    params = []
    for param, slots in modules.held(model):
        original_dtype = in_files.get(next(iter(slots)), param.dtype)
        trainable = param.requires_grad or id(param) in may_train
        params.append(
            _plan_param(param, slots, original_dtype, policy, kept.params.get(id(param)), trainable)
        )
    buffers = [_plan_buffer(buffer, slots, policy) for buffer, slots in modules.held(model, buffers=True)]
    # A kept layer returns fp32 as it is.
    outputs = {m: reason for m, reason in find_outputs(model, policy).items() if m not in kept.modules}
    reasons = {inner: reason for layer, reason in outputs.items() for inner in layer.modules()}
    for tensor in params:
        tensor.fp32_output = next((reasons[m] for m, _ in tensor.slots.values() if m in reasons), None)

    units = []
    for module, name in {**find_units(model, config, kept, runs_only_own_code), model: ""}.items():
        if module in kept.modules:
            units.append(Unit(name, module, torch.float32, torch.float32))
        else:
            units.append(Unit(name, module, policy.param_dtype, policy.compute_dtype))
    innermost: dict[nn.Module, Unit] = {}
    for unit in units:
        for module in unit.module.modules():
            innermost.setdefault(module, unit)
    for tensor in params + buffers:
        module, _ = tensor.slots[tensor.name]
        innermost[module].tensors.append(tensor)
        tensor.whole = _why_whole(tensor, innermost[module])
        tensor.from_file = tensor.name in in_files

    outermost: dict[nn.Module, Returns] = {}
    _find_outermost(model, kept, outermost)
    return Plan(params, buffers, units, outermost, _leaves_to_cast(model, policy, kept), list(outputs))


def start_like(plan: Plan, trained: Plan) -> None:
    """Have a frozen reference model round its values as the trained one does, so that both start alike."""
    theirs = {tensor.name: tensor for tensor in trained.params}
    for tensor in plan.params:
        if (
            (twin := theirs.get(tensor.name)) is not None
            and twin.storage == tensor.storage
            and not twin.hidden_bits
        ):
            tensor.seen_in, tensor.narrows_stochastically = twin.seen_in, twin.narrows_stochastically


def narrow_to_one_dtype(unit: Unit) -> None:
    """Leave out of a unit whatever cannot share one flat tensor with the bulk of it."""
    sizes: Counter[tuple[torch.dtype, bool]] = Counter()
    # Packed weights count too, so that the others are placed, and their gradients added, as without packing.
    for tensor in [t for t in unit.params if t.whole is None or t.packed]:
        sizes[tensor.storage, tensor.trainable] += tensor.numel
    for (storage, trainable), _ in sizes.most_common(1):
        for tensor in unit.sharded:
            # One trainable tensor would give a frozen unit a gradient of the unit's whole size.
            if tensor.storage != storage or (tensor.trainable and not trainable):
                tensor.whole = "unlike the rest of its unit"


def _plan_param(
    param: Tensor,
    slots: dict[str, modules.Slot],
    original_dtype: torch.dtype,
    policy: Policy,
    kept: str | None,
    trainable: bool,
) -> TensorPlan:
    if _is_left_alone(param, slots):
        if param.requires_grad:
            raise PolicyError(
                f"{next(iter(slots))} is trainable, but a {type(param).__name__} of {param.dtype}, which no "
                "policy can store. Freeze it, or make it a plain floating-point parameter."
            )
        return TensorPlan(
            slots,
            param.shape,
            param.dtype,
            param.dtype,
            param.dtype,
            quantised=True,
            opaque=is_opaque(param),
        )
    if kept:
        storage = compute = state_dtype = torch.float32
    else:
        compute = policy.compute_dtype
        storage = compute if original_dtype == compute and not trainable else policy.param_dtype
        state_dtype = policy.state_dtype or storage
    hidden_bits = policy.update == "master24" and trainable and not kept
    seen_in = policy.autocast if compute == torch.float32 and not kept else compute
    stored_wider = seen_in not in (None, torch.float32) and (storage == torch.float32 or hidden_bits)
    return TensorPlan(
        slots,
        param.shape,
        original_dtype,
        storage,
        compute,
        state_dtype=state_dtype,
        memory_format=channels_last_format(param),
        hidden_bits=hidden_bits,
        seen_in=seen_in if policy.dither and trainable and stored_wider else None,
        narrows_stochastically=trainable and storage != torch.float32 and not is_pure_16_bit(policy),
        trainable=trainable,
        starts_frozen=trainable and not param.requires_grad,
        kept=kept,
    )


def channels_last_format(tensor: Tensor) -> torch.memory_format | None:
    formats = () if tensor.is_contiguous() else (torch.channels_last, torch.channels_last_3d)
    return next((form for form in formats if tensor.is_contiguous(memory_format=form)), None)


def _plan_buffer(buffer: Tensor, slots: dict[str, modules.Slot], policy: Policy) -> TensorPlan:
    # No buffer is fp64 by default, so one that is needs its bits, as a count of samples does.
    dtype = (
        buffer.dtype
        if buffer.dtype == torch.float64 or _is_left_alone(buffer, slots)
        else policy.buffer_dtype
    )
    return TensorPlan(slots, buffer.shape, buffer.dtype, dtype, dtype, is_buffer=True)


def _is_left_alone(tensor: Tensor, slots: dict[str, modules.Slot]) -> bool:
    return is_quantised(tensor) or is_scale(tensor, *next(iter(slots.values())))


def _why_whole(tensor: TensorPlan, unit: Unit) -> str | None:
    if tensor.quantised:
        return "quantised"
    if not tensor.shape or not tensor.numel:
        return "nothing to split"
    if tensor.compute != unit.compute or (tensor.trainable and tensor.storage != unit.storage):
        return "unlike the rest of its unit"
    return None


def _find_outermost(module: nn.Module, kept: Exclusions, found: dict[nn.Module, Returns]) -> None:
    is_kept = module in kept.modules and not kept.casts_for_itself(module)
    if is_kept and modules.is_callable(module) and modules.unwrapped(module) is module:
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        found[module] = "caller" if is_norm(module) else "compute" if is_embedding else "fp32"
    else:
        for child in module.children():
            _find_outermost(child, kept, found)


def _leaves_to_cast(model: nn.Module, policy: Policy, kept: Exclusions) -> dict[nn.Module, str]:
    if policy.autocast is not None and policy.compute_dtype == torch.float32:
        return {}  # autocast narrows activations, and widening them again would change AMP's numbers
    leaves = {}
    for module in model.modules():
        # MultiheadAttention has a child, but reads its weights itself.
        if module not in kept.modules and (
            modules.is_leaf(module) or isinstance(module, nn.MultiheadAttention)
        ):
            own = [
                name
                for name, param in module.named_parameters()
                if not is_quantised(param) and not is_scale(param, module, name)
            ]
            if own and modules.is_callable(module):
                leaves[module] = own[0]
    return leaves


def _refuse_unsupported(model: nn.Module, may_train: set[int]) -> None:
    for name, module in modules.named_modules(model):
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and (module.weight.requires_grad or id(module.weight) in may_train)
        ):
            raise PolicyError(
                f"{name} has sparse gradients, which cannot be sharded. Build it with sparse=False."
            )
        if any(nn.parameter.is_lazy(param) for param in module.parameters(recurse=False)):
            raise PolicyError(
                f"{name} is a lazy module with no shape yet. Run one forward before wrap_model."
            )
