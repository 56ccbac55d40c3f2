"""Stop a recipe with each signal at many moments, resume it, and compare with a run that was never broken.

    python -m scripts.sweeps.kills --trials 48 [OVERRIDES...]

A run that gets SIGKILL saves every second step. The others save nothing unless they are signalled. The signal
goes to the whole process group, as a terminal's does. The model is a tiny Llama with dropout.
"""

import argparse
import contextlib
import glob
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

STEPS = 12
SETTINGS = [
    "model=tiny",
    "model.config.attention_dropout=0.1",
    "optimizer.lr=1e-3",
    f"max_steps={STEPS}",
    "sample_tokens=0",
    "dataset.held_out=40",
]
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
STEP, SAVE, EVALUATION, EXPORT = MOMENTS = ["a step", "a save", "the last evaluation", "the export"]
# In this order, the first four trials take every signal and every moment, and sixteen take every pair.
PLANS = [(SIGNALS[index % 4], MOMENTS[(index + index // 4 + 1) % 4]) for index in range(16)]

Result = tuple[bytes, list[tuple[int, float, float]]]  # the exported weights, and what was logged


@dataclass(frozen=True)
class Trial:
    signal: signal.Signals
    moment: str  # where the signal found the run, which a busy machine may put later than planned
    steps_lost: int  # logged, but in neither a checkpoint nor a finished model
    same: bool

    @property
    def passed(self) -> bool:
        return self.same and (self.steps_lost == 0 or self.signal == signal.SIGKILL)


def _job(folder: Path, overrides: list[str]) -> None:
    from recipes.full_finetune import main

    os.setsid()  # so that one signal reaches the job and all its ranks
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the trials run under nohup
    with open(folder.with_suffix(".log"), "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.argv = ["full_finetune", *SETTINGS, f"output_dir={folder}", *overrides]
    main()


def start(folder: Path, overrides: list[str]) -> BaseProcess:
    # Forked from a process that has done the imports, which take longer than a whole run.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["recipes.full_finetune", "transformers.models.llama.modeling_llama"])
    process = context.Process(target=_job, args=(folder, overrides))
    process.start()
    return process


def finish(folder: Path, overrides: list[str]) -> Result:
    """Run to the end, unless the model is there already."""
    if not is_finished(folder):
        process = start(folder, [*overrides, "resume=true"])
        process.join()
        if process.exitcode:
            raise RuntimeError(f"The run failed:\n{folder.with_suffix('.log').read_text()}")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    weights = (folder / "model" / "model.safetensors").read_bytes()
    return weights, [(line["step"], line["loss"], line["grad_norm"]) for line in lines]


def is_finished(folder: Path) -> bool:
    return (folder / "model" / "model.safetensors").exists()  # The weights move in last.


def steps_logged(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_text().count("\n")
    return 0


def steps_kept(folder: Path) -> int:
    manifests = glob.glob("step-*/manifest.json", root_dir=folder / "checkpoints")
    saved = [int(Path(manifest).parent.name.removeprefix("step-")) for manifest in manifests]
    return STEPS if is_finished(folder) else max(saved, default=0)


def moment_of(folder: Path) -> str:
    """What the run is doing, as its files show."""
    if is_finished(folder):
        return "the end"
    if (folder / "summary.json").exists():
        return EXPORT
    if glob.glob("checkpoints/step-*/.data-*.partial", root_dir=folder):
        return SAVE
    return EVALUATION if steps_logged(folder) == STEPS else STEP


def interrupt(
    folder: Path, overrides: list[str], number: signal.Signals, aim: str, chance: random.Random
) -> str:
    """Start a run, send it the signal, and wait for its end. Gives the moment that was hit."""
    saves = number == signal.SIGKILL or aim == SAVE
    process = start(folder, [*overrides, *(["save_every=2"] if saves else [])])
    step = chance.randint(1, STEPS - 2)
    if aim == EVALUATION and saves:  # The last step's save comes first.
        while process.is_alive() and steps_kept(folder) < STEPS:
            time.sleep(0.0005)
    while process.is_alive() and not (steps_logged(folder) >= step and moment_of(folder) in (aim, "the end")):
        time.sleep(0.0005)
    time.sleep(chance.uniform(0, 0.004 if aim == SAVE else 0.02))
    moment = "the end"
    with contextlib.suppress(ProcessLookupError):
        assert process.pid is not None
        os.killpg(process.pid, signal.SIGSTOP)  # It stands still while its files are looked at.
        moment = moment_of(folder)
        os.killpg(process.pid, number)
        os.killpg(process.pid, signal.SIGCONT)
    process.join()
    if process.exitcode not in (0, -number, 128 + number):
        raise RuntimeError(f"The run failed:\n{folder.with_suffix('.log').read_text()}")
    return moment


def run_trials(root: Path, count: int, overrides: list[str]) -> list[Trial]:
    data = root / "sums.jsonl"
    data.write_text("".join(f'{{"question": "{i} + {i}", "answer": "It is {2 * i}."}}\n' for i in range(400)))
    overrides = [f"dataset.path={data}", *overrides]
    unbroken, chance, trials = finish(root / "unbroken", overrides), random.Random(0), []
    for index in range(count):
        folder, (number, aim) = root / f"trial-{index}", PLANS[index % len(PLANS)]
        moment = interrupt(folder, overrides, number, aim, chance)
        lost = steps_logged(folder) - steps_kept(folder)
        trials.append(Trial(number, moment, lost, same=finish(folder, overrides) == unbroken))
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("overrides", nargs="*", help="for the recipe, such as nproc=2 policy=bf16_sr")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        trials = run_trials(Path(root), args.trials, args.overrides)
    for (name, moment), count in sorted(Counter((t.signal.name, t.moment) for t in trials).items()):
        alike = [trial for trial in trials if (trial.signal.name, trial.moment) == (name, moment)]
        same, lost = sum(trial.same for trial in alike), max(trial.steps_lost for trial in alike)
        print(
            f"{name} in {moment}: {same} of {count} ended the same, and at most {lost} steps were run again"
        )
    print(f"{sum(trial.passed for trial in trials)} of {len(trials)} passed.")
    sys.exit(not all(trial.passed for trial in trials))


if __name__ == "__main__":
    main()
