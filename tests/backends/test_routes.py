"""A gradient that does not come from the model's outputs is right, or loud."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from tests.backends.coder import Coder, batch, plain_gradients
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    NO_CLIP,
    SHARDED,
    Dot,
    assert_identical,
    distance,
    on_ranks,
    tensor,
    world_size,
    wrapped_sgd,
)  # fmt: skip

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
                penalty = 2 * 0.1 * param.detach()
                param.grad = penalty if param.grad is None else param.grad + penalty
        else:
            in_the_loss(model, batch())
        assert distance(pw.full_grads(model), expected) < 1e-6
        if backend == "fsdp2":
            model.zero_grad()
            penalty = sum(p.square().sum().full_tensor() for p in model.parameters())
            (model(batch()).square().mean() + 0.1 * penalty).backward()
            assert distance(pw.full_grads(model), expected) < 1e-6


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


@on_ranks(*SHARDED)
def test_a_backward_to_named_shards_is_refused(backend):
    model, optimizer = wrapped_sgd(Coder(), "fp32", backend)
    with pytest.raises(pw.PolicyError, match="Leave inputs out"):
        optimizer.backward(model(batch()).sum(), inputs=list(model.parameters()))


@on_ranks(shard=["zero2", "zero3"])
def test_a_failed_forward_keeps_the_gradients_so_far(backend, shard):
    model = pw.wrap_model(Coder(), "fp32", {"name": backend, "shard": shard})
    (model(batch()).sum() / 2).backward()
    hook = model.blocks[1].down.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(batch())
    hook.remove()
    (model(batch()).sum() / 2).backward()
    assert distance(pw.full_grads(model), plain_gradients(lambda model, x: model(x).sum().backward())) < 1e-6


class Branch(nn.Module):
    """On a batch of sequences, a linear layer with a bias returns a view of its product."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 7), nn.Linear(7, 3)

    def forward(self, x, shared):
        return self.down(self.up(x * shared).tanh()), shared.view_as(shared)


class AddsInPlace(nn.Module):
    def __init__(self, checkpointing=None):
        super().__init__()
        self.checkpointing = checkpointing
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
        self.blocks = nn.ModuleList(Branch() for _ in range(3))

    def forward(self, x):
        run = self.run_blocks
        if self.checkpointing:
            run = partial(checkpoint, run, use_reentrant=self.checkpointing == "reentrant")
        return self.last(run(x, self.first(x)))

    def run_blocks(self, x, shared):
        for block in self.blocks:
            out, shared = block(x, shared)
            out += x
            x = out
        return x


def scaled_in_place(model, x):
    output = model(x.view(2, 2, 3))
    output /= 2
    return output.square().sum()


@on_ranks(option=["reproducible", "update_in_backward", None], checkpointing=["reentrant", "plain", None])
def test_outputs_that_are_views_may_be_changed_in_place(backend, option, checkpointing):
    """That drops the hooks on the view, which is where both FSDPs put theirs."""
    plain = AddsInPlace().to(DEVICE)
    sum(scaled_in_place(plain, batch(other)) / world_size() for other in range(world_size())).backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()

    options = {option: True} if option else {}
    model, optimizer = wrapped_sgd(AddsInPlace(checkpointing), "fp32", backend, clip=NO_CLIP, **options)
    with warnings.catch_warnings(action="error"):
        optimizer.backward(scaled_in_place(model, batch()) / world_size(), average=False)
    optimizer.step()
    expected = {name: weight.cpu() for name, weight in plain.state_dict().items()}
    assert distance(pw.full_state_dict(model), expected) < 1e-6


@on_ranks()
def test_reproducible_refuses_two_calls_though_their_outputs_were_changed_in_place(backend):
    model, optimizer = wrapped_sgd(AddsInPlace(), "fp32", backend, reproducible=True)
    with pytest.raises(pw.PolicyError, match="several calls of the model"):
        optimizer.backward(sum(scaled_in_place(model, batch()) for _ in range(2)), average=False)
