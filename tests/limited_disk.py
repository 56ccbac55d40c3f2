"""A disk that lacks what Lustre, NFS and bucket mounts may lack. Only this process is affected."""

import contextlib
import errno
import fcntl
import io
import os
from unittest import mock

from tests.failing_disk import path_of

BUCKET = ("lock", "rename a folder", "sync a folder")


@contextlib.contextmanager
def limited_disk(folder, lacks=BUCKET, code=errno.ENOSYS):
    """Under the folder, these raise `code`. Further ones: "append to a file", "rename a file", "delete a file"."""

    def limit(owner, name, need_of):
        function = getattr(owner, name)

        def limited(place, *args, **kwargs):
            path = path_of(place.fileno() if hasattr(place, "fileno") else place, kwargs.get("dir_fd"))
            if path.is_relative_to(folder.resolve()) and need_of(path, *args) in lacks:
                raise OSError(code, os.strerror(code))
            return function(place, *args, **kwargs)

        return mock.patch.object(owner, name, limited)

    def kind(path):
        return "a folder" if path.is_dir() else "a file"

    with (
        limit(fcntl, "flock", lambda *_: "lock"),
        limit(os, "rename", lambda path, *_: f"rename {kind(path)}"),
        limit(os, "replace", lambda path, *_: f"rename {kind(path)}"),
        limit(os, "fsync", lambda path: f"sync {kind(path)}"),
        limit(os, "unlink", lambda path: "delete a file"),
        limit(io, "open", lambda path, mode="r", *_: "a" in mode and path.exists() and "append to a file"),
    ):
        yield
