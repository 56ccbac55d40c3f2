"""Run a recipe with `policy.reproducible=true` on many layouts, and compare the logs and the exported bytes.

    python -m scripts.sweeps.layouts [--cases NAME...] [--layouts NAME...] [-- OVERRIDE...]

Each case has six micro-batches a step, dropout and clipping. It runs on one process, on each layout, and from
a checkpoint of three ranks on one process again. Overrides come last, as in `-- model=smollm2 max_steps=3`.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.ranks import Ranks
from tests.recipes.conftest import PAIRS, write_pairs
from tests.recipes.layouts import record, resuming, run_on

# The data's 45 rows fill three steps, and leave a fourth short.
COMMON = "model=tiny ++model.config.attention_dropout=0.1 batch_size=2 optimizer.lr=1e-3 eval_every=2"
CASES = {
    **{
        name: f"policy={name}"
        for name in ("fp32_master", "fp16_master", "bf16_sr", "bf16_master24", "bf16_8bit")
    },
    "bf16_lean": "policy=bf16_lean",
    "packed": "pack=true max_seq_len=48 batch_size=1 activations=selective",
    "tied": "+model.config.tie_word_embeddings=true policy.keep_fp32.outputs=[lm_head] activations=recompute",
    "experts": "model.config.model_type=mixtral +model.config.output_router_logits=true",
    "muon": "optimizer=muon",
    "lora": "lora.dropout=0.1",
}
LAYOUTS = {
    **{f"{b}x{size}": (size, f"backend={b}") for size in (2, 3) for b in ("ddp", "fsdp1", "fsdp2")},
    "fsdp2x6": (6, "backend=fsdp2"),
}


def check(case: str, layouts: list[str], overrides: str, groups: dict[int, Ranks], root: Path) -> bool:
    def run(name: str, size: int, arguments: str):
        arguments = f"{COMMON} dataset.path={root / 'data.jsonl'} {CASES[case]} {overrides} {arguments}"
        return run_on(groups[size].run, size, root / case, f"{case}-{name}", arguments)

    runs = {"single": run("single", 1, "")}
    runs |= {name: run(name, *LAYOUTS[name]) for name in layouts}
    on_three = [runs[name] for name in layouts if LAYOUTS[name][0] == 3]
    if on_three:
        runs["resumed"] = run("resumed", 1, resuming(on_three[-1]))
    if errors := {name: done.error for name, done in runs.items() if done.error}:
        print(f"{case}: FAILED: {errors}", flush=True)
        return False
    records = {name: record(done) for name, done in runs.items()}
    shutil.rmtree(root / case)
    expected = records["single"]
    differences = [
        f"{name}: {key}" for name, got in records.items() for key in got if got[key] != expected[key]
    ]
    verdict = f"FAILED in {', '.join(differences)}" if differences else f"the same on {', '.join(records)}"
    print(f"{case}: {verdict}")
    for step, loss, norm, weights in zip(
        *(expected[k] for k in ("step", "loss", "grad_norm", "fingerprint")), strict=True
    ):
        print(f"  step {step}: loss {loss}, norm {norm}, fingerprint {weights}", flush=True)
    return not differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    groups = {size: Ranks(size) for size in (1, 2, 3, 6)}
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(Path(folder, "data.jsonl"), PAIRS)
        passed = [
            check(case, args.layouts, " ".join(args.overrides), groups, Path(folder)) for case in args.cases
        ]
    for group in groups.values():
        group.close()
    print(f"{sum(passed)} of {len(passed)} cases passed.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
