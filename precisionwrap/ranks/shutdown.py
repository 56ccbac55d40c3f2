"""How a rank leaves its process group.

Under NCCL, `destroy_process_group` waits for the node's other ranks. If this rank has failed, they are waiting
for it in their next collective, and the job stays silent until that times out. So only a rank that is known to
end well destroys its group. Any other aborts it, which needs no other rank, and exits. Its launcher ends the rest.
"""

import atexit
import contextlib
import dis
import functools
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, FunctionType

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from precisionwrap.internals import patching, torch_private

_PAUSE_SECONDS = 0.1
_QUEUED_WORK_SECONDS = 3


def destroy_group_at_exit() -> None:
    """For a group that the script did not start itself, and so will not destroy."""
    atexit.register(_leave_at_exit)
    prepare_exit()


@functools.cache
def prepare_exit() -> None:
    """Let gloo's threads finish, so that a run that has ended well does not die with SIGABRT.

    A thread reports its collective as done, and only then frees the tensors, for which it needs the GIL. If it
    is still waiting for that when Python shuts down, it aborts the process. Nothing joins these threads while a
    model holds the group, not even `destroy_process_group`, so all we can do is to let go of the GIL.

    From here on, a teardown by the script or its framework does not hold up a failed rank either.
    """
    atexit.register(time.sleep, _PAUSE_SECONDS)
    _script_frame()  # now, while it is on the stack
    # Scripts call it in `finally`, before their error is shown, and Lightning calls it at exit.
    destroy = distributed_c10d.destroy_process_group
    is_torchs_own = isinstance(destroy, FunctionType) and destroy.__closure__ is None
    if is_torchs_own:
        patching.intercept(destroy, _leave)


def _leave_at_exit() -> None:
    if dist.is_initialized():
        _leave(dist.destroy_process_group)


def _leave(destroy: Callable[..., None], group: dist.ProcessGroup | None = None) -> None:
    if _may_be_failing():
        _let_queued_work_finish()
        torch_private.abort_process_group(group)
    else:
        destroy(group)


def _may_be_failing() -> bool:
    if (error := sys.exception()) is not None:
        return not (isinstance(error, SystemExit) and error.code in (0, None))
    if threading.main_thread().is_alive():
        return False
    # Python is shutting down, and tells no exit handler its status. But the script's last instruction shows
    # whether it ran to its end. If not, it raised or called `sys.exit`, with a status that we cannot know.
    frame = _script_frame()
    return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


@functools.cache
def _script_frame() -> FrameType:
    """The main thread's outermost frame."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _let_queued_work_finish() -> None:
    """An abort cuts off collectives that are still on the device. After `sys.exit(0)`, other ranks need them."""
    deadline = time.monotonic() + _QUEUED_WORK_SECONDS
    with contextlib.suppress(RuntimeError):  # There is no device, or its own error is why this rank ends.
        while not torch.accelerator.current_stream().query() and time.monotonic() < deadline:
            time.sleep(0.01)
