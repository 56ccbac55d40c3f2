"""The parts of check_gpu, in the order in which they run."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from scripts.gpu.processes import Check, Outcome, Ran

# The groups run side by side, as far as the cores allow. What matters most on a GPU comes first.
TESTS = {
    "optimizers": "tests/optim",
    "backends": "tests/backends",
    "the rest of the library": "tests --ignore-glob 'tests/*/*' --ignore tests/test_install.py",
    "checkpoints": "tests/checkpoint",
    "long context and packed bases": "tests/context tests/packed",
    "recipes": "tests/recipes",
    "trainers": "tests/integrations",
}
CORES_FOR_A_GROUP = 3
FAILURES_SHOWN = 15


class Part(NamedTuple):
    title: str
    seconds: int  # its limit on a GPU, to which earlier parts add what they have left
    run: Callable[[Check], Outcome]
    needs: tuple[str, ...] = ()  # modules, without which it is skipped


def machine(check: Check) -> Outcome:
    ran = check.run("-m scripts.gpu.probes machine")
    if check.rehearsal or ran.problem:
        return ran.outcome()
    if "GPU: none" in ran.output:
        sys.exit(f"{sys.executable} finds no GPU. Set PYTHON to one whose torch does, or pass --rehearse.")
    check.nccl_starts = not check.run("-m scripts.gpu.probes nccl").problem
    if check.nccl_starts:
        return ran.outcome()
    return Outcome(f"{ran.output}- NCCL does not start, so gloo takes its place.", "NCCL does not start")


def sharing(check: Check) -> Outcome:
    ways = ["nccl", "gloo"] if check.nccl_starts and not check.rehearsal else ["gloo"]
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
    options = "-v -rs --tb=short --color=no -p no:cacheprovider -p scripts.gpu.skip_missing"
    options += f" --continue-on-collection-errors --tier {check.tier} --share {check.share}"
    options += "" if check.rehearsal else " --rank-timeout 90"
    at_once = max(1, (os.cpu_count() or 1) // CORES_FOR_A_GROUP)
    groups = check.run_all([f"-m pytest {options} {paths}" for paths in TESTS.values()], at_once)

    lines = ["| group | passed | failed | skipped | not reached | pytest |", "|---" * 6 + "|"]
    failed, needed = [], set()
    for name, ran in zip(TESTS, groups, strict=True):
        results = dict(re.findall(r"(?m)^(tests/\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED)\b", ran.output))
        lines.append(_row_of_group(name, ran, Counter(results.values())))
        failed += [f"- `{test}`" for test, result in results.items() if result in ("FAILED", "ERROR")]
        needed |= set(re.findall(r"(?m)^SKIPPED .*: needs (\w+)$", ran.output))
    if needed:
        lines += ["", f"Tests that need {', '.join(sorted(needed))} were skipped."]
    if failed:
        lines += [
            "",
            f"{len(failed)} failed. The log has their errors. The first:",
            "",
            *failed[:FAILURES_SHOWN],
        ]
    return Outcome("\n".join(lines), next((ran.problem for ran in groups if ran.problem), ""))


def _row_of_group(name: str, ran: Ran, counts: Counter[str]) -> str:
    chosen = re.search(r"(\d+) selected", ran.output) or re.search(r"collected (\d+)", ran.output)
    not_reached = int(chosen[1]) - counts.total() if chosen else "all"
    return (
        f"| {name} | {counts['PASSED']} | {counts['FAILED'] + counts['ERROR']} | {counts['SKIPPED']} "
        f"| {not_reached} | {ran.problem or 'finished'} |"
    )


def benchmark(command: str, on_gpu: str = "", in_rehearsal: str = "") -> Callable[[Check], Outcome]:
    return lambda check: check.run(f"{command} {in_rehearsal if check.rehearsal else on_gpu}").outcome()


def sharded_benchmark(command: str, in_rehearsal: str) -> Callable[[Check], Outcome]:
    """One of DDP or FSDP, which need a process group even for one rank."""

    def run(check: Check) -> Outcome:
        start = "-m" if check.nccl_starts else "-m scripts.gpu.probes on-gloo"
        return benchmark(f"{start} {command}", "", in_rehearsal)(check)

    return run


def presets(rows: str) -> Callable[[Check], Outcome]:
    sizes = "--hidden 64 --layers 2 --tokens 1 32 --rounds 2 --emulate"
    return sharded_benchmark(f"scripts.benchmarks.presets {rows}", sizes)


def update(arguments: str) -> Callable[[Check], Outcome]:
    sizes = "--hidden 2048 --layers 6 --rounds 20", "--hidden 64 --layers 1 --rounds 2"
    return benchmark(f"-m scripts.benchmarks.update {arguments}", *sizes)


def beside_trl(check: Check) -> Outcome:
    """On a random model and made-up text, since nothing can be downloaded."""
    folder = shlex.quote(str(Path(check.scratch, "job")))
    made = check.run(f"-m scripts.gpu.probes job {folder} {'tiny' if check.rehearsal else 'full'}")
    if made.problem:
        return made.outcome()
    command = f"-m scripts.benchmarks.trainer {folder}/train.jsonl speed --model {folder}"
    return benchmark(command, "--steps 20 --rounds 2", "--policy fp32 --steps 2 --rounds 2")(check)


PARTS = {
    "machine": Part("The machine", 90, machine),
    "sharing": Part("Two ranks on one GPU", 60, sharing, needs=("pytest",)),
    "tests": Part("Tests", 380, tests, needs=("pytest", "hypothesis")),
    "host": Part(
        "Host overhead", 180, sharded_benchmark("scripts.benchmarks.host ratios", "--blocks 2 --rounds 4")
    ),
    "update": Part("The optimizer step", 150, update("time tiny compile --no-torchao")),
    "presets": Part("Training under each preset", 180, presets("")),
    "loss": Part(
        "The chunked loss", 90, benchmark("-m scripts.benchmarks.chunked_loss", "", "--tokens 256 --rounds 2")
    ),
    "trl": Part("The recipe beside SFTTrainer", 360, beside_trl, needs=("trl", "datasets")),
    "packed": Part(
        "LoRA on a packed base",
        240,
        benchmark(
            "-m scripts.benchmarks.packed kernel time memory",
            "--hidden 2048 --layers 4 --tokens 512 4096",
            "--hidden 128 --layers 1 --tokens 16 --rounds 2",
        ),
    ),
    "context": Part(
        "Packed rows beside a dense mask",
        90,
        benchmark(
            "-m scripts.benchmarks.context packing",
            "--policy bf16_sr --hidden 2048 --tokens 16384 --document 2048",
            "--hidden 128 --layers 1 --tokens 256 --document 64 --rounds 2",
        ),
    ),
    "float8": Part("Compiled float8", 300, presets("fp8 torchao --compile")),
    "torchao": Part("The optimizer step beside torchao's", 240, update("time")),
}
