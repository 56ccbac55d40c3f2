"""Starts the watching in one of the script's processes, and ends the process when enough has been seen."""

import atexit
import os
import random
import sys
import threading
from pathlib import Path

import numpy as np
import torch

from precisionwrap.diagnostics.rendezvous import Watch, wait_for
from precisionwrap.diagnostics.watch.recorder import rank_and_world
from precisionwrap.diagnostics.watch.watcher import Watcher
from precisionwrap.ranks import shutdown

_SECONDS_TO_CLEAN_UP = 20.0


def attach() -> None:
    watch = Watch.from_environment()
    shutdown.prepare_exit()
    if watch.deterministic:
        _make_deterministic()
    watcher = Watcher(Path(watch.folder), watch.steps, lambda: _stop(watch)).__enter__()
    atexit.register(watcher.__exit__)


def _make_deterministic() -> None:
    """One seed on all ranks, so that they build one model. A script's own seeding comes later, and wins."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.benchmark = False


def _stop(watch: Watch) -> None:
    rank, world = rank_and_world()
    if watch.flag(rank, "stopped").exists():  # the script caught the first exit, and trained on
        _exit_now()
    watch.flag(rank, "stopped").touch()
    # A rank that left early would break the connections that the others still read from.
    wait_for(watch.flag(other, "stopped") for other in range(world))
    # A thread of the script's, or a collective in its `finally`, may never end.
    timer = threading.Timer(_SECONDS_TO_CLEAN_UP, _exit_now)
    timer.daemon = True
    timer.start()
    shutdown.destroy_group_at_exit()
    raise SystemExit(0)


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
