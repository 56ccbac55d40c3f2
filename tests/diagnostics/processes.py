"""Real commands, with ranks that talk over loopback."""

import os
import socket
import subprocess
import sys

from tests.diagnostics.harness import ROOT


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments: object) -> subprocess.CompletedProcess[str]:
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python("-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments)


def python(*arguments: object, cwd: os.PathLike[str] = ROOT) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            out, err = process.communicate(timeout=600)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    return subprocess.CompletedProcess(command, process.returncode, out, err)
