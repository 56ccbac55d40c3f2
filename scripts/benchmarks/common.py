"""What the library's benchmarks share: interleaved timing, peak memory, and a Llama of any size."""

import ctypes
import gc
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed import fsdp

import precisionwrap as pw

VOCAB = 4096
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # glibc's names


def llama(hidden: int, layers: int) -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=hidden,
        intermediate_size=hidden * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=max(1, hidden // 64),
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def shard_with_fsdp2(model: Any, mesh: Any) -> nn.Module:
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def wrapped_step(model: nn.Module, inner: torch.optim.Optimizer, tokens: Tensor) -> Callable[[], Tensor]:
    """A training step of a wrapped model, which gives its loss."""
    optimizer = pw.wrap_optimizer(inner, model)

    def step() -> Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if optimizer.last_step.skipped:
            raise RuntimeError("a step was skipped")
        return loss.detach()

    return step


def say(text: str = "") -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def timed(action: Callable[[], object]) -> float:
    _wait()
    start = time.perf_counter()
    action()
    _wait()
    return time.perf_counter() - start


def _wait() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    if dist.is_initialized():
        dist.barrier()


def interleave(
    actions: Mapping[str, Callable[[], float]], rounds: int, warm_up: int = 3
) -> dict[str, list[float]]:
    """Each round runs every action once, in a new order, so that drift in the machine's speed cancels."""
    if sys.platform == "linux":
        # Keep freed memory, as an accelerator's allocator does. Page faults would be most of what is timed.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    order = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(warm_up + rounds):
        for name in order.sample(list(actions), len(actions)):
            seconds[name].append(actions[name]())
    return {name: values[warm_up:] for name, values in seconds.items()}


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)], n=4)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


class PeakMemory:
    """Bytes above what was in use when this was made: the accelerator's, or else Linux's resident set."""

    def __init__(self) -> None:
        self._on_cpu = not torch.accelerator.is_available()
        self.restart()
        self._floor = self._status("VmRSS") if self._on_cpu else torch.accelerator.memory_allocated()

    def restart(self) -> None:
        gc.collect()
        if self._on_cpu:
            libc = ctypes.CDLL(None)
            libc.mallopt(M_MMAP_MAX, 1 << 16)
            libc.mallopt(M_MMAP_THRESHOLD, 1 << 16)  # a freed tensor leaves the resident set at once
            libc.malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        else:
            torch.accelerator.reset_peak_memory_stats()

    def peak(self) -> int:
        return (
            self._status("VmHWM") if self._on_cpu else torch.accelerator.max_memory_allocated()
        ) - self._floor

    @staticmethod
    def _status(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
