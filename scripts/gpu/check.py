"""Tests and measures the library on one GPU, with no network, and writes one report.

Name one part or several, or none for all. Each runs in processes of its own, under a time limit.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from scripts.gpu import packages
from scripts.gpu.parts import PARTS, Part
from scripts.gpu.processes import ROOT, Check, Outcome

REHEARSAL_SLOWDOWN = 5


def main() -> None:
    args = parse_arguments()
    parts = choose_parts(args.parts)
    seconds = args.seconds or sum(part.seconds for part in parts) * (
        REHEARSAL_SLOWDOWN if args.rehearse else 1
    )
    report, log = args.out / "report.md", args.out / "log.txt"
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that no rank is left running
    with tempfile.TemporaryDirectory() as scratch:
        packages.install_wheels(ROOT / ".wheels", Path(scratch, "site"))
        packages.require_packages()
        args.out.mkdir(parents=True, exist_ok=True)
        report.unlink(missing_ok=True)
        log.unlink(missing_ok=True)
        print(
            f"{len(parts)} parts, in at most {seconds / 60:.0f} minutes. Follow them in {log}.",
            file=sys.stderr,
        )
        check = Check(args.rehearse, log, environment(args.rehearse, scratch), scratch, tier=args.tier)
        all_well = run_parts(parts, check, seconds, report)
    print(f"{report.read_text()}\nThis is {report}. All output is in {log}.")
    sys.exit(0 if all_well else 1)


def parse_arguments() -> argparse.Namespace:
    listed = "\n".join(f"  {name:<9}{part.seconds:>4} s  {part.title}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "check_gpu",
        description=__doc__,
        epilog=f"parts, and their time limits:\n{listed}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument(
        "--tier", choices=("quick", "slow", "sweep", "all"), default="quick", help="of the tests"
    )
    parser.add_argument(
        "--out", type=Path, default=ROOT / "outputs/check_gpu", help="for report.md and log.txt"
    )
    parser.add_argument("--seconds", type=float, help="for the whole run; it scales each part's limit")
    parser.add_argument(
        "--rehearse", action="store_true", help="on a CPU, with small sizes and longer limits"
    )
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    return args


def choose_parts(names: list[str]) -> list[Part]:
    """Every report starts with the machine, and the tests must know how ranks can share its GPU."""
    wanted = {"machine", *(names or PARTS)}
    if "tests" in wanted:
        wanted.add("sharing")
    return [part for name, part in PARTS.items() if name in wanted]


def run_parts(parts: list[Part], check: Check, seconds: float, report: Path) -> bool:
    """Write the report anew after each part. Returns whether all that could run went well."""
    title = (
        "A rehearsal on a CPU, whose figures say nothing of a GPU"
        if check.rehearsal
        else "precisionwrap on a GPU"
    )
    sections, summary = [], ["| part | seconds | result |", "|---|---|---|"]
    scale = seconds / sum(part.seconds for part in parts)
    check.deadline, all_well = time.monotonic(), True
    for part in parts:
        print(f"{part.title} ...", file=sys.stderr, flush=True)
        check.deadline += part.seconds * scale
        start = time.monotonic()
        if missing := packages.missing(part.needs):
            outcome, result = Outcome(f"It needs {', '.join(missing)}."), "skipped"
        else:
            outcome = part.run(check)
            result = outcome.problem or "ok"
        all_well &= not outcome.problem
        sections += [f"## {part.title}", outcome.text.strip() or "No output."]
        summary.append(f"| {part.title} | {time.monotonic() - start:.0f} | {result} |")
        report.write_text("\n\n".join([f"# {title}", *sections, "## Summary", "\n".join(summary)]) + "\n")
    return all_well


def environment(rehearsal: bool, scratch: str) -> dict[str, str]:
    paths = [str(ROOT), str(Path(scratch, "site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return {**os.environ, **variables, **({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})}


if __name__ == "__main__":
    main()
