"""What `update_in_backward` and `reproducible` cost and save, beside the same policy without them.

python -m scripts.benchmarks.options lean lean-memory --backends single
torchrun --standalone --nproc-per-node 2 -m scripts.benchmarks.options lean lean-memory reproducible reproducible-memory
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

import precisionwrap as pw
from precisionwrap.ranks.startup import connect
from precisionwrap.runtime.runtime import runtime_of
from scripts.benchmarks.common import VOCAB, PeakMemory, interleave, llama, ratio, say, timed

WORLD = connect()
REPRODUCIBLE = ("fp32_master", "bf16_sr")


class Run:
    def __init__(
        self, args: argparse.Namespace, layers: int, backend: str, policy: str, **options: Any
    ) -> None:
        self.model: nn.Module = pw.wrap_model(
            llama(args.hidden, layers), pw.load_policy(policy, **options), backend
        )
        adamw = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.optimizer = pw.wrap_optimizer(adamw, self.model)
        torch.manual_seed(WORLD.rank)
        self._tokens = torch.randint(VOCAB, (1, args.tokens)).to(WORLD.device)

    def step(self, before_update: Callable[[], None] = lambda: None) -> None:
        loss = self.model(input_ids=self._tokens, labels=self._tokens).loss
        self.optimizer.backward(loss / WORLD.size, average=False)
        before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()


def compare(label: str, ours: Run, usual: Run, rounds: int) -> None:
    actions = {"ours": functools.partial(timed, ours.step), "usual": functools.partial(timed, usual.step)}
    seconds = interleave(actions, rounds, warm_up=2)
    say(f"| {label} | {statistics.median(seconds['usual']) * 1e3:.0f} | {ratio(*seconds.values())} |")


def time_lean(args: argparse.Namespace) -> None:
    say("| backend | bf16_8bit, ms | bf16_lean, as a ratio (quartiles) |\n|---|---|---|")
    for backend in args.backends:
        runs = (Run(args, args.layers, backend, policy) for policy in ("bf16_lean", "bf16_8bit"))
        compare(backend, *runs, args.rounds)


def time_reproducible(args: argparse.Namespace) -> None:
    say("| backend | policy | ordinary, ms | reproducible, as a ratio (quartiles) |\n|---|---|---|---|")
    for backend in args.backends:
        for policy in REPRODUCIBLE:
            runs = (Run(args, args.layers, backend, policy, reproducible=on) for on in (True, False))
            compare(f"{backend} | {policy}", *runs, args.rounds)


class TrainingState:
    """The most bytes of weights, gradients and optimizer state that were alive at any `look`.

    A gradient counts until its memory is freed, whoever holds it, and with all of the buffer that it lies in.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._sizes, self.peak = run, {}, 0

    def look(self, *_: object) -> None:
        for shard in runtime_of(self._run.model).shards():
            state = [
                v for v in self._run.optimizer.state.get(shard.param, {}).values() if isinstance(v, Tensor)
            ]
            for tensor in (shard.param, shard.param.grad, *state):
                if tensor is not None:
                    storage = shard.unwrap(tensor).untyped_storage()
                    self._sizes[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(size for ref, size in self._sizes.items() if not ref.expired()))


def peak_of_process(args: argparse.Namespace, *how: str, **options: Any) -> tuple[Run, float]:
    """The higher rank's peak over a step, in bytes for each of the model's parameters."""
    Run(args, 1, *how, **options).step()  # pays for imports and kernels
    memory = PeakMemory()
    run = Run(args, args.deep, *how, **options)
    run.step()
    memory.restart()
    run.step()
    count = sum(shard.plan.numel for shard in runtime_of(run.model).shards())
    return run, max(WORLD.gather(memory.peak())) / count


def memory_of_lean(args: argparse.Namespace) -> None:
    say("| backend | policy | training state | 4.1 and two units | whole process |\n" + "|---" * 5 + "|")
    for backend in args.backends:
        for policy in ("bf16_8bit", "bf16_lean"):
            run, process = peak_of_process(args, backend, policy)
            runtime, state = runtime_of(run.model), TrainingState(run)
            runtime.gradients.early.observer = (
                state.look
            )  # just before gradients are freed, when most are held
            run.step(state.look)
            sizes = sorted(sum(tensor.numel for tensor in unit.params) for unit in runtime.plan.units)
            bound, copies = 4.1 + 2 * sum(sizes[-2:]) / sum(sizes), runtime.backend.ranks.sharers.size
            held = max(WORLD.gather(state.peak)) * copies / sum(sizes)
            say(f"| {backend} | {policy} | {held:.2f} | {bound:.2f} | {process * copies:.1f} |")
            del run, runtime, state


def memory_of_reproducible(args: argparse.Namespace) -> None:
    say("| backend | policy | ordinary, bytes a parameter on a rank | reproducible |\n" + "|---" * 4 + "|")
    for backend in args.backends:
        for policy in REPRODUCIBLE:
            peaks = [peak_of_process(args, backend, policy, reproducible=on)[1] for on in (False, True)]
            say(f"| {backend} | {policy} | {peaks[0]:.1f} | {peaks[1]:.1f} |")


PARTS = {
    "lean": time_lean,
    "lean-memory": memory_of_lean,
    "reproducible": time_reproducible,
    "reproducible-memory": memory_of_reproducible,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--backends", nargs="+", default=["ddp", "fsdp1", "fsdp2"])
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4, help="of the model that is timed")
    parser.add_argument(
        "--deep", type=int, default=12, help="the layers of the model whose memory is measured"
    )
    parser.add_argument("--tokens", type=int, default=32, help="for each rank")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](args)
        say()


if __name__ == "__main__":
    main()
