"""Tokens a second and peak memory of a random Llama under each preset, beside hand-written FSDP2.

python -m scripts.benchmarks.presets [ROW ...]

A row is a preset, a preset and a backend as in bf16_sr:single, or `torchao` for hand-written FSDP2 with float8.
The default sizes need a GPU of 80 GB. It also runs under torchrun.
"""

import argparse
import functools
import math
import statistics
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import precisionwrap as pw
from precisionwrap.policy.sources import preset_names
from precisionwrap.ranks.startup import connect, ensure_group
from scripts.benchmarks import common
from scripts.benchmarks.common import (
    VOCAB,
    PeakMemory,
    interleave,
    llama,
    ratio,
    say,
    shard_with_fsdp2,
    timed,
)

WORLD = connect()
DEVICE = WORLD.device
BY_HAND = "by hand"
UNTIMED_STEPS = 3

Step = Callable[[], Tensor]  # it returns the loss


class Run(NamedTuple):
    step: Step
    peak: int  # bytes
    loss: float
    waits: int | None


def build(args: argparse.Namespace) -> Any:
    with DEVICE:
        return llama(args.hidden, args.layers)


def compiled(model: Any, args: argparse.Namespace) -> Any:
    for layer in model.model.layers if args.compile else ():
        layer.compile()
    return model


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def by_hand(args: argparse.Namespace, tokens: Tensor, float8: bool = False) -> Step:
    model = build(args)
    if float8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model.model, config=Float8LinearConfig(emulate=args.emulate))
    shard_with_fsdp2(compiled(model, args), init_device_mesh(DEVICE.type, (WORLD.size,)))
    optimizer = adamw(model)

    def step() -> Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ours(args: argparse.Namespace, tokens: Tensor, row: str) -> Step:
    preset, _, backend = row.partition(":")
    policy = pw.load_policy(preset)
    if policy.float8:
        policy = pw.load_policy(policy, float8={"emulate": args.emulate})
    if policy.loss_scale:  # a dynamic one would start by skipping steps, which take less time
        policy = pw.load_policy(policy, loss_scale=1024)
    model = pw.wrap_model(compiled(build(args), args), policy, backend or "fsdp2")
    return common.wrapped_step(model, adamw(model), tokens)


def start(row: str, args: argparse.Namespace, tokens: Tensor) -> Run:
    """Build the row's model, and take the steps that are not timed."""
    memory = PeakMemory()
    step = by_hand(args, tokens, row == "torchao") if row in (BY_HAND, "torchao") else ours(args, tokens, row)
    step()
    memory.restart()  # building, compiling and tuning are left out
    loss = [step() for _ in range(UNTIMED_STEPS - 1)][-1].item()
    if not math.isfinite(loss):
        raise RuntimeError(f"the loss is {loss}")
    return Run(step, memory.peak(), loss, count_waits(step))


def count_waits(step: Step) -> int | None:
    """How often a step makes the host wait for the GPU."""
    if DEVICE.type != "cuda":
        return None
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def compare(row: str, run: Run, peer: Run, args: argparse.Namespace) -> None:
    actions = {BY_HAND: functools.partial(timed, peer.step), row: functools.partial(timed, run.step)}
    seconds = interleave(actions, args.rounds, warm_up=1)
    speed = math.prod(args.tokens) * WORLD.size / statistics.median(seconds[row])
    say(
        f"| {row} | {speed:,.0f} | {ratio(seconds[BY_HAND], seconds[row])} | {run.peak / 2**30:.2f} "
        f"| {run.loss:.4f} | {'' if run.waits is None else run.waits} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[*preset_names(), "bf16_sr:single", "bf16_lean:single"])
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--tokens", type=int, nargs=2, default=[4, 2048], help="batch and length, per rank")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="each block, on both sides")
    parser.add_argument("--emulate", action="store_true", help="float8, on a device that lacks it")
    args = parser.parse_args()
    warnings.filterwarnings(
        "error", "The update kernel cannot be built"
    )  # it must not be timed as the kernel
    ensure_group(WORLD)
    torch.manual_seed(WORLD.rank)
    tokens = torch.randint(VOCAB, args.tokens).to(DEVICE)

    with torch.device("meta"):
        count = sum(param.numel() for param in llama(args.hidden, args.layers).parameters())
    batch, length = args.tokens
    say(f"{count / 1e6:.1f}M parameters, {batch} x {length} tokens a rank, {WORLD.size} x {DEVICE.type}\n")
    say(
        f"| step | tokens a second | to hand-written | peak GiB | loss at step {UNTIMED_STEPS} | host waits |"
    )
    say("|---" * 6 + "|")
    peer, failed = start(BY_HAND, args, tokens), False
    compare(BY_HAND, peer, peer, args)
    for row in args.rows:
        try:
            compare(row, start(row, args, tokens), peer, args)
        except Exception as error:  # the other rows may still run
            traceback.print_exc()
            say(f"| {row} | {type(error).__name__}: {' '.join(str(error).split())[:120]} | | | | |")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
