"""16-bit products from widened operands."""

import pytest
import torch
import torch.nn.functional as F

from recipes.model import widening
from recipes.model.widening import slow_dtypes, widened_products
from tests.recipes.runs import run

BOTH = {torch.bfloat16, torch.float16}
PRODUCTS = {
    torch.mm: [(9, 700), (700, 30)],
    torch.addmm: [(30,), (9, 700), (700, 30)],
    torch.bmm: [(2, 9, 700), (2, 700, 30)],
    torch.baddbmm: [(1, 9, 30), (2, 9, 700), (2, 700, 30)],
}


def widenings(action):
    """How many tensors torch converts while doing this."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return sum(event.name == "aten::_to_copy" for event in profile.events())


@pytest.mark.parametrize("dtype", sorted(BOTH, key=str))
@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: product.__name__)
def test_a_product_is_the_fp32_one_rounded_once(product, dtype):
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(dtype) for shape in PRODUCTS[product]]
    options = {"beta": 0.5, "alpha": 3} if len(operands) == 3 else {}
    expected = product(*(operand.float() for operand in operands), **options).to(dtype)
    out = torch.empty_like(expected)
    with widened_products(BOTH):
        assert widenings(lambda: product(*operands, **options, out=out)) == len(operands)
        torch.testing.assert_close(product(*operands, **options), expected, rtol=0, atol=0)
    torch.testing.assert_close(out, expected, rtol=0, atol=0)


def test_torch_keeps_its_own_kernels_for_fast_dtypes_and_afterwards():
    matrix = torch.ones(4, 4, dtype=torch.bfloat16)
    with widened_products({torch.float16}):
        assert widenings(lambda: matrix @ matrix) == 0
    with pytest.raises(RuntimeError, match="same dtype"), widened_products(BOTH):
        matrix @ matrix.float()
    assert widenings(lambda: matrix @ matrix) == 0


@pytest.mark.parametrize("masked", [False, True])
def test_attentions_gradients_are_as_near_the_truth_as_torchs(masked):
    torch.manual_seed(0)
    *inputs, outer = (torch.randn(2, 2, 40, 16).bfloat16() for _ in range(4))
    options = {"attn_mask": torch.ones(40, 40).tril().bool()} if masked else {"is_causal": True}

    def gradients(dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = F.scaled_dot_product_attention(*leaves, **options)
        return torch.stack(torch.autograd.grad(output, leaves, outer.to(dtype))).double()

    truth, theirs = gradients(torch.float64), gradients(torch.bfloat16)
    with widened_products(BOTH):
        ours = gradients(torch.bfloat16)
    assert not torch.equal(ours, theirs) and (ours - truth).norm() <= (theirs - truth).norm()


@pytest.mark.parametrize(
    ("kernels", "features", "slow"),
    [
        ("AVX512", ["avx512_f"], BOTH),
        ("AVX512", ["avx512_bf16"], {torch.float16}),
        ("AVX512", ["amx_bf16", "avx512_fp16"], set()),
        ("AVX2", ["amx_bf16", "avx512_fp16"], BOTH),
        ("SVE256", ["bf16", "fp16_arith"], set()),
    ],
)
def test_the_processors_features_decide(monkeypatch, kernels, features, slow):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: kernels)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert slow_dtypes(torch.device("cpu")) == slow
    assert slow_dtypes(torch.device("cuda")) == set()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="only a CPU's products are widened")
@pytest.mark.parametrize("policy", ["fp32_master", "bf16_autocast activations=selective"])
def test_a_run_widens_its_products_and_learns_the_same(tmp_path, base, monkeypatch, policy):
    seen, product = set(), widening._product

    def watched(kernel, dtypes, keys, *operands, **options):
        seen.add(operands[0].dtype)
        return product(kernel, dtypes, keys, *operands, **options)

    monkeypatch.setattr(widening, "_product", watched)
    runs = []
    for dtypes in (set(), BOTH):
        monkeypatch.setattr("recipes.launch.start.slow_dtypes", lambda device, dtypes=dtypes: dtypes)
        runs.append(run(tmp_path / str(len(dtypes)), f"{base} max_steps=2 policy={policy}"))
        assert (torch.bfloat16 in seen) == bool(dtypes)
    for key in ("loss", "grad_norm"):
        assert runs[1].column(key) == pytest.approx(runs[0].column(key), rel=3e-3)
