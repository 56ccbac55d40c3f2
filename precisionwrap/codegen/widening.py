"""Kernels that widen packed weights: `widening.c` for a CPU and `widening.triton` for a GPU.

Those two are written by hand, since a byte that holds two codes is not elementwise, as a traced update is.
"""

import ctypes
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from precisionwrap.codegen import gpu, native
from precisionwrap.ranks.devices import constant

DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # of the scales, and of the result

Levels = tuple[float, ...] | float  # the 16 of a 4-bit format, or the step between those of signed bytes
Launch = Callable[[Tensor, Tensor, Tensor], None]  # takes the codes, the scales and the result


def native_kernel(levels: Levels, run: int, file_dtype: torch.dtype, out_dtype: torch.dtype) -> Launch:
    definitions = [
        f"RUN {run}",
        f"FILE_DTYPE {str(file_dtype).removeprefix('torch.')}",
        f"OUT_DTYPE {str(out_dtype).removeprefix('torch.')}",
        f"STEP {levels}" if isinstance(levels, float) else f"LEVELS {', '.join(map(str, levels))}",
    ]
    widen = native.load_library("widening.c", definitions).widen
    widen.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2]
    widen.restype = None

    def launch(codes: Tensor, scales: Tensor, out: Tensor) -> None:
        widen(codes.data_ptr(), scales.data_ptr(), out.data_ptr(), scales.numel(), torch.get_num_threads())

    return launch


def gpu_kernel(levels: Levels, run: int) -> Launch:
    """One for all dtypes. Triton compiles it for each mix that it meets."""
    module = gpu_module(levels, run)
    table = (levels,) if isinstance(levels, float) else levels

    def launch(codes: Tensor, scales: Tensor, out: Tensor) -> None:
        programs = -(-out.numel() // gpu.BLOCK)
        on_device = constant(table, torch.float32, out.device)
        with gpu.current(out.device):
            gpu.run(module.widen, programs, codes, _stored(scales), _stored(out), on_device, scales.numel())

    return launch


def gpu_module(levels: Levels, run: int) -> ModuleType:
    constants = {"RUN": run, "RUNS": gpu.BLOCK // run, "IS_4_BIT": isinstance(levels, tuple)}
    return gpu.load_module("widening.triton", constants)


def _stored(tensor: Tensor) -> Tensor:
    return tensor.data.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
