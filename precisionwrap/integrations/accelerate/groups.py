"""An accelerator under `backend.context`, to which each context group is one process.

Scripts and Trainer size their schedules, count tokens and scale losses by `num_processes` and by what `gather`
returns. With groups in the place of processes, all of that stays right, and accelerate's loaders split by group.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch import Tensor

from precisionwrap.errors import PolicyError
from precisionwrap.integrations.accelerate import streams


class GroupedAccelerator(Accelerator):
    """`is_main_process` and `state` still go by rank, so that one rank writes, and each has its own random state."""

    _group_size: int

    @classmethod
    def form_groups(cls, accelerator: Any, group_size: int) -> None:
        own = type(accelerator)
        accelerator.__class__ = type(own.__name__, (cls, own), {})
        accelerator._group_size = group_size
        # For an iterable dataset, accelerate's default is that rank 0 reads, and deals out to every rank.
        accelerator.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return self.state.num_processes // self._group_size

    @property
    def process_index(self) -> int:
        return self.state.process_index // self._group_size

    @property
    def _speaks_for_group(self) -> bool:
        return self.state.process_index % self._group_size == 0

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        seed_worker = getattr(data_loader, "worker_init_fn", None)
        if isinstance(seed_worker, functools.partial) and "rank" in seed_worker.keywords:  # Trainer's
            data_loader.worker_init_fn = functools.partial(seed_worker, rank=self.process_index)
        if self.num_processes > 1:
            data_loader = streams.with_stream(data_loader)
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        streams.take_turns_at_ready_batches(prepared)
        if self.num_processes == 1 and "torch" not in prepared.rng_types:
            # accelerate sees one process, and would leave each rank to shuffle by its own seed.
            prepared.rng_types.append("torch")
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler and not prepared.split_batches:
            prepared.__class__ = _GroupScheduler
            prepared.split_batches, prepared.groups = True, self.num_processes
        return prepared

    def split_between_processes(
        self, inputs: Any, apply_padding: bool = False
    ) -> AbstractContextManager[Any]:
        # Of the state, that method needs only the count, the index and the device, which this has too.
        return PartialState.split_between_processes(self, inputs, apply_padding)

    # Each group counts once.

    def gather(self, tensor: Any) -> Any:
        def one_of_each_group(from_all: Tensor) -> Tensor:
            by_rank = from_all.reshape(self.num_processes, self._group_size, -1)
            return by_rank[:, 0].reshape(len(from_all) // self._group_size, *from_all.shape[1:])

        return recursively_apply(one_of_each_group, super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        streams.note_last_batch(self.gradient_state.active_dataloader)
        if not self._speaks_for_group and (use_gather_object or not _holds_only_tensors(input_data)):
            return super().gather_for_metrics([], use_gather_object=True)
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum" and not self._speaks_for_group:
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)


class _GroupScheduler(AcceleratedScheduler):
    """accelerate's steps once for each rank. Told that batches are split, it steps once, and this repeats it."""

    groups: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            super().step(*args, **kwargs)
            return
        for _ in range(self.groups):
            # OneCycleLR raises past its end, which a padded last batch may reach.
            if (
                not hasattr(self.scheduler, "total_steps")
                or self.scheduler.last_epoch < self.scheduler.total_steps
            ):
                super().step(*args, **kwargs)


def refuse_dispatching(accelerator: Accelerator, group_size: int) -> None:
    if group_size > 1 and accelerator.dispatch_batches:
        raise PolicyError(
            f"dispatch_batches gives every rank another batch, but with backend.context={group_size} the ranks of "
            "a group need the same. Turn it off."
        )


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
