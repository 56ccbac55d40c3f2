"""Kill a recipe with SIGKILL at many moments, resume it, and compare with a run that was never broken.

    python scripts/kill_trials.py --trials 20 [OVERRIDES...]

Every other trial aims at the middle of a save. The model is a tiny Llama with dropout.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

STEPS = 12
SETTINGS = [
    "model=tiny",
    "model.config.attention_dropout=0.1",
    "optimizer.lr=1e-3",
    f"max_steps={STEPS}",
    "save_every=2",
    "sample_tokens=0",
    "dataset.held_out=2",
    "resume=true",
]


@dataclass(frozen=True)
class Trial:
    steps_logged: int
    in_a_save: bool
    same: bool


def _job(folder: Path, overrides: list[str]) -> None:
    from recipes.full_finetune import main

    os.setsid()  # so that one signal ends the job and all its ranks
    with open(folder.with_suffix(".log"), "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    sys.argv = ["full_finetune", *SETTINGS, f"output_dir={folder}", *overrides]
    main()


def start(folder: Path, overrides: list[str]) -> multiprocessing.process.BaseProcess:
    # Forked from a process that has done the imports, which take longer than a whole run.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["recipes.full_finetune", "transformers.models.llama.modeling_llama"])
    process = context.Process(target=_job, args=(folder, overrides))
    process.start()
    return process


def finish(folder: Path, overrides: list[str]) -> tuple[bytes, list[tuple[int, float, float]]]:
    """Run to the end. Gives the exported weights, and what was logged."""
    process = start(folder, overrides)
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The run failed:\n{folder.with_suffix('.log').read_text()}")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    weights = (folder / "model" / "model.safetensors").read_bytes()
    return weights, [(line["step"], line["loss"], line["grad_norm"]) for line in lines]


def steps_logged(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_text().count("\n")
    return 0


def saving(folder: Path) -> bool:
    return any((folder / "checkpoints").glob(".*step-*"))


def kill(folder: Path, overrides: list[str], step: int, delay: float, in_a_save: bool) -> None:
    process = start(folder, overrides)
    while process.is_alive() and not (steps_logged(folder) >= step and (saving(folder) or not in_a_save)):
        time.sleep(0.0005)
    time.sleep(delay)
    if process.is_alive() and process.pid is not None:
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode != -signal.SIGKILL:
        raise RuntimeError(f"The run ended before the kill:\n{folder.with_suffix('.log').read_text()}")


def run_trials(root: Path, count: int, overrides: list[str]) -> list[Trial]:
    data = root / "sums.jsonl"
    data.write_text("".join(f'{{"question": "{i} + {i}", "answer": "It is {2 * i}."}}\n' for i in range(30)))
    overrides = [f"dataset.path={data}", *overrides]
    unbroken, chance, trials = finish(root / "unbroken", overrides), random.Random(0), []
    for index in range(count):
        folder, aim = root / f"trial-{index}", index % 2 == 0
        kill(
            folder,
            overrides,
            1 + (3 + index * 7) % (STEPS - 2),
            chance.uniform(0, 0.004 if aim else 0.02),
            aim,
        )
        moment = steps_logged(folder), saving(folder)
        trials.append(Trial(*moment, same=finish(folder, overrides) == unbroken))
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("overrides", nargs="*", help="for the recipe, such as nproc=2 policy=bf16_sr")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        trials = run_trials(Path(root), args.trials, args.overrides)
    for trial in trials:
        moment = f"killed after step {trial.steps_logged}{', in a save' * trial.in_a_save}"
        print(f"{moment}: {'same' if trial.same else 'DIFFERENT'}")
    same, in_saves = sum(trial.same for trial in trials), sum(trial.in_a_save for trial in trials)
    print(f"{same} of {len(trials)} ended with the same weights and log; {in_saves} were killed in a save.")
    sys.exit(same != len(trials))


if __name__ == "__main__":
    main()
