"""What `policy.reproducible` assumes of a loop: one thread count, deterministic kernels, no state in buffers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor, nn

from precisionwrap.internals.modules import starred
from precisionwrap.tools import some
from recipes.errors import RecipeError, brief
from recipes.model.widening import slow_dtypes

# cuBLAS and flash attention read these, and not torch's own switch.
_VARIABLES = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "FLASH_ATTENTION_DETERMINISTIC": "1"}


@contextmanager
def fixed_environment(device: torch.device) -> Iterator[None]:
    """For a whole job. A CPU's sums are split by thread, so a rank's threads must not follow from `nproc`."""
    threads, added = torch.get_num_threads(), [name for name in _VARIABLES if name not in os.environ]
    os.environ.update({name: _VARIABLES[name] for name in added})
    if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as under torchrun
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        for name in added:
            del os.environ[name]


def threads_that_matter(device: torch.device) -> int | None:
    return torch.get_num_threads() if device.type == "cpu" else None


def product_switches(device: torch.device) -> dict[str, Any]:
    """What else decides the bits of a matrix product. An environment variable or any import may set these."""
    if device.type == "cpu":
        return {
            "the precision of fp32 products": torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
            "the widened dtypes": sorted(map(str, slow_dtypes(device))),
        }
    cublas = torch.backends.cuda.matmul
    return {
        "the precision of fp32 products": cublas.fp32_precision,  # "tf32" or not
        "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE"),
        "allow_bf16_reduced_precision_reduction": cublas.allow_bf16_reduced_precision_reduction,
        "allow_fp16_reduced_precision_reduction": cublas.allow_fp16_reduced_precision_reduction,
        "allow_fp16_accumulation": cublas.allow_fp16_accumulation,
    }


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """For what decides the weights and the losses. Measuring and sampling may use any kernel."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    # It would cost a write of every new tensor.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        raise RecipeError(
            f"policy.reproducible is true, but {brief(error).partition(', but you set')[0].rstrip('.')}. "
            "Try another model.attention, or set policy.reproducible=false."
        ) from error
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


@torch.no_grad()
def require_constant_buffers(model: nn.Module, forward: Callable[[], object]) -> None:
    """A buffer that a training forward changes would hold the history of its own rank's micro-batches."""
    before = {name: _bytes(buffer).clone() for name, buffer in model.named_buffers()}
    forward()
    changed = [
        name for name, buffer in model.named_buffers() if not torch.equal(_bytes(buffer), before[name])
    ]
    if changed:
        raise RecipeError(
            f"policy.reproducible is true, but training changes {some(dict.fromkeys(map(starred, changed)))}, "
            "of which each rank has its own, so the result would depend on nproc. Set policy.reproducible=false."
        )


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
