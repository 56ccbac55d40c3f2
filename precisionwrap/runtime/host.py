"""What the parts of a `Runtime` may ask of it."""

from typing import Protocol

from torch import nn

from precisionwrap.backends.base import Backend
from precisionwrap.packed.base import PackedBase
from precisionwrap.shards.values import Draw


class Host(Protocol):
    model: nn.Module
    backend: Backend
    packed: PackedBase
    running: bool  # whether a call of the model is under way

    @property
    def draw(self) -> Draw: ...

    def begin_load(self, call: str) -> None: ...
