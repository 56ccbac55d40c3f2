"""`nproc=N`: start one machine's ranks, and report their end in a line where torchrun would take a page."""

import contextlib
import os
import signal
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from recipes.config import Config
from recipes.errors import MISTAKES, RecipeError, Stopped
from recipes.job import Recipe, quiet_imports, run_job
from recipes.signals import STOP_SIGNALS, StopRequests

_HOST = "127.0.0.1"
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.05


def start_ranks(recipe: Recipe, config: Config) -> None:
    # The store lives here, on a port that the system picks, so that jobs side by side cannot race for one.
    store = dist.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
    endings: SimpleQueue[BaseException] = mp.get_context("spawn").SimpleQueue()
    with StopRequests() as stop:
        stop.hold()
        ranks = mp.spawn(_rank, (recipe, config, store.port, endings), nprocs=config.nproc, join=False)
        try:
            _wait_for(ranks, stop)
        except mp.ProcessRaisedException:
            if endings.empty():  # else these are only the other ranks, which lost their peer
                raise
        except mp.ProcessExitedException as error:
            if endings.empty():
                raise _unexplained(error, stop.mine) from None
        finally:
            for process in ranks.processes:
                process.kill()
    if not endings.empty():
        raise endings.get()
    if stop.mine:
        raise Stopped(stop.mine, " when the run had finished.", finished=True)


def _wait_for(ranks: mp.ProcessContext, stop: StopRequests) -> None:
    """Wait until all ranks have ended, and pass a stop signal on to them."""
    passed_on = False
    while not ranks.join(timeout=_POLL_SECONDS, grace_period=_GRACE_SECONDS):
        if stop.mine and not passed_on:
            passed_on = True
            for process in ranks.processes:
                if process.is_alive():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, stop.mine)


def _unexplained(error: mp.ProcessExitedException, own_signal: int) -> BaseException:
    """What to say of a rank that ended without a word."""
    if -error.exit_code in STOP_SIGNALS or (own_signal and error.exit_code > 0):
        return Stopped(own_signal or -error.exit_code, " outside training.")
    cause = "The system may be out of memory." if error.signal_name == "SIGKILL" else "See above."
    ending = error.signal_name or f"exit code {error.exit_code}"
    return RecipeError(f"Rank {error.error_index} ended with {ending}. {cause}")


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
    # Until training holds it, SIGINT ends a rank without a traceback. torch sends it when the parent dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    quiet_imports()
    try:
        run_job(recipe, config)
    except Stopped as stop:
        endings.put(stop)
    except MISTAKES as error:
        endings.put(error)
        raise SystemExit(1) from None
