"""The kernels that widen packed weights, against the eager code."""

import itertools
import os
import platform
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

from precisionwrap.codegen import widening
from precisionwrap.errors import RankWarning
from precisionwrap.packed import widen as widen_module
from precisionwrap.packed.formats import FORMATS, RUN
from precisionwrap.packed.widen import widen
from tests.helpers import DEVICE
from tests.packed.widen_cases import assert_widens_as_eager

NF4, BF16 = FORMATS["nf4"], torch.bfloat16


@pytest.fixture
def no_built_kernel():
    widen_module._kernel.cache_clear()
    yield
    widen_module._kernel.cache_clear()


@pytest.mark.sweep
@pytest.mark.parametrize("out_dtype", widening.DTYPES, ids=str)
@pytest.mark.parametrize("file_dtype", widening.DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_a_kernel_gives_the_eager_bits(name, file_dtype, out_dtype):
    launch = widen_module._kernel(FORMATS[name], file_dtype, out_dtype, DEVICE)
    assert_widens_as_eager(launch, FORMATS[name], file_dtype, out_dtype, DEVICE)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the option is x86's")
def test_a_processor_without_shuffles_gives_the_same_bits(monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -mno-ssse3")
    launch = widening.native_kernel(NF4.levels, RUN, BF16, BF16)
    assert_widens_as_eager(launch, NF4, BF16, BF16, torch.device("cpu"))


def test_generating_without_the_compiler_keeps_the_kernel(monkeypatch):
    codes, scales = NF4.pack(torch.randn(4 * RUN, dtype=BF16, device=DEVICE))
    out = NF4.unpack(codes, scales, BF16)
    expected = out.clone()
    widen(NF4, codes, scales, out)
    monkeypatch.setattr(type(NF4), "unpack_into", pytest.fail)
    with torch.compiler.set_stance("force_eager"):
        widen(NF4, codes, scales, out.zero_())
    assert torch.equal(out, expected)


@pytest.mark.parametrize("fault", ["cannot be built", "is wrong"])
def test_a_bad_kernel_gives_way_to_the_eager_code(fault, monkeypatch, no_built_kernel):
    def build(*_):
        if fault == "cannot be built":
            raise FileNotFoundError("no compiler")
        return lambda codes, scales, out: out.zero_()

    monkeypatch.setattr(widening, "native_kernel", build)
    monkeypatch.setattr(widening, "gpu_kernel", build)
    codes, scales = NF4.pack(torch.randn(4 * RUN, device=DEVICE))
    out = torch.empty(4 * RUN, dtype=BF16, device=DEVICE)
    with pytest.warns(
        RankWarning, match="widens nf4 weights cannot be built here .(no compiler|its results differ)"
    ):
        widen(NF4, codes, scales, out)
    with warnings.catch_warnings(action="error"):
        widen(NF4, codes, scales, out.zero_())
    assert torch.equal(out, NF4.unpack(codes, scales, BF16))


def test_what_no_kernel_takes_is_widened_eagerly():
    for dtype, stride in itertools.product([torch.float64, BF16], [1, 2]):
        codes, scales = NF4.pack(torch.randn(4 * RUN, dtype=dtype, device=DEVICE))
        out = torch.empty(4 * RUN, dtype=BF16, device=DEVICE)
        widen(NF4, codes, scales.repeat_interleave(stride)[::stride], out)
        assert torch.equal(out, NF4.unpack(codes, scales, BF16))


def test_a_fake_tensor_has_no_address_to_write_to():
    codes, scales = NF4.pack(torch.randn(4 * RUN, dtype=BF16, device=DEVICE))
    with FakeTensorMode(allow_non_fake_inputs=True):
        out = torch.empty(4 * RUN, dtype=BF16, device=DEVICE)
    assert not widen_module._can_launch_on(codes, scales, out)


def test_no_kernel_writes_outside_its_tensor():
    codes, scales = NF4.pack(torch.randn(4 * RUN, dtype=BF16, device=DEVICE))
    out = torch.empty(4 * RUN, dtype=BF16, device=DEVICE)
    with pytest.raises(ValueError, match="128 bytes and 4 scales are not 192 nf4 weights"):
        widen(NF4, codes, scales, out[RUN:])
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        widen(NF4, codes, scales, out)
