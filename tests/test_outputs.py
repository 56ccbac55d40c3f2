"""`keep_fp32.outputs`: linear layers that return their product unrounded."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from tests.helpers import DEVICE, DISTRIBUTED, assert_identical, on_ranks, rank, world_size


class Tiny(nn.Module):
    def __init__(self, tied=True, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(48, 32), nn.Linear(32, 48)
        self.recompute = recompute
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        hidden = self.table(ids) / 8
        return checkpoint(self.head, hidden, use_reentrant=False) if self.recompute else self.head(hidden)


def ids(seed):
    return torch.randperm(48, generator=torch.Generator().manual_seed(seed))[:15].view(3, 5).to(DEVICE)


def loss_of(logits):
    return logits.logsumexp(-1).mean()


def wrapped(model, preset="fp32_master", backend="single", outputs=("head",), **overrides):
    return pw.wrap_model(model, pw.load_policy(preset, keep_fp32={"outputs": outputs}, **overrides), backend)


def by_hand(seed, dtype, tied):
    """The fp64 product of 16-bit operands, and a plain 16-bit layer's gradients for the loss of fp32 logits."""
    model = Tiny(tied).to(DEVICE, dtype)
    hidden = model.table(ids(seed)) / 8
    exact = F.linear(hidden.double(), model.head.weight.double(), model.head.bias.double()).detach()
    (incoming,) = torch.autograd.grad(loss_of(logits := exact.float().requires_grad_()), logits)
    model.head(hidden).backward(incoming.to(dtype))
    return exact, {name: param.grad.float().cpu() for name, param in model.named_parameters()}


@on_ranks(("single", 1), ("all", 2))
def test_logits_are_unrounded_and_gradients_are_the_same_everywhere(backend):
    for preset, dtype, tied in [
        ("fp32_master", torch.bfloat16, True),
        ("fp16_master", torch.float16, True),
        ("bf16_autocast", torch.bfloat16, False),
    ]:
        references = [by_hand(seed, dtype, tied) for seed in range(world_size())]
        expected = {name: sum(r[1][name] for r in references) / world_size() for name in references[0][1]}
        first = None
        for each in DISTRIBUTED if backend == "all" else [backend]:
            for recompute in (False, True):
                model = wrapped(Tiny(tied, recompute), preset, each, output_dtype=None, loss_scale=None)
                logits = model(ids(rank()))
                assert logits.dtype == torch.float32
                assert (logits - references[rank()][0]).abs().max() < 1e-5
                loss_of(logits).backward()
                assert_identical(pw.full_grads(model), first := first or pw.full_grads(model))
        torch.testing.assert_close(first, expected, rtol=2e-2, atol=1e-5)


def test_backward_is_a_plain_layers():
    incoming, grads = torch.randn(3, 5, 48, generator=torch.Generator().manual_seed(0)).to(DEVICE), []
    for outputs in ((), ("head",)):
        model = wrapped(Tiny(), outputs=outputs)
        model(ids(0)).backward(incoming)
        grads.append(pw.full_grads(model))
    assert_identical(*grads)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_output_dtype_that_rounds_them_again_warns(dtype, recwarn):
    wrapped(Tiny(), outputs=(), output_dtype=dtype)
    wrapped(Tiny(), output_dtype="float32")
    wrapped(Tiny(), output_dtype=None)
    assert not [w for w in recwarn if w.category is pw.PrecisionWarning]
    with pytest.warns(pw.PrecisionWarning, match="keep_fp32.outputs is set, but output_dtype"):
        wrapped(Tiny(), output_dtype=dtype)


def test_storage_and_ties_stay_and_describe_says_why():
    model = wrapped(Tiny(), "bf16_sr")
    assert model.head.weight is model.table.weight and model.head.weight.dtype == torch.bfloat16
    assert "keep_fp32.outputs: head" in pw.describe(model)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x).tanh()


def test_compiled_blocks_share_one_graph():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Block() for _ in range(3)))

    torch.compiler.reset()
    counter, compiled, results = CompileCounterWithBackend("aot_eager"), build(), []
    for block in compiled:
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    for model in (compiled, build()):
        model = wrapped(model, outputs=("*.linear",))
        (output := model(torch.ones(2, 16, device=DEVICE, requires_grad=True))).sum().backward()
        results.append({"output": output, **pw.full_grads(model)})
    assert_identical(*results)
    assert counter.frame_count == 1 and not torch.equal(output, output.bfloat16().float())


def test_float8_leaves_them_alone():
    layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    model = wrapped(layers, "fp8", outputs=("1",), float8={"emulate": True})
    assert [type(layer) is nn.Linear for layer in layers] == [False, True, True]
    assert "in keep_fp32.outputs" in pw.describe(model)


def test_a_copy_is_outside_the_policy():
    wrapped(original := Tiny(), "bf16_sr")
    for twin in (copy.deepcopy(original).bfloat16(), pickle.loads(pickle.dumps(original))):
        assert twin.head(twin.table(ids(0))).dtype == torch.bfloat16
        assert "keep_fp32.outputs" in pw.describe(wrapped(twin))


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("table", "Embedding, not a plain torch.nn.Linear.*keep_fp32.names"),
        ("scaled", "Scaled, not a plain"),
        ("pair", "from among pair.0"),
        ("attention.out_proj", "is never called"),
        ("patched", "another forward"),
        ("haed", 'matches nothing.*Closest: "head"'),
    ],
)
def test_any_other_match_is_refused(name, message):
    model = Tiny()
    model.scaled, model.pair = Scaled(2, 2), nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model.attention, model.patched = nn.MultiheadAttention(4, 1), nn.Linear(2, 2)
    model.patched.forward = lambda x: x
    with pytest.raises(pw.PolicyError, match=message):
        wrapped(model, outputs=(name,))
