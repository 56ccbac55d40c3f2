"""The recipes' chunked loss, forward and backward, at a real vocabulary and two sizes of batch.

    python -m scripts.benchmarks.chunked_loss [--vocabulary 128256] [--hidden 4096] [--tokens 4096]

On an accelerator the defaults are Llama 3.1 8B's. On a CPU the head is narrow, so that the run is short.
"""

import argparse
import functools
import statistics

import torch

from precisionwrap.tools import connect
from recipes.loss.cross_entropy import Squash, cross_entropy
from recipes.model.widening import slow_dtypes, widened_products
from scripts.benchmarks.common import interleave, ratio, timed


def forward_and_backward(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> None:
    loss = cross_entropy(hidden, weight, None, targets, Squash()).mean()
    torch.autograd.grad(loss, (hidden, weight))


def main() -> None:
    device = connect().device
    on_cpu = device.type == "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=8192 if on_cpu else 128256)
    parser.add_argument("--hidden", type=int, default=64 if on_cpu else 4096)
    parser.add_argument(
        "--tokens", type=int, default=4096, help="of the smaller batch; the larger has ten times"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    def random_rows(count: int) -> torch.Tensor:
        values = torch.randn(count, args.hidden, device=device) * args.hidden**-0.25
        return values.bfloat16().requires_grad_()

    weight, actions = random_rows(args.vocabulary), {}
    for tokens in (args.tokens, 10 * args.tokens):
        targets = torch.randint(args.vocabulary, (tokens,), device=device)
        action = functools.partial(forward_and_backward, random_rows(tokens), weight, targets)
        actions[f"{tokens:,}"] = functools.partial(timed, action)
    with widened_products(slow_dtypes(device)):
        seconds = interleave(actions, args.rounds, warm_up=1)

    print(f"A vocabulary of {args.vocabulary:,} and a hidden size of {args.hidden:,}, in bf16\n")
    print("| tokens | ms | against the smaller batch |\n|---|---|---|")
    smaller = next(iter(seconds.values()))
    for tokens, times in seconds.items():
        print(f"| {tokens} | {1000 * statistics.median(times):,.0f} | {ratio(times, smaller)} |")


if __name__ == "__main__":
    main()
