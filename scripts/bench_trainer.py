"""The full fine-tune beside Hugging Face's Trainer: the same model, rows, order, optimizer and precision.

    python scripts/bench_trainer.py gsm8k/train.jsonl [speed] [memory] [curves]

Trainer's `bf16=True` is fp32 weights under autocast, which is our `bf16_autocast`. Each run has a process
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
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

UNTIMED_STEPS = 2


@dataclass(frozen=True)
class Result:
    losses: list[float]
    tokens_per_second: float
    peak_gib: float


def _job_data(overrides: list[str]):
    """The recipe's config and pad token, and the rows of each of its steps."""
    import hydra
    from omegaconf import OmegaConf

    from precisionwrap.policy.sources import CONF
    from recipes.config import parse
    from recipes.data.batches import stream
    from recipes.data.corpus import prepare
    from recipes.tokenizer import load_tokenizer

    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = parse(OmegaConf.to_container(hydra.compose("full_finetune", overrides)))
    data, size = prepare(config, load_tokenizer(config.model)), config.global_batch
    rows = [data.train[i] for i in stream(len(data.train), config.seed, 0, config.max_steps * size)]
    return config, data.pad_id, [rows[at : at + size] for at in range(0, len(rows), size)]


def _result(losses: list[float], steps: list, ends: list[float], peak: float) -> Result:
    tokens = sum(len(tokens.ids) for rows in steps[UNTIMED_STEPS:] for row in rows for tokens in row)
    return Result(losses, tokens / (ends[-1] - ends[UNTIMED_STEPS - 1]), peak)


def ours(overrides: list[str]) -> Result:
    from recipes.full_finetune import main
    from recipes.log import Log

    ends, log_step = [], Log.step

    def clocked(log: Log, metrics: dict) -> None:
        log_step(log, metrics)
        ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Log, "step", clocked):
        with mock.patch.object(sys, "argv", ["full_finetune", *overrides, f"output_dir={folder}"]):
            main()
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return _result(
        [line["loss"] for line in lines], _job_data(overrides)[2], ends, lines[-1]["peak_memory_gib"]
    )


def trainer(overrides: list[str]) -> Result:
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    from recipes.loop import peak_memory

    config, pad_id, steps = _job_data(overrides)
    ends = []

    def collate(rows: list) -> dict[str, torch.Tensor]:
        ids = [torch.tensor(tokens.ids, dtype=torch.long) for (tokens,) in rows]
        labels = [
            i.where(torch.tensor(tokens.is_target), -100) for i, (tokens,) in zip(ids, rows, strict=True)
        ]
        return {
            "input_ids": pad_sequence(ids, True, pad_id),
            "labels": pad_sequence(labels, True, -100),
            "attention_mask": pad_sequence([torch.ones_like(i) for i in ids], True, 0),
        }

    class Clock(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            if "loss" in logs:
                ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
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
            remove_unused_columns=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
        rows = [row for rows in steps for row in rows]
        peer = transformers.Trainer(model, arguments, collate, rows, callbacks=[Clock()])
        peer.train()
    losses = [entry["loss"] for entry in peer.state.log_history if "loss" in entry]
    return _result(losses, steps, ends, peak_memory(arguments.device) / 2**30)


def _quietly(side, overrides: list[str]) -> Result:
    from recipes.job import quiet_imports

    quiet_imports()
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
        return side(overrides)


def run(side, *overrides: str) -> Result:
    common = ["warmup=0", "dataset.held_out=0", "sample_tokens=0"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, side, [*common, *overrides]).result()


def speed(job: list[str], args: argparse.Namespace) -> None:
    job = [*job, f"max_steps={args.steps}", "max_seq_len=512"]
    # Two packed rows hold about as many tokens as five of GSM8K's own, once they are padded.
    sides = {
        "Trainer, bf16=True": (trainer, "policy=bf16_autocast", "batch_size=5"),
        "bf16_autocast": (ours, "policy=bf16_autocast", "batch_size=5"),
        "bf16_autocast, selective": (ours, "policy=bf16_autocast", "batch_size=5", "activations=selective"),
        "bf16_autocast, packed": (ours, "policy=bf16_autocast", "batch_size=2", "pack=true"),
        "fp32_master": (ours, "policy=fp32_master", "batch_size=5"),
    }
    rounds = [[run(*side, *job).tokens_per_second for side in sides.values()] for _ in range(args.rounds)]
    print("| run | tokens a second | against Trainer, in each round |\n|---|---|---|")
    for index, name in enumerate(sides):
        ratios = ", ".join(f"{speeds[index] / speeds[0]:.2f}" for speeds in rounds)
        print(f"| {name} | {statistics.median(speeds[index] for speeds in rounds):,.0f} | {ratios} |")


def memory(job: list[str], args: argparse.Namespace) -> None:
    records = [json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines()[:200]]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        # One short prompt and a long reply: nearly every token is a target, which is our worst case.
        for at in range(0, len(records), 50):
            reply = "\n".join(text for record in records[at : at + 50] for text in record.values())
            print(json.dumps({"question": "Go on.", "answer": reply}), file=file, flush=True)
        job = [*job, f"dataset.path={file.name}", "max_seq_len=2048", "batch_size=1", "max_steps=3"]
        print("| activations | Trainer, GiB | bf16_autocast | fp32_master |\n|---|---|---|---|")
        # Trainer has nothing like `selective`, so there it keeps everything.
        peers = {
            each: run(trainer, *job, "policy=bf16_autocast", f"activations={each}").peak_gib
            for each in ("keep", "recompute")
        }
        for activations in ("keep", "selective", "recompute"):
            peer = peers.get(activations, peers["keep"])
            peaks = [
                run(ours, *job, f"policy={policy}", f"activations={activations}").peak_gib
                for policy in ("bf16_autocast", "fp32_master")
            ]
            cells = " | ".join(f"{peak:.2f} ({1 - peak / peer:.0%} less)" for peak in peaks)
            print(f"| {activations} | {peer:.2f} | {cells} |", flush=True)


def curves(job: list[str], args: argparse.Namespace) -> None:
    job = [*job, "policy=fp32", f"max_steps={args.steps}", "batch_size=1", "grad_accum=2"]
    mine, theirs = run(ours, *job).losses, run(trainer, *job).losses
    gap = max(abs(a - b) for a, b in zip(mine, theirs, strict=True))
    print(
        f"fp32, {len(mine)} steps from {mine[0]:.4f} to {mine[-1]:.4f}: the curves differ by up to {gap:.1e}"
    )


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, curves)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="JSON Lines of questions and answers")
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    for name in args.parts:
        parts[name]([f"model.name={args.model}", f"dataset.path={args.data}"], args)
        print(flush=True)


if __name__ == "__main__":
    main()
