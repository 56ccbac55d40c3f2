"""Rounding that has to be measured: of policies, of others' optimizers, of averages and of gradients."""

import contextlib
import copy
from collections.abc import Callable
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import precisionwrap as pw
from precisionwrap.numerics import rounding
from tests.diagnostics.cases import Case, collector, without_norms
from tests.diagnostics.loops import WIDTH, Net, adamw, cross_entropy, train
from tests.helpers import DEVICE

CASES: dict[str, Case] = {}
case = collector(CASES)
BF16 = torch.bfloat16


def round_with(noise: Tensor | int, x: Tensor) -> Tensor:
    return ((x.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32)


def stochastically(x: Tensor) -> Tensor:
    return round_with(torch.randint_like(x, 1 << 16, dtype=torch.int32), x)


def constant_noise(noise: int) -> contextlib.AbstractContextManager:
    """Breaks the policies' rounding. Half of the range rounds to nearest, and zero truncates."""
    to_master24 = rounding.to_master24
    return patch.multiple(
        rounding,
        to_bf16=lambda x, _: round_with(noise, x),
        to_master24=lambda x, drawn: to_master24(x, torch.full_like(drawn, noise)),
    )


def wide() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, 128), nn.Linear(128, 5)).to(DEVICE)


def under(policy: str, noise: int | None, lr: float = 6e-7, backend: str = "single") -> nn.Module:
    model = pw.wrap_model(wide().bfloat16(), policy, backend)
    with contextlib.nullcontext() if noise is None else constant_noise(noise):
        return train(model, pw.wrap_optimizer(adamw(model, lr), model))


@case("lost-updates", "2.weight", "did not move as far as was due")
def bf16_sr_that_rounds_to_nearest(planted: bool) -> nn.Module:
    return under("bf16_sr", 0x8000 if planted else None)


@case("lost-updates", "2.weight", "did not move as far as was due")
def broken_rounding_of_weights_that_are_all_large(planted: bool) -> nn.Module:
    model = wide().bfloat16()
    for p in model.parameters():
        p.data = p.sign().detach() / 10
    model = pw.wrap_model(model, "bf16_sr", "single")
    with constant_noise(0x8000) if planted else contextlib.nullcontext():
        return train(model, pw.wrap_optimizer(adamw(model, 6e-7), model))


@case("lost-updates", "2.weight", "always goes one way")
def bf16_sr_that_truncates(planted: bool) -> nn.Module:
    return under("bf16_sr", 0 if planted else None, lr=1e-5)


@case("lost-updates", "2.weight", "did not move as far as was due")
def bf16_8bit_that_rounds_to_nearest(planted: bool) -> nn.Module:
    return under("bf16_8bit", 0x8000 if planted else None, lr=1e-5)


@case("lost-updates", "2.weight", "did not move as far as was due")
def hidden_bits_that_round_to_nearest(planted: bool) -> nn.Module:
    return under("bf16_master24", 0x8000 if planted else None, lr=1e-7)


class Foreign(torch.optim.Optimizer):
    """Steps along `direction(momentum)` in float32, and stores the result in one of four ways."""

    def __init__(self, model: nn.Module, lr: float, direction: Callable, storing: str) -> None:
        super().__init__(model.parameters(), {"lr": lr})
        self.direction, self.storing = direction, storing

    @torch.no_grad()
    def step(self) -> None:
        group = self.param_groups[0]
        for p in group["params"]:
            state = self.state[p]
            state["m"] = state.get("m", torch.zeros_like(p)).lerp(p.grad, 0.1)
            new = state.get("master", p.float()) + state.get("rest", 0)
            new -= group["lr"] * self.direction(state["m"].float())
            p.copy_(stochastically(new) if self.storing == "stochastic" else new)
            if self.storing == "kahan":
                state["rest"] = (new - p).to(p.dtype)
            elif self.storing == "master":
                state["master"] = new


def orthogonal(m: Tensor) -> Tensor:
    if m.ndim < 2:
        return m.sign()
    u, _, v = torch.linalg.svd(m, full_matrices=False)
    return u @ v


def foreign(lr: float, direction: Callable, storing: str) -> nn.Module:
    model = without_norms(BF16)
    return train(model, Foreign(model, lr, direction, storing))


@case("lost-updates", "layers.1.fc.weight", "bfloat16")
def lion_against_stochastic_rounding(planted: bool) -> nn.Module:
    return foreign(1e-5, torch.sign, "nearest" if planted else "stochastic")


@case("lost-updates", "layers.1.fc.weight")
def lion_against_kahan_sums(planted: bool) -> nn.Module:
    return foreign(1e-6, torch.sign, "nearest" if planted else "kahan")


@case("lost-updates", "layers.1.fc.weight")
def muon_against_masters_in_its_state(planted: bool) -> nn.Module:
    return foreign(3e-5, orthogonal, "nearest" if planted else "master")


@case("lost-updates", "layers.1.fc.weight")
def momentum_against_stochastic_rounding(planted: bool) -> nn.Module:
    return foreign(1e-3, torch.clone, "nearest" if planted else "stochastic")


@case("lost-updates", "2.weight")
def own_rounding_under_a_policy_that_has_none(planted: bool) -> nn.Module:
    model = pw.wrap_model(wide(), "bf16_pure", "single")
    optimizer = Foreign(model, 1e-5, torch.sign, "nearest" if planted else "stochastic")
    return train(model, pw.wrap_optimizer(optimizer, model))


@case("stalled-average", "layers.1.fc.weight", "did not move")
def torchs_average(planted: bool) -> nn.Module:
    model = Net()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    average.to(BF16 if planted else torch.float32)

    def update(step: int) -> None:
        average.update_parameters(copy.deepcopy(model).to(BF16) if planted else model)

    return train(model, before_forward=update)


@case("stalled-average", "stem.weight", "decay is still rising")
def diffusers_average(planted: bool) -> nn.Module:
    from diffusers.training_utils import EMAModel

    model = Net()
    average = EMAModel(model.parameters())
    if planted:
        average.to(dtype=BF16)
    return train(model, adamw(model), before_forward=lambda step: average.step(model.parameters()))


def averaged(update: Callable[[Tensor, Tensor], Tensor], lr: float = 1e-3) -> nn.Module:
    """`update` takes the average and the weight, and gives the new average."""
    model = Net()
    shadow = {name: p.detach().to(BF16) for name, p in model.named_parameters()}

    def update_all(step: int) -> None:
        for name, p in model.named_parameters():
            shadow[name] = update(shadow[name], p.detach())

    return train(model, adamw(model, lr), before_forward=update_all)


def through_data(decay: float) -> Callable[[Tensor, Tensor], Tensor]:
    def update(average: Tensor, weight: Tensor) -> Tensor:
        average.data.mul_(decay).add_(weight, alpha=1 - decay)
        return average

    return update


@case("stalled-average", "stem.weight")
def average_through_data_against_a_frozen_reference(planted: bool) -> nn.Module:
    return averaged(through_data(0.999) if planted else lambda reference, weight: reference)


@case("stalled-average", "stem.weight")
def slow_average_against_one_that_keeps_up(planted: bool) -> nn.Module:
    return averaged(through_data(0.9999 if planted else 0.5))


@case("stalled-average", "stem.weight")
def average_made_anew_against_stochastic_rounding(planted: bool) -> nn.Module:
    store = torch.clone if planted else stochastically
    return averaged(lambda average, weight: store(average.float().lerp(weight, 0.001)).to(BF16))


@case("stalled-average", "stem.weight", "100% of its values")
def average_that_never_moves_against_a_plain_copy(planted: bool) -> nn.Module:
    return averaged(lambda average, weight: average.lerp_(weight.to(BF16), 1e-9 if planted else 1.0))


def faint(factor: float) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda output, target: cross_entropy(output, target) * factor


def in_fp16(factor: float, scale: float | None, model: nn.Module | None = None) -> nn.Module:
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=scale or 1.0, enabled=scale is not None)
    return train(model or Net(), autocast=torch.float16, scaler=scaler, loss_of=faint(factor))


@case("underflow", "layers.1.fc", "with no loss scale")
def fp16_against_a_scaler(planted: bool) -> nn.Module:
    return in_fp16(1e-5, None if planted else 65536)


@case("underflow", "head", "all vanish")
def gradients_that_vanish_against_ordinary_ones(planted: bool) -> nn.Module:
    return in_fp16(1e-9 if planted else 1.0, None)


@case("underflow", "layers.1.fc", "loss scale of only 4")
def a_scale_that_is_too_small(planted: bool) -> nn.Module:
    return in_fp16(1e-6, 4 if planted else 65536)


@case("underflow", "layers.1.fc")
def a_faint_branch_against_a_closed_one(planted: bool) -> nn.Module:
    model, gate = Net(), 2e-5 if planted else 0.0
    model.layers[1].act.register_forward_hook(lambda module, args, output: output * gate)
    return in_fp16(1.0, None, model)


@case("underflow", "layers.1.fc")
def fp16_policy_against_bf16(planted: bool) -> nn.Module:
    policy = pw.load_policy("fp16_master" if planted else "fp32_master", loss_scale=None)
    model = pw.wrap_model(Net(), policy, "single")
    return train(model, pw.wrap_optimizer(adamw(model), model), loss_of=faint(1e-5))
