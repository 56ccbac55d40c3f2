"""Packed weights in a checkpoint. It records their format, and unless they are left out, their codes and scales.

Those serve only for an export. A model is never loaded from them: it must have the same base already.
"""

import torch
from torch import Tensor

from precisionwrap.checkpoint.folder import Manifest
from precisionwrap.checkpoint.tensors import FlatRange, Reader
from precisionwrap.errors import CheckpointError, some
from precisionwrap.packed.formats import FORMATS, RUN
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import fields
from precisionwrap.runtime.runtime import Runtime


def entry(tensor: TensorPlan) -> dict[str, str]:
    """What the manifest says of it, beside its shape."""
    return {"packed": str(tensor.packed), "dtype": fields.dtype_name(tensor.storage)}


def pieces(runtime: Runtime, tensor: TensorPlan) -> dict[str, FlatRange]:
    """This rank's runs, if it belongs to the first replica."""
    own = runtime.packed.store_of(tensor).own(tensor)
    if runtime.ranks.replicas.rank != 0 or not len(own.scales):
        return {}
    runs, code_bytes = tensor.numel // RUN, own.codes.shape[1]
    return {
        f"codes.{tensor.name}": FlatRange(
            own.codes.view(-1), torch.Size([runs, code_bytes]), own.first * code_bytes
        ),
        f"scales.{tensor.name}": FlatRange(own.scales, torch.Size([runs]), own.first),
    }


def require_same_format(runtime: Runtime, manifest: Manifest, path: object) -> None:
    then, now = manifest["policy"].get("frozen_dtype"), runtime.policy.frozen_dtype
    if then != now:
        raise CheckpointError(
            f"{path} was trained with frozen_dtype: {then or 'null'}, but this model has {now or 'null'}, which makes "
            f"it another base. Set frozen_dtype: {then or 'null'}. To move adapters to another base, export them and "
            "load that with peft."
        )
    saved = manifest["tensors"]
    if names := [t.name for t in runtime.plan.params if saved[t.name].get("packed") != t.packed]:
        raise CheckpointError(
            f"{some(names, 3)}: packed in only one of {path} and this model. Freeze the same weights, and keep "
            "may_train and keep_fp32 as they were."
        )


class SavedWeight:
    """One weight's codes and scales, read from a checkpoint."""

    def __init__(self, reader: Reader, name: str, entry: dict[str, str]) -> None:
        self.name, self._format = name, FORMATS[entry["packed"]]
        self._dtype = fields.dtype(name, entry["dtype"])
        self._codes = reader.read(f"codes.{name}").view(-1, self._format.code_bytes)
        self._scales = reader.read(f"scales.{name}")

    def read(self, start: int, stop: int) -> Tensor:
        """The dequantised elements `start:stop`."""
        runs = slice(start // RUN, -(-stop // RUN))
        values = self._format.unpack(self._codes[runs].view(-1), self._scales[runs], self._dtype)
        return values[start % RUN :][: stop - start]
