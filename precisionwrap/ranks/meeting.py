"""Waiting for all ranks before a call that needs them all, so that a rank that is alone can say so.

A collective cannot do that: it hangs in silence, aborts the process, or pairs up with whatever the others have
sent. So ranks first count themselves in their group's store.
"""

import atexit
import contextlib
import os
import secrets
import time
from pathlib import Path

import torch.distributed as dist

from precisionwrap.errors import PolicyError, warn
from precisionwrap.ranks.group import Group

PATIENCE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 0.1
_DISAGREES = 1 << 32  # is added to the count by a rank that has come for another call


class Meetings:
    """Of the ranks of one model. Making it is collective."""

    def __init__(self, world: Group) -> None:
        self._world, self._held = world, 0
        if world.size == 1:
            return
        everyone = world.gather((secrets.token_hex(8), os.getpid(), _birth(os.getpid())))
        assert world.group is not None
        self._store = dist.PrefixStore(f"precisionwrap/{everyone[0][0]}", world.group.get_group_store())
        # The ranks whose processes this one can see, which are those of its own node.
        self._nearby = {
            rank: (pid, birth)
            for rank, (_, pid, birth) in enumerate(everyone)
            if birth and _birth(pid) == birth
        }
        # torchrun's store outlives every rank. Any other goes with rank 0, and writing to it then is an error.
        if len(self._nearby) < world.size and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            atexit.register(_say_goodbye, self._store, world.rank)

    def meet(self, call: str, way_out: str = "Make that call on every rank.") -> None:
        """Return once all ranks have come for `call`. Raise if one has exited, or has come for another."""
        if self._world.size == 1:
            return
        self._held += 1
        key = str(self._held)
        try:
            first = self._store.compare_set(f"{key}/call", "", call).decode()
            if first != call:
                self._store.set(f"{key}/other", call)
            count = self._wait(
                key, self._store.add(key, 1 if first == call else 1 + _DISAGREES), call, way_out
            )
            other = self._store.get(f"{key}/other").decode() if count > _DISAGREES else None
        except dist.DistError as error:
            cause = str(error).partition("\n")[0]
            raise PolicyError(
                f"{call} needs every rank, but the group's store is lost, as when rank 0 has exited "
                f"({cause}). {way_out}"
            ) from None
        if other is not None:
            raise PolicyError(f"One rank came to {first} while another came to {other}. {way_out}")

    def _wait(self, key: str, count: int, call: str, way_out: str) -> int:
        start, has_warned = time.monotonic(), False
        while count % _DISAGREES < self._world.size:
            waited = time.monotonic() - start
            time.sleep(min(_LONGEST_PAUSE_SECONDS, 1e-4 + waited / 10))
            gone = self._exited_rank()  # asked before counting, since a rank may come and then exit
            count = self._store.add(key, 0)
            missing = self._world.size - count % _DISAGREES
            if missing and gone is not None:
                raise PolicyError(f"{call} needs every rank, but rank {gone} has exited. {way_out}")
            if missing and waited > PATIENCE_SECONDS and not has_warned:
                has_warned = True
                warn(
                    f"Rank {self._world.rank} has waited a minute in {call}, which {missing} of {self._world.size} "
                    f"ranks have yet to reach, and waits on. {way_out}"
                )
        return count

    def _exited_rank(self) -> int | None:
        for rank, (pid, birth) in self._nearby.items():
            if _birth(pid) != birth:
                return rank
        return int(self._store.get("exited")) if self._store.check(["exited"]) else None


def _say_goodbye(store: dist.Store, rank: int) -> None:
    with contextlib.suppress(dist.DistError):
        store.set("exited", str(rank))


def _birth(pid: int) -> str | None:
    """When a running process started, which tells it from others with its id. `None` where Linux does not say."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]
