"""8-bit moments at any scale, and spikes under `max_growth`, beside torch's Adam in fp32."""

import copy

import pytest
import torch

import precisionwrap as pw
from tests.helpers import DEVICE, NO_CLIP, Dot, distance, on_ranks, step
from tests.zoo import randn

COUNT, RATE = 2048, 1e-3


def gradients(size, steps=40, share=1.0):
    """Noisy gradients, of which only `share` are not zero in any step, as an embedding's are."""
    torch.manual_seed(0)
    return [(randn(COUNT) + 0.5) * size * (torch.rand(COUNT, device=DEVICE) < share) for _ in range(steps)]


def moves(grads, policy=None, clip=NO_CLIP, betas_at=None, kind=torch.optim.Adam, **options):
    """Each step's change, in units of the rate. Weights start each step at zero."""
    model = Dot(torch.zeros(COUNT)).to(DEVICE)
    model = pw.wrap_model(model, pw.load_policy(policy, clip=clip)) if policy else model
    (weight,) = model.parameters()
    optimizer = kind([weight], RATE, **options)
    optimizer = pw.wrap_optimizer(optimizer, model) if policy else optimizer
    changes = []
    for number, grad in enumerate(grads):
        if betas_at:
            optimizer.param_groups[0]["betas"] = betas_at(number)
        weight.data.zero_()
        getattr(optimizer, "backward", torch.Tensor.backward)(model(grad))
        optimizer.step()
        optimizer.zero_grad()
        changes.append(weight.detach().float() / RATE)
    return torch.stack(changes)


def assert_as_adam(grads, policy="bf16_8bit", **options):
    ours, theirs = moves(grads, policy, **options), moves(grads, **options)
    for part in (slice(0, 10), slice(-10, None)):
        assert (ours[part].mean() / theirs[part].mean()).item() == pytest.approx(1, abs=0.05)


@on_ranks("single", eps=[1e-15, 0.0], betas=[(0.9, 0.999), (0.9, 0.95), (0.0, 0.99), (0.95, 0.0)])
def test_steps_stay_bounded_when_v_rounds_to_zero(eps, betas):
    grads = [grad * torch.logspace(-14, -2, COUNT, device=DEVICE) for grad in gradients(1, share=0.3)]
    ours = moves(grads, "bf16_8bit", eps=eps, betas=betas)
    theirs = moves(grads, eps=1e-30, betas=betas)
    assert ours.abs().max() <= 2 * theirs.abs().max()
    assert ours.abs().mean() <= 2 * theirs.abs().mean()
    assert ours[-1].abs().max() < 100  # with beta2 = 0, torch's own steps have no bound


@on_ranks("single", size=[1e-12, 1e-8, 1e-3, 1e6], eps=[1e-8, 1e-15], policy=["bf16_8bit", "bf16_lean"])
def test_steps_are_adams_at_any_scale(size, eps, policy):
    assert_as_adam(gradients(size), policy, eps=eps)


@on_ranks("single", sizes=[(-12, 6), (6, -12)])
def test_they_follow_a_scale_that_drifts(sizes):
    scales = torch.logspace(*sizes, 400).tolist()
    grads = [grad * scale for grad, scale in zip(gradients(1, 400), scales, strict=True)]
    assert_as_adam(grads, betas=(0.5, 0.7), eps=1e-20)


@on_ranks(
    "single", change=[((0.0, 0.5), (0.9, 0.999)), ((0.9, 0.999), (0.9, 0.95)), ((0.9, 0.9), (0.5, 0.9999))]
)
def test_they_follow_betas_that_change(change):
    grads = gradients(1e-3, 60, share=0.05)
    assert_as_adam(grads, betas_at=lambda number: change[number >= 3])


@on_ranks("single")
def test_adams_own_decay_may_dwarf_the_gradient():
    results = []
    for policy in ("bf16_8bit", "fp32"):
        model = pw.wrap_model(Dot(torch.linspace(0.5, 1, COUNT).bfloat16()), policy)
        optimizer = pw.wrap_optimizer(torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1), model)
        for grad in gradients(1e-12, 20):
            step(model, optimizer, grad)
        results.append(0.75 - model.w.float().mean().item())
    assert results[0] == pytest.approx(results[1], rel=0.05)


@on_ranks("single", "fsdp1", size=[1e-12, 1e6])
def test_they_convert_to_other_dtypes_and_back_at_any_scale(backend, size, tmp_path):
    def build(policy):
        model = pw.wrap_model(Dot(torch.zeros(COUNT)), pw.load_policy(policy, clip=NO_CLIP), backend)
        return model, pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)

    model, optimizer = build("fp32")
    for grad in gradients(size, 5):
        step(model, optimizer, grad)
    expected = copy.deepcopy(optimizer.state[model.w])
    for policy in ("bf16_8bit", "fp32"):
        pw.save_checkpoint(tmp_path / "saved", model, optimizer)
        model, optimizer = build(policy)
        pw.load_checkpoint(tmp_path / "saved", model, optimizer)
    for key in ("exp_avg", "exp_avg_sq"):
        assert distance({key: optimizer.state[model.w][key]}, {key: expected[key]}) < 0.1


GROWTH = {"max_norm": None, "max_growth": 2.0}


@on_ranks(
    "single",
    setting=[("bf16_lean", "Adam"), ("bf16_sr", "Adam"), ("fp32", "Adam"), ("bf16_sr", "RMSprop")],
    zeros_first=[0, 2],
)
def test_max_growth_survives_a_spike_in_the_first_gradient(setting, zeros_first):
    policy, kind = setting[0], getattr(torch.optim, setting[1])
    calm = gradients(0, zeros_first) + gradients(1e-2, 60)
    spiked = [grad * 1000 if number == zeros_first else grad for number, grad in enumerate(calm)]
    late = [moves(grads, policy, GROWTH, kind=kind)[-20:].mean().item() for grads in (spiked, calm)]
    assert late[0] / late[1] > 0.8


@on_ranks("single")
def test_max_growth_does_not_slow_large_norms():
    grads = gradients(1e4, 10)
    ours, theirs = (moves(grads, policy, GROWTH, kind=torch.optim.SGD) for policy in ("bf16_lean", None))
    assert (ours.mean() / theirs.mean()).item() == pytest.approx(1, abs=0.01)
