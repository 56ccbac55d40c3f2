"""The one owner of a model's gradient state: its phase, and what each gradient has been through."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from precisionwrap.backends.base import Backend
from precisionwrap.errors import PolicyError, warn
from precisionwrap.gradients import request
from precisionwrap.gradients.early_use import EarlyUse
from precisionwrap.gradients.sync import Sync
from precisionwrap.gradients.usage import Usage
from precisionwrap.internals import torch_private
from precisionwrap.plan.plan import Plan
from precisionwrap.policy import Policy
from precisionwrap.shards.shard import Shard


class Phase(Enum):
    READY = auto()  # the gradients, if there are any, are averaged over ranks
    BACKWARD = auto()  # a backward is writing them
    LOCAL = auto()  # the latest backward ran under no_sync, so ranks have yet to average them
    FAILED = auto()  # a backward raised, and left them half written


@dataclass(frozen=True, eq=False)
class Measurement:
    """What all ranks know of some gradients. The tensors are scalars, and still on the device."""

    norm: Tensor  # unscaled
    first_non_finite: Tensor  # an index into `shards`, or their number if all are finite
    call_mismatch: Tensor  # not zero if ranks have called different units
    shards: Sequence[Shard]
    loss_scale: float
    each: Tensor | None = None  # the unscaled norm of each of `shards`, if the policy needs them


class Gradients:
    """READY or LOCAL -> BACKWARD -> READY, LOCAL or FAILED. `finalize` leads back to READY.

    Autograd does not report a backward that raises. It is noticed at the next use of the model, which is also
    the first moment at which a collective is safe: a rank whose error is not caught should exit, not wait.
    """

    def __init__(self, backend: Backend, policy: Policy, plan: Plan) -> None:
        self._backend, self._reducer = backend, backend.reducer
        self.trainable = [shard for shard in backend.shards if shard.plan.trainable]
        self.micro_batches = backend.reducer.micro_batches
        self.early = EarlyUse(backend, plan.units[:-1] if policy.update_in_backward else [])
        self.usage = Usage(backend, self.trainable)
        self._sync = Sync()

        # What the gradients have been through since they were cleared.
        self._scales: dict[Shard, float] = {}  # the loss scale that each carries, if not 1
        self._clipped: dict[Shard, Measurement] = {}  # those that the loop has clipped
        self._averaged: bool | None = None  # whether this step's backwards average over ranks, or sum
        self.from_plain_backward = False  # whether they hold a backward that no optimizer of ours ran
        self.loop_clips = False  # whether the script or its framework has ever decided on clipping

        self.phase = Phase.READY
        # The callback that will end the running backward. Only autograd holds it, and drops it on an error.
        self._ending: weakref.ref[Callable[[], None]] | None = None

    # Phases

    def before_forward(self) -> None:
        self.notice_failure()
        self.early.progress.before_forward()
        if torch.is_grad_enabled():
            if self._backend.is_sharded and not torch_private.in_backward():
                self.count_together("a forward")
            self._sync.note_forward(must_reduce=self.micro_batches.needs_every_sync)

    def without_sync(self, enabled: bool = True) -> AbstractContextManager[None]:
        return self._sync.paused(enabled)

    def count_together(self, event: str) -> None:
        """For a reducer that needs all ranks to run the same micro-batches. It may be collective."""
        self._reducer.count_together(event)

    def is_following_a_backward(self) -> bool:
        return self._ending is not None and self._ending() is not None

    def begin_backward(self) -> bool:
        """Autograd has reached the model in a new backward. Returns whether that one writes gradients."""
        self.notice_failure()
        params = [shard.param for shard in self.trainable]
        # `torch.autograd.grad`, or a backward through a frozen model, only passes through.
        writes = any(param.requires_grad for param in params) and torch_private.backward_reaches(params)
        end = self._end_backward  # a new object each time
        self._ending = weakref.ref(end)
        torch_private.after_backward(end)
        if writes:
            self._start_writing()
        return writes

    @torch.no_grad()
    def _start_writing(self) -> None:
        self._drop_failed()
        asked = request.running()
        average = asked is None or asked.average
        self.check_averaging(average)
        reduces_earlier = self.phase is Phase.LOCAL and self._sync.reduces
        self.phase, self._averaged = Phase.BACKWARD, average
        first = self._is_empty()
        self.from_plain_backward = asked is None or (self.from_plain_backward and not first)
        self.expect(asked.scale if asked else 1.0)
        self.usage.before_backward()
        self._backend.begin_backward(self._sync.reduces)
        self.micro_batches.before_backward(first, reduces_earlier)
        updates = asked is not None and self._sync.is_last_micro_batch
        self.early.start(asked.updaters.get(self._backend) if asked and updates else None)

    def check_averaging(self, average: bool) -> None:
        """Raise unless a backward that averages over ranks, or one that sums, may add to the gradients."""
        self._reducer.check_averaging(average)
        if self._averaged not in (None, average) and not self._is_empty():
            raise PolicyError(
                "This step mixes backward(loss, average=False), which sums over ranks, with a backward that "
                "averages. Pass average=False to every backward of a step, or to none."
            )

    def _is_empty(self) -> bool:
        return all(shard.param.grad is None for shard in self.trainable)

    @torch.no_grad()
    def _end_backward(self) -> None:
        wrote = self.phase is Phase.BACKWARD
        if wrote:
            self._collect()
            self.micro_batches.after_backward(self.trainable)
            self.early.progress.after_backward()
            self.phase = Phase.READY if self._sync.reduces else Phase.LOCAL
        self._ending = None
        self._backend.changes.end_backward()
        self._backend.end_backward(wrote)

    def _collect(self) -> None:
        """Finish what autograd has written: average it over ranks, and drop the zeros of idle weights."""
        self._backend.collect()
        shards = [shard for shard in self.trainable if shard not in self.early.used_up]
        active = self.usage.active_here(shards)  # asked first, since DDP reduces through a backward of zeros
        if self._sync.reduces:
            self._backend.reduce()
            self.usage.settle(shards, active)
        else:
            self.usage.put_off(shards, active)

    def notice_failure(self) -> None:
        """Clear up after a backward that began and never ended."""
        if self._ending is not None and (self._ending() is None or not torch_private.in_backward()):
            self._ending = None
            self._backend.changes.end_backward()
            self._backend.abandon_backward()
            self.early.progress.after_backward()
            if self.phase is Phase.BACKWARD:
                self.phase = Phase.FAILED

    @torch.no_grad()
    def finalize(self) -> None:
        """Make the gradients ready to use. Collective if the latest backward was local."""
        self.notice_failure()
        if not torch_private.in_backward():
            self._reducer.end_of_micro_batches(had_backward=self._averaged is not None)
        self._drop_failed()
        if self.phase is Phase.LOCAL:
            self._reduce_local()

    def _reduce_local(self) -> None:
        self._sync.reduces = True
        if self._backend.is_sharded or not self._is_empty():  # on FSDP1, a rank may hold only empty pieces
            # DDP reduces through a backward of zeros, which must not be taken for a new one.
            end = self._end_backward
            self.phase, self._ending = Phase.BACKWARD, weakref.ref(end)
            self.usage.before_backward()
            self.micro_batches.before_reducing()
            self._backend.begin_backward(sync=True)
            self._collect()
        self.phase, self._ending = Phase.READY, None

    @contextmanager
    def clearing(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Around some `zero_grad` of `shards`. It forgets what those gradients have been through."""
        self.notice_failure()
        self.early.before_clearing(shards)
        yield
        for shard in shards:
            self._scales.pop(shard, None)
            self._clipped.pop(shard, None)
        self.from_plain_backward, self._averaged = False, None
        if self.phase is Phase.FAILED and not self._holds_anything():
            self._drop_failed()

    def _drop_failed(self) -> None:
        if self.phase is not Phase.FAILED:
            return
        # One process goes on with what was written, as plain torch does, unless part of the sum was held aside.
        usable = self._backend.is_alone and not self.micro_batches.sums and not self._reducer.diverts
        self.phase = Phase.READY
        self.micro_batches.reset()
        if usable:
            return
        if self._holds_anything():
            warn(
                "A backward raised and left the gradients half written, so all of this step's are dropped. "
                "Call zero_grad() after catching such an error."
            )
        for shard in self.trainable:
            shard.param.grad = None

    def _holds_anything(self) -> bool:
        return any(grad is not None and grad.any() for grad in (shard.grad for shard in self.trainable))

    # What each gradient has been through

    def scale_of(self, shard: Shard) -> float:
        return self._scales.get(shard, 1.0)

    def rescale(self, shards: Iterable[Shard], scale: float) -> None:
        """Multiply gradients so that they carry `scale`."""
        if scale == 1 and not self._scales:
            return
        for shard in shards:
            if scale != self.scale_of(shard):
                if (grad := shard.grad) is not None:
                    grad.mul_(scale / self.scale_of(shard))
                self._scales[shard] = scale

    def expect(self, scale: float) -> None:
        """Make the gradients that are already there ready for a backward under `scale` to add to."""
        self.rescale(self.trainable, scale)
        self._clipped.clear()

    def unscale(self) -> None:
        """Finalize the gradients and take the loss scale out of them, for a framework's callbacks to see."""
        self.finalize()
        self.rescale(self.trainable, 1.0)

    def mark_unscaled(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self._scales.pop(shard, None)

    def mark_clipped(self, shards: Sequence[Shard], measurement: Measurement) -> None:
        self.loop_clips = True
        # After two clips, the step reports the first one's norm. A clamp may also have hidden an overflow.
        if not all(shard in self._clipped for shard in shards):
            self._clipped.update(dict.fromkeys(shards, measurement))

    def clipping_of(self, shard: Shard) -> Measurement | None:
        return self._clipped.get(shard)

    def mark_stepped(self, shards: Sequence[Shard]) -> None:
        self._reducer.end_step()
        self.early.forget(shards)
        self._averaged = None
        for shard in shards:
            self._clipped.pop(shard, None)
