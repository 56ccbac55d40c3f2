"""Reading ranges of tensors from a safetensors file or folder."""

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

from precisionwrap.base import modules
from precisionwrap.errors import PolicyError
from precisionwrap.libraries import peft

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


@dataclass(frozen=True)
class Stored:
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
            first = start // row
            rows = file.get_slice(self.key)[first : -(-stop // row)]
            return rows.reshape(-1)[start - first * row : stop - first * row]


def find_stored(path: str | os.PathLike[str], model: nn.Module) -> dict[str, Stored]:
    """Where the files hold each of the model's tensors, by the tensor's first name."""
    index = _index(Path(path))
    tensors = modules.held(model) + modules.held(model, buffers=True)
    names = {name: peft.name_in_base_model(name) for _, slots in tensors for name in slots}
    ours, theirs = _prefixes(list(names.values()), list(index))
    found = {}
    for tensor, slots in tensors:
        keys = [*slots, *(theirs + names[n].removeprefix(ours) for n in slots if names[n].startswith(ours))]
        if stored := next((index[key] for key in keys if key in index), None):
            if stored.shape != tuple(tensor.shape):
                raise PolicyError(
                    f"{keys[0]} has shape {list(tensor.shape)}, but {stored.file} holds {list(stored.shape)}. "
                    "Build the model from the config that belongs to these weights."
                )
            found[keys[0]] = stored
    if not found:
        raise PolicyError(
            f"weights is {os.fspath(path)!r}, which holds none of this model's tensors. It has names such as "
            f"{next(iter(index), None)!r}, and the model {next(iter(names), None)!r}."
        )
    return found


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


def _index(path: Path) -> dict[str, Stored]:
    index: dict[str, Stored] = {}
    for file in _files(path):
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    if key in index:
                        raise PolicyError(f"Both {index[key].file} and {file} hold {key}. Name one file.")
                    entry = opened.get_slice(key)
                    index[key] = Stored(file, key, tuple(entry.get_shape()), DTYPES[entry.get_dtype()])
        except (SafetensorError, OSError, KeyError) as error:
            raise PolicyError(f"{file} is not a whole safetensors file: {error}. Fetch it again.") from None
    return index


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (listing := path / "model.safetensors.index.json").is_file():
        try:
            return [
                path / name for name in sorted(set(json.loads(listing.read_bytes())["weight_map"].values()))
            ]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise PolicyError(f"{listing} has no readable weight_map. Fetch it again.") from None
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise PolicyError(f"weights is {str(path)!r}, which is not a safetensors file or a folder with one.")
