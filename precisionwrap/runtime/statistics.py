"""Norm layers' running statistics, which each rank gathers from its own batches."""

from torch import nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules
from precisionwrap.plan.exclusions import is_norm
from precisionwrap.plan.plan import Plan, TensorPlan
from precisionwrap.ranks.group import Group


class RunningStatistics:
    def __init__(self, model: nn.Module, plan: Plan, world: Group) -> None:
        self._world = world
        self._buffers = [buffer for buffer in plan.buffers if _is_a_ranks_own_statistic(buffer)]
        self._layers = {
            modules.clean(name): module
            for name, module in model.named_modules()
            if getattr(module, "track_running_stats", False) or isinstance(module, nn.SyncBatchNorm)
        }

    def take_rank_0s(self) -> None:
        """So that every rank evaluates the model that is saved, as under torch's DDP. One collective, if any."""
        if self._buffers and self._world.size > 1:
            # Through `.data`, since a graph that is still to have its backward has saved these buffers.
            held = [buffer.data for plan in self._buffers if (buffer := plan.get()) is not None]
            self._world.broadcast_all(held)

    def refuse_gathering(self) -> None:
        """For `reproducible`."""
        for name, module in self._layers.items():
            if module.training:
                raise PolicyError(
                    f"{name or 'The model'} keeps running statistics, or shares them between ranks, which "
                    "reproducible cannot make independent of the number of ranks. Put it in eval mode, or use a "
                    "norm without them, such as GroupNorm."
                )


def _is_a_ranks_own_statistic(buffer: TensorPlan) -> bool:
    module, name = buffer.slots[buffer.name]
    is_statistic = name.startswith(("running_", "moving_")) or name == "num_batches_tracked"
    return is_statistic and is_norm(module) and not isinstance(module, nn.SyncBatchNorm)
