"""Weights that change outside a step: by assignment, inside forward, or by a reload."""

import pytest
import torch
from torch import nn

import precisionwrap as pw
from tests.helpers import (
    DEVICE,
    NO_CLIP,
    Dot,
    assert_identical,
    eager,
    on_ranks,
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
