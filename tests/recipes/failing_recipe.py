"""A recipe whose rank 1 runs the statement in $FAILURE, while rank 0 waits for it as it would under NCCL."""

import os
import sys
import time
from pathlib import Path

import psutil
import torch

from recipes.launch.command_line import launch
from tests.nccl_teardown import wait_for_peers_in_teardown


def fail(job):
    wait_for_peers_in_teardown(Path.cwd(), job.world.rank, job.world.size)
    job.stop.hold()  # as in training
    job.stop.compare(job.world)
    if job.world.rank == 0:
        time.sleep(600)  # gloo's collectives notice a peer that has gone, and NCCL's do not.
    listening = [
        connection.laddr.ip
        for process in (psutil.Process(), psutil.Process().parent())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    Path("failing").write_text(" ".join(listening))
    exec(os.environ["FAILURE"], {"sys": sys, "torch": torch})


if __name__ == "__main__":
    launch(fail, "full_finetune")
