"""The `precisionwrap` command. It exits 0 when all is well, 1 for findings, and 2 when it cannot run."""

import argparse
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from precisionwrap.checkpoint.to_export import export_checkpoint
from precisionwrap.diagnostics import trace
from precisionwrap.diagnostics.compare import compare
from precisionwrap.diagnostics.launch import doctor
from precisionwrap.diagnostics.pages import comparison
from precisionwrap.diagnostics.run import DoctorError
from precisionwrap.errors import PolicyError
from precisionwrap.policy import sources
from precisionwrap.policy.fields import dtype_name

RECIPES = {"full_finetune": "fine-tune all of a model's weights", "lora_finetune": "fine-tune LoRA adapters"}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in RECIPES:  # the arguments are Hydra's, `--help` included
        _start_recipe(argv[0], argv[1:])
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except (DoctorError, PolicyError, OSError) as error:
        print(f"precisionwrap {args.command}: {error}", file=sys.stderr)
    except Exception:  # Python's own status would be 1, which CI would read as a finding
        traceback.print_exc()
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("precisionwrap", description="Mixed precision that means one thing.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    command = commands.add_parser(
        "doctor",
        help="watch a training script for a few steps, and name what costs it precision",
        usage="%(prog)s --out DIR [--steps N] [--deterministic] (SCRIPT | -m MODULE) [ARGS...]",
        description="Runs any torch training script unchanged, alone or under torchrun.",
        allow_abbrev=False,
    )
    command.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the report")
    command.add_argument(
        "--steps", type=_positive, default=10, metavar="N", help="steps to watch (default 10)"
    )
    command.add_argument("--deterministic", action="store_true", help="fix seeds and kernels, for compare")
    command.add_argument("-m", dest="module", action="store_true", help="a module follows, as with python -m")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script, and its arguments")
    command.set_defaults(run=_doctor)

    command = commands.add_parser("compare", help="find the step and tensor at which two doctor runs part")
    command.add_argument("a", type=Path, metavar="DIR_A")
    command.add_argument("b", type=Path, metavar="DIR_B")
    command.add_argument("--out", type=Path, metavar="FILE", help="the page (default DIR_B/compare.html)")
    command.set_defaults(run=_compare)

    commands.add_parser("policies", help="list the presets").set_defaults(run=_policies)

    command = commands.add_parser("export", help="turn a sharded checkpoint into a folder of safetensors")
    command.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    command.add_argument("out", type=Path, metavar="OUT")
    command.add_argument("--dtype", metavar="D", help="such as bf16 (default: as stored)")
    command.set_defaults(run=_export)

    for name, purpose in RECIPES.items():
        commands.add_parser(name, help=purpose)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _doctor(args: argparse.Namespace) -> int:
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        raise DoctorError("Name the script to watch, or a module with -m.")
    if not args.module and not Path(script[0]).exists():
        raise DoctorError(
            f"{script[0]} does not exist. Give what follows `python`: a script, or -m and a module."
        )
    return doctor(["-m", *script] if args.module else script, args.out, args.steps, args.deterministic)


def _compare(args: argparse.Namespace) -> int:
    result = compare(trace.load(args.a), trace.load(args.b))
    page = args.out or args.b / "compare.html"
    page.write_text(comparison.html(result, (args.a.resolve(), args.b.resolve())), encoding="utf-8")
    print(comparison.text(result, page))
    return 0 if result.same else 1


def _policies(args: argparse.Namespace) -> int:
    rows = [("preset", "weights", "compute", "reduce", "update", "for")]
    for name in sources.preset_names():
        policy = sources.load_policy(name)
        stored, compute, reduce = map(
            dtype_name, (policy.param_dtype, policy.compute_dtype, policy.reduce_dtype)
        )
        compute = (
            "float8"
            if policy.float8
            else f"{dtype_name(policy.autocast)} autocast"
            if policy.autocast
            else compute
        )
        rows.append((name, stored, compute, reduce, policy.update, sources.preset_summary(name)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _export(args: argparse.Namespace) -> int:
    export_checkpoint(args.checkpoint, args.out, args.dtype)
    print(f"Wrote {args.out}")
    return 0


def _start_recipe(name: str, arguments: list[str]) -> NoReturn:
    """Become the recipe. `-P` keeps a `recipes` folder in the working directory from shadowing ours."""
    home = str(Path(__file__).resolve().parents[1])
    path = os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", f"recipes.{name}", *arguments]
    os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": path})
