"""How much of fp32's held-out gain each policy keeps.

    python -m scripts.benchmarks.convergence finetune GSM8K_DIR --out runs.jsonl --seeds 0 1 2
    python -m scripts.benchmarks.convergence scratch GSM8K_DIR --out runs.jsonl --steps 2000 --lr 2e-3
    python -m scripts.benchmarks.convergence scratch GSM8K_DIR --out runs.jsonl --steps 500 --lr 2e-3 --spikes
    python -m scripts.benchmarks.convergence scratch GSM8K_DIR --out runs.jsonl --steps 500 --lr 2e-3 --muon
    python -m scripts.benchmarks.convergence finetune GSM8K_DIR --out runs.jsonl --load-as float32 --export --widen
    python -m scripts.benchmarks.convergence_report runs.jsonl

GSM8K_DIR holds train.jsonl and test.jsonl. Each finished run appends one line to the output.
"""

import argparse
import contextlib
import json
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import precisionwrap as pw
from precisionwrap.errors import PrecisionWarning
from precisionwrap.ranks.startup import connect

Batch = tuple[Tensor, int]  # token ids, and how many of the last ones are targets

VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp32_master, no dither": ("fp32_master", {"dither": False}),
    "torchao stochastic": ("bf16_pure", {}),
    "fp32, no clipping": ("fp32", {"clip": {"max_norm": None}}),
    "fp8": ("fp8", {"float8": {"emulate": True}}),
}
SHARED = ["fp32", "fp32_master", "bf16_master24", "bf16_sr", "bf16_8bit", "bf16_lean", "bf16_pure"]
DEFAULTS = {
    "finetune": [*SHARED, "fp32_master, no dither", "torchao stochastic"],
    "scratch": [*SHARED, "bf16_autocast", "fp16_master", "fp8"],
    "spikes": ["fp32", "bf16_8bit", "bf16_lean", "fp32, no clipping"],
    "muon": ["fp32", "fp32_master", "bf16_sr", "bf16_pure"],
}
SPIKE, SPIKE_EVERY = 1000, 50  # what a planted spike multiplies a step's loss by, and how often
MAX_TOKENS, HELD_OUT = 128, 32


class WidenedProducts(TorchDispatchMode):
    """Takes 16-bit matrix products in fp32, and rounds each sum once. That is the same arithmetic but for the
    order of the sums, and ten times as fast on a processor that has to emulate them."""

    PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in self.PRODUCTS or args[0].dtype not in (torch.bfloat16, torch.float16):
            return func(*args, **(kwargs or {}))
        return func(*(operand.float() for operand in args), **(kwargs or {})).to(args[0].dtype)


def read_pairs(path: Path) -> list[tuple[str, str]]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [(f"Question: {row['question']}\nAnswer:", f" {row['answer']}") for row in rows]


def answers(pairs: list[tuple[str, str]], tokenizer: Any) -> list[Batch]:
    """Batches of one problem, with loss on the answer. Long problems are left out, to spare a CPU."""
    encoded = ((tokenizer.encode(question), tokenizer.encode(answer)) for question, answer in pairs)
    return [(torch.tensor([q + a]), len(a)) for q, a in encoded if len(q + a) <= MAX_TOKENS]


def byte_windows(pairs: list[tuple[str, str]]) -> list[Batch]:
    text = torch.tensor(list("\n\n".join(map("".join, pairs)).encode()))
    size = 8 * MAX_TOKENS
    windows = text[: len(text) // size * size].view(8, -1, MAX_TOKENS)
    return [(batch, MAX_TOKENS - 1) for batch in windows.unbind(1)]


def loss_sum(model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
    ids, count = batch[0].to(connect().device), batch[1]
    logits = model(input_ids=ids[:, :-1], logits_to_keep=count, use_cache=False).logits
    targets = ids[:, -count:].flatten()
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum"), len(targets)


@torch.no_grad()
def held_out_loss(model: nn.Module, batches: list[Batch]) -> float:
    losses, counts = zip(*(loss_sum(model, batch) for batch in batches), strict=True)
    return float(sum(losses)) / sum(counts)


def loss_of_export(model: nn.Module, batches: list[Batch]) -> float:
    """Of the bf16 files, computed in fp32, so that only the weights' rounding shows."""
    with tempfile.TemporaryDirectory() as folder:
        pw.export(model, folder, torch.bfloat16)
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return held_out_loss(exported.to(connect().device), batches)


def shuffled(batches: list[Batch], seed: int) -> Iterator[Batch]:
    order = random.Random(seed)
    while True:
        yield from order.sample(batches, len(batches))


def optimizers_for(model: Any, variant: str, args: argparse.Namespace) -> list[torch.optim.Optimizer]:
    options = {"lr": args.lr, "weight_decay": 0.0}
    if variant == "torchao stochastic":
        from torchao.optim import _AdamW

        return [_AdamW(model.parameters(), bf16_stochastic_round=True, **options)]
    if not args.muon:
        return [torch.optim.AdamW(model.parameters(), fused=True, **options)]
    outer = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    not_hidden = {module.weight for module in (*outer, model.get_output_embeddings())}
    hidden = dict.fromkeys(p for p in model.parameters() if p.ndim == 2 and p not in not_hidden)
    return [
        torch.optim.Muon(list(hidden), adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([p for p in model.parameters() if p not in hidden], fused=True, **options),
    ]


def train(
    build: Callable[[], nn.Module], data: list[list[Batch]], variant: str, seed: int, args: argparse.Namespace
) -> dict[str, Any]:
    torch.manual_seed(seed)
    preset, overrides = VARIANTS.get(variant, (variant, {}))
    model = pw.wrap_model(build().eval(), pw.load_policy(preset, seed=seed, **overrides))  # eval: no dropout
    optimizer = pw.wrap_optimizer(optimizers_for(model, variant, args), model)
    schedule = None
    if args.task == "scratch":
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, args.steps // 20, args.steps)

    marks = {args.steps * i // args.evaluations for i in range(1, args.evaluations + 1)}
    curve = {0: held_out_loss(model, data[1])}
    for step, batch in zip(range(1, args.steps + 1), shuffled(data[0], seed), strict=False):
        loss, count = loss_sum(model, batch)
        is_spike = args.spikes and step % SPIKE_EVERY == SPIKE_EVERY // 2
        optimizer.backward(loss / count * (SPIKE if is_spike else 1))
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        if step in marks:
            curve[step] = held_out_loss(model, data[1])
    traits = {"with Muon": args.muon, "with spikes": args.spikes, "loaded as fp32": args.load_as == "float32"}
    return {
        "model": ", ".join([args.model, *(trait for trait, holds in traits.items() if holds)]),
        "lr": args.lr,
        "steps": args.steps,
        "variant": variant,
        "seed": seed,
        "curve": curve,
        **({"exported": loss_of_export(model, data[1])} if args.export else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["finetune", "scratch"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lr", type=float, default=6e-7)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--evaluations", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--variants", nargs="+")
    parser.add_argument("--muon", action="store_true", help="for the hidden matrices; AdamW takes the rest")
    parser.add_argument(
        "--spikes", action="store_true", help=f"multiply one loss in {SPIKE_EVERY} by {SPIKE}"
    )
    parser.add_argument(
        "--load-as", choices=["bfloat16", "float32"], default="bfloat16", help="the bf16 values"
    )
    parser.add_argument("--export", action="store_true", help="also score a bf16 export of the result")
    parser.add_argument("--widen", action="store_true", help="for a processor without fast 16-bit products")
    args = parser.parse_args()
    variants = args.variants or DEFAULTS["muon" if args.muon else "spikes" if args.spikes else args.task]
    warnings.simplefilter("ignore", PrecisionWarning)  # bf16_pure is here to lose

    splits = [read_pairs(args.data / name) for name in ("train.jsonl", "test.jsonl")]
    if args.task == "scratch":
        args.model, data = "small Llama, from scratch", [byte_windows(pairs) for pairs in splits]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        data = [answers(pairs, tokenizer) for pairs in splits]
    data[1] = data[1][:HELD_OUT]

    def build() -> nn.Module:
        if args.task == "finetune":
            model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
            return model.to(getattr(torch, args.load_as))
        sizes = {
            "hidden_size": 96,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        }
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))

    for seed in args.seeds:
        for variant in variants:
            with WidenedProducts() if args.widen else contextlib.nullcontext():
                line = json.dumps(train(build, data, variant, seed, args))
            print(line)
            with args.out.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
