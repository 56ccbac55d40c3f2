"""Stepping any optimizer on *stand-ins*, which are copies of the weights, and rounding the results back.

Under an update rule the copies are fp32, so the optimizer's own code computes the whole update in fp32.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precisionwrap.clipping.clip import multiply_
from precisionwrap.codegen import fusion
from precisionwrap.codegen.fusion import Job
from precisionwrap.errors import PolicyError
from precisionwrap.internals.nested import map_tensors
from precisionwrap.numerics import kernels
from precisionwrap.optim.state import layout
from precisionwrap.optim.state.layout import State
from precisionwrap.optim.step import partial_step
from precisionwrap.optim.step.stepper import Batch, Stepper
from precisionwrap.policy import has_update_rule
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import full_precision


@dataclass
class Span:
    """A range of one tensor with its gradient and state, in flat tensors of the dtypes that they are stored in."""

    shard: Shard
    start: int  # in the flattened whole
    weight: Tensor
    hidden: Tensor | None
    grad: Tensor
    moments: dict[str, Tensor]
    rest: State
    shape: tuple[int, ...]  # of the stand-in
    offset: int = 0  # where the range lies in the stand-in. Around it are zeros.

    def range_in(self, frame: Tensor) -> Tensor:
        """Its own elements of a tensor that is shaped like the stand-in."""
        return frame.reshape(-1)[self.offset : self.offset + len(self.weight)]


class StandIns:
    """The update of one batch, for a stepper that cuts it into spans."""

    def __init__(self, stepper: Stepper, batch: Batch, count: int) -> None:
        self._optimizer, self._policy, self._groups = stepper.optimizer, stepper.policy, stepper.groups
        self._batch, self._count = batch, count
        self._rounds = has_update_rule(stepper.policy)

    # The optimizer's own state

    def stored_state(self, shard: Shard) -> tuple[dict[str, Tensor], State]:
        """Flat views of this rank's moments, and the rest of the state."""
        own = self._optimizer.state.get(shard.param, {})
        moments, rest = layout.split(own, shard)
        for key, moment in moments.items():
            # One that the constructor made, or that was loaded, may not be in the policy's dtype yet.
            if moment.dtype != (dtype := self._stored_dtype(shard, key, moment)):
                moments[key] = own[key] = moment.to(dtype)
        return {key: shard.flat(moment) for key, moment in moments.items()}, rest

    def stored_moment(self, shard: Shard, key: str, dtype: torch.dtype) -> Tensor:
        """A flat view of this rank's moment, which is made if there is none yet."""
        own = self._optimizer.state[shard.param]
        if not layout.is_moment(key, own.get(key), shard.param):
            own[key] = torch.empty_like(shard.param, dtype=dtype)
        return shard.flat(own[key])

    def store_rest(self, span: Span) -> None:
        """Store the rest of an updated span's state, and drop whatever the optimizer has dropped."""
        if not (span.moments or span.rest):
            self._optimizer.state.pop(span.shard.param, None)
            return
        own = self._optimizer.state[span.shard.param]
        for key in own.keys() - span.moments.keys() - span.rest.keys():
            del own[key]
        own.update(layout.as_stored(span.rest, span.shard))

    # The update

    def step(self, spans: Sequence[Span]) -> None:
        """Update each span's weight and moments in place. It gets a new `rest`, and any moments that it lacked."""
        span_of = {self._stand_in(span): span for span in spans}
        states = {stand_in: self._copy_of_state(span) for stand_in, span in span_of.items()}
        members = [(stand_in, self._groups[span.shard]) for stand_in, span in span_of.items()]
        partial_step.step(self._optimizer, members, states)

        weights: list[Job] = []
        moments: list[Job] = []
        for stand_in, span in span_of.items():
            stand_in.grad = None
            weights += self._write(span, span.shard.name, stand_in.detach(), span.weight, span.hidden)
            moments += self._write_state(span, states[stand_in], stand_in)
        device = spans[0].weight.device
        fusion.update(kernels.store, self._policy.update != "nearest", weights, device)
        fusion.update(kernels.store, True, moments, device)

    def _stand_in(self, span: Span) -> Tensor:
        stand_in = torch.nn.Parameter(self._framed(span, full_precision(span.weight, span.hidden)))
        vars(stand_in).update(vars(span.shard.param))  # some optimizers read marks that users put on a weight
        grad = self._framed(span, span.grad).to(stand_in.dtype)
        if (factor := self._batch.factors[span.shard]) != 1:
            grad.mul_(factor)
        if (gate := self._batch.gate_of.get(span.shard)) is not None:
            multiply_([grad.view(-1)], gate)
            grad.masked_fill_(
                gate.isnan(), 0
            )  # the result is not used, but a decomposition of NaNs would raise
        stand_in.grad = grad
        return stand_in

    def _copy_of_state(self, span: Span) -> State:
        """A copy, since the next span of this tensor must start from the same counts."""

        def copied(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(self._working_dtype(value), copy=True)
            return copy.deepcopy(value)

        rest = {key: copied(value) for key, value in span.rest.items()}
        return rest | {key: self._framed(span, moment) for key, moment in span.moments.items()}

    def _framed(self, span: Span, values: Tensor) -> Tensor:
        """Always a new tensor: how a sum is grouped can depend on how its memory is aligned."""
        frame = values.new_empty(span.shape, dtype=self._working_dtype(values))
        if frame.numel() != len(values):
            frame.zero_()
        span.range_in(frame).copy_(values)
        return frame

    def _write_state(self, span: Span, state: State, stand_in: Tensor) -> list[Job]:
        """Give the span the state that its stand-in now has. What needs rounding comes back as jobs."""
        jobs: list[Job] = []
        rest = {}
        for key, value in state.items():
            if not layout.is_moment(key, value, stand_in):
                rest[key] = self._gated(span, map_tensors(Tensor.contiguous, value), span.rest.get(key))
                continue
            if key not in span.moments:
                self._refuse_subclass(key, value)
                dtype = self._stored_dtype(span.shard, key, value)
                span.moments[key] = span.weight.new_zeros(len(span.weight), dtype=dtype)
            jobs += self._write(span, f"{span.shard.name}:{key}", value, span.moments[key])
        span.moments = {key: moment for key, moment in span.moments.items() if key in state}
        span.rest = rest
        return jobs

    def _write(
        self, span: Span, name: str, frame: Tensor, target: Tensor, hidden: Tensor | None = None
    ) -> Iterator[Job]:
        """Store the new values of a weight or a moment, whose noise `name` keys, or yield the jobs that will."""
        values = span.range_in(frame)
        if (
            self._batch.gates is not None
        ):  # rounding leaves the old values as they are, since the target holds them
            values = self._gated(span, values, full_precision(target, hidden))
        if target.dtype != torch.bfloat16 or not self._rounds:
            target.copy_(values)
            return
        tensors = [target, hidden, values.float().contiguous()]
        yield from fusion.jobs_for(
            kernels.StoreScalars(), tensors, span.start, seed=self._policy.seed, step=self._count, name=name
        )

    def _gated(self, span: Span, new: Any, old: Any) -> Any:
        """`old` if the tensor's gate is NaN. What is on the host is left to `take_back`."""
        gate = self._batch.gate_of.get(span.shard)
        if gate is None or not (layout.is_device_tensor(new) and layout.is_device_tensor(old)):
            return new
        return torch.where(gate.isnan(), old, new)

    def _working_dtype(self, stored: Tensor) -> torch.dtype:
        widens = self._rounds and stored.is_floating_point() and stored.itemsize < 4
        return torch.float32 if widens else stored.dtype

    def _stored_dtype(self, shard: Shard, key: str, moment: Tensor) -> torch.dtype:
        if self._rounds and moment.is_floating_point():
            return layout.moment_dtype(key, self._groups[shard], shard.plan)
        return moment.dtype

    def _refuse_subclass(self, key: str, moment: Tensor) -> None:
        if type(moment) not in (Tensor, torch.nn.Parameter):
            raise PolicyError(
                f"{type(self._optimizer).__name__} keeps {key} as a {type(moment).__name__}, which cannot be cut into "
                "pieces. Use fp32_master, and set neither `elementwise` nor `per_tensor`."
            )
