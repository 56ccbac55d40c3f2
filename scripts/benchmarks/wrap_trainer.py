"""A step of transformers' Trainer under wrap_trainer, beside the stock one with bf16=True; and peak memory.

OMP_NUM_THREADS=1 python -m scripts.benchmarks.wrap_trainer
"""

import argparse
import functools
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers

import precisionwrap as pw
from scripts.benchmarks.common import VOCAB, PeakMemory, interleave, llama, ratio, say

STOCK = "Trainer, bf16=True"
CONTENDERS = {STOCK: None, "wrap_trainer, bf16_autocast": "bf16_autocast", "wrap_trainer, bf16_sr": "bf16_sr"}


class Clock(transformers.TrainerCallback):
    """The time from the end of each step to the end of the next, so all that Trainer does for a step."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.ends.append(time.perf_counter())


def build(policy: str | None, args: argparse.Namespace, folder: str, layers: int) -> transformers.Trainer:
    rows = torch.randint(VOCAB, (8 * args.tokens[0], args.tokens[1]))
    model = llama(args.hidden, layers)
    settings = transformers.TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=args.tokens[0],
        bf16=True,
        use_cpu=not torch.accelerator.is_available(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model.bfloat16() if policy == "bf16_sr" else model,
        settings,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer if policy is None else pw.wrap_trainer(trainer, policy)


def seconds_a_step(trainer: transformers.Trainer) -> float:
    trainer.add_callback(clock := Clock())
    trainer.train()
    trainer.remove_callback(clock)
    return (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)


def peak_bytes(policy: str | None, args: argparse.Namespace, folder: str) -> float:
    """For each parameter. A small model goes first, to pay for imports and compiling."""
    build(policy, args, folder, 1).train()
    memory = PeakMemory()
    trainer = build(policy, args, folder, args.memory_layers)
    count = trainer.model.num_parameters()
    memory.restart()
    trainer.train()
    return memory.peak() / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--memory-layers", type=int, default=16)
    parser.add_argument("--tokens", type=int, nargs=2, default=[1, 128], help="batch and length")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        peaks = {}
        for name, policy in CONTENDERS.items():
            with multiprocessing.get_context("spawn").Pool(
                1
            ) as fresh:  # so that none inherits another's heap
                peaks[name] = fresh.apply(peak_bytes, (policy, args, folder))
        trainers = {name: build(policy, args, folder, args.layers) for name, policy in CONTENDERS.items()}
        actions = {name: functools.partial(seconds_a_step, trainer) for name, trainer in trainers.items()}
        seconds = interleave(actions, args.rounds, warm_up=1)
    say(
        "| step | ms | ratio to stock (quartiles) | peak bytes a parameter | ratio to stock |\n|---|---|---|---|---|"
    )
    for name, values in seconds.items():
        say(
            f"| {name} | {statistics.median(values) * 1e3:.0f} | {ratio(values, seconds[STOCK])} "
            f"| {peaks[name]:.1f} | {peaks[name] / peaks[STOCK]:.2f} |"
        )


if __name__ == "__main__":
    main()
