"""Freezing and unfreezing after wrapping. The drawn loops in backends/test_sequences.py do both at random."""

import copy

import pytest
import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import DEVICE, DISTRIBUTED, NO_CLIP, assert_identical, distance, on_ranks, rank, step


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(3)]
        self.backbone, self.head = nn.ModuleList(blocks).requires_grad_(False), nn.Linear(8, 2)

    def forward(self, x):
        for block in self.backbone:
            x = block(x)
        return (self.head(x).float() - 1).square().mean()


def batch(seed):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def trained(policy, backend, **overrides):
    model = pw.wrap_model(Net(), pw.load_policy(policy, may_train=["backbone"], **overrides), backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.head.parameters(), lr=0.01), model)
    return model, optimizer


def unfreeze(model, optimizer):
    model.backbone.requires_grad_(True)
    optimizer.add_param_group({"params": list(model.backbone.parameters()), "lr": 0.005})


@on_ranks(policy=["fp32", "bf16_master24", "bf16_8bit", "bf16_lean"])
def test_a_backbone_that_is_unfrozen_midway_trains_as_in_plain_torch(backend, policy):
    model, optimizer = trained(policy, backend, clip=NO_CLIP)
    plain = Net().to(DEVICE)
    theirs, start = torch.optim.AdamW(plain.head.parameters(), lr=0.01), copy.deepcopy(plain.state_dict())
    stored = {name: weight.clone() for name, weight in model.state_dict().items() if "backbone" in name}
    for index in range(8):
        if index == 3:
            assert_identical({name: model.state_dict()[name] for name in stored}, stored)
            unfreeze(model, optimizer)
            unfreeze(plain, theirs)
        step(model, optimizer, batch(index))
        plain(batch(index)).backward()
        theirs.step()
        theirs.zero_grad()
    got, expected = ({k: v.to(DEVICE) - start[k] for k, v in m.state_dict().items()} for m in (model, plain))
    assert distance(got, expected) < (1e-4 if policy == "fp32" else 0.15)


@on_ranks()
def test_a_frozen_weight_holds_no_gradient_and_no_optimizer_state(backend):
    model = pw.wrap_model(Net(), pw.load_policy("bf16_sr", may_train=["backbone"]), backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(pw.param_groups(model, 0.1)), model)
    optimizer.backward(model(batch(0)))
    optimizer.step()
    frozen = list(model.backbone.parameters())
    assert all(param.grad is None and not optimizer.state.get(param) for param in frozen)
    assert all(optimizer.state.get(param) for param in model.head.parameters() if param.numel())
    if backend == "ddp":  # the head's gradient is a view of a bucket, which holds nothing else
        assert model.head.weight.grad.untyped_storage().nbytes() == 2 * (8 * 2 + 2)
    if backend == "fsdp1":
        units = runtime_of(model).backend.wrappers
        assert all(wrapper._handle.flat_param.grad is None for unit, wrapper in units.items() if unit.name)
    assert "may train" in pw.describe(model)


@on_ranks()
def test_a_run_resumes_with_its_average_on_either_side_of_the_unfreezing(backend, tmp_path):
    def run(resume_at=None):
        model, optimizer = trained("bf16_sr", backend)
        ema = pw.Ema(model, 0.5)
        for index in range(5):
            if index == 2:
                unfreeze(model, optimizer)
            if index == resume_at:
                pw.load_checkpoint(tmp_path / str(index), model, optimizer, ema=ema)
            elif resume_at is None and index in (1, 3):
                pw.save_checkpoint(tmp_path / str(index), model, optimizer, ema=ema)
            if index >= (resume_at or 0):
                step(model, optimizer, batch(index))
                ema.update()
        with ema.applied():
            return copy.deepcopy(model.state_dict())

    expected = run()
    assert not torch.equal(
        expected["backbone.0.0.weight"], trained("bf16_sr", backend)[0].state_dict()["backbone.0.0.weight"]
    )
    assert_identical(run(resume_at=1), expected)
    assert_identical(run(resume_at=3), expected)


@on_ranks()
def test_reproducible_follows_an_unfreezing(backend):
    model, optimizer = trained("fp32", backend, reproducible=True)
    plain = Net().to(DEVICE).requires_grad_(True)
    optimizer.backward(model(batch(0)), average=False)
    assert all(param.grad is None for param in model.backbone.parameters())
    optimizer.zero_grad()
    unfreeze(model, optimizer)
    optimizer.backward(model(batch(0)) * (rank() == 0), average=False)
    plain(batch(0)).backward()
    assert distance(pw.full_grads(model), {name: p.grad.cpu() for name, p in plain.named_parameters()}) < 1e-5


@on_ranks()
def test_unfreezing_anything_else_is_an_error_that_gives_the_entry(backend):
    for part, entry in [("backbone", "backbone"), ("backbone.2", "backbone.2")]:
        model = pw.wrap_model(Net(), "bf16_sr", backend)
        model.get_submodule(part).requires_grad_(True)
        with pytest.raises(pw.PolicyError, match=rf'Add `may_train: \["{entry}"\]` to the policy'):
            model(batch(0))
    with pytest.raises(pw.PolicyError, match='may_train has "backbones", which matches nothing'):
        pw.wrap_model(Net(), pw.load_policy("fp32", may_train=["backbones"]), backend)


@on_ranks(*DISTRIBUTED)
def test_ranks_that_unfreeze_different_parameters_all_raise(backend):
    model, _ = trained("fp32", backend)
    model.backbone[rank()].requires_grad_(True)
    with pytest.raises(pw.PolicyError, match="backbone.0.0.weight is True on rank 0, but False on rank 1"):
        model(batch(0))


def assert_same_gradients(model, plain):
    expected = {
        name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in plain.named_parameters()
    }
    assert distance(pw.full_grads(model), {name: grad.cpu() for name, grad in expected.items()}) < 1e-5


@on_ranks(part=["backbone.1", "backbone.1.0", "head"])
def test_freezing_between_micro_batches_keeps_the_gradient_so_far(backend, part):
    model, plain = (
        pw.wrap_model(Net().requires_grad_(True), "fp32", backend),
        Net().to(DEVICE).requires_grad_(True),
    )
    for each in (plain, model):
        each(batch(0)).backward()
        each.get_submodule(part).requires_grad_(False)
        each(batch(1)).backward()
        with torch.no_grad():
            each(batch(1))
        each(batch(2)).backward()
    assert_same_gradients(model, plain)


@on_ranks(part=["backbone.1", "head"])
def test_a_weight_that_is_frozen_for_one_forward_gets_no_gradient_from_it(backend, part):
    def run(model):
        model.get_submodule(part).requires_grad_(False)
        loss = model(batch(0))
        model.get_submodule(part).requires_grad_(True)
        (loss + model(batch(1))).backward()
        return model

    model = pw.wrap_model(Net().requires_grad_(True), "fp32", backend)
    if backend == "fsdp1":
        with pytest.raises(pw.PolicyError, match="frozen in forward and unfrozen before its backward"):
            run(model)
    else:
        assert_same_gradients(run(model), run(Net().to(DEVICE).requires_grad_(True)))


@on_ranks()
def test_small_steps_of_a_weight_that_is_frozen_for_now_are_refused_until_it_is_unfrozen(backend):
    model, optimizer = trained("bf16_sr", backend)
    weight = model.backbone[0][0].weight
    for _ in range(2):
        step(model, optimizer, batch(0))
    with pytest.raises(pw.PolicyError, match="keep_fp32.names"), torch.no_grad():
        weight.lerp_(weight.clone(), 0.001)
    unfreeze(model, optimizer)
    step(model, optimizer, batch(0))
    assert type(weight) is type(model.head.weight)


@on_ranks("ddp")
def test_an_unfrozen_weight_that_ddp_has_not_met_is_refused(backend):
    model, _ = trained("fp32", backend)
    model.backbone.requires_grad_(True)
    with pytest.raises(pw.PolicyError, match="ddp cannot average it"):
        model.backbone[0](batch(0)).sum().backward()
