"""8-bit moments at the ends of their range, beside torch's Adam in fp32."""

import warnings

import pytest
import torch

import precisionwrap as pw
from tests.helpers import DEVICE, NO_CLIP, Dot, on_ranks
from tests.zoo import randn

COUNT, RATE = 2048, 1e-3


def gradients(size, steps=40, share=1.0):
    """Noisy gradients, of which only `share` are not zero in any step, as an embedding's are."""
    torch.manual_seed(0)
    return [(randn(COUNT) + 0.5) * size * (torch.rand(COUNT, device=DEVICE) < share) for _ in range(steps)]


def moves(grads, policy=None, clip=NO_CLIP, by_hand=False, **options):
    """Each step's change, in units of the rate, and the warnings. Weights start each step at zero."""
    model = Dot(torch.zeros(COUNT))
    model = pw.wrap_model(model, pw.load_policy(policy, clip=clip)) if policy else model
    (weight,) = model.parameters()
    optimizer = torch.optim.Adam([weight], RATE, **options)
    optimizer = pw.wrap_optimizer(optimizer, model) if policy else optimizer
    changes = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for grad in grads:
            weight.data.zero_()
            weight.grad = grad.to(weight.dtype, copy=True)
            if by_hand:
                pw.clip_grad_norm_(model, 1.0)
            optimizer.step()
            changes.append(weight.detach().float() / RATE)
    return torch.stack(changes), [str(w.message) for w in caught if w.category is pw.PrecisionWarning]


@on_ranks("single", eps=[1e-15, 0.0], betas=[(0.9, 0.999), (0.9, 0.95), (0.0, 0.99), (0.95, 0.0)])
def test_steps_stay_bounded_when_v_rounds_to_zero(eps, betas):
    grads = [grad * torch.logspace(-14, -2, COUNT, device=DEVICE) for grad in gradients(1, share=0.3)]
    ours, _ = moves(grads, "bf16_8bit", eps=eps, betas=betas)
    theirs, _ = moves(grads, eps=1e-30, betas=betas)
    assert ours.abs().max() <= 2 * theirs.abs().max()
    assert ours.abs().mean() <= 2 * theirs.abs().mean()
    assert ours[-1].abs().max() < 100  # with beta2 = 0, torch's own steps have no bound


@on_ranks("single", size=[2e-7, 1e-5, 1.0, 100.0], eps=[1e-8, 1e-15])
def test_inside_the_range_steps_are_adams_and_nothing_warns(size, eps):
    ours, said = moves(gradients(size), "bf16_8bit", eps=eps)
    theirs, _ = moves(gradients(size), eps=eps)
    assert (ours.mean() / theirs.mean()).item() == pytest.approx(1, abs=0.1) and not said


@on_ranks("single", case=[(1e-8, "coarse below"), (1e4, "saturate at 240")])
def test_outside_the_range_it_warns_once(case):
    size, words = case
    (message,) = moves(gradients(size, 5), "bf16_8bit")[1]
    assert words in message and "bf16_sr" in message
    assert not moves(gradients(size, 5), "bf16_sr")[1]


@on_ranks("single")
def test_clipped_zero_and_briefly_faint_gradients_do_not_warn():
    assert not moves(gradients(1e4, 3), "bf16_8bit", clip={"max_norm": 1})[1]
    assert not moves(gradients(1e4, 3), "bf16_8bit", by_hand=True)[1]
    assert not moves(gradients(0, 2) + gradients(1e-3, 1) + gradients(1e-10, 5), "bf16_8bit")[1]
