"""Every route to a gradient is under the policy, or right, or loud."""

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
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    NO_CLIP,
    SHARDED,
    Dot,
    assert_identical,
    distance,
    eager,
    on_ranks,
    rank,
    step,
    tensor,
    world_size,
    wrapped_sgd,
)  # fmt: skip
from tests.zoo import LLAMA


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks, self.last = (
            nn.Linear(3, 6),
            nn.ModuleList([Block(), Block()]),
            nn.Linear(6, 3),
        )
        self.probe = nn.Parameter(torch.randn(6))

    def encode(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x, scale=1.0):
        code = self.encode(x)
        self.aside = code.detach() @ self.probe
        return self.last(code) * scale


def batch(on_rank=None):
    generator = torch.Generator().manual_seed(rank() if on_rank is None else on_rank)
    return torch.randn(4, 3, generator=generator).to(DEVICE)


def plain_gradients(backward):
    """The mean over ranks of what `backward(model, batch)` gives in plain torch."""
    model = Coder().to(DEVICE)
    for other in range(world_size()):
        backward(model, batch(other))
    return {
        n: (p * 0 if p.grad is None else p.grad).detach().cpu() / world_size()
        for n, p in model.named_parameters()
    }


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
    for duplicate in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        assert (
            duplicate.encode(batch()).dtype == duplicate(batch()).dtype == pw.load_policy(policy).param_dtype
        )
        duplicate(batch()).sum().backward()
        torch.optim.SGD(duplicate.parameters(), lr=1).step()
        assert not torch.equal(duplicate.last.bias.cpu(), before["last.bias"])
        assert pw.wrap_model(duplicate, "fp32", backend)(batch()).isfinite().all()
    assert_identical(pw.full_state_dict(model), before)
    assert all(param.grad is None for param in model.parameters())


OUTSIDE = {
    "method": lambda model, x: model.encode(x).square().sum().backward(),
    "child": lambda model, x: model.first(x).square().sum().backward(),
    "unit": lambda model, x: model.blocks[0](x.repeat(1, 2)).square().sum().backward(),
    "beside forward": lambda model, x: model.first(model(x)).square().sum().backward(),
}


@on_ranks(route=OUTSIDE)
def test_a_call_outside_the_policy_is_right_and_warns_once_or_is_refused(backend, route):
    model = pw.wrap_model(Coder(), "fp32", backend)
    if backend in SHARDED:
        with pytest.raises(pw.PolicyError, match=r"outside the .*methods=\[...\]"):
            OUTSIDE[route](model, batch())
        route = lambda model, x: model(x).sum().backward()  # noqa: E731
        route(model, batch())
    else:
        route = OUTSIDE[route]
        with pytest.warns(pw.PrecisionWarning, match="outside the policy") as caught:
            for _ in range(3):
                model.zero_grad()
                route(model, batch())
        assert len(caught) == 1
    assert distance(pw.full_grads(model), plain_gradients(route)) < 1e-6


def feature_loss(model, x, name):
    seen = []
    hook = model.get_submodule(name).register_forward_hook(lambda *call: seen.append(call[-1]))
    output = model(x)
    hook.remove()
    return output, seen[0].square().sum()


def aside_loss(model, x):
    model(x)
    model.aside.square().sum().backward()


@on_ranks(shard=["zero2", "zero3"])
def test_a_loss_on_a_feature_from_inside_is_right(backend, shard):
    names = ["first", "blocks.0", "blocks.1.up", "blocks.0.norm"]
    routes = [lambda model, x, name=name: feature_loss(model, x, name)[1].backward() for name in names]
    routes += [lambda model, x: sum(part.sum() for part in feature_loss(model, x, "blocks.1.up")).backward()]
    model = pw.wrap_model(Coder(), "fp32", {"name": backend, "shard": shard})
    for route in [*routes, aside_loss, *routes]:
        model.zero_grad()
        route(model, batch())
        assert distance(pw.full_grads(model), plain_gradients(route)) < 1e-6


@on_ranks()
def test_a_separate_backward_of_an_auxiliary_loss(backend):
    def route(model, x):
        output, auxiliary = feature_loss(model, x, "blocks.1.up")
        output.sum().backward(retain_graph=True)
        auxiliary.backward()

    model = pw.wrap_model(Coder(), "fp32", backend)
    if backend == "fsdp1":
        with pytest.raises(pw.PolicyError, match="second one"):
            route(model, batch())
    else:
        route(model, batch())
        assert distance(pw.full_grads(model), plain_gradients(route)) < 1e-6


@on_ranks(*DISTRIBUTED)
def test_a_ddp_around_the_model_is_refused(backend):
    original = Coder()
    model = pw.wrap_model(original, "fp32", backend)
    for inner in (model, original):
        with pytest.raises(pw.PolicyError, match="put around a wrapped model"):
            DistributedDataParallel(inner)
    if backend == "ddp":
        with pytest.raises(pw.PolicyError, match="put around a wrapped model"):
            DistributedDataParallel(nn.Sequential(model))(batch())


@on_ranks(scale=[None, 64.0], max_norm=[0.01, 1.0])
def test_torchs_clip_is_right_or_warns_in_the_first_step(backend, scale, max_norm):
    model, optimizer = wrapped_sgd(Coder(), "fp32", backend, loss_scale=scale, clip=NO_CLIP)
    optimizer.backward(model(batch()).sum())
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = pw.full_grads(model)
    assert ["precisionwrap.clip_grad_norm_" in str(w.message) for w in caught] == (
        [True] if scale or backend == "fsdp1" else []
    )
    if not caught:
        whole = plain_gradients(lambda model, x: model(x).sum().backward())
        norm = nn.utils.get_total_norm(list(whole.values()))
        assert distance(got, {name: grad * min(1, max_norm / norm) for name, grad in whole.items()}) < 1e-5


@on_ranks()
def test_an_optimizer_stepped_from_gradient_hooks(backend):
    model = pw.wrap_model(Dot([1.0]), "fp32", backend)
    (weight,) = model.parameters()
    optimizer = torch.optim.SGD([weight], lr=0.5)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    expect = (
        pytest.warns(pw.PrecisionWarning, match="gradient hook")
        if backend == "single"
        else pytest.raises(pw.PolicyError, match="gradient hook")
    )
    with expect:
        model(tensor([1.0])).backward()
    assert pw.full_state_dict(model)["w"].item() == (0.5 if backend == "single" else 1)


@on_ranks()
def test_gradients_assigned_by_hand_step(backend):
    model, optimizer = wrapped_sgd(Dot([1.0, 1.0]), "fp16_master", backend, loss_scale=8, clip=NO_CLIP)
    optimizer.backward(model(tensor([1, 1])))
    model.zero_grad()
    for param in model.parameters():
        param.grad = torch.full_like(param, 0.25)
    optimizer.step()
    assert pw.full_state_dict(model)["w"].tolist() == [0.75, 0.75]


@on_ranks(*SHARDED)
def test_a_gradient_penalty_is_refused_on_shards_and_input_gradients_are_right(backend):
    model, x = pw.wrap_model(Coder(), "fp32", backend), batch().requires_grad_()
    with pytest.raises(pw.PolicyError, match="gradient penalty.*Use ddp"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    model(x).sum().backward()
    (got,), (expected,) = (torch.autograd.grad(m(x).sum(), x) for m in (model, Coder().to(DEVICE)))
    assert torch.allclose(got, expected, atol=1e-6)
    assert distance(pw.full_grads(model), plain_gradients(lambda model, x: model(x).sum().backward())) < 1e-6


@on_ranks()
def test_a_penalty_on_the_weights(backend):
    def in_the_loss(model, x):
        (model(x).square().mean() + 0.1 * sum(p.square().sum() for p in model.parameters())).backward()

    model, expected = pw.wrap_model(Coder(), "fp32", backend), plain_gradients(in_the_loss)
    with warnings.catch_warnings(action="error", category=pw.PrecisionWarning):
        if backend in SHARDED:
            with pytest.raises(pw.PolicyError, match="weight_decay, or add"):
                in_the_loss(model, batch())
            model.zero_grad()
            model(batch()).square().mean().backward()
            for param in model.parameters():
                if param.grad is not None:
                    param.grad = param.grad + 2 * 0.1 * param.detach()
        else:
            in_the_loss(model, batch())
        assert distance(pw.full_grads(model), expected) < 1e-6
        if backend == "fsdp2":
            model.zero_grad()
            penalty = sum(p.square().sum().full_tensor() for p in model.parameters())
            (model(batch()).square().mean() + 0.1 * penalty).backward()
            assert distance(pw.full_grads(model), expected) < 1e-6


@on_ranks(shard=["zero2", "zero3"])
def test_assigning_data(backend, shard):
    model, optimizer = wrapped_sgd(
        Dot([1.0, 1.0]), "fp32", {"name": backend, "shard": shard}, 0.25, clip=NO_CLIP
    )
    model(tensor([1, 1]))
    for param in model.parameters():
        param.data = param.data * 2
    if backend == "fsdp2":
        with pytest.raises(pw.PolicyError, match="assigned on w.*copy_"):
            model(tensor([1, 1]))
        return
    assert model(tensor([1, 1])).item() == 4
    step(model, optimizer, tensor([1, 1]))
    assert pw.full_state_dict(model)["w"].tolist() == [1.75, 1.75]
    if backend == "fsdp1":
        param.data = tensor([1, 1])
        with pytest.raises(pw.PolicyError, match="load_state_dict"):
            model(tensor([1, 1]))


class Quantiser(nn.Module):
    def __init__(self, move, starts_at):
        super().__init__()
        self.project, self.codebook = nn.Linear(2, 2), nn.Parameter(torch.zeros(4, 2), requires_grad=False)
        self.move, self.waits = move, starts_at

    def forward(self, x):
        self.waits -= 1
        if self.waits < 0:
            with torch.no_grad():
                MOVES[self.move](self.codebook)
        return (self.project(x) - self.codebook).square().mean()


MOVES = {
    "in place": lambda weight: weight.mul_(0.5).add_(0.5),
    "on data": lambda weight: weight.data.mul_(0.5).add_(0.5),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 0.5 + 0.5),
}


@on_ranks(change=[("in place", 0), ("in place", 2), ("on data", 0), ("assigned", 2)])
def test_a_weight_that_forward_changes_is_kept_or_refused(backend, change):
    model, optimizer = wrapped_sgd(Quantiser(*change), "fp32_master", backend, 0.1)
    alone = backend == "single"
    with (
        pytest.warns(pw.PrecisionWarning, match="codebook")
        if alone
        else pytest.raises(pw.PolicyError, match="changed codebook")
    ):
        for _ in range(3 + change[1]):
            step(model, optimizer, torch.ones(4, 2, device=DEVICE))
    assert pw.full_state_dict(model)["codebook"].unique().tolist() == [0.875 if alone else 0]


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


@on_ranks(*SHARDED)
def test_a_part_of_a_block_that_the_root_calls_is_refused(backend):
    original = Coder()
    original.forward = lambda x: original.blocks[0].up(original.encode(x))
    with pytest.raises(pw.PolicyError, match="blocks.0.up.weight was called from outside its block.*use ddp"):
        pw.wrap_model(original, "fp32", backend)(batch())


@on_ranks(*DISTRIBUTED)
def test_a_step_straight_after_a_failed_backward_changes_nothing(backend):
    model, optimizer = wrapped_sgd(Coder(), "fp32", backend)
    before, x = pw.full_state_dict(model), batch().requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.backward(model(x).sum())
    with pytest.warns(pw.PrecisionWarning, match="half written"):
        optimizer.step()
    assert_identical(pw.full_state_dict(model), before)
    optimizer.backward(model(batch()).sum())
    assert distance(pw.full_grads(model), plain_gradients(lambda model, x: model(x).sum().backward())) < 1e-6


@on_ranks("fsdp2")
def test_a_mesh_with_a_model_parallel_dimension_is_refused(backend):
    mesh = init_device_mesh(DEVICE.type, (1, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(pw.PolicyError, match='named "tp"'):
        pw.wrap_model(Coder(), "fp32", backend, mesh=mesh)


@on_ranks("single", "fsdp2")
def test_reloading_weights_biases_no_update(backend, tmp_path):
    def train(model, optimizer, rounds):
        for _ in range(rounds):
            model.load_state_dict(model.state_dict())
            step(model, optimizer, torch.ones(4096, device=DEVICE))
        return pw.full_state_dict(model)

    def build():  # each update is a sixteenth of a bf16 step
        return wrapped_sgd(Dot(torch.full((4096,), 1.5)), "bf16_master24", backend, 2**-11, clip=NO_CLIP)

    with eager():
        first, second = build(), build()
        train(*first, 32)
        pw.save_checkpoint(tmp_path / "saved", *first)
        pw.load_checkpoint(tmp_path / "saved", *second)
        weights = train(*first, 32)
        assert_identical(train(*second, 32), weights)
    moved = 1.5 - weights["w"].float()
    assert moved.mean().item() == pytest.approx(64 * 2**-11, rel=0.05)
    assert (moved == 0).float().mean() < 0.05
