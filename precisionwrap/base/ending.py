"""What a process with a process group must do before Python shuts down."""

import atexit
import functools
import time

import torch.distributed as dist

_PAUSE_SECONDS = 0.1


def destroy_group_at_exit() -> None:
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    pause_at_exit()


@functools.cache
def pause_at_exit() -> None:
    """Let gloo's threads finish, so that a run that has ended well does not die with SIGABRT.

    A thread reports its collective as done, and only then frees the tensors, for which it needs the GIL. If it
    is still waiting for that when Python shuts down, it aborts the process. Nothing joins these threads while a
    model holds the group, not even `destroy_process_group`, so all we can do is to let go of the GIL.
    """
    atexit.register(time.sleep, _PAUSE_SECONDS)
