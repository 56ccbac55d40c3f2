"""Time and memory to read, tokenise and pack a file, and the same file ten times over.

    python -m scripts.benchmarks.data gsm8k/train.jsonl

The file holds JSON Lines of flat records. Each measurement has a process of its own.
"""

import argparse
import csv
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def write(path: Path, records: list[dict[str, str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records)
        elif path.suffix == ".json":
            json.dump(records, file)
        else:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)


def resident(field: str) -> float:
    """MiB, from Linux's own account of this process."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def measure(path: Path, model: str) -> tuple[float, float]:
    import hydra
    from omegaconf import OmegaConf

    from precisionwrap.policy.sources import CONF
    from recipes.config import parse
    from recipes.data.corpus import prepare
    from recipes.launch.start import quiet_imports
    from recipes.model.tokenizer import load_tokenizer

    quiet_imports()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        composed = hydra.compose(
            "full_finetune", [f"dataset.path={path}", f"model.name={model}", "pack=true"]
        )
    config = parse(OmegaConf.to_container(composed))
    tokenizer = load_tokenizer(config.model)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, began = resident("VmRSS"), time.process_time()
    prepare(config, tokenizer)
    return time.process_time() - began, resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    args = parser.parse_args()
    records = [json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines()]
    print("| format | file, MiB | CPU seconds | growth | added peak, MiB | growth |\n" + "|---" * 6 + "|")
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for suffix in ("jsonl", "json", "csv"):
            results = []
            for times in (1, 10):
                write(path := Path(root) / f"{times}.{suffix}", records * times)
                results.append(
                    (path.stat().st_size / 2**20, *pool.submit(measure, path, args.model).result())
                )
            size, seconds, peak = zip(*results, strict=True)
            cells = [f"{a:.1f}, {b:.1f} | {b / a:.1f}x" for a, b in (seconds, peak)]
            print(f"| {suffix} | {size[0]:.1f}, {size[1]:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
