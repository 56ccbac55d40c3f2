"""Every causal language model in transformers that can be made tiny, with its sequence split over the ranks.

Each must be refused by wrap_model, or give plain transformers' loss, gradient and logits on one process.

torchrun --standalone --nproc-per-node 2 -m scripts.sweeps.context [--backend NAME] [TYPE ...]
"""

import argparse
import copy
import sys
from collections import defaultdict
from typing import Any

import torch
import transformers

import precisionwrap as pw
from precisionwrap.ranks.group import Group
from precisionwrap.ranks.startup import connect
from scripts.benchmarks.common import say
from tests.architectures import Unsupported, causal_lm_types, tiny_causal_lm
from tests.context.cases import KINDS, batch, errors, plain_result

TOLERANCE = 1e-5
RIGHT, WRONG, CRASHED = "right", "WRONG", "CRASHED"


def outcome(model_type: str, backend: str, world: Group) -> tuple[str, str]:
    """What became of one architecture, and any detail."""
    try:
        model = tiny_causal_lm(model_type)
    except Unsupported:
        return "cannot be made tiny", ""
    try:
        wrapped = pw.wrap_model(model, "fp32", pw.BackendConfig(backend, context=world.size))
    except pw.PolicyError as error:
        return "refused", str(error)
    try:
        worst = max(world.gather(largest_error(wrapped, tiny_causal_lm(model_type), world)))
    except Exception as error:
        return CRASHED, f"{type(error).__name__}: {error}"
    return RIGHT if worst <= TOLERANCE else WRONG, f"{worst:.1e}"


def largest_error(wrapped: Any, model: Any, world: Group) -> float:
    found: list[float] = []
    extra = {"output_router_logits": True} if hasattr(model.config, "output_router_logits") else {}
    for kind in KINDS:
        try:
            plain_result(model, [batch(kind) | extra])
        except Exception:  # plain transformers cannot run such a batch either
            continue
        found += errors(wrapped, model, kind, **extra)
    with torch.no_grad():
        expected = copy.deepcopy(model).to(world.device).eval()(**batch()).logits
        found.append(float((wrapped.eval()(**batch()).logits - expected).norm() / expected.norm()))
    return float(torch.tensor(found).nan_to_num(torch.inf).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=causal_lm_types())
    parser.add_argument("--backend", default="ddp")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    world = connect()
    outcomes = defaultdict(list)
    for model_type in args.types:
        result, detail = outcome(model_type, args.backend, world)
        outcomes[result].append(model_type)
        say(f"{model_type}: {result}. {' '.join(detail.split())[:300]}")
    say()
    for result, types in outcomes.items():
        say(f"{len(types)} {result}: {', '.join(types)}")
    return 1 if outcomes[WRONG] or outcomes[CRASHED] else 0


if __name__ == "__main__":
    sys.exit(main())
