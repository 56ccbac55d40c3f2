"""The whole `step()`, clipping included, beside torch's fused AdamW and torchao's; and its memory.

python -m scripts.benchmarks.update [time] [tiny] [compile] [memory]
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.errors import PrecisionWarning
from precisionwrap.ranks.startup import connect
from precisionwrap.runtime.runtime import runtime_of
from scripts.benchmarks.common import VOCAB, PeakMemory, interleave, llama, ratio, timed

DEVICE = connect().device
RULES = {"bf16_sr": 8, "bf16_master24": 9, "bf16_8bit": 6}
FUSED = "torch: clip, fused fp32 AdamW"


def timed_step(model: nn.Module, step: Callable[[], Any]) -> Callable[[], float]:
    """Gradients are refilled outside the clock, large enough that every step clips."""

    def run() -> float:
        for param in model.parameters():
            param.grad = torch.empty_like(param) if param.grad is None else param.grad
            param.grad.copy_(param.detach())
        return timed(step)

    return run


def ours(model: nn.Module, policy: str) -> Callable[[], float]:
    model = pw.wrap_model(model, policy)
    return timed_step(
        model, pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), 1e-5, fused=True), model).step
    )


def peer(model: nn.Module, cls: Any, **options: Any) -> Callable[[], float]:
    params = list(model.to(DEVICE).parameters())
    optimizer = cls(params, 1e-5, **options)
    return timed_step(model, lambda: (nn.utils.clip_grad_norm_(params, 1.0), optimizer.step()))


def compare_time(args: argparse.Namespace) -> None:
    def build() -> nn.Module:
        with DEVICE:
            return llama(args.hidden, args.layers)

    count = sum(param.numel() for param in build().parameters())
    steps = {
        FUSED: (16, peer(build(), torch.optim.AdamW, fused=True)),
        "fp32_master": (16, ours(build(), "fp32_master")),
        **{policy: (size, ours(build(), policy)) for policy, size in RULES.items()},
    }
    if not args.no_torchao:
        from torchao.optim import AdamW8bit, _AdamW

        steps["torchao stochastic"] = (8, peer(build().bfloat16(), _AdamW, bf16_stochastic_round=True))
        steps["torchao 8-bit"] = (6, peer(build().bfloat16(), AdamW8bit, bf16_stochastic_round=True))
    source, target = torch.ones(2, 16 * count, dtype=torch.uint8, device=DEVICE)
    actions = {name: action for name, (_, action) in steps.items()}
    for size in {size for size, _ in steps.values()}:
        copy = functools.partial(target[: size * count].copy_, source[: size * count])
        actions[f"copy {size}"] = functools.partial(timed, copy)
    seconds = interleave(actions, args.rounds, warm_up=2)

    print(f"{count / 1e6:.0f}M parameters on {DEVICE}, {torch.get_num_threads()} threads\n")
    print(
        "| step | ns a parameter | to torch's | to a copy of its bytes | torchao's to this |\n"
        + "|---" * 5
        + "|"
    )
    rivals = {"bf16_sr": "torchao stochastic", "bf16_8bit": "torchao 8-bit"}
    for name, (size, _) in steps.items():
        values = seconds[name]
        print(
            f"| {name} | {statistics.median(values) / count * 1e9:.2f} | {ratio(values, seconds[FUSED])} "
            f"| {ratio(values, seconds[f'copy {size}'])} "
            f"| {ratio(seconds[rivals[name]], values) if rivals.get(name) in steps else ''} |"
        )


def compare_tiny(args: argparse.Namespace) -> None:
    """Tensors so small that only the host's work for each counts, which is what a GPU waits for."""

    def build() -> nn.Module:
        return nn.Sequential(*(nn.Linear(8, 8) for _ in range(150)))

    actions = {FUSED: peer(build(), torch.optim.AdamW, fused=True)}
    actions |= {policy: ours(build(), policy) for policy in ("fp32_master", *RULES)}
    seconds = interleave(actions, 10 * args.rounds)
    print("| step, 300 tiny tensors | ms | to torch's |\n" + "|---" * 3 + "|")
    for name, values in seconds.items():
        print(f"| {name} | {statistics.median(values) * 1e3:.1f} | {ratio(values, seconds[FUSED])} |")


def cold_compile(args: argparse.Namespace) -> None:
    for policy in RULES:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("XDG_CACHE_HOME", "TRITON_CACHE_DIR"), empty)
            subprocess.run(
                [sys.executable, "-m", "scripts.benchmarks.update", "--first-step", policy],
                env=os.environ | caches,
                check=True,
            )


def measure_memory(args: argparse.Namespace) -> None:
    print("| policy | held | peak | peak, 4 micro-batches |\n" + "|---" * 4 + "|")
    tokens = torch.randint(VOCAB, (1, 16), device=DEVICE)  # so few that activations hardly count
    for policy in ("fp32_master", *RULES):
        ours(llama(args.hidden, 1), policy)()  # compiles
        memory = PeakMemory()
        model = pw.wrap_model(llama(args.hidden, args.layers), policy)
        optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), fused=True), model)
        peaks = []
        for micro_batches in (1, 1, 4):
            optimizer.zero_grad()
            memory.restart()
            for _ in range(micro_batches):
                optimizer.backward(model(input_ids=tokens, labels=tokens).loss)
            optimizer.step()
            peaks.append(memory.peak())
        shards = runtime_of(model).shards()
        held = [t for s in shards for t in (s.local, s.grad, s.hidden, *optimizer.state[s.param].values())]
        total = sum(t.untyped_storage().nbytes() for t in held if isinstance(t, torch.Tensor))
        count = sum(len(shard.local) for shard in shards)
        print(f"| {policy} | {total / count:.2f} | {peaks[1] / count:.1f} | {peaks[2] / count:.1f} |")
        del model, optimizer, shards, held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["time", "tiny", "compile", "memory"])
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--no-torchao", action="store_true", help="its steps take minutes to compile on a CPU"
    )
    parser.add_argument("--first-step", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("error", PrecisionWarning)  # an eager fallback must not be timed as the kernel
    if args.first_step:
        print(f"{args.first_step}: first step, empty caches: {ours(llama(512, 1), args.first_step)():.1f} s")
        return
    for part in args.parts:
        {"time": compare_time, "tiny": compare_tiny, "compile": cold_compile, "memory": measure_memory}[part](
            args
        )
        print()


if __name__ == "__main__":
    main()
