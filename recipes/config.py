"""A job's settings, as checked dataclasses. The defaults are in conf/ and nowhere else."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from precisionwrap.policy import BackendConfig, Policy, as_plain, fields
from precisionwrap.policy.sources import load_backend, load_policy
from recipes.errors import RecipeError


@dataclass(frozen=True)
class ModelConfig:
    name: str | None
    attention: str | None
    config: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.config, dict):
            raise RecipeError(f"model.config is {self.config!r}. Use a mapping of the model's own settings.")
        if self.name is None and "model_type" not in self.config:
            raise RecipeError("model.name is null. Name a model on the hub or a folder, or use model=tiny.")
        fields.assign(self, name=_path("model.name", self.name))


@dataclass(frozen=True)
class Columns:
    """The data's own names for its columns. `None` looks for the usual ones."""

    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class DatasetConfig:
    path: str | None
    name: str | None
    subset: str | None
    split: str
    columns: Columns
    held_out: int
    held_out_path: str | None
    # These two have defaults, so that a config file need not list them.
    encoding: str | None = None
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if self.path is not None and self.name is not None:
            raise RecipeError("dataset.path and dataset.name are both set. Give a file or a hub dataset.")
        fields.integer("dataset.held_out", self.held_out, 0)
        fields.assign(
            self,
            path=_path("dataset.path", self.path),
            name=_path("dataset.name", self.name),
            held_out_path=_path("dataset.held_out_path", self.held_out_path),
            encoding=_encoding(self.encoding),
            chat_template=_path("dataset.chat_template", self.chat_template),
            columns=fields.section("dataset.columns", self.columns, Columns),
        )

    @property
    def is_demo(self) -> bool:
        return self.path is None and self.name is None


@dataclass(frozen=True)
class OptimizerConfig:
    """`target` is a class's dotted name, and `options` are its other arguments."""

    target: str
    lr: float
    weight_decay: float
    options: dict[str, Any]

    def __post_init__(self) -> None:
        _at_least_zero("optimizer.lr", self.lr)
        _at_least_zero("optimizer.weight_decay", self.weight_decay)


@dataclass(frozen=True)
class LoggerConfig:
    name: str
    options: dict[str, Any]

    def __post_init__(self) -> None:
        fields.choice("logger.name", self.name, ("none", "wandb"))


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    merge: bool

    def __post_init__(self) -> None:
        fields.integer("lora.rank", self.rank, 1)
        fields.positive("lora.alpha", self.alpha, finite=True)
        fields.flag("lora.merge", self.merge)
        if _at_least_zero("lora.dropout", self.dropout) >= 1:
            raise RecipeError(f"lora.dropout is {self.dropout!r}. Use a share below 1.")
        fields.assign(self, targets=fields.patterns("lora.targets", self.targets))


@dataclass(frozen=True, kw_only=True)
class Config:
    """The keys of conf/full_finetune.yaml, which says what each one means."""

    policy: Policy
    backend: BackendConfig
    model: ModelConfig
    dataset: DatasetConfig
    optimizer: OptimizerConfig
    logger: LoggerConfig
    lora: LoraConfig | None = None
    nproc: int
    replicas: int
    batch_size: int
    grad_accum: int
    max_seq_len: int
    pack: bool
    max_steps: int | None
    epochs: float | None
    schedule: str
    warmup: float
    seed: int
    activations: str
    compile: bool | Literal["auto"]
    eval_every: int | None
    sample_tokens: int
    output_dir: Path
    save_every: int | None
    save_minutes: float | None = 30  # A run resumes from its own config.yaml too, which may not list it.
    keep_checkpoints: int | None
    resume: bool | Path
    dry_run: bool
    timeout_minutes: float | None = None  # it has a default, so that a config file need not list it

    def __post_init__(self) -> None:
        for name, least in _WHOLE_NUMBERS.items():
            fields.integer(name, getattr(self, name), least)
        for name in ("max_steps", "eval_every", "save_every", "keep_checkpoints"):
            if getattr(self, name) is not None:
                fields.integer(name, getattr(self, name), 0 if name.endswith("every") else 1)
        for name in ("pack", "dry_run"):
            fields.flag(name, getattr(self, name))
        fields.choice("schedule", self.schedule, ("cosine", "linear", "constant"))
        fields.choice("activations", self.activations, ("keep", "selective", "recompute", "offload"))
        self._check_compile()
        if self.save_minutes is not None:
            _check_save_minutes(self.save_minutes)
        if self.timeout_minutes is not None:
            _check_timeout(self.timeout_minutes)
        if _at_least_zero("warmup", self.warmup) > 1 and not isinstance(self.warmup, int):
            raise RecipeError(f"warmup is {self.warmup!r}. Use a share of the run below 1, or whole steps.")
        if self.epochs is not None:
            fields.positive("epochs", self.epochs, finite=True)
            if self.max_steps is not None:
                raise RecipeError("max_steps and epochs are both set. Set one of them to null.")
        if self.replicas > 1 and self.backend.name not in ("fsdp1", "fsdp2"):
            raise RecipeError(
                f"replicas is {self.replicas}, but backend {self.backend.name} shards nothing. "
                "Use backend=fsdp2 on several ranks, or replicas=1."
            )
        if self.nproc % self.replicas:
            raise RecipeError(f"replicas is {self.replicas}. Use a number that divides {self.nproc} ranks.")
        if (output_dir := _path("output_dir", self.output_dir)) is None:
            raise RecipeError("output_dir is null. Name a folder, or leave it out.")
        fields.assign(self, output_dir=Path(output_dir).absolute())
        if not isinstance(self.resume, bool):
            fields.assign(self, resume=Path(path) if (path := _path("resume", self.resume)) else False)

    def _check_compile(self) -> None:
        if self.compile != "auto" and not isinstance(self.compile, bool):
            raise RecipeError(f"compile is {self.compile!r}. Use true, false or auto.")
        if self.compile is True and self.policy.reproducible:
            raise RecipeError(
                "compile is true and policy.reproducible too, but a compiled block's rounding depends on the "
                "shapes that its rank has met before. Use compile=false."
            )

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
        """Of a step, on all ranks."""
        return self.grad_accum * self.nproc

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.micro_batches

    def plain(self) -> dict[str, Any]:
        """The values that `parse` would make this config from."""
        values: dict[str, Any] = {
            key: str(value) if isinstance(value, Path) else value for key, value in as_plain(self).items()
        }
        values["optimizer"]["_target_"] = values["optimizer"].pop("target")
        for group in ("optimizer", "logger"):
            values[group].update(values[group].pop("options"))
        if self.lora is None:
            del values["lora"]
        return values


_LONGEST_TIMEOUT = 7 * 24 * 60
_WHOLE_NUMBERS = {
    "replicas": 1,
    "batch_size": 1,
    "grad_accum": 1,
    "max_seq_len": 2,
    "seed": 0,
    "sample_tokens": 0,
}


def parse(values: Mapping[str, Any]) -> Config:
    """A `Config` from the plain values that Hydra composed."""
    values = fields.known_keys("The recipe", values, Config)
    for group in ("optimizer", "logger"):
        if not isinstance(values.get(group), Mapping):
            raise RecipeError(f"{group} is {values.get(group)!r}. Name a file of conf/{group}/.")
    optimizer, logger = dict(values["optimizer"]), dict(values["logger"])
    sections: dict[str, Any] = {
        "policy": load_policy(values["policy"]),
        "backend": load_backend(values["backend"], fields.integer("nproc", values["nproc"], 1)),
        "model": fields.section("model", values["model"], ModelConfig),
        "dataset": fields.section("dataset", values["dataset"], DatasetConfig),
        "optimizer": OptimizerConfig(
            optimizer.pop("_target_", ""),
            optimizer.pop("lr", None),
            optimizer.pop("weight_decay", 0),
            optimizer,
        ),
        "logger": LoggerConfig(logger.pop("name", None), logger),
        "lora": fields.section("lora", values["lora"], LoraConfig) if "lora" in values else None,
    }
    return Config(**values | sections)


def _path(field: str, value: object) -> str | None:
    """Hydra reads a folder named 2024 as a number, and a shell leaves the tilde of `a.b=~/c` alone."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | Path) or value == "":
        raise RecipeError(f"{field} is {value!r}. Give one name or path.")
    return str(Path(text).expanduser()) if (text := str(value)).startswith("~") else text


def _encoding(value: object) -> str | None:
    if value is None:
        return None
    try:
        "a".encode(str(value))
    except (LookupError, ValueError):
        raise RecipeError(
            f"dataset.encoding is {value!r}. Use a name that Python knows, such as cp1250 or shift_jis."
        ) from None
    return str(value)


def _check_save_minutes(minutes: object) -> None:
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not minutes > 0:
        raise RecipeError(f"save_minutes is {minutes!r}. Use a number above zero, or null for never.")


def _check_timeout(minutes: object) -> None:
    if fields.positive("timeout_minutes", minutes) > _LONGEST_TIMEOUT:
        raise RecipeError(f"timeout_minutes is {minutes!r}. Use at most {_LONGEST_TIMEOUT}, which is a week.")


def _at_least_zero(field: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise RecipeError(f"{field} is {value!r}. Use a number, 0 or more.")
    return value
