"""Real commands, with ranks that talk over loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.diagnostics.harness import ROOT
from tests.helpers import DEVICE


def launcher_arguments() -> list[str]:
    if DEVICE.type != "cpu" and torch.accelerator.device_count() < 2:
        pytest.skip("two ranks need two devices")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def python(*arguments: object, cwd: os.PathLike[str] = ROOT) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            out, err = process.communicate(timeout=600)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def torchrun(*arguments: object) -> subprocess.CompletedProcess[str]:
    return python(*launcher_arguments(), *arguments)
