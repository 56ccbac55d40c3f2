"""Weights that change outside a step: by assignment, inside forward, or by a reload."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import precisionwrap as pw
from tests.helpers import (
    DEVICE,
    NO_CLIP,
    SHARDED,
    Dot,
    assert_identical,
    eager,
    on_ranks,
    rank,
    step,
    tensor,
    wrapped_sgd,
)  # fmt: skip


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
                (MOVES | RARE_MOVES)[self.move](self.codebook)
        return (self.project(x) - self.codebook).square().mean()


MOVES = {
    "in place": lambda weight: weight.mul_(0.5).add_(0.5),
    "on data": lambda weight: weight.data.mul_(0.5).add_(0.5),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 0.5 + 0.5),
}
RARE_MOVES = {"last row": lambda weight: weight.data[-1].fill_(7)}


@on_ranks(move=MOVES, starts_at=[0, 2])
def test_a_weight_that_forward_changes_is_kept_where_it_is_whole_and_else_refused(backend, move, starts_at):
    model, optimizer = wrapped_sgd(Quantiser(move, starts_at), "fp32_master", backend, 0.1)
    is_whole = backend not in SHARDED
    with nullcontext() if is_whole else pytest.raises(pw.PolicyError, match="changed codebook"):
        for _ in range(3 + starts_at):
            step(model, optimizer, torch.ones(4, 2, device=DEVICE))
    assert pw.full_state_dict(model)["codebook"].unique().tolist() == [0.875 if is_whole else 0]


@on_ranks(*SHARDED)
def test_one_ranks_change_to_another_ranks_part_is_refused_on_all(backend):
    net = Quantiser("last row", 1 if rank() == 0 else 99)
    model, optimizer = wrapped_sgd(net, "fp32_master", backend, 0.1)
    step(model, optimizer, torch.ones(4, 2, device=DEVICE))
    before = pw.full_state_dict(model)
    with pytest.raises(pw.PolicyError, match="changed codebook"):
        step(model, optimizer, torch.ones(4, 2, device=DEVICE))
    assert_identical(pw.full_state_dict(model), before)


class Constrained(nn.Linear):
    """Keeps its weight within bounds and under a mask, and then uses the very tensor that it changed."""

    def forward(self, x):
        weight = self.weight
        weight.data.clamp_(-0.1, 0.1)
        weight.data[0] *= x.new_zeros(4)
        return (nn.functional.linear(x, weight) + nn.functional.linear(x, weight.data)).float().sum()


@on_ranks("single", "ddp")
def test_a_change_through_data_is_made_in_fp32_and_seen_at_once(backend):
    torch.manual_seed(0)
    plain = Constrained(4, 4, bias=False).to(DEVICE)
    model, optimizer = wrapped_sgd(copy.deepcopy(plain), "fp32_master", backend, 1e-5)
    theirs, x = torch.optim.SGD(plain.parameters(), 1e-5), torch.eye(4, device=DEVICE)
    for _ in range(5):
        got, expected = model(x), plain(x)
        assert got.item() == pytest.approx(expected.item(), abs=5e-3)
        (got + expected).backward()
        for each in (optimizer, theirs):
            each.step()
            each.zero_grad()
    assert torch.equal(pw.full_state_dict(model)["weight"], plain.weight.cpu())


@on_ranks("single", "fsdp2")
def test_reloading_weights_biases_no_update(backend, tmp_path):
    def train(model, optimizer, rounds):
        for _ in range(rounds):
            model.load_state_dict(model.state_dict())
            step(model, optimizer, torch.ones(4096, device=DEVICE))
        return pw.full_state_dict(model)

    start = torch.tensor([1.5, 1.75]).repeat(2048)

    def build():  # each update is a sixteenth of a bf16 step
        return wrapped_sgd(Dot(start), "bf16_master24", backend, 2**-11, clip=NO_CLIP)

    with eager():
        first, second = build(), build()
        train(*first, 32)
        pw.save_checkpoint(tmp_path / "saved", *first)
        pw.load_checkpoint(tmp_path / "saved", *second)
        weights = train(*first, 32)
        assert_identical(train(*second, 32), weights)
    moved = start - weights["w"].float()
    assert moved.mean().item() == pytest.approx(64 * 2**-11, rel=0.05)
    assert (moved == 0).float().mean() < 0.05
