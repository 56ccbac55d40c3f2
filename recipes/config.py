"""A job's settings, checked. The defaults are in conf/ and nowhere else."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from precisionwrap import BackendConfig, Policy, load_policy
from precisionwrap.tools import CONF, as_plain, load_backend, some
from recipes.data.config import DatasetConfig
from recipes.errors import RecipeError
from recipes.settings import (
    Count,
    Flag,
    Name,
    Names,
    Number,
    PositiveCount,
    PositiveNumber,
    Section,
    one_of,
    use,
)

_MINUTES_IN_A_WEEK = 7 * 24 * 60
PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout", "targets": "target_modules"}


class OpenSection(Section):
    """A section whose other keys are passed on to a library."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ModelConfig(Section):
    name: Name | None
    revision: Annotated[Name, use("a branch, tag or commit, in quotes if it looks like a number")] | None
    trust_remote_code: Flag
    attention: Name | None
    config: Annotated[dict[str, Any], use("a mapping of the model's own settings")]

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.name is None and "model_type" not in self.config:
            raise RecipeError("model.name is null. Name a model on the hub or a folder, or use model=tiny.")
        if self.revision is not None and (self.name is None or Path(self.name).is_dir()):
            raise RecipeError(
                f"model.revision is {self.revision!r}, but only a model on the hub has revisions. Leave it out."
            )
        return self

    @property
    def hub_options(self) -> dict[str, Any]:
        """For every `from_pretrained` of this model."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


class OptimizerConfig(OpenSection):
    """`target` is a class's dotted name, and `options` are its other arguments."""

    target: Name = Field(alias="_target_")
    lr: Number
    weight_decay: Number = 0  # not every optimizer's file has one


class LoggerConfig(OpenSection):
    name: Annotated[str, one_of("none", "tensorboard", "wandb")]

    @model_validator(mode="after")
    def _takes_its_options(self) -> Self:
        if self.name == "tensorboard" and self.options:
            raise RecipeError(
                f"logger is tensorboard, which has no option {some(self.options)}. Leave it out."
            )
        return self


class LoraConfig(OpenSection):
    """`options` are fields of peft's `LoraConfig`."""

    rank: PositiveCount
    alpha: PositiveNumber
    dropout: Annotated[Number, Field(lt=1), use("a share from 0 to below 1")]
    targets: Names
    merge: Flag
    adapter: Name | None

    @model_validator(mode="after")
    def _says_each_thing_once(self) -> Self:
        defaults = _read_conf("lora_finetune")["lora"]
        defaults["targets"] = (defaults["targets"],)
        changed = [key for key in PEFT_NAMES if getattr(self, key) != defaults[key]]
        if self.adapter is not None and (ignored := [*changed, *self.options]):
            raise RecipeError(
                f"lora.adapter and lora.{ignored[0]} are both set, but a saved adapter brings its own settings. "
                "Leave one out."
            )
        for key in changed:
            if PEFT_NAMES[key] in self.options:
                raise RecipeError(f"lora.{key} and lora.{PEFT_NAMES[key]} are one setting. Leave one out.")
        return self


class Config(Section):
    """The keys of conf/full_finetune.yaml, which says what each one means."""

    nproc: PositiveCount
    policy: Policy
    backend: BackendConfig
    model: ModelConfig
    dataset: DatasetConfig
    optimizer: OptimizerConfig
    logger: LoggerConfig
    lora: LoraConfig | None = None
    replicas: PositiveCount
    timeout_minutes: (
        Annotated[
            PositiveNumber,
            Field(le=_MINUTES_IN_A_WEEK),
            use(f"a number above zero and at most {_MINUTES_IN_A_WEEK}, which is a week"),
        ]
        | None
    )
    batch_size: PositiveCount
    grad_accum: PositiveCount
    max_seq_len: Annotated[int, Field(ge=2), use("a whole number, 2 or more, or null")] | None
    pack: Flag
    max_steps: PositiveCount | None
    epochs: PositiveNumber | None
    schedule: Annotated[str, one_of("cosine", "linear", "constant")]
    warmup: Annotated[
        Count | Annotated[float, Field(ge=0, le=1)], use("a share of the run below 1, or whole steps")
    ]
    min_lr: Number
    seed: Count
    activations: Annotated[str, one_of("keep", "selective", "recompute", "offload")]
    compile: Annotated[bool | Literal["auto"], use("true, false or auto")]
    eval_every: Count | None
    keep_best: Flag
    sample_tokens: Count
    profile: PositiveCount | None
    output_dir: Path
    save_every: Count | None
    save_minutes: Annotated[int | float, Field(gt=0), use("a number above zero, or null for never")] | None
    keep_checkpoints: PositiveCount | None
    resume: bool | Path
    dry_run: Flag

    @field_validator("policy", mode="plain")
    @classmethod
    def _load_policy(cls, source: Any) -> Policy:
        return load_policy(source)

    @field_validator("backend", mode="plain")
    @classmethod
    def _load_backend(cls, source: Any, earlier: ValidationInfo) -> BackendConfig:
        return load_backend(source, earlier.data.get("nproc", 1))

    @field_validator("output_dir", mode="plain")
    @classmethod
    def _locate_output(cls, name: object) -> Path:
        return Path(TypeAdapter(Name).validate_python(name)).absolute()

    @field_validator("resume", mode="plain")
    @classmethod
    def _locate_checkpoint(cls, source: object) -> bool | Path:
        if source is None or isinstance(source, bool):
            return bool(source)
        return Path(TypeAdapter(Name).validate_python(source))

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.max_steps is not None and self.epochs is not None:
            raise RecipeError("max_steps and epochs are both set. Set one of them to null.")
        if self.min_lr > self.optimizer.lr:
            raise RecipeError(
                f"min_lr is {self.min_lr}, above optimizer.lr. Use at most {self.optimizer.lr}."
            )
        if self.min_lr and self.schedule == "constant":
            raise RecipeError("min_lr is set, but a constant schedule never falls. Use cosine or linear.")
        if self.keep_best and not self.eval_every:
            raise RecipeError("keep_best is true, but only the last step is evaluated. Set eval_every.")
        if self.replicas > 1 and self.backend.name not in ("fsdp1", "fsdp2"):
            raise RecipeError(
                f"replicas is {self.replicas}, but backend {self.backend.name} shards nothing. "
                "Use backend=fsdp2 on several ranks, or replicas=1."
            )
        if self.nproc % self.replicas:
            raise RecipeError(f"replicas is {self.replicas}. Use a number that divides {self.nproc} ranks.")
        if self.policy.frozen_dtype is not None and self.lora is None:
            raise RecipeError(
                f"policy.frozen_dtype is {self.policy.frozen_dtype}, which packs frozen weights, but a full "
                "fine-tune trains them all. Use lora_finetune, or save memory here with policy=bf16_lean."
            )
        if self.compile is True and self.policy.reproducible:
            raise RecipeError(
                "compile is true and policy.reproducible too, but a compiled block's rounding depends on the "
                "shapes that its rank has met before. Use compile=false."
            )
        return self

    @property
    def compiles(self) -> bool:
        """Eager float8 spends more on scaling and casting than its products save."""
        if self.compile == "auto":
            return self.policy.float8 is not None and not self.policy.reproducible
        return self.compile

    @property
    def timeout(self) -> timedelta | None:
        return None if self.timeout_minutes is None else timedelta(minutes=self.timeout_minutes)

    @property
    def micro_batches(self) -> int:
        """Of a step, on all ranks. Those that share a sequence share one."""
        return self.grad_accum * self.nproc // self.backend.context

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.micro_batches

    def plain(self) -> dict[str, Any]:
        """The values that `parse` would make this config from."""
        return {key: _plain(value) for key, value in self if key != "lora" or value is not None}


def parse(values: Mapping[str, Any]) -> Config:
    """A `Config` from the plain values that Hydra composed."""
    return Config.checked(with_defaults(values))


def with_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """A config file need not list every key, whether a user wrote it or a run did."""
    filled = dict(values)
    for key, default in _read_conf("full_finetune").items():
        if key not in ("defaults", "hydra", "output_dir"):  # only Hydra can read these
            filled.setdefault(key, default)
    sections = {
        "model": _read_conf("model/smollm2"),
        "dataset": _read_conf("dataset/default"),
        "lora": _read_conf("lora_finetune")["lora"],
    }
    for key, defaults in sections.items():
        if isinstance(filled.get(key), dict):
            filled[key] = defaults | filled[key]
    if isinstance(filled.get("dataset"), dict) and isinstance(columns := filled["dataset"]["columns"], dict):
        filled["dataset"]["columns"] = sections["dataset"]["columns"] | columns
    return filled


def _read_conf(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_bytes())


def _plain(value: object) -> Any:
    """As YAML and JSON hold it."""
    if isinstance(value, Section):
        value = value.model_dump(by_alias=True)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return str(value) if isinstance(value, Path) else as_plain(value)
