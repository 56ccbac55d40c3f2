"""The check that all ranks call the same units in the same order.

Ranks that did not would hang, or assemble one unit's weights from the shards of two.
"""

import zlib

import torch

from precisionwrap.errors import PolicyError
from precisionwrap.ranks.group import Group

END = "the end of forward"
WAY_OUT = "Set backend.unused_params and leave skipped modules out of backend.units, or use ddp."


class Lockstep:
    """In the first forward, ranks compare each call before they make it. That is too slow to go on with, so
    afterwards each rank keeps a hash of its calls, which travels with the gradient norm."""

    def __init__(self, world: Group, unit_names: list[str], backend_name: str) -> None:
        self._world, self._backend_name = world, backend_name
        self._names = [*unit_names, END]
        self._compares = world.size > 1
        self._hash = 0

    def reach(self, name: str) -> None:
        """Call before a unit is gathered, and with `END` after the last."""
        self._hash = zlib.crc32(name.encode(), self._hash)
        if self._compares:
            self._compare(name)
            self._compares = name != END

    def take_hash(self) -> int:
        taken, self._hash = self._hash, 0
        return taken % (1 << 23)  # exact in fp32, with a rank's number added

    def _compare(self, name: str) -> None:
        mine = torch.tensor([self._names.index(name)], device=self._world.device)
        reached = [self._names[index] for index in self._world.stack(mine).flatten().tolist()]
        for rank, other in enumerate(reached):
            if other != reached[0]:
                self._hash = 0
                raise PolicyError(
                    f"Rank 0 reached {reached[0]} while rank {rank} reached {other}, but "
                    f"{self._backend_name} needs every rank to call the same units. {WAY_OUT}"
                )
