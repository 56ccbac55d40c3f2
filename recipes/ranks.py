"""`nproc=N`: start one machine's ranks, and report their end in a line where torchrun would take a page."""

import os
import signal
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from recipes.config import Config
from recipes.errors import MISTAKES, RecipeError, Stopped
from recipes.job import Recipe, on_sigterm, quiet_imports, run_job

_HOST = "127.0.0.1"
_GRACE_SECONDS = 5


def start_ranks(recipe: Recipe, config: Config) -> None:
    # The store lives here, on a port that the system picks, so that jobs side by side cannot race for one.
    store = dist.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
    endings: SimpleQueue[BaseException] = mp.get_context("spawn").SimpleQueue()
    ranks = mp.spawn(_rank, (recipe, config, store.port, endings), nprocs=config.nproc, join=False)

    def pass_on() -> None:
        for process in ranks.processes:
            process.terminate()

    try:
        with on_sigterm(pass_on):
            while not ranks.join(grace_period=_GRACE_SECONDS):
                pass
    except mp.ProcessRaisedException:
        if endings.empty():  # else these are only the other ranks, which lost their peer
            raise
    except mp.ProcessExitedException as error:
        if endings.empty():
            if error.signal_name == "SIGTERM":
                raise Stopped("Stopped by SIGTERM outside the training loop.") from None
            cause = "The system may be out of memory." if error.signal_name == "SIGKILL" else "See above."
            ending = error.signal_name or f"exit code {error.exit_code}"
            raise RecipeError(f"Rank {error.error_index} ended with {ending}. {cause}") from None
    finally:
        for process in ranks.processes:
            process.kill()
    if not endings.empty():
        raise endings.get()


def _rank(
    rank: int, recipe: Recipe, config: Config, port: int, endings: "SimpleQueue[BaseException]"
) -> None:
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": config.nproc,
        "LOCAL_WORLD_SIZE": config.nproc,
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // config.nproc))
    # torch sends a rank SIGINT when its parent dies, but a shell's background jobs inherit it as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    quiet_imports()
    try:
        run_job(recipe, config)
    except Stopped as stop:
        endings.put(stop)
    except MISTAKES as error:
        endings.put(error)
        raise SystemExit(1) from None
