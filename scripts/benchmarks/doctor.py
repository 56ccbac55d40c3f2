"""What watching costs: step time and extra memory, against the same loop unwatched in the same run.

python -m scripts.benchmarks.doctor [--steps N]
"""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import precisionwrap as pw
from precisionwrap.diagnostics.watch.watcher import Watcher

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
# The depth is fixed, so that only the size of the weights changes from row to row.
LAYERS, TOKENS = 4, 256
# A width, and a policy or none. Under `bf16_sr` the doctor also measures how the weights are rounded.
ROWS = ((64, None), (256, None), (512, None), (256, "bf16_sr"))


def make_step(width: int, policy: str | None) -> tuple[Callable[[], float], int]:
    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(DEVICE)
    size = model.num_parameters()
    if policy:
        model = pw.wrap_model(model, policy)
    # The fastest stock step is the hardest one to add little to.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if policy:
        optimizer = pw.wrap_optimizer(optimizer, model)
    tokens = torch.randint(1024, (2, TOKENS // 2), device=DEVICE)

    def step() -> float:
        start = time.perf_counter()
        model(input_ids=tokens, labels=tokens).loss.backward()
        if not policy:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    return step, size


def peak_bytes(step: Callable[[], float]) -> int:
    """The most that one step holds at once: tensors, from the profiler, and Python's objects."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    tracemalloc.start()
    step()
    python_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + python_peak


def measure(width: int, policy: str | None, steps: int, folder: Path) -> str:
    step, size = make_step(width, policy)
    watcher, plain, watched = Watcher(folder, 10**6), [], []
    for _ in range(steps + 1):  # in turns, so that a busy machine slows both alike
        plain.append(step())
        with watcher:
            watched.append(step())
    extra = -peak_bytes(step)
    with watcher:
        extra += peak_bytes(step)
    lines = [line for log in folder.iterdir() for line in log.read_text().splitlines()]
    assert len(lines) == steps + 3, "the watcher did not record every step"
    # The first watched step also searches the heap for the model. The second's search is one outlier.
    ratio = statistics.median(slow / fast for slow, fast in zip(watched[1:], plain[1:], strict=True))
    return (
        f"{policy or 'none':8}{size:10,}  {statistics.median(plain[1:]) * 1e3:8.0f}  {ratio:13.2f}  "
        f"{watched[0]:12.1f}  {extra / 1e3:13.0f}  {len(lines[-1]) / 1e3:13.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15, help="timed pairs of steps for each model")
    steps = parser.parse_args().steps
    lines = [
        f"torch {torch.__version__} on {DEVICE.type}, {torch.get_num_threads()} threads",
        "policy  parameters  plain ms  watched/plain  first step s  extra peak kB  log kB a step",
    ]
    for width, policy in ROWS:
        with tempfile.TemporaryDirectory() as folder:
            lines.append(measure(width, policy, steps, Path(folder)))
    print("\n".join(lines))  # together, since the profiler prints too


if __name__ == "__main__":
    main()
