"""The chunked loss against each model's own, and packed rows against separate ones."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import precisionwrap as pw
from precisionwrap.ranks.startup import connect
from recipes.data.batches import Collator
from recipes.data.tokens import Tokens
from recipes.errors import RecipeError
from recipes.loss import cross_entropy
from recipes.loss.chunked import ChunkedLoss
from recipes.loss.probes import require_isolation
from tests.helpers import distance

VOCABULARY = 1000
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
CHUNKED = {
    "llama": {},
    "gpt2": {},
    "phi": {},  # its head has a bias
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.3},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    for budget in ("LOGITS_AT_A_TIME", "CPU_LOGITS_AT_A_TIME"):
        monkeypatch.setattr(cross_entropy, budget, 1)  # which leaves the least width, 128
    monkeypatch.setattr(cross_entropy, "TOKENS_AT_A_TIME", 24)


@pytest.fixture
def collate():
    return Collator(0, connect(), 2)


def build(kind, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | changes)).eval()


def sequences(*lengths):
    chance = np.random.RandomState(0)
    return [Tokens(chance.randint(3, VOCABULARY, n), np.arange(n) >= 2) for n in lengths]


def prepared(model, collate, policy="fp32"):
    loss = ChunkedLoss(model)
    wrapped = pw.wrap_model(model, policy)
    return wrapped, loss, loss.calibrate(wrapped, collate)


def assert_same_gradients(wrapped, reference):
    grads = pw.full_grads(wrapped)
    for name, param in reference.named_parameters():
        torch.testing.assert_close(grads[name], param.grad.cpu(), atol=1e-5, rtol=1e-4, msg=name)


def check_against_own_loss(model, collate):
    reference = copy.deepcopy(model).to(collate.world.device)
    wrapped, loss, chunked = prepared(model, collate)
    batch = collate([[tokens] for tokens in sequences(20, 11)])
    ours, theirs = loss(wrapped, batch), reference(**batch.inputs, attention_mask=batch.attention_mask).loss
    torch.testing.assert_close(ours, theirs)
    ours.backward()
    theirs.backward()
    assert_same_gradients(wrapped, reference)
    # Outside our forwards, the model is as it was.
    torch.testing.assert_close(wrapped(**batch.inputs).logits, reference(**batch.inputs).logits)
    return chunked


@pytest.mark.parametrize("kind", CHUNKED)
def test_loss_and_gradients_are_the_models_own(kind, collate):
    assert check_against_own_loss(build(kind, **CHUNKED[kind]), collate)


@pytest.mark.parametrize(
    ("kind", "policy", "field"),
    [
        ("gpt2", "fp32_master", "outputs"),  # tied
        ("phi", "bf16_autocast", "outputs"),  # with a bias
        ("gemma2", "bf16_sr", "outputs"),  # tied and capped
        ("phi", "bf16_autocast", "names"),
    ],
)
def test_the_loss_has_fp32_logits_where_the_head_has(collate, kind, policy, field):
    policy = pw.load_policy(policy, keep_fp32={field: ["lm_head"]})
    wrapped, loss, chunked = prepared(build(kind, **CHUNKED[kind]), collate, policy)
    batch = collate([[tokens] for tokens in sequences(20, 11)])
    results = []
    for compute in (lambda: loss(wrapped, batch), lambda: wrapped(**batch.inputs).loss):
        wrapped.zero_grad()
        (value := compute()).backward()
        results.append((value.item(), pw.full_grads(wrapped)))
    (ours, our_grads), (plain, plain_grads) = results
    assert chunked and ours == pytest.approx(plain, abs=3e-6)
    assert distance(our_grads, plain_grads) < 0.02


def test_a_model_that_does_more_to_its_logits_keeps_its_plain_loss(collate):
    model = build("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(min=-1))
    assert not check_against_own_loss(model, collate)


def test_a_loss_on_the_logits_is_not_lost_beside_the_routers(collate):
    model = build("mixtral", **CHUNKED["mixtral"])

    def add_z_loss(_, __, output):
        output.loss = output.loss + output.logits.logsumexp(-1).square().mean() / 10

    model.register_forward_hook(add_z_loss)
    assert not check_against_own_loss(model, collate)


def test_only_a_model_that_needs_the_mask_gets_it(collate):
    masks = []
    for kind in ("llama", "mixtral"):
        model = build(kind, **CHUNKED[kind])
        model.model.register_forward_pre_hook(
            lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
        )
        wrapped, loss, _ = prepared(model, collate)
        loss(wrapped, collate([[tokens] for tokens in sequences(5, 3)]))
        assert (masks[-1] is not None) == (kind == "mixtral")


def test_a_decoder_that_does_not_shift_its_labels_still_learns_the_next_token(collate):
    model = build("bart", decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=32, init_std=0.2)
    wrapped, loss, _ = prepared(model, collate)
    batch = collate([[tokens] for tokens in sequences(20, 11)])
    logits = wrapped(input_ids=batch.inputs["input_ids"]).logits[:, :-1]
    expected = F.cross_entropy(logits.flatten(0, 1), batch.inputs["labels"][:, 1:].flatten())
    torch.testing.assert_close(loss(wrapped, batch), expected)


def test_the_whole_logits_never_exist(collate):
    class Widest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    wrapped, loss, _ = prepared(build("llama"), collate)
    batch = collate([[tokens] for tokens in sequences(*[40] * 8)])
    with Widest() as widest:
        loss(wrapped, batch).backward()
    assert 0 < widest.elements < len(batch.targets) * VOCABULARY / 4


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 2**14)])
def test_slicing_costs_no_precision_in_16_bits(dtype, scale):
    torch.manual_seed(0)
    hidden, weight = torch.randn(512, 32).to(dtype), (torch.randn(VOCABULARY, 32) / 4).to(dtype)
    targets = torch.randint(VOCABULARY, (512,))

    def gradients(loss, dtype):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (hidden, weight)]
        return [grad.double() for grad in torch.autograd.grad(loss(*inputs).mean() * scale / 1024, inputs)]

    exact = gradients(lambda h, w: F.cross_entropy(h @ w.T, targets), torch.float64)
    plain = gradients(lambda h, w: F.cross_entropy((h @ w.T).float(), targets), dtype)
    ours = gradients(
        lambda h, w: cross_entropy.cross_entropy(h, w, None, targets, cross_entropy.Squash()), dtype
    )
    for truth, theirs, mine in zip(exact, plain, ours, strict=True):
        assert (mine - truth).norm() < 1.5 * (theirs - truth).norm()


def test_the_work_grows_in_step_with_the_tokens(monkeypatch):
    class Written(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if not function.is_view:
                self.elements += result.numel()
            return result

    def work(tokens):
        hidden, weight = (torch.zeros(rows, 512, requires_grad=True) for rows in (tokens, 2048))
        targets = torch.zeros(tokens, dtype=torch.long)
        with Written() as written:
            cross_entropy.cross_entropy(
                hidden, weight, None, targets, cross_entropy.Squash()
            ).sum().backward()
        return written.elements

    monkeypatch.setattr(cross_entropy, "CPU_LOGITS_AT_A_TIME", 128 * 2048)
    monkeypatch.setattr(cross_entropy, "TOKENS_AT_A_TIME", 128)
    # The head's gradient costs the same for any batch, so compare what further tokens add.
    small, middle, large = work(256), work(512), work(2048)
    assert large - middle == pytest.approx(6 * (middle - small), rel=0.01)


def test_slices_are_added_up_before_any_rounding():
    # Rows of a head share a large part, which cancels in the gradient: it is the same for every token.
    torch.manual_seed(0)
    hidden = (torch.randn(64, 32) / 8).bfloat16().requires_grad_()
    weight = (torch.randn(VOCABULARY, 32) / 4 + 4).bfloat16()
    targets = torch.randint(VOCABULARY, (64,))
    losses = cross_entropy.cross_entropy(hidden, weight, None, targets, cross_entropy.Squash())
    (ours,) = torch.autograd.grad(losses.sum(), hidden)
    (plain,) = torch.autograd.grad(
        F.cross_entropy((hidden @ weight.T).float(), targets, reduction="sum"), hidden
    )
    assert (ours != plain).float().mean() < 0.05


def test_packed_experts_are_balanced_over_real_tokens_alone(collate):
    model, (a, b, c) = build("mixtral", **CHUNKED["mixtral"]), sequences(9, 14, 6)
    reference = copy.deepcopy(model).to(collate.world.device)
    wrapped, loss, _ = prepared(model, collate)
    apart = collate([[a], [b], [c]])
    theirs = reference(**apart.inputs, attention_mask=apart.attention_mask).loss
    torch.testing.assert_close(loss(wrapped, collate([[a, b], [c]])), theirs)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_examples_do_not_see_each_other(kind, collate):
    model, (a, b, c) = build(kind), sequences(9, 14, 6)
    reference = copy.deepcopy(model).to(collate.world.device)
    wrapped, loss, _ = prepared(model, collate)
    require_isolation(wrapped, collate)
    ours = loss(wrapped, packed := collate([[a, b], [c]]))
    alone = [collate([[tokens]]) for tokens in (a, b, c)]
    theirs = sum(reference(**batch.inputs).loss * batch.weight for batch in alone) / packed.weight
    torch.testing.assert_close(ours, theirs)
    ours.backward()
    theirs.backward()
    assert_same_gradients(wrapped, reference)


@pytest.mark.parametrize("kind", ["mamba", "bloom"])
def test_packing_is_refused_where_examples_would_leak(kind, collate):
    with pytest.raises(RecipeError, match="pack=false"):
        require_isolation(prepared(build(kind), collate)[0], collate)
