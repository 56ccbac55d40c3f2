"""Clipping happens once, and only where it was meant."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import precisionwrap as pw
from tests.helpers import DEVICE, Dot, distance, on_ranks, rank, tensor


def in_two_calls(parameters, max_norm):
    parameters = list(parameters)
    norm = get_total_norm([param.grad for param in parameters if param.grad is not None])
    clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


# These were imported by name before any model was wrapped, as a script's are.
CLIPS = {
    "norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "above one": lambda model: clip_grad_norm_(model.parameters(), 5.0),
    "1-norm": lambda model: clip_grad_norm_(model.parameters(), 0.3, norm_type=1),
    "value": lambda model: clip_grad_value_(model.parameters(), 0.5),
    "two calls": lambda model: in_two_calls(model.parameters(), 0.1),
    "one bias": lambda model: in_two_calls([list(model.parameters())[-1]], 0.1),
}


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3)).to(DEVICE)


@on_ranks(clip=CLIPS, loss_scale=[None, 1024.0])
def test_torchs_own_clips_are_exact_and_no_other_is_added(backend, clip, loss_scale):
    plain = net()
    model = pw.wrap_model(copy.deepcopy(plain), pw.load_policy("fp32", loss_scale=loss_scale), backend)
    # With this eps, Adam's step shows the gradient's size.
    theirs, ours = (torch.optim.Adam(m.parameters(), 1.0, eps=10.0) for m in (plain, model))
    ours, x = pw.wrap_optimizer(ours, model), torch.ones(2, 8, device=DEVICE)
    for clips in (True, False):
        (10 * plain(x).square().sum()).backward()
        ours.backward(10 * model(x).square().sum())
        if clips:
            got, expected = CLIPS[clip](model), CLIPS[clip](plain)
            assert expected is None or got.item() == pytest.approx(expected.item(), rel=1e-5)
        for optimizer in (theirs, ours):
            optimizer.step()
            optimizer.zero_grad()
    assert distance(pw.full_state_dict(model), {k: v.cpu() for k, v in plain.state_dict().items()}) < 1e-5


class OwnSgd(torch.optim.SGD):
    pass


def gradient_seen_by(kind, **clip):
    """What the inner optimizer is given for a gradient of 8, and what `describe` says."""
    model, seen = pw.wrap_model(Dot([0.0]), pw.load_policy("fp32", clip=clip)), []
    inner = kind(model.parameters(), lr=0.1)
    inner.register_step_pre_hook(lambda *_: seen.append(model.w.grad.item()))
    optimizer = pw.wrap_optimizer(inner, model)
    optimizer.backward(model(tensor([8])))
    optimizer.step()
    return pytest.approx(seen[0], rel=1e-5), pw.describe(model)


@on_ranks("single")
def test_auto_clips_at_one_unless_the_optimizer_is_a_kind_of_sgd():
    seen, text = gradient_seen_by(torch.optim.AdamW)
    assert seen == 1 and "clipped to 2-norm 1 unless the loop clips" in text
    for kind in (torch.optim.SGD, torch.optim.ASGD, OwnSgd):
        seen, text = gradient_seen_by(kind)
        assert seen == 8 and f"not clipped by step(): under {kind.__name__}" in text
    assert gradient_seen_by(torch.optim.SGD, max_norm=1.0)[0] == 1


@on_ranks("single")
def test_measuring_is_no_clip_and_a_resumed_run_knows_that_the_loop_clips(tmp_path):
    def build():
        model = pw.wrap_model(Dot([0.0]), "fp32")
        return model, pw.wrap_optimizer(torch.optim.Adam(model.parameters()), model)

    model, optimizer = build()
    optimizer.backward(model(tensor([8])))
    assert clip_grad_norm_(model.parameters(), math.inf).item() == 8
    assert "unless the loop clips" in pw.describe(model)
    assert pw.clip_grad_norm_(model).item() == 8 and model.w.grad.item() == pytest.approx(1)
    optimizer.step()
    pw.save_checkpoint(tmp_path / "saved", model, optimizer)
    model, optimizer = build()
    pw.load_checkpoint(tmp_path / "saved", model, optimizer)
    assert "clipping is left to the loop" in pw.describe(model)


@on_ranks("ddp")
def test_one_rank_of_ddp_may_log_the_norm_alone(backend):
    model = pw.wrap_model(Dot([0.0, 0.0]), "fp32", backend)
    model(tensor([3, 4])).backward()
    if rank() == 1:
        assert get_total_norm([model.w.grad]).item() == 5


@on_ranks("single", "fsdp2")
def test_a_tensor_from_outside_shares_the_clip(backend):
    for loss_scale in (None, 8.0):
        model = pw.wrap_model(Dot([0.0]), pw.load_policy("fp32", loss_scale=loss_scale), backend)
        other = nn.Parameter(tensor([0]))
        (model(tensor([3])) + 4 * other.sum()).backward()
        if loss_scale:
            with pytest.raises(pw.PolicyError, match="outside the wrapped model"):
                clip_grad_norm_([*model.parameters(), other], 1.0)
            continue
        assert clip_grad_norm_([*model.parameters(), other], 1.0).item() == pytest.approx(5)
        assert [pw.full_grads(model)["w"].item(), other.grad.item()] == pytest.approx([0.6, 0.8])
    model(tensor([math.inf])).backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)


@on_ranks("fsdp1")
def test_decay_that_is_chosen_by_ndim_is_applied_and_one_by_shape_is_refused(backend):
    def adamw(model, is_matrix):
        groups = [
            {
                "params": [p for p in model.parameters() if is_matrix(p) == decays],
                "weight_decay": 0.5 * decays,
            }
            for decays in (True, False)
        ]
        return torch.optim.AdamW(groups, lr=0.1)

    plain, x = net(), torch.ones(2, 8, device=DEVICE)
    model = pw.wrap_model(copy.deepcopy(plain), "fp32", backend)
    with pytest.raises(pw.PolicyError, match="would not decay.*param_groups"):
        pw.wrap_optimizer(adamw(model, lambda p: len(p.shape) > 1), model)
    for each in (plain, model):
        optimizer = adamw(each, lambda p: p.dim() >= 2 and p.ndim >= 2)
        (0 * each(x).sum()).backward()
        optimizer.step()
    assert distance(pw.full_state_dict(model), {k: v.cpu() for k, v in plain.state_dict().items()}) < 1e-6
    with pytest.raises(pw.PolicyError, match="would not decay"):  # once training has begun, pieces are 1-D
        adamw(model, lambda p: p.ndim >= 2).step()
