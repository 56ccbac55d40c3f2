"""An ordinary trl script in bf16, which barely learns at a rate of 6e-7, and the one line that mends it.

    python examples/sft_gsm8k.py GSM8K --dtype float32    # the reference
    python examples/sft_gsm8k.py GSM8K                    # bf16: next to nothing
    precisionwrap doctor --out report examples/sft_gsm8k.py GSM8K --steps 6 --held-out 1
    python examples/sft_gsm8k.py GSM8K --policy bf16_sr

GSM8K is a folder with train.jsonl and test.jsonl from https://github.com/openai/grade-school-math.
"""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import precisionwrap as pw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("gsm8k", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--dtype", default="bfloat16")
parser.add_argument("--policy")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--held-out", type=int, default=32)
args = parser.parse_args()


def problems(file: str, count: int) -> Dataset:
    """The first short problems, so that a CPU will do."""
    rows = map(json.loads, (args.gsm8k / file).read_text(encoding="utf-8").splitlines())
    short = [row for row in rows if len(row["question"] + row["answer"]) < 280][:count]
    return Dataset.from_list(
        [
            {"prompt": f"Question: {row['question']}\nAnswer:", "completion": f" {row['answer']}"}
            for row in short
        ]
    )


trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype),
    SFTConfig(
        output_dir="outputs/sft_gsm8k",
        learning_rate=6e-7,
        lr_scheduler_type="constant",
        max_steps=args.steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        bf16=args.dtype == "bfloat16",
        use_cpu=not torch.accelerator.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    ),
    train_dataset=problems("train.jsonl", args.steps),
    eval_dataset=problems("test.jsonl", args.held_out),
)
if args.policy:
    pw.wrap_trainer(trainer, args.policy)

before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
print(f"Held-out loss: {before:.4f} before and {after:.4f} after, a gain of {before - after:.4f}")
