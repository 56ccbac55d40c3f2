"""The policy: a plain, frozen value that says what arithmetic a run does."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from precisionwrap.errors import PolicyError
from precisionwrap.policy import fields


@dataclass(frozen=True, kw_only=True)
class KeepFp32:
    """What is stored and computed in fp32, whatever the rest of the policy says.

    A linear layer in `outputs` is stored as any other, and only returns its product unrounded.
    """

    norms: bool = True
    classes: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        fields.assign(
            self,
            norms=fields.flag("keep_fp32.norms", self.norms),
            classes=fields.patterns("keep_fp32.classes", self.classes),
            names=fields.patterns("keep_fp32.names", self.names),
            outputs=fields.patterns("keep_fp32.outputs", self.outputs),
        )


@dataclass(frozen=True, kw_only=True)
class Clip:
    """Clipping by the norm of the whole gradient. `max_norm=None` measures without clipping.

    With `auto`, clipping is left to the loop or its framework if that has a say. Otherwise it is at 1.0, unless
    the optimizer is a kind of SGD, for which a clip is a change of the learning rate.

    `max_growth` bounds each tensor's own norm by that many times its running mean, and needs no global norm.
    """

    max_norm: float | Literal["auto"] | None = "auto"
    norm_type: float = 2.0
    max_growth: float | None = None

    def __post_init__(self) -> None:
        if self.max_norm not in (None, "auto"):
            try:
                fields.assign(self, max_norm=fields.positive("clip.max_norm", self.max_norm))
            except PolicyError as error:
                raise PolicyError(
                    f"{error} auto leaves it to the loop, and null turns clipping off."
                ) from None
        fields.assign(self, norm_type=fields.positive("clip.norm_type", self.norm_type))
        if self.max_growth is not None:
            fields.assign(self, max_growth=_max_growth(self.max_growth))

    @property
    def limit(self) -> float:
        """The norm that a clip by this policy allows."""
        return 1.0 if self.max_norm == "auto" else self.max_norm or math.inf


@dataclass(frozen=True, kw_only=True)
class DynamicScale:
    """A loss scale that halves on a skipped step, and doubles after `growth_interval` good ones."""

    init: float = 65536.0
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        fields.assign(
            self,
            init=fields.positive("loss_scale.init", self.init, finite=True),
            growth_interval=fields.integer("loss_scale.growth_interval", self.growth_interval, 1),
        )


@dataclass(frozen=True, kw_only=True)
class Float8:
    """torchao's float8 linear layers.

    Attributes:
        recipe: torchao's recipe of that name: `tensorwise`, `rowwise` or `rowwise_with_gw_hp`.
        emulate: Do their arithmetic without float8 hardware.
    """

    recipe: str = "tensorwise"
    emulate: bool = False

    def __post_init__(self) -> None:
        fields.choice("float8.recipe", self.recipe, ("tensorwise", "rowwise", "rowwise_with_gw_hp"))
        fields.flag("float8.emulate", self.emulate)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The dtypes, exclusions, clipping and update rule of a run. The defaults are `fp32_master`.

    Dtypes may be given by name, and sections as mappings.

    Attributes:
        param_dtype: How weights are stored. FSDP uses this name for our `compute_dtype`.
        compute_dtype: The weights that forward and backward see.
        reduce_dtype: Gradients are summed over ranks in it.
        accumulate_dtype: Gradients are summed over micro-batches in it. `None` is the weight's own, and fp32
            beyond 16 micro-batches.
        buffer_dtype: Floating-point buffers are held in it.
        output_dtype: Floating-point outputs are cast to it. `None` leaves them alone.
        autocast: Also run under `torch.autocast` with this dtype, except in kept modules.
        keep_fp32: Norm layers, class names, and globs over module and parameter names.
        clip: The largest gradient norm, and which norm.
        loss_scale: A fixed number, a dynamic scale, or `None` for no scaling.
        max_skipped_steps: How many steps in a row may be skipped; one more is an error.
        update: How an update is rounded into the weight: `nearest`, `stochastic` or `master24`.
        state_dtype: How optimizer moments are stored. `None` is the weight's own.
        dither: Fill the low bits of weights that hold only 16-bit values with noise.
        seed: Of rounding and dither noise. torch's generator is never used.
        float8: Run suitable linear layers in float8. `None` converts nothing.
        update_in_backward: Use and free each gradient as soon as it is final.
        reproducible: Add gradients in an order that depends on neither the backend nor the number of ranks.
        may_train: Globs of modules or parameters that are frozen now, and may be unfrozen later.
        frozen_dtype: Pack the frozen matrices of the model's blocks as `nf4` or `int8`. `None` packs nothing.
    """

    param_dtype: torch.dtype = torch.float32
    compute_dtype: torch.dtype = torch.bfloat16
    reduce_dtype: torch.dtype = torch.float32
    accumulate_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype | None = torch.float32
    autocast: torch.dtype | None = None
    keep_fp32: KeepFp32 = dataclasses.field(default_factory=KeepFp32)
    clip: Clip = dataclasses.field(default_factory=Clip)
    loss_scale: float | DynamicScale | None = None
    max_skipped_steps: int = 50
    update: str = "nearest"
    state_dtype: torch.dtype | None = None
    dither: bool = True
    seed: int = 0
    float8: Float8 | None = None
    update_in_backward: bool = False
    reproducible: bool = False
    may_train: tuple[str, ...] = ()
    frozen_dtype: str | None = None

    def __new__(cls, *args: Any, **values: Any) -> "Policy":
        # Runs before the generated __init__, whose TypeError would suggest nothing.
        fields.known_keys("policy", values, cls)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("param_dtype", "compute_dtype", "reduce_dtype", "buffer_dtype"):
            fields.assign(self, **{name: fields.dtype(name, getattr(self, name))})
        for name, allowed in _OPTIONAL_DTYPES.items():
            if getattr(self, name) is not None:
                fields.assign(self, **{name: fields.dtype(name, getattr(self, name), allowed)})
        fields.assign(
            self,
            keep_fp32=fields.section("keep_fp32", self.keep_fp32, KeepFp32),
            clip=fields.section("clip", self.clip, Clip),
            loss_scale=_loss_scale(self.loss_scale),
            max_skipped_steps=fields.integer("max_skipped_steps", self.max_skipped_steps, 0),
            update=fields.choice("update", self.update, ("nearest", "stochastic", "master24")),
            dither=fields.flag("dither", self.dither),
            seed=fields.integer("seed", self.seed, 0),
            float8=None if self.float8 is None else fields.section("float8", self.float8, Float8),
            update_in_backward=fields.flag("update_in_backward", self.update_in_backward),
            reproducible=fields.flag("reproducible", self.reproducible),
            may_train=fields.patterns("may_train", self.may_train),
            frozen_dtype=_frozen_dtype(self.frozen_dtype),
        )
        self._refuse_conflicts()

    def _refuse_conflicts(self) -> None:
        if self.update != "nearest" and self.param_dtype != torch.bfloat16:
            raise PolicyError(
                f"update is {self.update!r}, which rounds into bf16 weights, but param_dtype is "
                f"{fields.dtype_name(self.param_dtype)}. Set param_dtype: bfloat16, or update: nearest."
            )
        if self.update == "master24" and self.compute_dtype != torch.bfloat16:
            raise PolicyError(
                f"update is 'master24', which shows its weights as bf16, but compute_dtype is "
                f"{fields.dtype_name(self.compute_dtype)}. Set compute_dtype: bfloat16."
            )
        if self.update_in_backward and self.clip.max_norm is not None:
            raise PolicyError(
                "update_in_backward changes weights before the whole gradient's norm is known, but "
                f"clip.max_norm is {self.clip.max_norm}. Set clip: {{max_norm: null, max_growth: 2.0}}."
            )
        if self.update_in_backward and self.loss_scale is not None:
            raise PolicyError(
                "update_in_backward changes weights before it is known whether the step overflows, which "
                "loss_scale needs. Compute in bfloat16 with loss_scale: null, or set update_in_backward: false."
            )
        if self.reproducible and self.reduce_dtype != torch.float32:
            raise PolicyError(
                f"reproducible adds gradients in fp32, but reduce_dtype is {fields.dtype_name(self.reduce_dtype)}. "
                "Set reduce_dtype: float32. Gradients still travel in the dtype that they were computed in."
            )


_OPTIONAL_DTYPES = {
    "accumulate_dtype": fields.FLOATS,
    "output_dtype": fields.FLOATS,
    "autocast": (torch.bfloat16, torch.float16),
    "state_dtype": (torch.float32, torch.bfloat16, torch.int8),
}


def _loss_scale(value: object) -> float | DynamicScale | None:
    if value is None:
        return None
    if isinstance(value, int | float):
        return fields.positive("loss_scale", value, finite=True)
    return fields.section("loss_scale", value, DynamicScale)


def _frozen_dtype(value: object) -> str | None:
    if value is None:
        return None
    name = str(value).lower().removeprefix("torch.")
    if name not in ("nf4", "int8"):
        raise PolicyError(f"frozen_dtype is {value!r}. Use nf4 for 4 bits, int8 for 8, or null.")
    return name


def _max_growth(value: object) -> float:
    growth = fields.positive("clip.max_growth", value, finite=True)
    if growth <= 1:
        raise PolicyError(
            f"clip.max_growth is {value!r}, so a tensor's norm could only ever fall. Use a number above 1, "
            "such as 2.0, or null."
        )
    return growth


def has_update_rule(policy: Policy) -> bool:
    """Whether steps go through our kernel, not the stock optimizer's."""
    return policy.update != "nearest" or policy.state_dtype is not None


def is_pure_16_bit(policy: Policy) -> bool:
    """Whether it asks for plain 16-bit training with all its faults, as `bf16_pure` does."""
    return policy.update == "nearest" and policy.param_dtype != torch.float32


def as_plain(config: Any) -> Any:
    """A config as the dicts, lists and strings that JSON and YAML hold."""
    if dataclasses.is_dataclass(config):
        return {f.name: as_plain(getattr(config, f.name)) for f in dataclasses.fields(config)}
    if isinstance(config, tuple):
        return list(config)
    return fields.dtype_name(config) if isinstance(config, torch.dtype) else config


@dataclass(frozen=True)
class BackendConfig:
    """How the model is spread over the ranks. It changes memory and speed, never the arithmetic.

    Attributes:
        name: `single`, `ddp`, `fsdp1` or `fsdp2`. `auto` is `single` for one process. On several it is `ddp` if
            the model fits and nothing asks for sharding, and else `fsdp2`.
        shard: `zero3` frees gathered weights after forward; `zero2` keeps them for backward.
        units: Globs of modules to shard on their own, beside the repeated blocks.
        unused_params: Ranks may use different parameters, as in a mixture of experts.
        context: How many consecutive ranks share each sequence. They are all given the same batch.
    """

    name: str = "auto"
    shard: str = "zero3"
    units: tuple[str, ...] = ()
    unused_params: bool = False
    context: int = 1

    def __post_init__(self) -> None:
        fields.choice("backend.name", self.name, ("auto", "single", "ddp", "fsdp1", "fsdp2"))
        fields.choice("backend.shard", self.shard, ("zero2", "zero3"))
        fields.flag("backend.unused_params", self.unused_params)
        fields.integer("backend.context", self.context, least=1)
        fields.assign(self, units=fields.patterns("backend.units", self.units))
