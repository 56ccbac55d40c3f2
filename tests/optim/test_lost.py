"""The share of lost updates is what the weights show, whatever the policy is called."""

import contextlib

import pytest
import torch

import precisionwrap as pw
from precisionwrap.optim.lost import LostUpdates
from tests.diagnostics.rounding_cases import constant_noise
from tests.helpers import DEVICE, NO_CLIP, Dot, eager, on_ranks, wrapped_sgd

pytestmark = pytest.mark.filterwarnings("ignore::precisionwrap.errors.PrecisionWarning")


def lost_in_a_step(model, optimizer, gradient):
    probe = LostUpdates(model)
    optimizer.backward(model(gradient.to(DEVICE)))
    probe.before()
    with eager():
        optimizer.step()
    optimizer.zero_grad()
    return probe.after()


def normal(count, seed):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


@on_ranks("single", "fsdp1")
def test_the_share_of_lost_updates(backend):
    weights = torch.cat([torch.ones(300), torch.zeros(100)])
    for policy, expected in [("bf16_pure", 0.75), ("fp32_master", 0), ("bf16_sr", 0)]:
        model, optimizer = wrapped_sgd(Dot(weights), policy, backend, 1e-4, clip=NO_CLIP)
        assert lost_in_a_step(model, optimizer, torch.ones(400)) == expected


@on_ranks()
def test_broken_rounding_is_measured_and_sound_rounding_loses_nothing(backend):
    weights, gradient = (0.02 * normal(4000, 0)).bfloat16(), normal(4000, 1).sign()
    for policy, lr in [("bf16_sr", 2e-6), ("bf16_8bit", 2e-6), ("bf16_master24", 1e-8)]:
        for noise, expected in [
            (None, 0),
            (0x8000, pytest.approx(0.95, abs=0.05)),
            (0, pytest.approx(0.5, abs=0.05)),
        ]:
            model = pw.wrap_model(Dot(weights).bfloat16(), pw.load_policy(policy, clip=NO_CLIP), backend)
            optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), lr, weight_decay=0), model)
            with contextlib.nullcontext() if noise is None else constant_noise(noise):
                assert lost_in_a_step(model, optimizer, gradient) == expected, (policy, noise)


@pytest.mark.parametrize("lr", [1e-7, 1e-6, 1e-5, 1e-3])
def test_the_share_is_that_of_the_distance_which_float32_would_have_gone(lr):
    weights, gradient = (0.02 * normal(4000, 0)).bfloat16().float(), normal(4000, 1).bfloat16().float()
    moved = (weights - lr * gradient).bfloat16().float() - weights
    expected = 1 - float(moved.abs().sum() / (lr * gradient).abs().sum())
    model, optimizer = wrapped_sgd(Dot(weights), "bf16_pure", "single", lr, clip=NO_CLIP)
    assert lost_in_a_step(model, optimizer, gradient) == pytest.approx(expected, abs=0.15)


def test_a_weight_without_a_gradient_loses_nothing():
    gradient = torch.cat([torch.zeros(500), torch.ones(500)])
    weights = torch.cat([torch.ones(500), torch.zeros(500)])
    assert lost_in_a_step(*wrapped_sgd(Dot(weights), "bf16_pure", "single", 1e-4), gradient) == 0
    assert lost_in_a_step(*wrapped_sgd(Dot(weights), "bf16_pure", "single", 1e-4), 0 * gradient) == 0
