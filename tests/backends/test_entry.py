"""Every way of calling the model is under the policy, and sees its arguments as they are."""

import collections
import copy
import functools
import inspect
import pickle
import types
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from tests.backends.coder import Coder, batch, plain_gradients
from tests.helpers import (
    DEVICE,
    assert_identical,
    distance,
    on_ranks,
    tensor,
)  # fmt: skip
from tests.zoo import LLAMA


def gradients(call, backend, **options):
    original = Coder()
    model = pw.wrap_model(original, "fp32_master", backend, **options)
    output = call(model, original)
    assert output.dtype == torch.float32
    output.square().sum().backward()
    return pw.full_grads(model)


def replace_forward(target, owner):
    own = type(owner).forward
    target.forward = types.MethodType(lambda _, x: own(owner, x), target)
    return target


def wrap_forward(target):
    own = target.forward
    target.forward = functools.wraps(own)(lambda x: own(x))
    return target


CALLS = {
    "original": lambda model, original: original(batch()),
    "original.forward": lambda model, original: original.forward(batch()),
    "model.forward": lambda model, original: model.forward(batch()),
    "original replaced": lambda model, original: replace_forward(original, original)(batch()),
    "model replaced": lambda model, original: replace_forward(model, original)(batch()),
    "original wrapped": lambda model, original: wrap_forward(original)(batch()),
    "model wrapped": lambda model, original: wrap_forward(model).forward(batch()),
    "compiled original": lambda model, original: torch.compile(original, backend="eager")(batch()),
    "inputs on the CPU": lambda model, original: model(batch().cpu()),
}


@on_ranks()
def test_every_way_of_calling_is_under_the_policy(backend):
    torch.compiler.reset()
    expected = gradients(lambda model, _: model(batch()), backend)
    assert 0 < distance(expected, plain_gradients(lambda model, x: model(x).square().sum().backward())) < 0.03
    with warnings.catch_warnings(action="error", category=pw.PrecisionWarning):
        for call in CALLS.values():
            assert_identical(gradients(call, backend), expected)


@on_ranks()
def test_named_methods_are_under_the_policy(backend):
    def as_forward(model, original):
        original.forward = original.encode
        return model(batch())

    expected = gradients(as_forward, backend)
    for call in (lambda model, _: model.encode(batch()), lambda _, original: original.encode(batch())):
        assert_identical(gradients(call, backend, methods=["encode"]), expected)
    whole = gradients(lambda model, _: model(batch()), backend)
    assert_identical(gradients(lambda model, _: model(batch()), backend, methods=["encode"]), whole)
    for methods, message in [(["encod"], 'no such method. Closest: "encode"'), (["last"], "is a submodule")]:
        with pytest.raises(pw.PolicyError, match=message):
            pw.wrap_model(Coder(), "fp32", backend, methods=methods)


@on_ranks("single", "ddp")
def test_a_named_method_that_forward_recomputes(backend):
    def recomputing(model, original):
        original.forward = lambda x: original.last(
            checkpoint(lambda x: original.encode(x).exp(), x, use_reentrant=False)
        )
        return model(batch())

    assert_identical(gradients(recomputing, backend, methods=["encode"]), gradients(recomputing, backend))


@on_ranks("single", "fsdp2")
def test_both_objects_show_the_models_signature(backend):
    original = LLAMA.build()
    before = {name: inspect.signature(getattr(original, name)) for name in ("forward", "generate")}
    model = pw.wrap_model(original, "fp32_master", backend)
    for name, signature in before.items():
        assert (
            inspect.signature(getattr(model, name)) == inspect.signature(getattr(original, name)) == signature
        )
    prompt, options = (
        tensor([[5, 6]], torch.long),
        {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False},
    )
    assert original.generate(prompt, **options).tolist() == model.generate(prompt, **options).tolist()


@on_ranks("single", "ddp", policy=["fp32_master", "bf16_sr"])
def test_a_copy_of_the_original_is_independent_and_outside_the_policy(backend, policy):
    original = Coder()
    model = pw.wrap_model(original, policy, backend, methods=["encode"])
    before = pw.full_state_dict(model)
    stored = pw.load_policy(policy).param_dtype
    for duplicate, dtype in [
        (copy.deepcopy(original), torch.float32),
        (pickle.loads(pickle.dumps(original)), stored),
    ]:
        assert duplicate.encode(batch()).dtype == duplicate(batch()).dtype == dtype
        duplicate(batch()).sum().backward()
        torch.optim.SGD(duplicate.parameters(), lr=1).step()
        assert not torch.equal(duplicate.last.bias.cpu(), before["last.bias"])
        assert pw.wrap_model(duplicate, "fp32", backend)(batch()).isfinite().all()
    assert_identical(pw.full_state_dict(model), before)
    assert all(param.grad is None for param in model.parameters())


class Sharer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, shared, seen):
        shared[len(shared)] = self.linear(x + sum(shared.values()))
        seen.append(x)
        return x.tanh(), shared


class Sharers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(3, 3), nn.ModuleList(Sharer() for _ in range(3))

    def forward(self, x, shared):
        x, handed_on, seen = self.first(x), shared, []
        for block in self.blocks:
            x, handed_on = block(x, handed_on, seen=seen)
        return sum(value.float().square().sum() for value in shared.values()) + x.sum(), len(seen)


@on_ranks(kind=["defaultdict", "UserDict", "OrderedDict"], kept=[[], ["blocks.1"]])
def test_what_blocks_write_into_a_shared_mapping_is_seen(backend, kind, kept):
    kind = getattr(collections, kind)
    plain, shared = Sharers().to(DEVICE), kind()
    model = pw.wrap_model(Sharers(), pw.load_policy("fp32_master", keep_fp32={"names": kept}), backend)
    loss, count = model(batch(0), shared)
    loss.backward()
    plain(batch(0), kind())[0].backward()
    assert len(shared) == 3 and (kept or count == 3)
    assert distance(pw.full_grads(model), {name: p.grad.cpu() for name, p in plain.named_parameters()}) < 0.02
