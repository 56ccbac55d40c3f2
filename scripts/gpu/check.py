"""Tests and measures the library on one GPU, with no network, and writes one report.

Each part runs in processes of its own. It gets its share of the time, and whatever earlier parts have left.
"""

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SECONDS, REHEARSAL_SECONDS = 530, 3600
GRACE_SECONDS = 3  # for an interrupted pytest to print its failures

# pytest's arguments for each group of tests. The groups run side by side, and what matters most comes first.
TESTS = {
    "updates": "tests/optim/test_kernels.py tests/optim/test_update.py tests/optim/test_clip.py "
    "tests/test_devices.py -k 'not without_a_gpu and not x3 and not one_ranks_overflow'",
    "gradients": "tests/backends/test_models.py tests/backends/test_layouts.py tests/test_casting.py "
    "-k 'llama or lora or hand or plain_torch or empty_shards or float8 or dtypes_in_storage'",
    "early and ordered": "tests/optim/test_early.py tests/backends/test_reproducible.py tests/optim/test_ema.py "
    "tests/test_outputs.py -k 'after_backward or same_weights or stays_alone or (same_bits and 2) "
    "or in_order or (fp64_average and fsdp2) or unrounded_and'",
    "checkpoints": "tests/checkpoint/test_resume.py tests/checkpoint/test_export.py tests/test_loading.py "
    "-k 'bit_identical or every_layout or what_the_model_does or (real_model and not x3)'",
    "recipes": "tests/recipes/test_loss.py tests/recipes/test_training.py tests/recipes/test_activations.py "
    "tests/integrations/test_lightning.py -k 'own or follows or really or (lightning and singlex1)'",
}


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
    share: str = "nccl"  # how the tests' ranks share the GPU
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


def machine(check: Check) -> Outcome:
    if wheels := sorted((ROOT / ".wheels").glob("*.whl")):
        paths = shlex.join(map(str, [Path(check.scratch, "site"), *wheels]))
        installed = check.run(f"-m pip install --quiet --no-index --no-deps --no-compile --target {paths}")
        if installed.problem:
            return installed.outcome()
    ran = check.run("-m scripts.gpu.probes machine")
    if not check.rehearsal and "GPU: none" in ran.output:
        sys.exit(f"{sys.executable} finds no GPU. Set PYTHON to one whose torch does, or pass --rehearse.")
    return ran.outcome()


def benchmark(command: str, on_gpu: str, in_rehearsal: str) -> Callable[[Check], Outcome]:
    return lambda check: check.run(f"{command} {in_rehearsal if check.rehearsal else on_gpu}").outcome()


def sharing(check: Check) -> Outcome:
    ways = ["gloo"] if check.rehearsal else ["nccl", "gloo"]
    probes = check.run_all([f"-m scripts.gpu.probes share {way}" for way in ways], len(ways))
    working = [way for way, ran in zip(ways, probes, strict=True) if not ran.problem]
    check.share = working[0] if working else "none"
    lines = [
        f"- {way} {ran.problem or 'works'}: {' '.join(ran.output.split())}"
        for way, ran in zip(ways, probes, strict=True)
    ]
    lines.append(f"\nThe tests run with `--share {check.share}`.")
    return Outcome("\n".join(lines), "" if working else "no way works, so tests on several ranks are skipped")


def tests(check: Check) -> Outcome:
    options = f"-v --tb=short --color=no -p no:cacheprovider --share {check.share}"
    options += "" if check.rehearsal else " --rank-timeout 90"
    at_once = max(1, (os.cpu_count() or 1) // 3)
    groups = check.run_all([f"-m pytest {options} {chosen}" for chosen in TESTS.values()], at_once)
    rows = ["| group | passed | failed | skipped | not reached | pytest |", "|---" * 6 + "|"]
    failures = []
    for name, ran in zip(TESTS, groups, strict=True):
        results = dict(
            re.findall(r"^(tests/\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED)\b", ran.output, re.MULTILINE)
        )
        counts = Counter(results.values())
        chosen = re.search(r"(\d+) selected", ran.output) or re.search(r"collected (\d+)", ran.output)
        rows.append(
            f"| {name} | {counts['PASSED']} | {counts['FAILED'] + counts['ERROR']} | {counts['SKIPPED']} "
            f"| {int(chosen[1]) - len(results) if chosen else 'all'} | {ran.problem or 'finished'} |"
        )
        failures += [f"- `{test}`" for test, result in results.items() if result in ("FAILED", "ERROR")]
    if failures:
        rows += ["", f"{len(failures)} failed. The log has their errors. The first:", "", *failures[:15]]
    return Outcome("\n".join(rows), next((ran.problem for ran in groups if ran.problem), ""))


class Part(NamedTuple):
    title: str
    weight: int  # of its share of the time
    run: Callable[[Check], Outcome]


UPDATE_SIZES = "--hidden 2048 --layers 6 --rounds 20", "--hidden 64 --layers 1 --rounds 2"
PRESET_SIZES = "", "--hidden 64 --layers 2 --tokens 1 32 --rounds 2 --emulate"
# The tests come last, where they get all the time that is left. What is timed has the GPU to itself.
PARTS = {
    "machine": Part("The machine", 50, machine),
    "update": Part(
        "The update",
        80,
        benchmark("-m scripts.benchmarks.update time tiny compile --no-torchao", *UPDATE_SIZES),
    ),
    "presets": Part(
        "Training under each preset", 80, benchmark("-m scripts.benchmarks.presets", *PRESET_SIZES)
    ),
    "float8": Part(
        "Compiled float8", 90, benchmark("-m scripts.benchmarks.presets fp8 torchao --compile", *PRESET_SIZES)
    ),
    "torchao": Part(
        "The update beside torchao's", 60, benchmark("-m scripts.benchmarks.update time", *UPDATE_SIZES)
    ),
    "sharing": Part("Two ranks on one GPU", 45, sharing),
    "tests": Part("Tests", 125, tests),
}


def run_parts(parts: list[Part], check: Check, seconds: float, report: Path) -> bool:
    """Write the report anew after each part. Returns whether all went well."""
    title = (
        "A rehearsal on a CPU, whose figures say nothing of a GPU"
        if check.rehearsal
        else "precisionwrap on a GPU"
    )
    sections, summary = [], ["| part | seconds | result |", "|---|---|---|"]
    check.deadline, all_well = time.monotonic(), True
    for part in parts:
        print(f"{part.title} ...", file=sys.stderr, flush=True)
        check.deadline += seconds * part.weight / sum(each.weight for each in parts)
        start = time.monotonic()
        text, problem = part.run(check)
        all_well &= not problem
        sections += [f"## {part.title}", text.strip() or "No output."]
        summary.append(f"| {part.title} | {time.monotonic() - start:.0f} | {problem or 'ok'} |")
        report.write_text("\n\n".join([f"# {title}", *sections, "## Summary", "\n".join(summary)]) + "\n")
    return all_well


def environment(rehearsal: bool, scratch: str) -> dict[str, str]:
    paths = [str(ROOT), str(Path(scratch, "site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return {**os.environ, **variables, **({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})}


def main() -> None:
    parser = argparse.ArgumentParser(
        "check_gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; the default is all")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "outputs/check_gpu", help="for report.md and log.txt"
    )
    parser.add_argument("--seconds", type=float, help=f"for the whole run; the default is {SECONDS}")
    parser.add_argument(
        "--rehearse", action="store_true", help="on a CPU, with small sizes and up to an hour"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    wanted = {"machine", *(args.parts or PARTS), *(["sharing"] if "tests" in args.parts else [])}
    seconds = args.seconds or (REHEARSAL_SECONDS if args.rehearse else SECONDS)

    args.out.mkdir(parents=True, exist_ok=True)
    report, log = args.out / "report.md", args.out / "log.txt"
    report.unlink(missing_ok=True)
    log.unlink(missing_ok=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that no rank is left running
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(args.rehearse, log, environment(args.rehearse, scratch), scratch)
        all_well = run_parts([part for name, part in PARTS.items() if name in wanted], check, seconds, report)
    print(f"{report.read_text()}\nThis is {report}. All output is in {log}.")
    sys.exit(0 if all_well else 1)


if __name__ == "__main__":
    main()
