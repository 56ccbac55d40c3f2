"""`nproc=N`: start one machine's ranks, and report their end in a line where torchrun would take a page."""

import contextlib
import os
import signal
import socket
import traceback
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from recipes.config import Config
from recipes.errors import MISTAKES, RecipeError, Stopped, is_failure
from recipes.job import Recipe
from recipes.launch.start import quiet_imports, run_job
from recipes.signals import STOP_SIGNALS, StopRequests

_HOST = "127.0.0.1"
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.05


class _RankFailed(RuntimeError):
    """An error that is not a user's mistake. The message holds the rank's traceback."""


def start_ranks(recipe: Recipe, config: Config) -> None:
    store = _open_store()
    endings: SimpleQueue[BaseException] = mp.get_context("spawn").SimpleQueue()
    with StopRequests() as stop:
        stop.hold()
        ranks = mp.spawn(_rank, (recipe, config, store.port, endings), nprocs=config.nproc, join=False)
        try:
            ending = _wait_for(ranks, stop, endings)
        finally:
            for process in ranks.processes:
                process.kill()
    if ending is not None:
        raise ending
    if stop.mine:
        raise Stopped(stop.mine, " when the run had finished.", finished=True)


def _open_store() -> dist.TCPStore:
    """The store lives here, on a port that the system picks, so that jobs side by side cannot race for one."""
    # Left to itself, torch listens on every interface, whatever host it is given.
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _wait_for(
    ranks: mp.ProcessContext, stop: StopRequests, endings: "SimpleQueue[BaseException]"
) -> BaseException | None:
    """Wait until all ranks have ended, and pass a stop signal on to them.

    Gives the first ending that a rank reported. Later ones come from ranks that have only lost their peer.
    """
    first: BaseException | None = None
    passed_on = False
    while True:
        try:
            have_ended = ranks.join(timeout=_POLL_SECONDS, grace_period=_GRACE_SECONDS)
        except mp.ProcessExitedException as error:
            first = first or _next_of(endings)
            # A rank that was killed or has crashed reports nothing, and it is why the others failed.
            is_the_cause = error.exit_code != 1 and isinstance(first, _RankFailed)
            return _unexplained(error, stop.mine) if first is None or is_the_cause else first
        # Read it while the ranks run, since one whose report overfills the pipe cannot end before that.
        first = first or _next_of(endings)
        if have_ended:
            return first
        if stop.mine and not passed_on:
            passed_on = True
            for process in ranks.processes:
                if process.is_alive():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, stop.mine)


def _next_of(endings: "SimpleQueue[BaseException]") -> BaseException | None:
    return None if endings.empty() else endings.get()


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
    _keep_to_loopback()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // config.nproc))
    # Until training holds it, SIGINT ends a rank without a traceback. torch sends it when the parent dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    quiet_imports()
    try:
        run_job(recipe, config)
    except Stopped as stop:
        endings.put(stop)
    except (Exception, SystemExit) as error:
        if not is_failure(error):
            raise
        endings.put(_report(rank, error))
        raise SystemExit(1) from None
    dist.destroy_process_group()


def _keep_to_loopback() -> None:
    """gloo and NCCL would listen on the machine's outside address, which ranks of one machine do not need."""
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, interface)


def _report(rank: int, error: BaseException) -> BaseException:
    """The error that the launcher raises for this rank's."""
    if isinstance(error, MISTAKES):
        return error
    if isinstance(error, SystemExit):
        return RecipeError(f"Rank {rank} called sys.exit({error.code!r}).")
    return _RankFailed(f"Rank {rank} failed.\n\n{''.join(traceback.format_exception(error))}")
