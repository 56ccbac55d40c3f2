"""Undoing what the host noted of an update that a NaN gate has kept from happening on the device."""

import copy
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.optim.state.layout import State, is_device_tensor, is_moment
from precisionwrap.shards.shard import Shard


class _Before(NamedTuple):
    """What an update cannot leave as it was without reading its gate."""

    keys: set[str]
    on_host: State


class UndoLog:
    """Some of an optimizer's state, from before each tensor's latest update."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._before: dict[Shard, _Before] = {}

    def remember(self, shard: Shard) -> None:
        """Before an update that `take_back` may have to undo."""
        state = self._optimizer.state.get(shard.param, {})
        on_host = {
            key: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
            for key, value in state.items()
            if not is_device_tensor(value) and not is_moment(key, value, shard.param)
        }
        self._before[shard] = _Before(set(state), on_host)

    def forget(self, shard: Shard) -> None:
        self._before.pop(shard, None)

    def take_back(self, shard: Shard) -> bool:
        """Put back the counts that the shard's latest update changed, and drop the state that it created.

        Returns whether that update was remembered.
        """
        if (before := self._before.pop(shard, None)) is None:
            return False
        state = self._optimizer.state.pop(shard.param, {})
        if before.keys:
            kept = {key: value for key, value in state.items() if key in before.keys}
            self._optimizer.state[shard.param] = kept | before.on_host
        return True
