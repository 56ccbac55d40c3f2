"""The full fine-tune beside Trainer and trl's SFTTrainer: the same model, rows, order, optimizer and precision.

    python -m scripts.benchmarks.trainer gsm8k/train.jsonl [speed] [share] [short] [demo] [memory] [curves]

Their `bf16=True` is fp32 weights under autocast, which is our `bf16_autocast`. Each run has a process
of its own. Tokens are real ones, never padding, and steps are timed from the end of one to the end of the
next, so that loading data and logging count on both sides.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

UNTIMED_STEPS = 1


@dataclass(frozen=True)
class Result:
    losses: list[float]
    tokens_per_second: float
    peak_gib: float


def _job_data(overrides: list[str]):
    """The recipe's config, and the rows of each of its steps."""
    import hydra
    import torch
    from omegaconf import OmegaConf

    from precisionwrap.policy.sources import CONF
    from precisionwrap.tools import Group
    from recipes.config import parse
    from recipes.launch.start import load_data

    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = parse(OmegaConf.to_container(hydra.compose("full_finetune", overrides)))
    size = config.global_batch
    _, data = load_data(config, Group(torch.device("cpu")))
    rows = data.rows(0, config.max_steps * size)
    return config, [rows[at : at + size] for at in range(0, len(rows), size)]


def _result(losses: list[float], steps: list, ends: list[float], peak: float) -> Result:
    tokens = sum(len(tokens.ids) for rows in steps[UNTIMED_STEPS:] for row in rows for tokens in row)
    return Result(losses, tokens / (ends[-1] - ends[UNTIMED_STEPS - 1]), peak)


def ours(overrides: list[str]) -> Result:
    from recipes.full_finetune import main
    from recipes.output.log import Log

    ends, log_step = [], Log.step

    def clocked(log: Log, metrics: dict) -> None:
        log_step(log, metrics)
        ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Log, "step", clocked):
        with mock.patch.object(sys, "argv", ["full_finetune", *overrides, f"output_dir={folder}"]):
            main()
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return _result(
        [line["loss"] for line in lines], _job_data(overrides)[1], ends, lines[-1]["peak_memory_gib"]
    )


def trainer(overrides: list[str]) -> Result:
    return _peer(overrides, with_trl=False)


def sft_trainer(overrides: list[str]) -> Result:
    return _peer(overrides, with_trl=True)


def _peer(overrides: list[str], with_trl: bool) -> Result:
    import datasets
    import numpy as np
    import torch
    import transformers

    from recipes.training.report import peak_memory

    config, steps = _job_data(overrides)
    ends = []

    examples = datasets.Dataset.from_list(
        [
            {
                "input_ids": tokens.ids.tolist(),
                "labels": np.where(tokens.is_target, tokens.ids, -100).tolist(),
            }
            for rows in steps
            for (tokens,) in rows
        ]
    )

    class Clock(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            if "loss" in logs:
                ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = dict(  # noqa: C408
            output_dir=folder,
            per_device_train_batch_size=config.batch_size,
            gradient_accumulation_steps=config.grad_accum,
            max_steps=config.max_steps,
            learning_rate=config.optimizer.lr,
            weight_decay=config.optimizer.weight_decay,
            lr_scheduler_type=config.schedule,
            optim="adamw_torch_fused",
            bf16=config.policy.autocast is not None,
            gradient_checkpointing=config.activations == "recompute",
            use_cpu=not torch.accelerator.is_available(),
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.name)
        common = {"train_dataset": examples, "processing_class": tokenizer, "callbacks": [Clock()]}
        if with_trl:
            import trl

            peer = trl.SFTTrainer(model, trl.SFTConfig(**settings, max_length=config.max_seq_len), **common)
        else:
            collate = transformers.DataCollatorForSeq2Seq(tokenizer)
            peer = transformers.Trainer(model, transformers.TrainingArguments(**settings), collate, **common)
        peer.train()
    losses = [entry["loss"] for entry in peer.state.log_history if "loss" in entry]
    return _result(losses, steps, ends, peak_memory(peer.args.device) / 2**30)


def _quietly(side, overrides: list[str]) -> Result:
    from recipes.launch.start import quiet_imports

    quiet_imports()
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
        return side(overrides)


def run(side, *overrides: str, start: str = "forkserver") -> Result:
    """`start="spawn"` is slower, and leaves the other sides' imports out of this one's memory."""
    common = ["warmup=0", "dataset.held_out=0", "sample_tokens=0"]
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(_quietly, side, [*common, *overrides]).result()


@contextlib.contextmanager
def long_rows(data: Path, length: int) -> Iterator[list[str]]:
    """Overrides for one full row a step. Nearly every token is a target, which is our worst case."""
    records = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()[:200]]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for at in range(0, len(records), 50):
            reply = "\n".join(text for record in records[at : at + 50] for text in record.values())
            print(json.dumps({"question": "Go on.", "answer": reply}), file=file, flush=True)
        yield [f"dataset.path={file.name}", f"max_seq_len={length}", "batch_size=1"]


def compare_speeds(sides: dict[str, tuple], job: list[str], args: argparse.Namespace) -> None:
    """Against the first side. Each round starts with another, so that drift in the machine's speed cancels."""
    names = list(sides)
    speeds = {name: [] for name in names}
    for number in range(args.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            side, *overrides = sides[name]
            speeds[name].append(run(side, *job, f"max_steps={args.steps}", *overrides).tokens_per_second)
            print(f"Round {number + 1}, {name}: {speeds[name][-1]:,.1f} tokens a second", file=sys.stderr)
    print(f"| run | tokens a second | against {names[0]}, in each round |\n|---|---|---|")
    for name in names:
        ratios = ", ".join(f"{a / b:.2f}" for a, b in zip(speeds[name], speeds[names[0]], strict=True))
        print(f"| {name} | {statistics.median(speeds[name]):,.0f} | {ratios} |")


def sides_at(args: argparse.Namespace) -> dict[str, tuple]:
    """The runs to compare, all in one precision."""
    sides = {"SFTTrainer": sft_trainer, "Trainer": trainer, "the recipe": ours}
    if args.skip_trainer:
        del sides["Trainer"]
    return {name: (side, f"policy={args.policy}") for name, side in sides.items()}


def speed(job: list[str], args: argparse.Namespace) -> None:
    """At SFTTrainer's defaults: rows of 1,024 tokens, and recomputed blocks."""
    with long_rows(args.data, 1024) as rows:
        compare_speeds(sides_at(args), [*job, *rows, "activations=recompute"], args)


def share(job: list[str], args: argparse.Namespace) -> None:
    """Of the recipe's step under `speed`, on a CPU: what is left is all that any trainer could save."""
    from recipes.full_finetune import main

    with long_rows(args.data, 1024) as rows, tempfile.TemporaryDirectory() as folder:
        overrides = [
            *job,
            *rows,
            f"policy={args.policy}",
            "activations=recompute",
            "max_steps=2",
            "profile=2",
        ]
        overrides += ["dataset.held_out=0", "sample_tokens=0", f"output_dir={folder}"]
        with (
            mock.patch.object(sys, "argv", ["full_finetune", *overrides]),
            contextlib.redirect_stdout(sys.stderr),
        ):
            main()
        events = json.loads(next(Path(folder).glob("profile*")).read_text())["traceEvents"]
    operations = [event for event in events if event.get("cat") == "cpu_op"]
    step = max(event["ts"] + event["dur"] for event in operations) - min(event["ts"] for event in operations)
    parts = {"matrix products": ("aten::mm", "aten::addmm", "aten::bmm"), "attention": ("aten::_scaled_dot",)}
    for part, names in parts.items():
        time_in_part = sum(event["dur"] for event in operations if event["name"].startswith(names))
        print(f"{part}: {time_in_part / step:.0%} of a step of {step / 1e6:.1f} s")


def demo(job: list[str], args: argparse.Namespace) -> None:
    """The steps of the README's job, which reads no file, in fp32 and in bf16."""
    sides = {policy: (ours, f"policy={policy}") for policy in ("fp32", "fp32_master")}
    compare_speeds(sides, [*job, "dataset.path=null"], args)


def short(job: list[str], args: argparse.Namespace) -> None:
    """On the file's own examples. Two packed rows hold about as many tokens as five of GSM8K's, once padded."""
    sides = sides_at(args)
    sides["the recipe, packed"] = (*sides["the recipe"], "batch_size=2", "pack=true")
    compare_speeds(sides, [*job, "max_seq_len=512", "batch_size=5"], args)


def memory(job: list[str], args: argparse.Namespace) -> None:
    with long_rows(args.data, 2048) as rows:

        def peak(side, policy: str, activations: str) -> float:
            overrides = [*job, *rows, "max_steps=3", f"policy={policy}", f"activations={activations}"]
            return run(side, *overrides, start="spawn").peak_gib

        print("| activations | Trainer, GiB | bf16_autocast | fp32_master |\n|---|---|---|---|")
        peers = {each: peak(trainer, "bf16_autocast", each) for each in ("keep", "recompute")}
        for activations in ("keep", "selective", "recompute"):
            peer = peers.get(activations, peers["keep"])  # Trainer has nothing like `selective`
            peaks = [peak(ours, policy, activations) for policy in ("bf16_autocast", "fp32_master")]
            cells = " | ".join(f"{each:.2f} ({1 - each / peer:.0%} less)" for each in peaks)
            print(f"| {activations} | {peer:.2f} | {cells} |", flush=True)


def curves(job: list[str], args: argparse.Namespace) -> None:
    job = [*job, "policy=fp32", f"max_steps={args.steps}", "batch_size=1", "grad_accum=2"]
    mine = run(ours, *job).losses
    print(f"fp32, {len(mine)} steps from {mine[0]:.4f} to {mine[-1]:.4f}")
    for peer in (trainer, sft_trainer):
        gap = max(abs(a - b) for a, b in zip(mine, run(peer, *job).losses, strict=True))
        print(f"{peer.__name__}'s curve differs by up to {gap:.1e}")


def main() -> None:
    parts = {part.__name__: part for part in (speed, share, short, demo, memory, curves)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines of questions and answers")
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--policy",
        choices=("bf16_autocast", "fp32"),
        default="bf16_autocast",
        help="for the speeds; on a CPU without bf16, only the recipe widens its products, so compare in fp32",
    )
    parser.add_argument("--skip-trainer", action="store_true", help="time only SFTTrainer and the recipe")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["recipes.full_finetune", "trl.trainer.sft_trainer"])
    for name in args.parts:
        parts[name]([f"model.name={args.model}", f"dataset.path={args.data}"], args)
        print(flush=True)


if __name__ == "__main__":
    main()
