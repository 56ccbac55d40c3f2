"""A step of a loop on accelerate under wrap_accelerator, beside the stock one with mixed_precision="bf16".

OMP_NUM_THREADS=1 python -m scripts.benchmarks.wrap_accelerator
"""

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
from accelerate import Accelerator

import precisionwrap as pw
from scripts.benchmarks.common import VOCAB, interleave, llama, ratio, say, timed

STOCK = 'accelerate, mixed_precision="bf16"'
CONTENDERS = {STOCK: None, "wrap_accelerator, bf16_autocast": "bf16_autocast"}


def build(policy: str | None, args: argparse.Namespace) -> Callable[[], None]:
    """One step of the same script, with or without the line."""
    accelerator = Accelerator(mixed_precision="bf16", cpu=not torch.accelerator.is_available())
    if policy is not None:
        pw.wrap_accelerator(accelerator, policy)
    model = llama(args.hidden, args.layers)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True))
    tokens = torch.randint(VOCAB, args.tokens, device=accelerator.device)

    def step() -> None:
        with accelerator.accumulate(model):
            accelerator.backward(model(tokens, labels=tokens).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs=2, default=[1, 128], help="batch and length")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    actions = {name: functools.partial(timed, build(policy, args)) for name, policy in CONTENDERS.items()}
    seconds = interleave(actions, args.rounds, warm_up=2)
    say("| step | ms | ratio to stock (quartiles) |\n|---|---|---|")
    for name, values in seconds.items():
        say(f"| {name} | {statistics.median(values) * 1e3:.0f} | {ratio(values, seconds[STOCK])} |")


if __name__ == "__main__":
    main()
