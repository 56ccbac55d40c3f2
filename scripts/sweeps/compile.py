"""Run the recipes through Inductor under every `activations` setting, and compare each run with an eager one.

    python -m scripts.sweeps.compile [PATTERN...]

A pattern picks cases by name, as in "fsdp2*". A case passes if Inductor built its graphs, its gradient norms
follow the eager run's, and it does not warn of a graph break. The last column is what a
forward saved for backward, weights included, as a share of the eager run's, which keeps everything.
"""

import contextlib
import fnmatch
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.utils import counters

from tests.ranks import Ranks
from tests.recipes.conftest import PAIRS, write_pairs
from tests.recipes.runs import run

COMMON = "model=tiny max_steps=3 batch_size=2 optimizer.lr=1e-3 sample_tokens=2 policy=fp32"
ACTIVATIONS = ("keep", "selective", "recompute", "offload")
FP8 = "policy=fp8 policy.float8.emulate=true"
CASES = {  # ranks, and arguments
    **{
        f"{backend}-{activations}": (ranks, f"backend={backend} activations={activations}")
        for backend, ranks in (("single", 1), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2))
        for activations in ACTIVATIONS
    },
    "bf16-selective": (2, "policy=fp32_master activations=selective policy.keep_fp32.outputs=[lm_head]"),
    "lean-recompute": (2, "policy=bf16_lean activations=recompute"),
    "fp8-single": (1, f"{FP8} activations=selective compile=auto"),
    "fp8-sharded": (2, f"{FP8} activations=recompute compile=auto"),
    "fp8-rowwise": (2, f"{FP8} policy.float8.recipe=rowwise activations=recompute compile=auto"),
    "lora-nf4": (2, "policy.frozen_dtype=nf4 activations=selective"),
    "lora-recompute": (1, "activations=recompute"),
    # It clamps its queries in place, which eager `selective` refuses.
    "olmo-selective": (1, "activations=selective model.config.model_type=olmo +model.config.clip_qkv=0.1"),
    "experts-recompute": (
        1,
        "activations=recompute model.config.model_type=mixtral +model.config.output_router_logits=true",
    ),
}


def measured_run(folder: Path, arguments: str, recipe: str, ranks: int) -> tuple:
    """The run, how many graphs Inductor was given, and the bytes that were saved for backward."""
    saved = []

    def count(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.nbytes)
        return tensor

    torch.compiler.reset()
    counters.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, WORLD_SIZE=str(ranks)))
        # A CPU can copy to the host, though that saves nothing.
        stack.enter_context(mock.patch("recipes.model.loading._check_offload"))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor))
        done = run(folder, arguments, recipe)
    return done, counters["aot_autograd"]["ok"], sum(saved)


def check(name: str, group: Ranks, root: Path) -> bool:
    arguments = f"{COMMON} dataset.path={root / 'data.jsonl'} compile=true {CASES[name][1]}"
    recipe = "lora_finetune" if name.startswith("lora") else "full_finetune"
    (eager, _, kept), (compiled, graphs, saved) = (
        group.run(measured_run, root / name / kind, f"{arguments} {extra}", recipe, group.size)[0]
        for kind, extra in (("eager", "compile=false activations=keep"), ("compiled", ""))
    )
    if eager.error or compiled.error:
        print(f"{name:20} FAILED: {eager.error or compiled.error}", flush=True)
        return False
    norms = zip(compiled.column("grad_norm"), eager.column("grad_norm"), strict=True)
    apart = max(abs(ours / theirs - 1) for ours, theirs in norms)
    tolerance = 0.05 if "policy=" in CASES[name][1] else 1e-4  # Inductor rounds to 16 bits less often
    broke = "do not trace whole" in compiled.output
    passed = graphs > 0 and apart < tolerance and not broke
    print(
        f"{name:20} {'ok' if passed else 'FAILED':6} {graphs:2} graphs{', in pieces' if broke else ''}; "
        f"norms within {apart:.0e}; saves {saved / kept:.0%}",
        flush=True,
    )
    return passed


def main() -> None:
    names = [name for name in CASES if any(fnmatch.fnmatch(name, glob) for glob in sys.argv[1:] or ["*"])]
    groups = {size: Ranks(size) for size in (1, 2)}
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(Path(folder, "data.jsonl"), PAIRS)
        passed = [check(name, groups[CASES[name][0]], Path(folder)) for name in names]
    for group in groups.values():
        group.close()
    print(f"{sum(passed)} of {len(passed)} cases passed.")
    sys.exit(not passed or not all(passed))


if __name__ == "__main__":
    main()
