"""What check_gpu asks of the machine: `machine`, or `share WAY`."""

import importlib.metadata
import os
import platform
import sys
import time

import torch
import torch.distributed as dist

PACKAGES = ("triton", "torchao", "transformers", "peft", "accelerate", "lightning", "hydra-core", "pytest")


def machine() -> None:
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        print(f"- GPU: {torch.cuda.device_count()} x {card.name}, sm_{card.major}{card.minor}, ", end="")
        print(f"{card.total_memory / 2**30:.0f} GiB, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    else:
        print("- GPU: none")
    print(f"- {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    try:
        print("-", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES))
    except importlib.metadata.PackageNotFoundError as missing:
        sys.exit(
            f"{missing.name} is missing. See docs/measurements.md for what to install, and scripts/gpu/gather_wheels."
        )
    import transformers.models.llama.modeling_llama  # noqa: F401  (a cold disk is read here, and not on a benchmark's time)


def share(way: str) -> None:
    """Whether two ranks, started as the tests start them, get right results from each collective that we use."""
    from tests.ranks import Ranks

    ranks = Ranks(2, way)
    try:
        for name in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "objects"):
            print(name, end=", ")  # the last one named is the one that failed
            ranks.run(try_collective, name)
        print(f"and {ranks.run(time_all_reduce)[0] * 1e3:.1f} ms for a small all-reduce")
    finally:
        ranks.close()


def try_collective(name: str) -> None:
    from precisionwrap.internals import versions
    from precisionwrap.ranks.startup import connect

    world = connect()
    rank = world.rank
    for dtype in (torch.float32, torch.bfloat16, torch.uint8):
        mine = torch.tensor([[1, 2], [10, 20]], dtype=dtype, device=world.device)[rank]
        got = mine.clone()
        match name:
            case "all_reduce":
                dist.all_reduce(got, async_op=True).get_future().wait()
                expected = [11, 22]
            case "broadcast":
                world.broadcast(got)
                expected = [1, 2]
            case "all_gather":
                versions.all_gather(got := mine.new_zeros(4), mine)
                expected = [1, 2, 10, 20]
            case "reduce_scatter":
                dist.reduce_scatter_tensor(got := mine.new_zeros(1), mine)
                expected = [[11], [22]][rank]
            case "all_to_all":
                dist.all_to_all_single(got, mine, async_op=True).wait()
                expected = [[1, 10], [2, 20]][rank]
            case _:
                got, expected = torch.tensor(world.gather(rank)), [0, 1]
        assert got.tolist() == expected


def time_all_reduce(count: int = 50) -> float:
    from precisionwrap.ranks.startup import connect

    value, start = torch.zeros(1, device=connect().device), time.perf_counter()
    for _ in range(count):
        dist.all_reduce(value)
        value.item()
    return (time.perf_counter() - start) / count


if __name__ == "__main__":
    {"machine": machine, "share": share}[sys.argv[1]](*sys.argv[2:])
