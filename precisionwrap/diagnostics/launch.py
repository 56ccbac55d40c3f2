"""Runs a script under watch, and writes the report.

The script gets a process of its own. So it is the real `__main__`, its errors are its own, and even a crash
of the interpreter leaves someone to report on the steps before it.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from precisionwrap.diagnostics import trace
from precisionwrap.diagnostics.checks import caveats, diagnose
from precisionwrap.diagnostics.names import count
from precisionwrap.diagnostics.pages.doctor import Report
from precisionwrap.diagnostics.rendezvous import PATIENCE, Watch, wait_for
from precisionwrap.diagnostics.run import DoctorError, Run

_STARTUP = Path(__file__).parent / "startup"
_OUTPUTS = ("findings.json", "report.html", trace.FILE)


def doctor(command: list[str], out: Path, steps: int, deterministic: bool) -> int:
    """`command` is what would follow `python`. Under torchrun each rank runs this, and rank 0 reports."""
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    folder = out.resolve() / ".ranks"
    watch = Watch(str(folder), steps, deterministic)
    _clear(folder, rank, world)
    script = _start(command, watch)
    with _outliving(script) as signals:
        status = script.wait()
        # What a launcher makes of ranks that the doctor ended is no fault of the script's.
        failed = status != 0 and not watch.flag(rank, "stopped").exists()
        if failed:
            watch.flag(rank, "failed").touch()
        watch.flag(rank, "ended").touch()
        if rank != 0:
            return 2 if failed else 0
        # After a failure the others may be stuck in a collective, until this rank exits.
        wait_for(
            [watch.flag(other, "ended") for other in range(world)], 5.0 if failed or signals else PATIENCE
        )

        problems = (
            [f"The script {_ending(status)}. Its own error, if any, is printed above."] if failed else []
        )
        if others := [str(other) for other in range(1, world) if watch.flag(other, "failed").exists()]:
            problems.append(f"The script failed on rank {', '.join(others)}.")
        run = Run.read(folder)
        if all(watch.flag(other, "ended").exists() for other in range(world)):
            shutil.rmtree(folder)
        # The script's arguments are left out of what is stored: they may hold secrets or training text.
        name = run.script or (command[1] if command[0] == "-m" else Path(command[0]).name)
        return report(run, out, name, deterministic, problems)


def report(run: Run, out: Path, script: str, deterministic: bool, problems: list[str]) -> int:
    for failure in run.failures[:1]:
        print(failure.traceback, file=sys.stderr)
        problems.append(
            f"The doctor met an error of its own on rank {failure.rank}, and stopped watching there."
        )
    if not run.records:
        reason = (
            "The script ended without stepping a torch.optim.Optimizer. Give it the arguments that train."
        )
        raise DoctorError(" ".join(["No training step was seen.", *(problems or [reason])]))
    if len(run.ranks) < run.world:
        problems.append(
            f"Only {len(run.ranks)} of {count(run.world, 'rank')} were heard from. "
            "On several machines, --out must be a folder that all of them share."
        )
    findings = diagnose(run)
    page = Report(run, script, findings, problems, caveats(run))
    (out / "findings.json").write_text(
        json.dumps([finding.as_json() for finding in findings], indent=2) + "\n"
    )
    with np.errstate(all="ignore"):
        (out / "report.html").write_text(page.html(), encoding="utf-8", errors="backslashreplace")
        if run.steps:
            setup = {"script": script, "deterministic": "yes" if deterministic else "no"}
            trace.save(trace.trace_of(run, [finding.code for finding in findings], **setup), out)
    print(page.text(out / "report.html"), flush=True)
    if problems:
        raise DoctorError(" ".join([*problems, "The report covers only what was seen."]))
    return 1 if findings else 0


def _clear(folder: Path, rank: int, world: int) -> None:
    """Nothing of an earlier run may pass for this one's. Other ranks may have begun, and clear their own."""
    folder.mkdir(parents=True, exist_ok=True)
    others = {f"rank{other}" for other in range(world) if other != rank}
    for path in folder.glob("rank*"):
        if path.name.partition("-")[0] not in others:
            path.unlink(missing_ok=True)
    for name in _OUTPUTS if rank == 0 else ():
        (folder.parent / name).unlink(missing_ok=True)


def _start(command: list[str], watch: Watch) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **watch.to_environment(), "PYTHONPATH": path}
    if watch.deterministic:
        environment = {"PYTHONHASHSEED": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **environment}
    return subprocess.Popen([sys.executable, *command], env=environment)


@contextmanager
def _outliving(script: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Let signals end the script and not the doctor, which then reports on the steps so far."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        # The first Ctrl-C reaches the script from the terminal.
        if number == signal.SIGTERM or received:
            script.terminate()
        received.append(number)

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _ending(status: int) -> str:
    return f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
