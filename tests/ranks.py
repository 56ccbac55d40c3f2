"""Long-lived processes in one group, because starting a rank costs more than most tests.

Where there are fewer GPUs than ranks, the ranks share them, in one of two ways:

- `nccl`: each rank claims to be a node of its own, so NCCL accepts it and talks over loopback sockets. The
  collectives, and their streams, are the ones that users get.
- `gloo`: it copies each tensor through the host. It lacks some of the collectives that DTensor calls.
  A lone rank then uses it too, so the tests run where NCCL does not start.
"""

import datetime
import gc
import multiprocessing
import os
import pickle
import reprlib
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import set_survivors_aside

TIMEOUT = 300
WAYS_TO_SHARE = ("nccl", "gloo")


class Ranks:
    def __init__(self, size, share=WAYS_TO_SHARE[0], timeout=TIMEOUT):
        self.size, self.share, self.timeout, self.workers = size, share, timeout, {}

    def run(self, function, *args):
        if self.share == "none" and _must_share(self.size):
            pytest.skip(f"needs {self.size} devices")
        if not self.workers:
            self._start()
        for pipe in self.workers:
            pipe.send_bytes(pickle.dumps((function, args)))
        results = {}
        try:
            while len(results) < self.size:
                ready = wait([pipe for pipe in self.workers if pipe not in results], self.timeout)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    if failure:
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self.close()  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in self.workers]

    def _start(self):
        # Forked from a process that has imported the heavy packages, and has not started a thread.
        # Those imports also wake a GPU's driver, which no forked child can then use.
        context = multiprocessing.get_context("spawn" if torch.accelerator.is_available() else "forkserver")
        context.set_forkserver_preload(
            ["tests.zoo", "precisionwrap.backends.fsdp1", "precisionwrap.backends.fsdp2"]
        )
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, self.share, self._folder.name, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.workers[ours] = process

    def close(self):
        for process in self.workers.values():
            process.kill()
            process.join()
        if self.workers:
            self._folder.cleanup()
        self.workers = {}


def _must_share(size):
    return torch.accelerator.is_available() and torch.accelerator.device_count() < size


def _serve(rank, size, share, folder, pipe):
    from precisionwrap.errors import PrecisionWarning

    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    gc.freeze()
    if hasattr(os, "SCHED_BATCH"):
        # Otherwise gloo's socket thread interrupts the thread whose lock it needs, and spins until that runs again.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
        torch.use_deterministic_algorithms(True, warn_only=True)
    if _must_share(size):
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(
        "gloo" if share == "gloo" else dist.get_default_backend_for_device(accelerator or "cpu"),
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT),
    )
    warnings.simplefilter("ignore", PrecisionWarning)  # tests that expect one ask for it
    while True:
        function, args = pickle.loads(pipe.recv_bytes())
        try:
            with mock.patch.dict(os.environ):  # trainers set variables that later tests must not see
                reply = pickle.dumps((None, function(*args)))
        except BaseException as error:
            # pytest does not rewrite assertions here, so show the values that it would have.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            values = (
                {k: reprlib.repr(v) for k, v in frame.f_locals.items()}
                if isinstance(error, AssertionError)
                else ""
            )
            reply = pickle.dumps((f"on rank {rank}:\n{traceback.format_exc()}{values}", None))
        pipe.send_bytes(reply)
        set_survivors_aside()
