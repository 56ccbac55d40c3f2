"""A moving average of the weights, which keeps moving where a plain one would be rounded to a halt."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from precisionwrap.codegen import fusion
from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.numerics import averaging
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import fields
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard

Operands = tuple[Tensor, Tensor | None, Tensor, Tensor | None]  # of `averaging.move`, all flat


class Average(NamedTuple):
    """All that there is to save of an `Ema`."""

    values: Mapping[Shard, Tensor]  # this rank's range of each trainable weight's average, flat
    decay: float
    dtype: torch.dtype
    updates: int


class _Waiting(NamedTuple):
    average: Average
    loaded_at: int  # the model's count of updates


class Ema:
    """An exponential moving average of a wrapped model's trainable weights, sharded as they are.

    It starts from the weights, so build it once they are loaded. Every rank makes the same calls.

    Args:
        decay: The share of the average that each `update()` keeps. It may be set at any time.
        dtype: `float32`, or `bfloat16` for half the memory. Weights that are kept in fp32 are averaged in it.
    """

    _decay: float
    _values: Mapping[Shard, Tensor] = {}  # as long as the constructor has not got that far

    def __init__(self, model: nn.Module, decay: float = 0.999, dtype: torch.dtype | str = "float32") -> None:
        self._runtime = runtime_of(model)
        self.decay = decay
        self._dtype = fields.dtype("dtype", dtype, (torch.float32, torch.bfloat16))
        trainable = [shard for shard in self._runtime.shards() if shard.plan.trainable]
        if not trainable:
            raise PolicyError("The model has no trainable weight to average. Pass the model that is trained.")
        self._settle("Ema()")
        self._updates = 0  # it keys the rounding noise
        self._values = {
            s: torch.zeros_like(s.local, dtype=average_dtype(s.plan, self._dtype)) for s in trainable
        }
        self._follow(rate=1.0)
        self._runtime.emas[self] = None
        # A resumed run may make its average as late as the end of its first step.
        waiting = self._runtime.waiting_averages
        if waiting and self._runtime.updates <= waiting[0].loaded_at + 1:
            self.restore(waiting.pop(0).average)
        else:
            waiting.clear()

    @property
    def decay(self) -> float:
        return self._decay

    @decay.setter
    def decay(self, value: float) -> None:
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise PolicyError(f"decay is {value!r}. Use a number from 0 to 1, such as 0.999.")
        self._decay = float(value)

    def update(self) -> None:
        """Move the average `1 - decay` of the way to the weights. Call it after each step."""
        self._settle("ema.update()")
        self._updates += 1
        self._follow(rate=1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model's weights are the average: for evaluation, sampling and `export`.

        The weights and saved buffers wait in host memory, and come back bit for bit, even after an error.
        """
        runtime = self._runtime
        self._settle("ema.applied()")
        backup = _Backup(runtime)
        runtime.applied_average = self._values
        try:
            operands = {s: (s.local, s.hidden, average, None) for s, average in self._values.items()}
            self._move("applied", 1.0, operands)
            yield
        finally:
            try:
                runtime.release()  # a forward may have left the average gathered
            finally:
                backup.restore()
                runtime.applied_average = None

    @property
    def dtype(self) -> torch.dtype:
        """That of the average, but for weights that are kept in fp32."""
        return self._dtype

    @property
    def values(self) -> Mapping[Shard, Tensor]:
        """This rank's range of each trainable weight's average, flat. The tensors are not copies."""
        return self._values

    @property
    def has_averaged(self) -> bool:
        """Whether it holds more than the weights that it started from."""
        return self._updates > 0

    def belongs_to(self, runtime: Runtime) -> bool:
        """Whether it averages this model."""
        return self._runtime is runtime

    def saved(self) -> Average:
        """What a checkpoint holds of it."""
        return Average(self._values, self._decay, self._dtype, self._updates)

    def restore(self, saved: Average) -> None:
        """Go on from a saved average. One of another dtype is rounded without bias."""
        self.decay, self._updates = saved.decay, saved.updates
        for shard, average in self._values.items():
            values = saved.values[shard]
            if values.dtype == average.dtype:
                average.copy_(values)
            else:
                self._move("loaded", 1.0, {shard: (average, None, values.to(average.device), None)})

    def restart(self) -> None:
        """Start again from the model's weights."""
        self._follow(rate=1.0)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise PolicyError(
            "An Ema holds this rank's shards, so it cannot be copied or pickled. "
            "Save it with save_checkpoint(path, model, optimizer, ema=ema)."
        )

    def _settle(self, call: str) -> None:
        """Make sure that the shards hold the trained weights, and that nothing is using them."""
        self._runtime.refuse_while_applied(call)
        if self._runtime.running or torch_private.in_backward():
            raise PolicyError(
                f"{call} was called inside the model's forward or backward, which is using the weights. "
                "Call it from the training loop."
            )
        self._runtime.release()

    def _follow(self, rate: float) -> None:
        operands = {s: (average, None, s.local, s.hidden) for s, average in self._values.items()}
        self._move("average", rate, operands)

    def _move(self, purpose: str, rate: float, operands: Mapping[Shard, Operands]) -> None:
        """One launch for each mix of dtypes. `purpose` keeps the noise apart from the optimizer's."""
        scalars, seed = averaging.Scalars(rate), self._runtime.policy.seed
        jobs: list[fusion.Job] = []
        for shard, tensors in operands.items():
            name = f"{purpose}:{shard.name}"
            jobs += fusion.jobs_for(scalars, tensors, shard.start, seed=seed, step=self._updates, name=name)
        fusion.update(averaging.move, True, jobs, self._runtime.device)


def average_dtype(tensor: TensorPlan, asked: torch.dtype) -> torch.dtype:
    return torch.float32 if tensor.kept else asked


def hand_over(runtime: Runtime, averages: Sequence[Average]) -> None:
    """Fill the model's `Ema`s in the order of their making. What is left waits for those that it is yet to make."""
    emas = list(runtime.emas)
    for ema, average in zip(emas, averages, strict=False):
        ema.restore(average)
    for ema in emas[len(averages) :]:
        ema.restart()
    runtime.waiting_averages = [_Waiting(average, runtime.updates) for average in averages[len(emas) :]]


def averages_of(runtime: Runtime) -> list[torch.dtype]:
    """The dtype of each `Ema` that the model has."""
    return [ema.dtype for ema in runtime.emas]


class _Backup:
    """The trainable weights and saved buffers, in host memory: the device may have no room for a copy."""

    def __init__(self, runtime: Runtime) -> None:
        trainable = [shard for shard in runtime.shards() if shard.plan.trainable]
        self._weights = {shard: _on_host(shard.local) for shard in trainable}
        self._hidden = [(s.hidden, _on_host(s.hidden)) for s in trainable if s.hidden is not None]
        saved = [plan for plan in runtime.plan.buffers if plan.saved_names]
        self._buffers = [(plan, plan.get(), _on_host(plan.get())) for plan in saved]

    def restore(self) -> None:
        # Writes go through `.data`, so that a forward from before `applied()` can still have its backward.
        for shard, values in self._weights.items():
            shard.local.copy_(values)
        for hidden, values in self._hidden:
            hidden.copy_(values)
        for plan, buffer, values in self._buffers:
            if plan.get().shape == values.shape:  # otherwise it is a cache, whose module knows its new size
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(values)
                plan.put(buffer)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
