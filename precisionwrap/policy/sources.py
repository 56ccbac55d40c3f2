"""From presets, files and Hydra configs to dataclasses. OmegaConf goes no further than this module."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from precisionwrap.errors import PolicyError, closest
from precisionwrap.policy import BackendConfig, Policy, as_plain, fields

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

MAX_FILE_BYTES = 256 * 1024
MAX_NESTING = 16
MAX_VALUES = 20_000
MAX_INTERPOLATIONS = 16  # a chain of them grows exponentially

PolicySource = Policy | str | os.PathLike[str] | Mapping[str, Any] | DictConfig
BackendSource = BackendConfig | str | Mapping[str, Any] | DictConfig


def preset_names() -> list[str]:
    return sorted(path.stem for path in (CONF / "policy").glob("*.yaml"))


def preset_path(name: str) -> Path:
    return CONF / "policy" / f"{name}.yaml"


def preset_summary(name: str) -> str:
    """What a preset is for: the comment that opens its file."""
    return preset_path(name).read_text().partition("\n")[0].removeprefix("# ")


def load_policy(source: PolicySource, **overrides: Any) -> Policy:
    """A policy from a preset's name, a YAML file, a mapping, a `DictConfig` or a `Policy`.

    Nested overrides merge: `load_policy("fp32_master", clip={"max_norm": 0.5})` keeps `clip.norm_type`.
    """
    if isinstance(source, str | os.PathLike):
        path = _locate(source)
        try:
            policy = _build(_read_yaml(path), Policy, "policy")
        except PolicyError as error:
            raise PolicyError(f"{path}: {error}") from None
    else:
        policy = _build(source, Policy, "policy")
    values = as_plain(policy)
    for key, value in overrides.items():
        value = _resolve(value)
        if isinstance(value, Mapping) and isinstance(values.get(key), dict):
            value = {**values[key], **value}
        values[key] = value
    return Policy(**values)


def load_backend(source: BackendSource, world_size: int) -> BackendConfig:
    """A backend's config for a loop of ours, which works on shards. There `auto` is `fsdp2` on several ranks."""
    config = read_backend(source, world_size)
    return dataclasses.replace(config, name="fsdp2") if config.name == "auto" else config


def read_backend(source: BackendSource, world_size: int) -> BackendConfig:
    """A backend's config. On several ranks, `auto` is left to be decided by the model."""
    config = _build({"name": source} if isinstance(source, str) else source, BackendConfig, "backend")
    if world_size % config.context:
        raise PolicyError(
            f"backend.context is {config.context}, but this job has {world_size} "
            f"{'rank' if world_size == 1 else 'ranks'}. Start a multiple of {config.context}, or lower context."
        )
    if config.name == "auto" and world_size == 1:
        return dataclasses.replace(config, name="single")
    if config.name == "single" and world_size > 1:
        raise PolicyError(
            f"backend is 'single', but this job has {world_size} ranks, which would train apart. "
            "Use ddp, fsdp1 or fsdp2, or start one process."
        )
    return config


def _build(source: object, cls: type[fields.T], field: str) -> fields.T:
    values = _resolve(source)
    if isinstance(values, Mapping):
        values = dict(values)
        expected = f"precisionwrap.{cls.__name__}"
        if (target := values.pop("_target_", expected)) != expected:
            raise PolicyError(f"{field}._target_ is {target!r}. Use {expected}, or leave it out.")
    return fields.section(field, values, cls)


def _resolve(value: object) -> object:
    if not OmegaConf.is_config(value):
        return value
    try:
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        raise PolicyError(f"{error.full_key} has no value: {cause}. Give it one.") from None


def _locate(source: str | os.PathLike[str]) -> Path:
    presets = preset_names()
    if isinstance(source, str) and source in presets:
        return preset_path(source)
    if os.path.isfile(path := os.path.expanduser(source)):
        return Path(path)
    raise PolicyError(
        f"policy is {os.fspath(source)!r}, which is neither a preset nor a file."
        f"{closest(source, presets)} The presets are {', '.join(presets)}."
    )


def _read_yaml(path: Path) -> object:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise PolicyError(f"it is over {MAX_FILE_BYTES // 1024} KiB. Is this a policy file?")
        text = raw.decode(yaml.reader.Reader(raw).encoding)
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page
        _check_shape(text)
        return OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PolicyError(f"line {line} is not valid YAML: {error.problem}.") from None
    except (UnicodeError, yaml.reader.ReaderError):
        raise PolicyError("it is not printable UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise PolicyError(f"it cannot be read: {str(error).splitlines()[0]}") from None


def _check_shape(text: str) -> None:
    """Refuse deep nesting, and aliases or interpolations that explode, before anything is built."""
    total: Counter[str] = Counter()  # of values and of interpolations, with aliases expanded
    anchored: dict[str | None, Counter[str]] = {}  # what each anchor stands for
    opened: list[tuple[str | None, Counter[str]]] = []  # each open collection's anchor, and the total then
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.NodeEvent) and not total and not isinstance(event, yaml.MappingStartEvent):
            break
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total.copy()))
            anchored[event.anchor] = Counter(values=MAX_VALUES)  # an alias to it from inside never ends
            total["values"] += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = Counter(values=1, interpolations=event.value.count("${"))
            total += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            total += anchored.get(event.anchor, Counter())
        if len(opened) > MAX_NESTING or total["values"] > MAX_VALUES:
            raise PolicyError(
                f"it nests over {MAX_NESTING} deep, or holds over {MAX_VALUES:,} values. "
                "Is this a policy file?"
            )
        if total["interpolations"] > MAX_INTERPOLATIONS:
            raise PolicyError(f"it holds over {MAX_INTERPOLATIONS} interpolations. Write the values out.")
    if not total:
        raise PolicyError("it holds no fields. Write lines such as `compute_dtype: bfloat16`.")
