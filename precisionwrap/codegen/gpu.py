"""Kernels for a GPU: Triton, written out at first use. Only then is Triton imported."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from precisionwrap.codegen import cache, table
from precisionwrap.codegen.table import Table
from precisionwrap.codegen.trace import KEY_SIZE, Operation, Trace

NEEDS = "Triton, and the C compiler that Triton calls"

# Each of 128 threads takes 16 elements at a time, so that even bytes are loaded 128 bits at once.
BLOCK = 2048
OPTIONS = {
    "num_warps": 4,
    "enable_fp_fusion": False,  # a fused multiply-add would change the bits
    "sanitize_overflow": False,  # the noise's hash overflows on purpose, which TRITON_DEBUG=1 would assert on
}

_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.bool: "tl.int1",
}
_EXPRESSIONS = {
    "load": "tl.load({0} + index, mask)",
    "constant": "tl.full((), {0}, {type})",
    "cast": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "where": "tl.where({0}, {1}, {2})",
    "sqrt": "tl.sqrt_rn({0})",  # Triton's plain root and quotient are approximate
    "/": "tl.div_rn({0}, {1})",
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
}
_IN_FP64 = {
    "sqrt": "tl.sqrt({0})",
    "/": "{0} / {1}",
}  # these are correctly rounded, and the others take only fp32


def update_kernel(trace: Trace) -> Callable[[Table, Tensor], None]:
    module = update_module(trace)

    def launch(rows: Table, scalars: Tensor) -> None:
        with current(scalars.device):
            run(module.update, rows.tiles, rows.cells, rows.rows, scalars)

    return launch


def norm_kernel(dtype: torch.dtype) -> Callable[[Table, Tensor, Tensor], None]:
    """It writes each row's sum of squares to its slot in an fp64 tensor of zeros."""
    module = norm_module(dtype)

    def launch(rows: Table, ceilings: Tensor, sums: Tensor) -> None:
        of_tiles = sums.new_empty(rows.tiles)  # atomic additions would come in a new order each time
        with current(sums.device):
            run(module.sum_tiles, rows.tiles, rows.cells, rows.rows, ceilings, of_tiles)
            run(module.sum_rows, rows.rows, rows.cells, of_tiles, sums)

    return launch


def run(kernel: Any, programs: int, *arguments: object) -> None:
    """Launch a kernel, which Triton compiles first if it has to.

    Ranks that compile into one cache on a network file system remove and replace files under each other
    (triton-lang/triton#11512). That fails before anything is launched, so it is tried again in a private cache.
    """
    try:
        kernel[(programs,)](*arguments, **OPTIONS)
    except (OSError, ImportError):  # Triton also imports libraries from its cache
        from triton import knobs

        with knobs.cache.scope():
            knobs.cache.dir = str(cache.private_folder() / "triton")
            kernel[(programs,)](*arguments, **OPTIONS)


def update_module(trace: Trace) -> ModuleType:
    lines = [f"scalar{i} = tl.load(scalars + {i})" for i in range(trace.scalar_count)]
    lines += [f"key{i} = tl.load(row + KEY + {i}).to(tl.int32)" for i in range(KEY_SIZE)]
    for column, (i, dtype) in enumerate(trace.tensors.items()):
        lines.append(f"tensor{i} = tl.load(row + ADDRESSES + {column}).to(tl.pointer_type({_TYPES[dtype]}))")
        lines.append(f"if mask is None: tensor{i} = tl.multiple_of(tensor{i}, 16)")
    lines += [f"{name} = {_expression(operation)}" for operation, name in trace.results.items()]
    lines += ["tl.store({} + index, {}, mask)".format(*store.operands) for store in trace.stores]
    body = "".join(f"    {line}\n" for line in lines)
    return _load(f"@triton.jit\ndef update_block(row, scalars, index, mask):\n{body}", len(trace.tensors))


def norm_module(dtype: torch.dtype) -> ModuleType:
    return _load(f"IS_BF16 = tl.constexpr({dtype == torch.bfloat16})\n", 1)


def _expression(operation: Operation) -> str:
    template = _EXPRESSIONS.get(operation.kind, f"{{0}} {operation.kind} {{1}}")
    if operation.dtype == torch.float64:
        template = _IN_FP64.get(operation.kind, template)
    operands = ['float("nan")' if operand == "nan" else operand for operand in operation.operands]
    return template.format(*operands, type=_TYPES[operation.dtype])


def current(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device. Its interpreter takes a CPU's tensors."""
    return nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def _load(definition: str, tensor_count: int) -> ModuleType:
    names = ("FIRST_TILE", "COUNT", "SLOT", "KEY", "ADDRESSES", "TILE")
    constants = {name: getattr(table, name) for name in names}
    constants |= {"WIDTH": table.ADDRESSES + tensor_count, "BLOCK": BLOCK}
    return load_module("gpu.triton", constants, definition)


def load_module(file: str, constants: Mapping[str, object], definition: str = "") -> ModuleType:
    """A Triton file of this folder, with these constants and this further source after it."""
    source = Path(__file__).with_name(file).read_text()
    source += "".join(f"{name} = tl.constexpr({value})\n" for name, value in constants.items()) + definition
    # Triton reads a kernel's source from its file, which in a shared folder another rank could be replacing.
    path = cache.private_folder() / f"kernel_{cache.digest(source.encode())}.py"
    path.write_text(source)
    module = sys.modules[path.stem] = ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module
