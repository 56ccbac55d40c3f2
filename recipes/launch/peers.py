"""When one rank fails, the others end too.

Under NCCL they would wait for it in their next collective. The launcher sends them SIGTERM, but a training rank
only notes that, in order to save after a step which now never ends.
"""

import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from precisionwrap.tools import Group
from recipes.errors import brief, is_failure

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 2  # in which a rank that has the same error ends by itself, and cleans up


@contextmanager
def ending_together(world: Group) -> Iterator[None]:
    """Tell the other ranks of an error that leaves this block, and end this process if one tells of theirs.

    They tell each other through the group's store, so it takes no collective but one at the start.
    """
    if world.size == 1:
        yield
        return
    assert world.group is not None
    # A connection of its own, since torch may block the group's. The store outlives a job, so the key is new.
    store = world.group.get_group_store().clone()  # type: ignore[attr-defined]
    key = world.from_rank_0(f"recipes/failure/{secrets.token_hex(8)}")
    has_left = threading.Event()
    watcher = threading.Thread(target=_watch, args=(store, key, world.rank, has_left), daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        if is_failure(error):
            cause = f"{type(error).__name__}: {brief(error)}"
            with suppress(dist.DistError):
                store.compare_set(key, "", f"rank {world.rank} failed: {cause}")  # The first one stays.
        raise
    finally:
        has_left.set()
        watcher.join(_GRACE_SECONDS)


def _watch(store: dist.Store, key: str, rank: int, has_left: threading.Event) -> None:
    try:
        while not store.check([key]):
            if has_left.wait(_POLL_SECONDS):
                return
        failure = store.get(key)
    except dist.DistError:  # The store's host has gone. Whether it ended well is for the launcher to say.
        return
    if not has_left.wait(_GRACE_SECONDS):
        with suppress(OSError):  # The terminal may be gone.
            os.write(2, f"\nRank {rank} stops, because ".encode() + failure + b"\n")
        os._exit(1)
