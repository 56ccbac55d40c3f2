"""Run by test_triton.py in processes of their own, since Triton reads TRITON_INTERPRET as it is imported."""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from precisionwrap.codegen import gpu
from tests.optim.kernel_cases import MIXES, assert_sums_as_eager, assert_updates_as_eager, trace_of

CPU = torch.device("cpu")
NORM_DTYPES = (torch.bfloat16, torch.float32)
ARGUMENTS = {"table": "*i64", "rows": "i32", "all_scalars": "*fp32"}
ARGUMENTS |= dict.fromkeys(("ceilings", "of_tiles", "sums"), "*fp64")


def interpret():
    for mix in MIXES:
        assert_updates_as_eager(gpu, mix, CPU)
    assert_updates_as_eager(gpu, "sgd", CPU, gated=True)
    for dtype in NORM_DTYPES:
        assert_sums_as_eager(gpu, dtype, CPU)


def build(kernel, capability):
    """The kernel's PTX, once its machine code is seen to keep everything in registers."""
    source = ASTSource(kernel, {name: ARGUMENTS[name] for name in kernel.arg_names})
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=gpu.OPTIONS)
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
            # The interpreter cannot show these, and each would change bits.
            assert not re.findall(
                r"\b(?:fma|div\.full|\w+\.approx|(?:add|sub|mul|div|sqrt)[.\w]*\.ftz)\.", ptx
            ), mix
        for dtype in NORM_DTYPES:
            module = gpu.norm_module(dtype)
            assert wide("ld", build(module.sum_tiles, capability)) == share * dtype.itemsize
        build(module.sum_rows, capability)


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
