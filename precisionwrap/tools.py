"""What a recipe of your own needs beyond the package's main names. docs/api.md has a table of them.

The recipes that come with the package are built on these and on `precisionwrap` itself.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precisionwrap.checkpoint.folder import DamagedCheckpoint, is_checkpoint, is_unfinished, verify_state_file
from precisionwrap.checkpoint.folder import remove as remove_checkpoint
from precisionwrap.checkpoint.load import read_state
from precisionwrap.checkpoint.save import save
from precisionwrap.context.base import Context
from precisionwrap.describe import preview
from precisionwrap.errors import RankWarning, closest, some, warn
from precisionwrap.exporting.folder import move_into_place
from precisionwrap.internals.files import write_atomically, write_durably
from precisionwrap.model_libraries.transformers_files import save_generation_config
from precisionwrap.numerics.products import operand_dtype, unrounded_product
from precisionwrap.optim.lost import LostUpdates
from precisionwrap.packed.choice import scale_dtype
from precisionwrap.packed.formats import FORMATS
from precisionwrap.plan.plan import Plan
from precisionwrap.policy import as_plain
from precisionwrap.policy.sources import CONF, load_backend
from precisionwrap.ranks.group import Group
from precisionwrap.ranks.purposes import Ranks
from precisionwrap.ranks.startup import connect
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.shards.files import find_stored
from precisionwrap.shards.shard import Shard

__all__ = [
    "CONF",
    "DamagedCheckpoint",
    "Group",
    "LostUpdates",
    "RankWarning",
    "Shard",
    "as_plain",
    "closest",
    "connect",
    "context_of",
    "find_stored",
    "is_checkpoint",
    "is_unfinished",
    "load_backend",
    "move_into_place",
    "operand_dtype",
    "plan_of",
    "preview",
    "ranks_of",
    "read_extra",
    "remove_checkpoint",
    "round_as_packed",
    "save_generation_config",
    "save_with_files",
    "shards_of",
    "some",
    "unrounded_product",
    "warn",
    "write_atomically",
    "write_durably",
]


def shards_of(model: nn.Module) -> list[Shard]:
    """This rank's part of each of a wrapped model's parameters."""
    return runtime_of(model).shards()


def plan_of(model: nn.Module) -> Plan:
    """What the policy decided for each of a wrapped model's modules and tensors."""
    return runtime_of(model).plan


def round_as_packed(model: nn.Module, *, like: nn.Module) -> None:
    """Give a plain model the dequantised values of the weights that `frozen_dtype` has packed in the wrapped `like`.

    `model` must have the same names, and the values that `like` was loaded from, in that dtype or a wider one.
    """
    for tensor in plan_of(like).params:
        if tensor.packed:
            format, weight = FORMATS[tensor.packed], model.get_parameter(tensor.name).detach()
            codes, scales = format.pack(weight.to(scale_dtype(tensor)))
            weight.copy_(format.unpack(codes, scales, scales.dtype).view(weight.shape))


def ranks_of(model: nn.Module) -> Ranks:
    """A wrapped model's groups of ranks, by their purpose."""
    return runtime_of(model).ranks


def context_of(model: nn.Module) -> Context:
    """For a loss that takes the head's place: it lets the ranks that share a sequence share that work too."""
    return runtime_of(model).context


def read_extra(path: Path) -> Any:
    """A checkpoint's `extra`, for settings that are needed before there is a model to load it into."""
    return read_state(verify_state_file(path))["extra"]


def save_with_files(
    path: Path,
    model: nn.Module,
    optimizer: Optimizer,
    extra: Any,
    files: Mapping[str, bytes],
    *,
    trainable_only: bool = False,
) -> None:
    """`save_checkpoint`, with files of rank 0's, such as a tokenizer's, that its export will hold."""
    save(path, runtime_of(model), optimizer, extra, trainable_only, files=files)
