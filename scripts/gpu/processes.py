"""Runs the commands of a part until its deadline, and leaves none of their processes behind."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 3  # for an interrupted pytest to print its failures


class Outcome(NamedTuple):
    text: str
    problem: str = ""


class Ran(NamedTuple):
    output: str
    errors: str
    code: int | None  # None if its time ran out

    @property
    def problem(self) -> str:
        return {0: "", None: "ran out of time"}.get(self.code, f"failed with exit code {self.code}")

    def outcome(self) -> Outcome:
        last_words = "\n".join(line[:200] for line in self.errors.splitlines()[-6:])
        quoted = f"\n```\n{last_words}\n```" if self.problem and last_words else ""
        return Outcome(self.output + quoted, self.problem)


@dataclass
class Check:
    """What the parts share."""

    rehearsal: bool
    log: Path
    environment: dict[str, str]
    scratch: str
    deadline: float = 0.0  # of the running part
    tier: str = "quick"  # of the tests
    share: str = "nccl"  # how the tests' ranks share the GPU
    nccl_starts: bool = True  # for one rank, at least
    running: set[subprocess.Popen] = field(default_factory=set)

    def run(self, arguments: str) -> Ran:
        """Run Python until the part's deadline. Nothing that it starts outlives it."""
        if time.monotonic() > self.deadline - GRACE_SECONDS:
            return Ran("", "", None)
        # Files, and not pipes, which a hung rank would hold open.
        with (
            tempfile.TemporaryFile("w+", errors="replace") as output,
            tempfile.TemporaryFile("w+", errors="replace") as errors,
        ):
            process = subprocess.Popen(
                [sys.executable, *shlex.split(arguments)],
                cwd=ROOT, env=self.environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, process_group=0,
            )  # fmt: skip
            code = self._wait(process)
            output.seek(0)
            errors.seek(0)
            ran = Ran(output.read(), errors.read(), code)
        with self.log.open("a") as log:
            log.write(f"$ python {arguments}\n{ran.output}{ran.errors}[{ran.problem or 'done'}]\n\n")
        return ran

    def _wait(self, process: subprocess.Popen) -> int | None:
        self.running.add(process)
        try:
            return process.wait(self.deadline - GRACE_SECONDS - time.monotonic())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return None
        finally:
            _kill_group(process)
            self.running.discard(process)

    def run_all(self, commands: list[str], at_once: int) -> list[Ran]:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                return list(pool.map(self.run, commands))
            except BaseException:  # interrupted
                self.deadline = 0
                for process in list(self.running):
                    _kill_group(process)
                raise


def _kill_group(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
