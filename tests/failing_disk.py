"""A disk that fails at a chosen moment of a save.

    for number in itertools.count(1):
        with failing_disk(folder, number) as disk, contextlib.suppress(Exception):
            save(folder)
        if not disk.fired:
            break  # the save has fewer operations than that
        assert resumes(folder), disk.fired

These count as operations, if they are under the folder: making a folder, opening a file to write, the first write
to it (of which half lands), an fsync, and a rename. That covers fsspec's local files and shutil. `torch.save` to a
path and safetensors' `save_file` write from native code, and count as one each. Only this process is affected.
"""

import builtins
import contextlib
import errno
import io
import os
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch


class Disk:
    """`fired` is None until the failure, and then names it, as in "rename run/manifest.json"."""

    def __init__(self, folder, number, killed):
        self.folder, self.left, self.killed, self.fired = Path(folder).resolve(), number, killed, None

    def holds(self, place, dir_fd=None):
        return path_of(place, dir_fd).is_relative_to(self.folder)

    def operate(self, action, place, dir_fd=None, half_done=lambda: None):
        """Count an operation that is about to happen, and raise if it is to fail."""
        if not self.holds(place, dir_fd):
            return
        self.left -= 1
        if self.left == 0:
            self.fired = f"{action} {path_of(place, dir_fd).relative_to(self.folder)}"
            half_done()
        if self.left == 0 or (self.killed and self.fired):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(place))


@contextlib.contextmanager
def failing_disk(folder, number, killed=False):
    """Make operation `number` under the folder, counted from 1, raise ENOSPC.

    With `killed`, deletions count too, and all later operations fail as well. No cleaning up then reaches the
    disk, so it is left as a kill at that moment would leave it.
    """
    disk = Disk(folder, number, killed)
    opening = _opening(disk, io.open)
    stand_ins = [
        (builtins, "open", opening),
        (io, "open", opening),
        (os, "mkdir", _counted(disk, "mkdir", os.mkdir)),
        (os, "fsync", _counted(disk, "fsync", os.fsync)),
        (os, "rename", _counted(disk, "rename", os.rename, position=1)),
        (os, "replace", _counted(disk, "rename", os.replace, position=1)),
        (safetensors.torch, "serialize_file", _counted(disk, "write", safetensors.torch.serialize_file, 1)),
        (torch._C, "PyTorchFileWriter", _torchs_writer(disk, torch._C.PyTorchFileWriter)),
    ]
    if killed:
        stand_ins += [(os, name, _counted(disk, name, getattr(os, name))) for name in _DELETIONS]
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield disk


_DELETIONS = ("unlink", "remove", "rmdir")


def path_of(place, dir_fd=None):
    """The absolute path of a name or a descriptor."""
    if isinstance(place, int):
        return Path(os.path.realpath(f"/proc/self/fd/{place}"))
    return Path(os.path.realpath(Path("" if dir_fd is None else path_of(dir_fd), os.fsdecode(place))))


def _counted(disk, action, function, position=0):
    def counted(*args, **kwargs):
        # A folder that is there already takes no room, and `exist_ok` hides any error.
        if not (action == "mkdir" and os.path.isdir(args[0])):
            disk.operate(action, args[position], kwargs.get("dir_fd"))
        return function(*args, **kwargs)

    return counted


def _opening(disk, real_open):
    def opening(file, mode="r", *args, **kwargs):
        if not set(mode) & set("wax+") or not disk.holds(file):
            return real_open(file, mode, *args, **kwargs)
        disk.operate("open", file)
        stream = real_open(file, mode, *args, **kwargs)

        def first_write(content):
            del stream.write
            disk.operate("write", file, half_done=lambda: stream.write(content[: len(content) // 2]))
            return stream.write(content)

        stream.write = first_write
        return stream

    return opening


def _torchs_writer(disk, real_writer):
    def writer(target, *args):
        if isinstance(target, str):  # It empties the file first, so an earlier one is lost.
            disk.operate(
                "write",
                target,
                half_done=lambda: os.close(os.open(target, os.O_CREAT | os.O_TRUNC | os.O_WRONLY)),
            )
        return real_writer(target, *args)

    return writer
