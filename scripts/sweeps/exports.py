"""Check the export of every causal architecture in transformers, and of every peft method.

    python -m scripts.sweeps.exports [NAMES...]
    torchrun --nproc-per-node 2 -m scripts.sweeps.exports --backend fsdp2 [NAMES...]

A name is a model type, such as mixtral, or a peft method, such as VERA. tests/exports.py says what is compared.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import transformers

from precisionwrap.ranks.startup import connect
from tests import adapters, architectures
from tests.exports import check_export


def check(name: str, folder: Path, backend: str) -> str:
    """The outcome. Ranks may fail at different points, so on several a failure ends the sweep."""
    try:
        if name in architectures.causal_lm_types():
            check_export(architectures.tiny_causal_lm(name), folder, backend)
        else:
            adapters.check_adapter_export(name, folder, backend)
    except (architectures.Unsupported, ImportError):
        return "could not be built"
    except Exception as error:
        print(f"{name}: {type(error).__name__}: {error}", flush=True)
        if connect().size > 1:
            raise
        return "failed"
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    world, outcomes = connect(), Counter[tuple[str, str]]()
    for name in args.names or [*architectures.causal_lm_types(), *adapters.methods()]:
        with tempfile.TemporaryDirectory() as own:
            outcome = check(name, Path(world.from_rank_0(own)), args.backend)
            world.gather(None)  # No rank reads the folder any more.
        outcomes["architectures" if name in architectures.causal_lm_types() else "peft methods", outcome] += 1
    if world.rank == 0:
        for (kind, outcome), count in sorted(outcomes.items()):
            print(f"{count} {kind} {outcome}")
    sys.exit(any(outcome == "failed" for _, outcome in outcomes))


if __name__ == "__main__":
    main()
