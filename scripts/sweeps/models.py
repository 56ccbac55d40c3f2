"""Every causal language model in transformers that can be made tiny: its gradients against plain torch, and
its export against save_pretrained and from_pretrained.

python -m scripts.sweeps.models [TYPE ...]
torchrun --standalone --nproc-per-node 2 -m scripts.sweeps.models --backends ddp fsdp1 fsdp2 [TYPE ...]
"""

import argparse
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import transformers

from precisionwrap.ranks.group import Group
from precisionwrap.ranks.startup import connect
from scripts.benchmarks.common import say
from tests.architectures import Unsupported, causal_lm_types, tiny_causal_lm
from tests.exports import check_export
from tests.gradients import check_gradients

FAILED, LEFT_OUT = "FAILED", "cannot be made tiny"


def outcome(model_type: str, args: argparse.Namespace, world: Group) -> tuple[str, str]:
    """What became of one architecture, and any detail."""
    try:
        model = tiny_causal_lm(model_type)
    except Unsupported as reason:
        return LEFT_OUT, str(reason)
    folder = Path(world.gather(tempfile.mkdtemp() if world.rank == 0 else "")[0])
    try:
        setting = check_gradients(model, args.backends)
        if not args.no_export:
            check_export(model, folder, args.backends[-1])
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {error}"
    finally:
        world.gather(None)  # every rank has finished with the folder
        if world.rank == 0:
            shutil.rmtree(folder)
    return ("passed" if setting is None else f"passed with {setting}"), ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=causal_lm_types())
    parser.add_argument("--backends", nargs="+", default=["single"])
    parser.add_argument("--no-export", action="store_true", help="check only the gradients")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    world = connect()
    outcomes = defaultdict(list)
    for model_type in args.types:
        result, detail = outcome(model_type, args, world)
        outcomes[result].append(model_type)
        say(f"{model_type}: {result}. {' '.join(detail.split())[:300]}")
    say()
    for result, types in outcomes.items():
        say(f"{len(types)} {result}" if result == "passed" else f"{len(types)} {result}: {', '.join(types)}")
    return 1 if outcomes[FAILED] else 0


if __name__ == "__main__":
    sys.exit(main())
