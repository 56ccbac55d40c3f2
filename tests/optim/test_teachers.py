"""Momentum teachers and other libraries' moving averages follow the weights, or are refused."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import precisionwrap as pw
from tests.helpers import DEVICE, on_ranks

SIZE, RATE, STEPS, DECAY = 64, 1e-4, 40, 0.99
DUE = sum((1 - DECAY) * DECAY ** (STEPS - t) * RATE * t for t in range(1, STEPS + 1))


def layer():
    torch.manual_seed(0)
    return nn.Linear(SIZE, SIZE, bias=False).bfloat16().float()


class Pair(nn.Module):
    def __init__(self, in_forward=None):
        super().__init__()
        self.student, self.teacher, self.in_forward = layer(), layer().requires_grad_(False), in_forward

    def forward(self, x):
        if self.in_forward:
            follow(self, self.in_forward, 1 - DECAY)
        return self.student(x).mean()


BLENDS = {
    "lerp": lambda t, s, r: t.lerp_(s.to(t.dtype), r),
    "two calls on data": lambda t, s, r: t.data.mul_(1 - r).add_(s.data, alpha=r),
    "assigned": lambda t, s, r: setattr(t, "data", t.data * (1 - r) + s.data * r),
    "copied": lambda t, s, r: t.copy_((1 - r) * t + r * s),
    "foreach": lambda t, s, r: torch._foreach_lerp_([t], [s.to(t.dtype)], r),
    "difference": lambda t, s, r: t.data.sub_(r * (t.data - s.data)),
    "detached": lambda t, s, r: t.detach().mul_(1 - r).add_(r * s),
}


@torch.no_grad()
def follow(pair, blend, rate):
    BLENDS[blend](pair.teacher.weight, pair.student.weight, rate)


def train(model, after_each):
    optimizer = pw.wrap_optimizer(
        torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE), model
    )
    for _ in range(STEPS):
        optimizer.backward(model(torch.eye(SIZE, device=DEVICE)).mean())
        optimizer.step()
        optimizer.zero_grad()
        after_each()


def share_of_way(average):
    return (layer().weight - average.detach().float().cpu()).mean().item() / DUE


@on_ranks("single", "fsdp2", blend=BLENDS)
def test_small_steps_of_a_16_bit_teacher_are_refused_and_the_way_out_works(backend, blend):
    if backend == "fsdp2" and blend == "assigned":  # it has an error of its own
        return
    model = pw.wrap_model(Pair(), "bf16_sr", backend)
    with pytest.raises(pw.PolicyError, match="teacher.weight is frozen.*keep_fp32.names"):
        train(model, lambda: follow(model, blend, 1 - DECAY))
    if backend == "single":
        model = pw.wrap_model(Pair(), pw.load_policy("bf16_sr", keep_fp32={"names": ["teacher"]}), backend)
        train(model, lambda: follow(model, blend, 1 - DECAY))
        assert share_of_way(model.teacher.weight) == pytest.approx(1, abs=0.1)


@on_ranks("single", "fsdp2", blend=["lerp", "two calls on data", "copied", "foreach"], rate=[0.1, 1.0])
def test_a_16_bit_teacher_takes_a_copy_or_a_large_blend(backend, blend, rate):
    pair = Pair()
    nn.init.zeros_(pair.teacher.weight)
    model = pw.wrap_model(pair, "bf16_sr", backend)
    for _ in range(4):
        follow(model, blend, rate)
        model(torch.eye(SIZE, device=DEVICE))
    expected = layer().weight.detach() * (1 - (1 - rate) ** 4)
    torch.testing.assert_close(
        pw.full_state_dict(model)["teacher.weight"].float(), expected, rtol=0.02, atol=0
    )


@on_ranks("single")
def test_a_watched_weight_is_copied_and_saved_as_a_plain_one():
    pair = Pair()
    model = pw.wrap_model(pair, "bf16_sr")
    for _ in range(3):
        follow(model, "copied", 0.5)
        model(torch.eye(SIZE, device=DEVICE))
    assert type(copy.deepcopy(pair).teacher.weight) is nn.Parameter
    file = io.BytesIO()
    torch.save([pair.state_dict(), pair.teacher.weight, pair.teacher.weight.data], file)
    file.seek(0)
    state, weight, data = torch.load(file, weights_only=True)
    assert [type(state["teacher.weight"]), type(weight), type(data)] == [
        torch.Tensor,
        nn.Parameter,
        torch.Tensor,
    ]


@on_ranks("single", "ddp", blend=BLENDS)
def test_a_teacher_that_forward_moves_follows_or_is_refused(backend, blend):
    model = pw.wrap_model(Pair(in_forward=blend), "fp32_master", backend)
    if blend in ("two calls on data", "assigned", "difference"):
        train(model, lambda: None)
        assert share_of_way(model.teacher.weight) == pytest.approx(1, abs=0.1)
    else:
        with pytest.raises(pw.PolicyError, match="changed teacher.weight.*keep_fp32.names"):
            train(model, lambda: None)


def torchs(net, model, made_before):
    average = AveragedModel(
        made_before.bfloat16() if made_before else net, multi_avg_fn=get_ema_multi_avg_fn(DECAY)
    )
    average.update_parameters(net)
    return lambda: average.update_parameters(model), lambda: average.module.weight


def diffusers(net, model, made_before):
    from diffusers.training_utils import EMAModel

    average = EMAModel(model.parameters(), decay=DECAY, min_decay=DECAY, foreach=bool(made_before))
    average.step(model.parameters())
    return lambda: average.step(model.parameters()), lambda: average.shadow_params[0]


def in_timms_manner(net, model, made_before):
    average = made_before or copy.deepcopy(net)

    def update():
        for ours, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            ours.copy_(DECAY * ours + (1 - DECAY) * theirs)

    return update, lambda: average.weight


TOOLS = {tool.__name__: tool for tool in (torchs, diffusers, in_timms_manner)}


@on_ranks("single", tool=TOOLS, policy=["bf16_sr", "bf16_master24"], before_wrapping=[False, True])
def test_stock_averages_follow_the_weights(tool, policy, before_wrapping):
    net = layer()
    model = pw.wrap_model(net, policy)
    update, read = TOOLS[tool](net, model, layer().to(DEVICE) if before_wrapping else None)
    train(model, update)
    assert share_of_way(read()) == pytest.approx(1, abs=0.15)


@on_ranks("fsdp1", "fsdp2")
def test_a_whole_average_of_shards_is_refused(backend):
    average, model = AveragedModel(layer()), pw.wrap_model(layer(), "fp32_master", backend)
    with pytest.raises(pw.PolicyError, match="precisionwrap.Ema"):
        average.update_parameters(model)


@on_ranks()
def test_a_state_dict_has_the_unwrapped_models_order(backend):
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2))
    net[2].weight = net[1].weight
    expected = list(net.state_dict())
    assert list(pw.wrap_model(net, "bf16_sr", backend).state_dict()) == expected


@on_ranks("single")
def test_an_unused_average_starts_from_the_weights_that_are_loaded(tmp_path):
    pw.save_checkpoint(tmp_path / "saved", pw.wrap_model(layer(), "fp32"))
    model = pw.wrap_model(nn.Linear(SIZE, SIZE, bias=False), "fp32")
    ema = pw.Ema(model)
    pw.load_checkpoint(tmp_path / "saved", model)
    with ema.applied():
        assert torch.equal(model.weight.cpu(), layer().weight)
