"""Kernels for a CPU: C, built at first use by the system's compiler for the processor at hand."""

import ctypes
import os
import platform
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from precisionwrap.codegen import cache, pairs, table
from precisionwrap.codegen.table import Table
from precisionwrap.codegen.trace import KEY_SIZE, Operation, Trace

NEEDS = "a C compiler: `cc`, or the one that CC names"

# Nothing here changes a result. A fused multiply-add would, and integers must wrap as torch's do.
_FLAGS = ["-O3", "-march=native", "-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")
# These overlap the slow roots and quotients with other work.
_GCC_FLAGS = ["-fschedule-insns", "-fsched-pressure", "--param=sched-pressure-algorithm=2"]
# With AVX2 alone: gcc's tuning for some processors would split each 256-bit store in two.
_AVX2_FLAGS = ["-mtune=haswell"]

_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "_Float16",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.bool: "bool",
}
_EXPRESSIONS = {
    "load": "{0}[place]",
    "constant": "{0}",
    "cast": "{0}",
    "bitcast": "as_{type}({0})",
    "where": "{0} ? {1} : {2}",
    "sqrt": "__builtin_sqrt{suffix}({0})",
    "abs": "__builtin_fabs{suffix}({0})",
    "floor": "__builtin_floor{suffix}({0})",
}
_READS = {
    torch.float32: ["Element float", "AS_FLOAT(x) x"],
    torch.bfloat16: ["Element int16_t", "AS_FLOAT(x) as_float(x << 16)"],
}


def update_kernel(trace: Trace) -> Callable[[Table, Tensor], None]:
    inputs = [f"const float scalar{i} = scalars[{i}];" for i in range(trace.scalar_count)]
    inputs += [f"const int32_t key{i} = row[KEY + {i}];" for i in range(KEY_SIZE)]
    set_up, update = _statements(trace, type_prefix="")
    fetch = [f"FETCH(tensor{i})" for i in trace.tensors]
    macros = {"READ_INPUTS": inputs, "SET_UP": set_up, "FETCH_ALL": fetch, "UPDATE": update}
    if pairs.can_pair(trace):
        macros["SET_UP_PAIRS"], macros["UPDATE_PAIR"] = _statements(
            pairs.paired(trace), type_prefix="unaligned_"
        )
    run = _load(
        [" \\\n".join([name, *lines]) for name, lines in macros.items()], len(trace.tensors), vector_count=1
    )
    return lambda rows, scalars: _call(run, rows, scalars)


def _statements(trace: Trace, type_prefix: str) -> tuple[list[str], list[str]]:
    """Those that come before the loop, and those of its body."""
    set_up, body = [], []
    for column, (i, dtype) in enumerate(trace.tensors.items()):
        set_up.append(f"{type_prefix}{_TYPES[dtype]} *tensor{i} = (void *)row[ADDRESSES + {column}];")
    for op, name in trace.results.items():
        if op.kind == "constant" and op.dtype == torch.float32:
            # gcc makes a clamp one instruction only if it cannot see the bound.
            set_up.append(
                f"static volatile float hidden_{name} = {_expression(op)}; float {name} = hidden_{name};"
            )
        else:
            body.append(f"{_TYPES[op.dtype]} {name} = {_expression(op)};")
    return set_up, body + ["{}[place] = {};".format(*store.operands) for store in trace.stores]


def norm_kernel(dtype: torch.dtype) -> Callable[[Table, Tensor, Tensor], None]:
    """It writes each row's sum of squares to its slot in an fp64 tensor of zeros."""
    run = _load(_READS[dtype], tensor_count=1, vector_count=3)
    return lambda rows, ceilings, sums: _call(run, rows, ceilings, sums.new_empty(rows.tiles), sums)


def _expression(operation: Operation) -> str:
    template = _EXPRESSIONS.get(operation.kind, f"{{0}} {operation.kind} {{1}}")
    operands = ['__builtin_nan("")' if operand == "nan" else operand for operand in operation.operands]
    suffix = "" if operation.dtype == torch.float64 else "f"
    return template.format(*operands, type=_TYPES[operation.dtype], suffix=suffix)


def _call(run: Callable[..., object], rows: Table, *tensors: Tensor) -> None:
    run(
        rows.cells.data_ptr(),
        rows.rows,
        rows.tiles,
        torch.get_num_threads(),
        *[t.data_ptr() for t in tensors],
    )


def _load(own_definitions: list[str], tensor_count: int, vector_count: int) -> Callable[..., object]:
    """`run` takes a table with `tensor_count` addresses a row, and then `vector_count` more addresses."""
    names = ("FIRST_TILE", "COUNT", "SLOT", "KEY", "ADDRESSES", "TILE")
    definitions = [f"{name} {getattr(table, name)}" for name in names]
    definitions += [f"WIDTH {table.ADDRESSES + tensor_count}", *own_definitions]
    run = load_library("native.c", definitions).run
    run.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3, *[ctypes.c_void_p] * vector_count]
    run.restype = None
    return run


def load_library(file: str, definitions: list[str]) -> ctypes.CDLL:
    """A C file of this folder, built with these macros unless the cache has it."""
    source = "".join(f"#define {line}\n" for line in definitions)
    source += Path(__file__).with_name(file).read_text()
    # The compiler's own macros name its version and the processor's features, so unlike nodes can share a cache.
    macros = _compile("", "-dM", "-E")
    tuning = [] if "__clang__" in macros else _GCC_FLAGS
    if "__AVX2__" in macros and "__AVX512F__" not in macros:
        tuning = [*tuning, *_AVX2_FLAGS]
    identity = " ".join([macros, *_FLAGS, *tuning, source])
    library = cache.file_for(identity, ".so", lambda path: _build(source, path, tuning))
    return ctypes.CDLL(str(library))


def _build(source: str, path: Path, tuning: list[str]) -> None:
    options = (*tuning, "-shared", "-fPIC", "-o", str(path), "-lm")
    try:
        _compile(source, "-fopenmp", *options)  # with gcc on Linux, these are torch's own threads
    except RuntimeError:
        _compile(source, "-fopenmp-simd", *options)  # one thread, as with Apple's clang


def _compile(source: str, *options: str) -> str:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, "-x", "c", "-", *options]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr or done.returncode}")
    return done.stdout
