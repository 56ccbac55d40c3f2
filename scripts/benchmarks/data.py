"""What the data costs a recipe's start: for 20,000 and 200,000 examples, from the cache, and on two ranks.

    python -m scripts.benchmarks.data [train.jsonl]

The file holds JSON Lines of flat records, which are repeated up to each size. Without one, the demo's are used.
Each start has processes of its own. Times are CPU seconds, summed over ranks, so other load changes them little.
It needs Linux.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from recipes.data.files.demo import docstrings


class Start(NamedTuple):
    """Seconds from the processes' birth and on the data alone; MiB of the largest rank."""

    seconds: float
    data_seconds: float
    private_mib: float
    peak_mib: float


def write(path: Path, records: list[dict[str, str]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        elif path.suffix == ".json":
            json.dump(records, file)
        else:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    return path


def memory(field: str) -> float:
    """MiB, from Linux's own account of this process."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def start_rank(overrides: list[str], store: str, rank: int, ranks: int) -> Start:
    import hydra
    import torch
    import torch.distributed as dist
    from omegaconf import OmegaConf

    from precisionwrap.tools import CONF, Group
    from recipes.config import parse
    from recipes.data.prepare import prepare
    from recipes.launch.start import quiet_imports
    from recipes.model.loading import describe_model, position_limit
    from recipes.model.tokenizer import load_tokenizer

    quiet_imports()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = parse(OmegaConf.to_container(hydra.compose("full_finetune", overrides)))
    tokenizer, limit = load_tokenizer(config.model), position_limit(describe_model(config.model))
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    began = time.process_time()
    data = prepare(config, tokenizer, limit, Group.of(dist.group.WORLD, torch.device("cpu")))
    data.rows(0, config.global_batch)
    ended = time.process_time()
    dist.destroy_process_group()
    return Start(ended, ended - began, memory("RssAnon"), memory("VmHWM"))


def start(file: Path, cache: str, model: str, ranks: int = 1) -> Start:
    overrides = [f"dataset.path={file}", f"dataset.cache_dir={cache}", f"model.name={model}", "pack=true"]
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        futures = [
            pool.submit(start_rank, overrides, f"{folder}/store", rank, ranks) for rank in range(ranks)
        ]
        seconds, data_seconds, private, peak = zip(*(future.result() for future in futures), strict=True)
    return Start(sum(seconds), sum(data_seconds), max(private), max(peak))


def one_round(small: Path, large: Path, model: str) -> dict[str, tuple[float, float]]:
    """Each comparison's reference, and the figure that is set against it."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as other_cache:
        few, few_again = (start(small, cache, model) for _ in range(2))
        many, many_again = (start(large, cache, model) for _ in range(2))
        two_ranks = start(small, other_cache, model, ranks=2)
    return {
        "start-up, s: small, large": (few.seconds, many.seconds),
        "on the data, s: small, large": (few.data_seconds, many.data_seconds),
        "private memory, MiB: small, large": (few.private_mib, many.private_mib),
        "peak resident memory, MiB: small, large": (few.peak_mib, many.peak_mib),
        "on small data, s: first start, second": (few.data_seconds, few_again.data_seconds),
        "on large data, s: first start, second": (many.data_seconds, many_again.data_seconds),
        "on small data, s: one rank, two together": (few.data_seconds, two_ranks.data_seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--format", choices=("jsonl", "json", "csv"), default="jsonl")
    parser.add_argument("--sizes", type=int, nargs=2, default=(20_000, 200_000), metavar=("SMALL", "LARGE"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "TQDM_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    records = list(map(json.loads, args.data.read_bytes().splitlines())) if args.data else docstrings()

    with tempfile.TemporaryDirectory() as root:
        small, large = (
            write(Path(root, f"{size}.{args.format}"), list(itertools.islice(itertools.cycle(records), size)))
            for size in args.sizes
        )
        rounds = [one_round(small, large, args.model) for _ in range(args.rounds)]
    print("| what | medians | ratio | its range |\n|---|---|---|---|")
    for name in rounds[0]:
        pairs = [each[name] for each in rounds]
        medians = ", ".join(f"{statistics.median(side):.2f}" for side in zip(*pairs, strict=True))
        ratios = [figure / reference for reference, figure in pairs]
        print(
            f"| {name} | {medians} | {statistics.median(ratios):.3f} | {min(ratios):.3f} to {max(ratios):.3f} |"
        )


if __name__ == "__main__":
    main()
