"""A whole training step beside hand-written torch, accelerate and Fabric; and its memory at two sizes.

torchrun --standalone --nproc-per-node 2 -m scripts.benchmarks.step [time] [memory]
"""

import argparse
import functools
import importlib.util
import shutil
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import precisionwrap as pw
from precisionwrap.ranks.startup import connect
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

Step = Callable[[Tensor], None]
WORLD = connect()
DEVICE = WORLD.device


def loop(
    model: nn.Module, optimizer: Any, backward: Callable[[Tensor], Any], clip: Callable[[], Any]
) -> Step:
    def step(tokens: Tensor) -> None:
        backward(model(input_ids=tokens, labels=tokens).loss)
        clip()
        optimizer.step()
        optimizer.zero_grad()

    return step


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def ours(model: nn.Module, backend: str, policy: str = "fp32_master", weights: str | None = None) -> Step:
    model = pw.wrap_model(model, policy, backend, weights=weights)
    optimizer = pw.wrap_optimizer(adamw(model), model)
    return loop(model, optimizer, optimizer.backward, lambda: None)


def by_hand(model: Any, backend: str) -> Step:
    clip = None
    if backend == "ddp":
        model.forward = torch.autocast(DEVICE.type, torch.bfloat16)(model.forward)
        model = nn.parallel.DistributedDataParallel(model.to(DEVICE), gradient_as_bucket_view=True)
    elif backend == "fsdp1":
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])]),
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16, torch.float32),
            device_id=DEVICE,
            use_orig_params=True,
        )
        clip = model.clip_grad_norm_
    else:
        model = shard_with_fsdp2(model, init_device_mesh(DEVICE.type, (WORLD.size,)))
    clip = clip or functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()))
    return loop(model, adamw(model), Tensor.backward, lambda: clip(1.0))


def with_accelerate(model: nn.Module) -> Step:
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu")
    model, optimizer = accelerator.prepare(model, adamw(model))
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    return loop(
        model, optimizer, accelerator.backward, lambda: accelerator.clip_grad_norm_(model.parameters(), 1.0)
    )


def with_fabric(model: nn.Module, backend: str) -> Step:
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import ModelParallelStrategy

    options: dict[str, Any] = {"strategy": "ddp", "precision": "bf16-mixed"}
    if backend == "fsdp2":
        strategy = ModelParallelStrategy(
            lambda m, mesh: shard_with_fsdp2(m, mesh["data_parallel"]), WORLD.size, 1
        )
        options = {"strategy": strategy}
    fabric = Fabric(accelerator=DEVICE.type, devices=WORLD.size, **options)
    fabric.launch()
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(adamw(model))
    return loop(model, optimizer, fabric.backward, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0))


def contenders(backend: str) -> dict[str, Callable[[nn.Module], Step]]:
    """On a CPU accelerate turns its FSDP modes into DDP, and Fabric refuses FSDP1, so those are left out."""
    found = {"by hand": functools.partial(by_hand, backend=backend)}
    for policy in ("fp32_master", "bf16_autocast") if backend == "ddp" else ("fp32_master",):
        found[f"precisionwrap {policy}"] = functools.partial(ours, backend=backend, policy=policy)
    if backend == "ddp" and importlib.util.find_spec("accelerate"):
        found["accelerate"] = functools.partial(with_accelerate)
    if backend != "fsdp1" and importlib.util.find_spec("lightning_fabric"):
        found["Fabric"] = functools.partial(with_fabric, backend=backend)
    return dict(found)


def compare_time(args: argparse.Namespace, tokens: Tensor) -> None:
    say("| backend | step | ms | ratio to hand-written (quartiles) |\n|---|---|---|---|")
    for backend in args.backends:
        steps = {name: build(llama(args.hidden, args.layers)) for name, build in contenders(backend).items()}
        actions = {
            name: functools.partial(timed, functools.partial(step, tokens)) for name, step in steps.items()
        }
        seconds = interleave(actions, args.rounds)
        for name, values in seconds.items():
            say(
                f"| {backend} | {name} | {statistics.median(values) * 1e3:.0f} | {ratio(values, seconds['by hand'])} |"
            )


def compare_memory(args: argparse.Namespace, tokens: Tensor) -> None:
    from accelerate import init_empty_weights

    say(
        "| backend | parameters | load, s | load, MiB | shard + unit, MiB | step, s | step, MiB | by hand, MiB |"
    )
    say("|---" * 8 + "|")
    for backend in args.backends:  # pays for imports and lazy set-up
        for build in (ours, by_hand):
            build(llama(args.hidden, 1), backend)(tokens)
    # The embedding and the head together are about 1.3 layers, so these differ tenfold.
    for layers in (3, 42):
        folder = WORLD.gather(tempfile.mkdtemp() if WORLD.rank == 0 else "")[0]
        model = llama(args.hidden, layers)
        count, block = (sum(p.numel() for p in part.parameters()) for part in (model, model.model.layers[0]))
        if WORLD.rank == 0:
            model.save_pretrained(folder)
        del model
        for backend in args.backends:
            with init_empty_weights():
                empty = llama(args.hidden, layers)
            memory, steps = PeakMemory(), []
            load = timed(lambda: steps.append(ours(empty, backend, weights=folder)))  # noqa: B023
            loaded = memory.peak()
            seconds = [timed(functools.partial(steps[0], tokens)) for _ in range(3)][-1]
            peak = memory.peak()
            steps.clear()
            empty = None

            memory = PeakMemory()
            steps.append(by_hand(llama(args.hidden, layers), backend))
            memory.restart()  # it builds the whole model on every rank first, which is not held against it
            for _ in range(3):
                steps[0](tokens)
            peaks = [max(WORLD.gather(value)) / 2**20 for value in (loaded, peak, memory.peak())]
            steps.clear()
            ways = 1 if backend == "ddp" else WORLD.size
            bound = 4 * (count / ways + max(block, count - layers * block)) / 2**20
            say(
                f"| {backend} | {count / 1e6:.1f}M | {load:.2f} | {peaks[0]:.0f} | {bound:.0f} "
                f"| {seconds:.2f} | {peaks[1]:.0f} | {peaks[2]:.0f} |"
            )
        if WORLD.rank == 0:
            shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    parser.add_argument("--backends", nargs="+", default=["ddp", "fsdp1", "fsdp2"])
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs=2, default=[2, 128], help="batch and length, per rank")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    torch.manual_seed(WORLD.rank)
    tokens = torch.randint(VOCAB, args.tokens).to(DEVICE)
    for part in args.parts:
        {"time": compare_time, "memory": compare_memory}[part](args, tokens)
        say()


if __name__ == "__main__":
    main()
