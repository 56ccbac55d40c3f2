"""Reading ranges of tensors from a safetensors file or folder."""

import functools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from precisionwrap.errors import PolicyError, some
from precisionwrap.internals import modules
from precisionwrap.model_libraries import diffusers, peft, transformers_files
from precisionwrap.shards.arrangement import Arrangement
from precisionwrap.shards.tracing import Tracer

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
_COMPARED = 1 << 16  # elements at each end of two tensors that should be equal


@dataclass(frozen=True)
class _Entry:
    """One tensor of a file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> Tensor:
        """Elements `start:stop` of the flattened tensor. Only the rows that hold them are read."""
        # Opened for each read: mapped pages count as the process's memory until the file is closed.
        with safe_open(self.file, "pt") as file:
            if not self.shape:
                return file.get_tensor(self.key).view(1)[start:stop]
            row = math.prod(self.shape[1:])
            first_row, last_row = start // row, (stop - 1) // row
            rows = file.get_slice(self.key)[first_row : last_row + 1]
            return rows.reshape(-1)[start - first_row * row : stop - first_row * row]


@dataclass(frozen=True)
class Stored:
    """One of the model's tensors as the files hold it: under some key, or in pieces under several."""

    arrangement: Arrangement
    entries: dict[str, _Entry]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrangement.shape

    @property
    def dtype(self) -> torch.dtype:
        return functools.reduce(torch.promote_types, (entry.dtype for entry in self.entries.values()))

    def read(self, start: int, stop: int) -> Tensor:
        """Elements `start:stop` of the flattened tensor."""
        values = self.arrangement.read(start, stop, lambda key, *span: self.entries[key].read(*span))
        return values.to(self.dtype)


def find_stored(path: str | os.PathLike[str], model: nn.Module) -> dict[str, Stored]:
    """Where the files hold each of the model's tensors, by the tensor's first name."""
    index = _index(Path(path).expanduser())
    tensors = modules.held(model) + modules.held(model, buffers=True)
    own = {name: tensor for tensor, slots in tensors for name in slots}
    by_name = _match(index, own, model)

    found = {}
    for tensor, slots in tensors:
        name = next(iter(slots))
        copies = [by_name[alias] for alias in slots if alias in by_name]
        if not copies:
            continue
        stored = copies[0]
        file = next(iter(stored.entries.values())).file
        if stored.shape != tuple(tensor.shape):
            raise PolicyError(
                f"{name} has shape {list(tensor.shape)}, but {file} holds {list(stored.shape)}. "
                "Build the model from the config that belongs to these weights."
            )
        if not all(_look_equal(stored, other) for other in copies[1:]):
            raise PolicyError(
                f"{some(slots)} are one tied tensor, but {file} holds different values for them. "
                "Build the model without the tie, as with tie_word_embeddings=False."
            )
        found[name] = stored
    if not found:
        raise PolicyError(
            f"weights is {os.fspath(path)!r}, which holds none of this model's tensors. It has names such as "
            f"{next(iter(index), None)!r}, and the model {next(iter(own), None)!r}."
        )
    return found


def _look_equal(one: Stored, other: Stored) -> bool:
    """Compare both ends, since every rank would otherwise read the whole of two embeddings."""
    if one.shape != other.shape:
        return False
    numel = one.arrangement.numel
    count = min(numel, _COMPARED)
    ends = [(0, count), (numel - count, numel)] if count else []
    return all(one.read(*end).double().equal(other.read(*end).double()) for end in ends)


def _match(index: dict[str, _Entry], own: dict[str, Tensor], model: nn.Module) -> dict[str, Stored]:
    """Match keys with the model's names as the model's own library would, and the rest by spelling."""
    model = modules.unwrapped(model)
    if peft.is_its_model(model) and {entry.file.name for entry in index.values()} == {peft.WEIGHTS_FILE}:
        return _match_adapter(index, own, model)
    if diffusers.is_its_model(model):
        index = diffusers.with_current_names(model, index)
    converted, used = _match_converted(index, own, model)
    spelt = {name: _whole(index[key]) for name, key in _match_spelling(index, own).items() if key not in used}
    return converted | spelt


def _match_converted(
    index: dict[str, _Entry], own: dict[str, Tensor], model: nn.Module
) -> tuple[dict[str, Stored], set[str]]:
    """The tensors of a transformers model, which may lie under adapters or a head, and the keys that they use."""
    inner = transformers_files.outermost_models(model)
    if len(inner) != 1:  # Of several, nothing says which the files belong to.
        return {}, set()
    prefix = next(
        f"{name}." if name else "" for name, module in modules.named_modules(model) if module is inner[0]
    )
    in_base = {
        name: peft.name_in_base_model(name.removeprefix(prefix)) for name in own if name.startswith(prefix)
    }

    tracer = Tracer()
    stand_ins = {
        key: tracer.stand_in(key, entry.shape, entry.dtype)
        for key, entry in index.items()
        if not (prefix and key in own)  # Such a key was saved from the outer model.
    }
    with tracer:
        wanted = {base_name: own[name] for name, base_name in in_base.items()}
        loaded, used = transformers_files.loaded_tensors(inner[0], stand_ins, wanted)
    found = {}
    for name, base_name in in_base.items():
        if base_name in loaded:
            arrangement = tracer.arrangement(loaded[base_name])
            found[name] = Stored(arrangement, {key: index[key] for key in arrangement.sources()})
    return found, used


def _match_adapter(index: dict[str, _Entry], own: dict[str, Tensor], model: nn.Module) -> dict[str, Stored]:
    names = {key: key for key in index if key in own} | peft.names_by_key(model, own)
    if unmatched := [key for key in index if key not in names]:
        raise PolicyError(
            f"weights holds {some(unmatched, 3)}, which the model's adapter does not hold in that form. "
            "Load it with PeftModel.from_pretrained before wrap_model."
        )
    return {names[key]: _whole(entry) for key, entry in index.items()}


def _match_spelling(index: dict[str, _Entry], own: dict[str, Tensor]) -> dict[str, str]:
    """The key for each name: the same, or the same but for adapters' parts and one prefix."""
    in_base = {name: peft.name_in_base_model(name) for name in own}
    ours, theirs = _prefixes(list(in_base.values()), list(index))
    keys = {}
    for name, base_name in in_base.items():
        if name in index:
            keys[name] = name
        elif base_name.startswith(ours) and (key := theirs + base_name.removeprefix(ours)) in index:
            keys[name] = key
    return keys


def _whole(entry: _Entry) -> Stored:
    return Stored(Arrangement(entry.shape, entry.key), {entry.key: entry})


def _prefixes(names: list[str], keys: list[str]) -> tuple[str, str]:
    """The prefix of our names, or of the files' keys, without which the most of them agree.

    A head or an adapter adds one. At least one of the two results is empty.
    """
    votes = Counter({("", ""): len(set(names) & set(keys))})
    votes.update((prefix, "") for prefix in _surplus_prefixes(names, set(keys)))
    votes.update(("", prefix) for prefix in _surplus_prefixes(keys, set(names)))
    return votes.most_common(1)[0][0]


def _surplus_prefixes(names: list[str], others: set[str]) -> Iterator[str]:
    """For each name, every leading part without which it is one of `others`."""
    for name in names:
        for dot in re.finditer(r"\.", name):
            if name[dot.end() :] in others:
                yield name[: dot.end()]


def _index(path: Path) -> dict[str, _Entry]:
    index: dict[str, _Entry] = {}
    for file in _files(path):
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    if key in index:
                        raise PolicyError(f"Both {index[key].file} and {file} hold {key}. Name one file.")
                    entry = opened.get_slice(key)
                    index[key] = _Entry(file, key, tuple(entry.get_shape()), DTYPES[entry.get_dtype()])
        except (SafetensorError, OSError, KeyError) as error:
            raise PolicyError(f"{file} is not a whole safetensors file: {error}. Fetch it again.") from None
    return index


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # In from_pretrained's order: transformers leaves an old index behind when it saves a model as one file.
    for name in (transformers_files.WEIGHTS_FILE, diffusers.WEIGHTS_FILE):
        if (path / name).is_file():
            return [path / name]
        if (listing := path / f"{name}.index.json").is_file():
            return [path / file for file in _listed_files(listing)]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise PolicyError(f"weights is {str(path)!r}, which is not a safetensors file or a folder with one.")


def _listed_files(listing: Path) -> list[str]:
    try:
        return sorted(set(json.loads(listing.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PolicyError(f"{listing} has no readable weight_map. Fetch it again.") from None
