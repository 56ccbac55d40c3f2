"""A weight that no rank has used gets no gradient, so decay and momentum leave it alone, as in plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from tests.helpers import DEVICE, NO_CLIP, collectives, distance, gathered, on_ranks, rank, world_size


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(6, 6), nn.Linear(6, 6)
        self.norms = nn.ModuleDict({"usual": nn.LayerNorm(6), "rare": nn.LayerNorm(6)})

    def forward(self, x, task):
        return self.norms[task](getattr(self, task)(x))


class Tasks(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(6, 6), nn.ModuleList([Block(), Block()])
        self.usual, self.rare, self.reentrant = nn.Linear(6, 2), nn.Linear(6, 2), reentrant

    def forward(self, x, task):
        x = self.first(x)
        for block in self.blocks:
            x = (
                block(x, task)
                if self.reentrant is None
                else checkpoint(block, x, task, use_reentrant=self.reentrant)
            )
        return getattr(self, task)(x).float().square().mean()


def batch(on_rank):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(on_rank)).to(DEVICE)


def task_of(step, on_rank):
    """The rare task comes to all ranks in step 0, and to the last rank alone in step 3."""
    return "rare" if step == 0 or (step == 3 and on_rank == world_size() - 1) else "usual"


def without_gradient(model):
    return {name for name, param in model.named_parameters() if param.grad is None}


@pytest.mark.sweep
@on_ranks(
    setting=[
        ("wrapped", None, True), ("stock", None, True), ("wrapped", True, True), ("wrapped", False, True),
        ("wrapped", None, False), ("early", None, True), ("reproducible", None, True),
    ]
)  # fmt: skip
def test_idle_weights_follow_plain_torch(backend, setting):
    how, reentrant, set_to_none = setting
    plain = Tasks(reentrant).to(DEVICE)
    policy = pw.load_policy(
        "fp32", clip=NO_CLIP, update_in_backward=how == "early", reproducible=how == "reproducible"
    )
    model = pw.wrap_model(copy.deepcopy(plain), policy, backend)
    theirs, ours = (
        torch.optim.AdamW(m.parameters(), 0.01, eps=1e-3, weight_decay=0.5) for m in (plain, model)
    )
    ours = ours if how == "stock" else pw.wrap_optimizer(ours, model)
    for step in range(6):
        for other in range(world_size()):
            (plain(batch(other), task_of(step, other)) / world_size()).backward()
        loss = model(batch(rank()), task_of(step, rank()))
        loss.backward() if how == "stock" else ours.backward(loss / world_size(), average=False)
        assert how == "early" or without_gradient(model) == without_gradient(plain)
        for optimizer in (theirs, ours):
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert distance(pw.full_state_dict(model), {k: v.cpu() for k, v in plain.state_dict().items()}) < 1e-5


@on_ranks(policy=["bf16_lean", "bf16_sr", "fp32_master"])
def test_under_presets_an_idle_weight_keeps_its_bits(backend, policy):
    model = pw.wrap_model(Tasks(), policy, backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5), model)
    for task in ("rare", "usual", "usual"):
        before = pw.full_state_dict(model)
        optimizer.backward(model(batch(rank()), task))
        optimizer.step()
        optimizer.zero_grad()
    still = {name for name, weight in pw.full_state_dict(model).items() if torch.equal(weight, before[name])}
    assert still == {name for name in before if "rare" in name}


@on_ranks("ddp", "fsdp1", "fsdp2", ends_in_sync=[True, False])
def test_a_use_under_no_sync_on_one_rank_counts(backend, ends_in_sync):
    plain, model = Tasks().to(DEVICE), pw.wrap_model(Tasks(), "fp32", backend)
    for index in range(2):
        tasks = ["rare" if index == other == 0 else "usual" for other in range(2)]
        with pw.no_sync(model, index == 0 or not ends_in_sync):
            model(batch(rank()), tasks[rank()]).backward()
        for other, task in enumerate(tasks):
            (plain(batch(other), task) / 2).backward()
    assert distance(pw.full_grads(model), {n: p.grad.cpu() for n, p in plain.named_parameters()}) < 1e-5
    assert gathered(without_gradient(model)) == [set(), set()]


@on_ranks("ddp", "fsdp1", "fsdp2")
def test_when_all_are_used_the_flags_take_one_small_collective_and_are_not_read(backend):
    model = pw.wrap_model(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)), "fp32_master", backend)
    model(batch(0)).sum().backward()
    loss = model(batch(0)).sum()
    with collectives() as seen, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("a read from the device"))
        loss.backward()
    assert [name for name, dtype in seen if dtype == torch.uint8] == ["allreduce"]


@on_ranks("ddp", "fsdp1", "fsdp2", wrapped=[True, False])
def test_after_a_step_every_rank_has_rank_0s_running_statistics(backend, wrapped):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
    net.register_buffer("own", torch.zeros(()))
    model = pw.wrap_model(net, "fp32_master", backend)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = pw.wrap_optimizer(optimizer, model) if wrapped else optimizer
    net.own += rank()
    model(batch(rank())).square().mean().backward()
    first, second = gathered(net[1].running_var.tolist())
    optimizer.step()
    assert first != second and gathered(net[1].running_var.tolist()) == [first, first]
    assert net.own.item() == rank()
