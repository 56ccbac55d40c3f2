"""Run by test_kernels.py in processes of their own, since Triton reads TRITON_INTERPRET as it is imported."""

import errno
import itertools
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from precisionwrap.codegen import gpu, widening
from precisionwrap.packed.formats import FORMATS, RUN
from tests.optim.kernel_cases import (
    MIXES,
    assert_gates_as_eager,
    assert_sums_as_eager,
    assert_updates_as_eager,
    gate_cases,
    trace_of,
    trace_of_function,
)
from tests.packed.widen_cases import assert_widens_as_eager

CPU = torch.device("cpu")
NORM_DTYPES = (torch.bfloat16, torch.float32)
ARGUMENTS = {"table": "*i64", "rows": "i32", "all_scalars": "*fp32"}
ARGUMENTS |= dict.fromkeys(("ceilings", "of_tiles", "sums"), "*fp64")
# The interpreter cannot show these instructions, and each would change bits.
INEXACT = r"\b(?:fma|div\.full|\w+\.approx|(?:add|sub|mul|div|sqrt)[.\w]*\.ftz)\."


def interpret():
    for mix in MIXES:
        assert_updates_as_eager(gpu, mix, CPU)
    assert_updates_as_eager(gpu, "sgd", CPU, gated=True)
    assert_gates_as_eager(gpu, CPU)
    for dtype in NORM_DTYPES:
        assert_sums_as_eager(gpu, dtype, CPU)
    for format in FORMATS.values():
        for dtypes in itertools.product(widening.DTYPES, repeat=2):
            assert_widens_as_eager(widening.gpu_kernel(format.levels, RUN), format, *dtypes, CPU, runs=77)


def compiled(kernel, capability, options):
    source = ASTSource(kernel, {name: ARGUMENTS[name] for name in kernel.arg_names})
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def build(kernel, capability):
    """The kernel's PTX, once its machine code is seen to keep everything in registers."""
    built = compiled(kernel, capability, gpu.OPTIONS)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    assert "STACK:0 " in usage and "LOCAL:0 " in usage, usage
    print(kernel.__name__, capability, re.findall(r"REG:\d+", usage))
    return built.asm["ptx"]


def wide(access, ptx):
    """How many bytes a thread moves by loads, or by stores, of 128 bits."""
    return 16 * len(re.findall(rf"{access}\.global\.(?:v4\.b32|v2\.b64)", ptx))


def compile_for_gpus():
    share = gpu.BLOCK // (32 * gpu.OPTIONS["num_warps"])  # a thread's elements of a block
    for capability in (80, 90):
        for mix in ("bf16_sr", "bf16_master24", "bf16_8bit", "kept", "momentum", "average"):
            trace = trace_of(mix)
            ptx = build(gpu.update_module(trace).update, capability)
            assert wide("ld", ptx) == share * sum(dtype.itemsize for dtype in trace.tensors.values()), mix
            assert wide("st", ptx) == share * sum(store.dtype.itemsize for store in trace.stores), mix
            assert not re.findall(INEXACT, ptx), mix
        for dtype in NORM_DTYPES:
            module = gpu.norm_module(dtype)
            assert wide("ld", build(module.sum_tiles, capability)) == share * dtype.itemsize
        build(module.sum_rows, capability)
    for function, vectors in gate_cases():
        ptx = compiled(gpu.update_module(trace_of_function(function, vectors)).update, 90, gpu.OPTIONS).asm[
            "ptx"
        ]
        assert not re.findall(INEXACT, ptx), function.__name__


def compile_widening():
    """For bf16 from bf16, in tensors that torch's allocator has aligned."""
    signature = {"codes": "*u8", "scales": "*i16", "out": "*i16", "levels": "*fp32", "runs": "i32"}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(4)}
    share = gpu.BLOCK // (32 * gpu.OPTIONS["num_warps"])
    for format in FORMATS.values():
        source = ASTSource(widening.gpu_module(format.levels, RUN).widen, signature, attrs=aligned)
        ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=gpu.OPTIONS).asm["ptx"]
        assert wide("st", ptx) == 2 * share, format.name
        assert not re.findall(INEXACT, ptx), format.name


def compile_for_debugging():
    """TRITON_DEBUG=1 sets `debug`. The noise's hash overflows, which must not assert on the device."""
    kernel = gpu.update_module(trace_of("sgd")).update
    assert "overflow detected" not in compiled(kernel, 90, gpu.OPTIONS | {"debug": True}).asm["ttir"]


def compile_into_a_contested_cache():
    class Compiling:
        """With no GPU to launch on, this does the part of a first launch that uses the cache."""

        def __getitem__(self, grid):
            return lambda **options: built.append(compiled(kernel, 90, options))

    def busy_if_shared(path):  # as NFS answers while another rank is using the folder
        if path.startswith(shared):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)

    kernel, built = gpu.norm_module(torch.float32).sum_rows, []
    with (
        tempfile.TemporaryDirectory() as shared,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=shared),
        mock.patch("os.removedirs", side_effect=busy_if_shared) as removals,
    ):
        gpu.run(Compiling(), 1)
        assert removals.call_args_list[0].args[0].startswith(shared)
        assert len(built) == 1 and built[0].asm["cubin"]
        assert triton.knobs.cache.dir == shared  # the script's other kernels stay where they were


if __name__ == "__main__":
    checks = {
        "interpret": [interpret],
        "compile": [
            compile_for_gpus,
            compile_widening,
            compile_for_debugging,
            compile_into_a_contested_cache,
        ],
    }
    for check in checks[sys.argv[1]]:
        check()
