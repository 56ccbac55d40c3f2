"""Markdown tables, and a plot of the first experiment, from the lines that convergence.py wrote."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

Runs = dict[str, dict[int, dict[int, float]]]  # variant, seed, step: held-out loss


def cell(runs: Runs, variant: str, step: int, as_loss: bool) -> str:
    """Each seed's gain as a share of fp32's with the same seed; or the loss, where there was no checkpoint."""
    curves = runs.get(variant, {})
    if as_loss:
        values, form = [curve[step] for curve in curves.values()], "{:.3f}"
    else:
        gains = {
            (name, seed): c[0] - c[step]
            for name in ("fp32", variant)
            for seed, c in runs.get(name, {}).items()
        }
        values, form = [gains[variant, seed] / gains["fp32", seed] for seed in curves], "{:z.0%}"
    if not values:
        return ""
    spread = f" ({form.format(min(values))} to {form.format(max(values))})" if len(values) > 1 else ""
    return form.format(statistics.mean(values)) + spread


def plot(runs: Runs, title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for variant, curves in runs.items():
        curve = curves[min(curves)]
        style: dict[str, Any] = {"color": "black", "linewidth": 3} if variant == "fp32" else {"marker": "."}
        axes.plot(list(curve), [loss - curve[0] for loss in curve.values()], label=variant, **style)
    axes.set(title=title, xlabel="step", ylabel="change in held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    exports = []
    experiments: dict[tuple[str, float, int], Runs] = defaultdict(lambda: defaultdict(dict))
    for run in map(json.loads, args.runs.read_text().splitlines()):
        if "exported" in run:  # it starts where fp32 does, since it is scored in fp32
            exports.append(run)
        curve = {int(step): loss for step, loss in run["curve"].items()}
        experiments[run["model"], run["lr"], run["steps"]][run["variant"]][run["seed"]] = curve

    for (model, lr, steps), runs in sorted(experiments.items()):
        reference = runs["fp32"][min(runs["fp32"])]
        marks = [step for step in reference if step]
        print(f"{model}, lr {lr:g}: fp32 goes from {reference[0]:.3f} to {reference[steps]:.3f}\n")
        print(
            f"| policy | {' | '.join(f'step {step}' for step in marks)} |\n" + "|---" * (1 + len(marks)) + "|"
        )
        for variant in runs:
            print(f"| {variant} | {' | '.join(cell(runs, variant, s, 'scratch' in model) for s in marks)} |")
        print()
    for run in exports:
        fp32 = experiments[run["model"], run["lr"], run["steps"]]["fp32"][run["seed"]]
        share = (fp32[0] - run["exported"]) / (fp32[0] - fp32[run["steps"]])
        print(f"{run['model']}, {run['variant']}, seed {run['seed']}: its bf16 export keeps {share:.0%}")
    if args.plot:
        (model, lr, _), runs = min(experiments.items())
        plot(runs, f"{model.rpartition('/')[2]} on GSM8K, lr {lr:g}", args.plot)


if __name__ == "__main__":
    main()
