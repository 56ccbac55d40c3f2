"""An `Ema` by parameter name, so that it can be split and typed differently when it is loaded."""

from typing import Any

from precisionwrap.checkpoint.tensors import Piece, Reader
from precisionwrap.errors import CheckpointError, some, warn
from precisionwrap.optim.ema import Ema
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


class AverageState:
    def __init__(self, ema: Ema, runtime: Runtime) -> None:
        if not isinstance(ema, Ema):
            raise CheckpointError(f"ema is a {type(ema).__name__}. Pass a precisionwrap.Ema.")
        if ema._runtime is not runtime:
            raise CheckpointError("ema is the average of another model. Give each model its own checkpoint.")
        self._ema = ema

    def pieces(self) -> dict[str, Piece]:
        return {
            _key(shard): Piece(values, shard.shape, shard.start)
            for shard, values in self._ema._values.items()
            if shard.owner
        }

    def summary(self) -> dict[str, Any]:
        ema = self._ema
        names = [shard.name for shard in ema._values]
        return {"params": names, "decay": ema.decay, "dtype": dtype_name(ema._dtype), "updates": ema._updates}

    def check(self, saved: dict[str, Any] | None, path: object) -> None:
        way_out = "Load it without ema, and then build the Ema, which starts from the loaded weights."
        if saved is None:
            raise CheckpointError(f"{path} holds no average. {way_out}")
        if differing := {shard.name for shard in self._ema._values} ^ set(saved["params"]):
            raise CheckpointError(
                f"{path} averages other weights than this model trains: they differ in "
                f"{some(sorted(differing))}. {way_out}"
            )

    def restore(self, saved: dict[str, Any], reader: Reader) -> None:
        ema = self._ema
        ema.decay, ema._updates = saved["decay"], saved["updates"]
        for shard, average in ema._values.items():
            if len(average):
                values = reader.read(_key(shard), shard.start, shard.stop)
                if values.dtype == average.dtype:
                    average.copy_(values)
                else:
                    ema._move("loaded", 1.0, {shard: (average, None, values.to(average.device), None)})

    def warn_if_converted(self, saved: dict[str, Any], path: object) -> None:
        if saved["dtype"] != (dtype := dtype_name(self._ema._dtype)):
            warn(f"{path} holds an average in {saved['dtype']}, which was converted to {dtype}.")


def _key(shard: Shard) -> str:
    return f"average.{shard.name}"
