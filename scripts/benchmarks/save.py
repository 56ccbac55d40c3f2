"""The time of `save_checkpoint` and `export`, at one size and at ten times that, beside a plain write.

    python -m scripts.benchmarks.save
    torchrun --standalone --nproc-per-node 2 -m scripts.benchmarks.save --backend ddp

A model grows by wider tensors or by more of them, so both are timed.
"""

import argparse
import functools
import os
import statistics
import tempfile
from pathlib import Path

import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.tools import connect
from scripts.benchmarks.common import interleave, ratio, say, timed


def stepped(layers: int, rows: int, backend: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A model of `layers` matrices, whose optimizer has made its moments."""
    model = pw.wrap_model(
        nn.Sequential(*(nn.Linear(256, rows, bias=False) for _ in range(layers))), "fp32", backend
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    return model, optimizer


def write_plainly(file: Path, content: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="one that all ranks see; the default is the system's temporary one")
    args = parser.parse_args()
    world = connect()
    sizes = {
        "base": (args.layers, args.rows),
        "ten times as wide": (args.layers, 10 * args.rows),
        "ten times the tensors": (10 * args.layers, args.rows),
    }

    with tempfile.TemporaryDirectory(dir=args.folder) as own:
        folder = Path(world.from_rank_0(own))
        actions, megabytes = {}, {}
        for size, (layers, rows) in sizes.items():
            model, optimizer = stepped(layers, rows, args.backend)
            total = 12 * layers * rows * 256  # an fp32 weight and two moments
            megabytes[size] = total / 1e6
            share = os.urandom(total // world.size)
            actions |= {
                f"save {size}": functools.partial(
                    pw.save_checkpoint, folder / "saved" / size, model, optimizer
                ),
                f"export {size}": functools.partial(pw.export, model, folder / "exported" / size),
                f"write {size}": functools.partial(write_plainly, folder / f"{size} {world.rank}", share),
            }
        timers = {name: functools.partial(timed, action) for name, action in actions.items()}
        seconds = interleave(timers, args.rounds, warm_up=1)

    say("| model | MB | save, ms | ratio to base | ratio to a plain write | export's ratio to base |")
    say("|---|---|---|---|---|---|")
    for size in sizes:
        save = seconds[f"save {size}"]
        say(
            f"| {size} | {megabytes[size]:.0f} | {1000 * statistics.median(save):.0f} "
            f"| {ratio(save, seconds['save base'])} | {ratio(save, seconds[f'write {size}'])} "
            f"| {ratio(seconds[f'export {size}'], seconds['export base'])} |"
        )


if __name__ == "__main__":
    main()
