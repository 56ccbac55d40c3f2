"""Moving averages by parameter name, so that they can be split and typed differently when they are loaded."""

from typing import Any

import torch

from precisionwrap.averages.ema import Average, Ema
from precisionwrap.checkpoint.tensors import FlatRange, Reader
from precisionwrap.errors import CheckpointError, some
from precisionwrap.policy import fields
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

_WAY_OUT = "Load it without ema, and then build the Ema, which starts from the loaded weights."


def require_own(ema: Ema, runtime: Runtime) -> None:
    if not isinstance(ema, Ema):
        raise CheckpointError(f"ema is a {type(ema).__name__}. Pass a precisionwrap.Ema.")
    if not ema.belongs_to(runtime):
        raise CheckpointError("ema is the average of another model. Give each model its own checkpoint.")


def pieces(averages: list[Average], mine: set[Shard]) -> dict[str, FlatRange]:
    return {
        _key(index, shard): FlatRange(values, shard.shape, shard.start)
        for index, average in enumerate(averages)
        for shard, values in average.values.items()
        if shard in mine
    }


def summary(average: Average) -> dict[str, Any]:
    return {
        "params": [shard.name for shard in average.values],
        "decay": average.decay,
        "dtype": fields.dtype_name(average.dtype),
        "updates": average.updates,
    }


def check(summaries: list[dict[str, Any]], runtime: Runtime, path: object) -> None:
    if not summaries:
        raise CheckpointError(f"{path} holds no average. {_WAY_OUT}")
    if differing := {shard.name for shard in runtime.gradients.trainable} ^ set(summaries[0]["params"]):
        raise CheckpointError(
            f"{path} averages other weights than this model trains: they differ in "
            f"{some(sorted(differing))}. {_WAY_OUT}"
        )


def read(index: int, saved: dict[str, Any], runtime: Runtime, reader: Reader) -> Average:
    """This rank's ranges, in host memory."""
    values = {
        shard: reader.read(_key(index, shard), shard.start, shard.stop)
        if len(shard.local)
        else torch.empty(0)
        for shard in runtime.gradients.trainable
    }
    return Average(values, saved["decay"], fields.dtype("dtype", saved["dtype"]), saved["updates"])


def _key(index: int, shard: Shard) -> str:
    return f"average{index + 1 if index else ''}.{shard.name}"
