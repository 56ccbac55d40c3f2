"""The host's time for a step beside hand-written torch, which is what a fast GPU would wait for.

python -m scripts.benchmarks.host [ratios] [growth]      (or under torchrun)

The model is a Llama too narrow for its arithmetic to count, and the clock is the CPU time of the thread that
runs the step. The hand-written step has bf16 compute, fp32 weights, torch's clip and fused AdamW.
"""

import argparse
import functools
import statistics
import time

import torch
from torch import Tensor, nn

from precisionwrap.ranks.startup import ensure_group
from scripts.benchmarks import common
from scripts.benchmarks.common import interleave, ratio, say
from scripts.benchmarks.step import DEVICE, WORLD, Step, by_hand, ours

CASES = {"ddp": ["fp32_master"], "fsdp2": ["fp32_master", "bf16_sr", "bf16_lean"]}
HIDDEN, TOKENS, VOCAB = 16, 4, 64
WARM_UP = 8  # in its first eight steps, bf16_lean makes one more pass over the moments


def narrow_llama(blocks: int) -> nn.Module:
    model = common.llama(HIDDEN, blocks)
    model.resize_token_embeddings(VOCAB)
    return model


def host_seconds(step: Step, tokens: Tensor) -> float:
    # On an accelerator, backward runs on a thread of its own unless it is told not to.
    with torch.autograd.set_multithreading_enabled(False):
        start = time.thread_time()
        step(tokens)
        return time.thread_time() - start


def measure(backend: str, policies: list[str], blocks: int, rounds: int) -> dict[str, list[float]]:
    tokens = torch.randint(VOCAB, (1, TOKENS), device=DEVICE)
    steps = {policy: ours(narrow_llama(blocks), backend, policy) for policy in policies}
    steps["by hand"] = by_hand(narrow_llama(blocks), backend)
    return interleave(
        {name: functools.partial(host_seconds, s, tokens) for name, s in steps.items()}, rounds, WARM_UP
    )


def compare(args: argparse.Namespace) -> None:
    say("| backend | step | host ms | ratio to hand-written (quartiles) |\n|---|---|---|---|")
    for backend in args.backends:
        seconds = measure(backend, CASES[backend], args.blocks, args.rounds)
        for name, values in seconds.items():
            milliseconds = statistics.median(values) * 1e3
            say(f"| {backend} | {name} | {milliseconds:.1f} | {ratio(values, seconds['by hand'])} |")


def growth(args: argparse.Namespace) -> None:
    say("| blocks | bf16_lean, host ms a block | ratio to hand-written (quartiles) |\n|---|---|---|")
    for blocks in (50, 500):
        seconds = measure("fsdp2", ["bf16_lean"], blocks, max(12, args.rounds * args.blocks // blocks))
        each = statistics.median(seconds["bf16_lean"]) * 1e3 / blocks
        say(f"| {blocks} | {each:.2f} | {ratio(seconds['bf16_lean'], seconds['by hand'])} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["ratios", "growth"])
    parser.add_argument("--backends", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    torch.set_num_threads(1)  # so that no other thread does a part of the work unseen
    ensure_group(WORLD)
    for part in args.parts:
        {"ratios": compare, "growth": growth}[part](args)
        say()


if __name__ == "__main__":
    main()
