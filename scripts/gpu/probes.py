"""What check_gpu asks of the machine: `machine`, `nccl`, `share WAY`, `job FOLDER SIZE` or `on-gloo MODULE ARGS`."""

import importlib.metadata
import json
import os
import platform
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

PACKAGES = (
    "triton",
    "torchao",
    "transformers",
    "peft",
    "accelerate",
    "lightning",
    "trl",
    "hydra-core",
    "pytest",
)


def machine() -> None:
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        print(f"- GPU: {torch.cuda.device_count()} x {card.name}, sm_{card.major}{card.minor}, ", end="")
        print(f"{card.total_memory / 2**30:.0f} GiB, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    else:
        print("- GPU: none")
    print(f"- {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    print("-", ", ".join(map(_with_version, PACKAGES)))
    import transformers.models.llama.modeling_llama  # noqa: F401  (a cold disk is read here, and not on a benchmark's time)


def _with_version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def nccl() -> None:
    """Whether NCCL starts at all. torch's DDP and FSDP need a process group even for one rank."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device="cuda"))
    torch.cuda.synchronize()
    dist.destroy_process_group()


def on_gloo(module: str, *arguments: str) -> None:
    """Run a benchmark as the one rank of a gloo group, where NCCL does not start."""
    dist.init_process_group("cpu:gloo,cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def job(folder: str, size: str) -> None:
    """A random model that reads bytes, and a file to train it on. `full` has the shape of Llama 3.2 1B."""
    import transformers

    from recipes.model.tokenizer import byte_tokenizer

    vocabulary, hidden, layers = {"full": (128_256, 2048, 16), "tiny": (272, 256, 1)}[size]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 256,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token  # Trainer's collator asks for one
    tokenizer.save_pretrained(folder)
    records = [{"question": f"What is {n} squared?", "answer": f"It is {n * n}."} for n in range(200)]
    Path(folder, "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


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
    probes = {"machine": machine, "nccl": nccl, "share": share, "job": job, "on-gloo": on_gloo}
    probes[sys.argv[1]](*sys.argv[2:])
