"""`update_in_backward`: handing each gradient to the optimizer as soon as it is final, and freeing it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from precisionwrap.backends.base import Backend
from precisionwrap.errors import PolicyError, some, warn
from precisionwrap.gradients.progress import Progress
from precisionwrap.plan.plan import Unit
from precisionwrap.shards.shard import Shard


class Updater(NamedTuple):
    """The optimizer that is running a backward."""

    held: Collection[Shard]
    update: Callable[[list[Shard]], Tensor]  # returns each gradient's norm


def refuse_stale_graph(error: BaseException) -> None:
    """Name the cause, if autograd has raised because it needs a weight that has been updated."""
    if isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error):
        raise PolicyError(
            "Backward needs a tensor that has changed since forward, and update_in_backward changes a block's "
            "weights as soon as a backward has left the block. If an earlier backward shares this graph, give it "
            "retain_graph=True. If the model also uses a block's weights before the block runs, set "
            "use_reentrant=False, and `.clone()` any that it detaches."
        ) from error


class EarlyUse:
    """The part of `Gradients` that knows which of them have been used up since the last step."""

    def __init__(self, backend: Backend, units: Sequence[Unit]) -> None:
        """`units` are those that may finish before the backward does."""
        self._backend = backend
        self._trainable = {shard.plan: shard for shard in backend.shards if shard.plan.trainable}
        self.progress = Progress(units, self._use_unit)
        self.used_up: dict[Shard, Tensor] = {}  # with the norm that each gradient had
        self.observer: Callable[[list[Shard]], None] | None = None  # is shown gradients before they are used
        self._updater: Updater | None = None
        self._is_interrupted = False

    def start(self, updater: Updater | None) -> None:
        """A backward begins to write. Without an updater, it leaves the gradients where they are."""
        self._updater = updater

    @torch.no_grad()
    def _use_unit(self, unit: Unit) -> None:
        if self._updater is None:
            return
        # What is left whole on a sharded backend is small, and waits for the end on every backend.
        shards = [self._trainable[tensor] for tensor in unit.sharded if tensor.trainable]
        shards = [shard for shard in shards if shard.param.requires_grad]
        is_held = all(shard in self._updater.held for shard in shards)
        if is_held and (final := self._backend.final_gradients(unit, shards)):
            with self._backend.using_up(unit, final):
                self._backend.reducer.micro_batches.after_backward(final)
                self._use(self._updater, final)

    @torch.no_grad()
    def use_the_rest(self) -> None:
        """Call when the optimizer's backward has ended."""
        updater, self._updater = self._updater, None
        if updater is None:
            return
        if late := self._written_again(updater.held):
            raise PolicyError(
                f"More of the gradient of {some(late)} came after update_in_backward had updated it. That happens "
                "if a weight is used outside its block under reentrant checkpointing, or by a forward from before "
                "the last backward. Set use_reentrant=False, or update_in_backward: false."
            )
        self._backend.release()
        if rest := [s for s in self._trainable.values() if s in updater.held and s not in self.used_up]:
            self._use(updater, rest)

    def _use(self, updater: Updater, shards: list[Shard]) -> None:
        if self.observer is not None:
            self.observer(shards)
        self.used_up.update(zip(shards, updater.update(shards).unbind(), strict=True))
        for shard in shards:
            shard.param.grad = None

    def interrupt(self) -> None:
        """The optimizer's backward has raised."""
        self._updater, self._is_interrupted = None, bool(self.used_up)

    def refuse(self, call: str, shards: Iterable[Shard], way_out: str) -> None:
        """Raise if any of `shards` has been updated, and awaits `step()`."""
        if self.used_up and not self.used_up.keys().isdisjoint(shards):
            way_out = "Call zero_grad() after a backward that raised." if self._is_interrupted else way_out
            raise PolicyError(
                f"{call} came between backward and step(), but under update_in_backward the gradients have "
                f"been used up by then. {way_out}"
            )

    def refuse_new_gradients(self, shards: Collection[Shard]) -> None:
        if names := self._written_again(shards):
            raise PolicyError(
                f"{some(names)} got another gradient after update_in_backward had updated it, and would have to "
                "be updated again. Make optimizer.backward(loss) the step's last backward."
            )

    def _written_again(self, shards: Collection[Shard]) -> list[str]:
        return [s.name for s in self.used_up if s in shards and s.param.grad is not None]

    def before_clearing(self, shards: Collection[Shard]) -> None:
        if not self._is_interrupted:
            self.refuse("zero_grad()", shards, "Call step() first.")
        elif updated := [shard.name for shard in shards if shard in self.used_up]:
            warn(
                f"A backward raised after update_in_backward had updated {len(updated)} tensors, such as "
                f"{updated[0]}. They stay updated, and the others miss this step."
            )
            self.forget(shards)

    def forget(self, shards: Iterable[Shard]) -> None:
        if self.used_up:
            for shard in shards:
                self.used_up.pop(shard, None)
            self._is_interrupted &= bool(self.used_up)
