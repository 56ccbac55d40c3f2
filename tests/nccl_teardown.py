"""A stand-in for NCCL's teardown, which waits until the node's other ranks have begun theirs. gloo's does not."""

import time
from pathlib import Path

import torch.distributed as dist


def wait_for_peers_in_teardown(folder, rank, ranks):
    """A rank that begins a teardown leaves the file `teardown-RANK` in the folder."""
    shutdown = dist.ProcessGroup.shutdown

    def waiting(group):
        Path(folder, f"teardown-{rank}").touch()
        while len(list(Path(folder).glob("teardown-*"))) < ranks:
            time.sleep(0.01)
        shutdown(group)

    dist.ProcessGroup.shutdown = waiting
