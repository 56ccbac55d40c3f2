"""NF4 against bitsandbytes, and int8 against arithmetic in fp64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import precisionwrap as pw
from precisionwrap.packed.formats import FORMATS, RUN
from tests.helpers import DEVICE

NF4, INT8 = FORMATS["nf4"], FORMATS["int8"]
FILE_DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def weights(dtype, runs=5000):
    """Runs of many sizes, of zeros, and of the values on and beside each tie between two of NF4's levels."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(runs, RUN, generator=generator) * torch.logspace(-4, 3, runs)[:, None]
    levels = torch.tensor(NF4.levels)
    ties = (levels[:-1] + levels[1:]) / 2
    edges = torch.cat([ties, ties.nextafter(levels[:-1]), ties.nextafter(levels[1:])])
    values[:40] = 0
    values[1] = -0.0
    values[2, 5] = -torch.finfo(dtype).max
    values[3:40, 0] = torch.linspace(1, 10, 37)
    values[3:40, 1 : 1 + len(edges)] = values[3:40, :1] * edges
    return values.to(dtype).view(-1)


def tiny_weights(dtype):
    """Runs around the smallest normal number, and down to those that hold a few subnormals."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(1)
    sizes = info.tiny * torch.logspace(2, torch.tensor(info.eps).log2(), 200, base=2, dtype=torch.float64)
    return (torch.randn(200, RUN, generator=generator) * sizes[:, None]).to(dtype).view(-1)


@pytest.mark.parametrize("dtype", FILE_DTYPES, ids=str)
def test_nf4_has_the_codes_and_values_of_bitsandbytes(dtype):
    bnb = pytest.importorskip("bitsandbytes.functional")
    values = torch.cat([weights(dtype), tiny_weights(dtype)])
    their_codes, state = bnb.quantize_4bit(values.view(-1, RUN), blocksize=RUN, quant_type="nf4")
    codes, scales = NF4.pack(values.to(DEVICE))
    assert scales.dtype == dtype
    assert torch.equal(codes.cpu(), their_codes.view(-1))
    assert torch.equal(scales.float().cpu(), state.absmax)
    # With AVX-512, its kernel flushes subnormals to zero.
    expected = bnb.dequantize_4bit(their_codes, state).view(-1)
    torch.testing.assert_close(NF4.unpack(codes, scales, dtype).cpu(), expected, rtol=0, atol=2e-38)


@pytest.mark.parametrize("dtype", [*FILE_DTYPES, torch.float64], ids=str)
def test_int8_takes_the_nearest_127th_of_the_largest_size(dtype):
    runs = weights(dtype if dtype != torch.float64 else torch.float32).to(DEVICE, dtype).view(-1, RUN)
    codes, scales = INT8.pack(runs.view(-1))
    assert scales.dtype == dtype and torch.equal(scales, runs.abs().amax(1))
    steps = scales.double()[:, None] / 127
    exact = codes.view(torch.int8).view(-1, RUN) * steps
    assert ((exact - runs).abs() <= 0.5001 * steps).all()
    info = torch.finfo(dtype)
    got = INT8.unpack(codes, scales, torch.float64).view(-1, RUN)
    torch.testing.assert_close(got, exact, rtol=info.eps / 2 + 2**-22, atol=info.tiny * info.eps)


@pytest.mark.parametrize("dtype", FILE_DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_dequantised_values_pack_to_the_same_codes(name, dtype):
    format = FORMATS[name]
    codes, scales = format.pack(weights(dtype).to(DEVICE))
    values = format.unpack(codes, scales, dtype)
    codes_again, scales_again = format.pack(values)
    assert torch.equal(codes_again, codes) and torch.equal(scales_again, scales)
    assert torch.equal(format.unpack(codes, scales, torch.float32), values.float())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_that_is_not_finite_is_refused(name, bad):
    values = torch.ones(3 * RUN, device=DEVICE)
    values[RUN + 1] = bad
    with pytest.raises(pw.PolicyError, match=f'"{name}" cannot pack a weight that holds NaN or infinity'):
        FORMATS[name].pack(values)


@pytest.mark.parametrize("name", FORMATS)
def test_packing_makes_no_large_temporary(name):
    values, sizes = torch.ones(1 << 22, dtype=torch.bfloat16, device=DEVICE), {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return result

    with Watch():
        codes, _ = FORMATS[name].pack(values)
    del sizes[values.data_ptr()], sizes[codes.data_ptr()]
    assert max(sizes.values()) <= 1 << 20


@pytest.mark.parametrize("name", FORMATS)
def test_a_rank_may_hold_no_run(name):
    codes, scales = FORMATS[name].pack(torch.ones(0, device=DEVICE))
    assert FORMATS[name].unpack(codes, scales, torch.bfloat16).shape == (0,)
