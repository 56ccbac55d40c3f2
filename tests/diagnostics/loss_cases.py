"""Losses that are computed in 16 bits, each against a twin that widens first."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import precisionwrap as pw
from tests.diagnostics.cases import Case, collector, without_norms
from tests.diagnostics.loops import WIDTH, Net, adamw, train
from tests.helpers import DEVICE

CASES: dict[str, Case] = {}
case = collector(CASES)
BF16 = torch.bfloat16


def in_bf16(loss_of: Callable[[Tensor, Tensor], Tensor], model: nn.Module | None = None) -> nn.Module:
    """A bfloat16 model without autocast, at a rate that loses no update."""
    model = model or without_norms(BF16)
    return train(model, adamw(model, 2e-2, betas=(0.9, 0.95)), loss_of=loss_of)


def widened(output: Tensor, planted: bool) -> Tensor:
    return output if planted else output.float()


@case("low-precision-loss", says="softmax is taken in bfloat16")
def cross_entropy_against_float_first(planted: bool) -> nn.Module:
    return in_bf16(lambda output, target: F.cross_entropy(widened(output, planted), target))


@case("low-precision-loss", says="value is rounded to bfloat16")
def cross_entropy_against_autocast(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, BF16, enabled=not planted):
            return F.cross_entropy(output, target)

    return train(Net(), autocast=BF16, loss_of=loss_of)


@case("low-precision-loss", says="value is rounded to bfloat16")
def squared_error_widened_after_against_before(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        output = widened(output, planted)
        return F.mse_loss(output, F.one_hot(target, 5).to(output.dtype)).float()

    return in_bf16(loss_of)


@case("low-precision-loss", says="value is rounded to bfloat16")
def each_examples_loss_widened_before_the_mean(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        output = widened(output, planted)
        return F.huber_loss(output, torch.ones_like(output), reduction="none").float().mean()

    return in_bf16(loss_of)


@case("low-precision-loss", says="value is rounded to float16")
def loss_by_hand_under_a_scaler(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, enabled=False):
            return (widened(output, planted) - 1).abs().mean()

    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=128)
    return train(Net(), autocast=torch.float16, scaler=scaler, loss_of=loss_of)


@case("low-precision-loss", says="softmax is taken in bfloat16")
def log_softmax_widened_after_against_before(planted: bool) -> nn.Module:
    return in_bf16(lambda output, target: F.nll_loss(widened(output, planted).log_softmax(1).float(), target))


@case("low-precision-loss", says="softmax is taken in bfloat16")
def softmax_without_against_under_autocast(planted: bool) -> nn.Module:
    """Autocast leaves log_softmax in 16 bits on a CPU, and widens nll_loss after it."""

    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        return F.nll_loss(output.log_softmax(1).float(), target)

    return in_bf16(loss_of) if planted else train(Net(), autocast=BF16, loss_of=loss_of)


@case("low-precision-loss", says="value is rounded to bfloat16")
def one_term_against_a_learned_factor(planted: bool) -> nn.Module:
    model = without_norms(BF16)
    model.gain = nn.Parameter(torch.zeros((), device=DEVICE, dtype=BF16))

    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        penalty = widened(output, planted).square().mean()
        return F.cross_entropy(output.float(), target) * model.gain.exp() + 0.01 * (penalty + output[0, 0])

    return in_bf16(loss_of, model)


class Pooling(nn.Module):
    """Ends in a softmax and a mean in 16 bits. They are the model's, and no part of the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.net, self.scores = without_norms(BF16), nn.Linear(WIDTH, 5, device=DEVICE, dtype=BF16)

    def forward(self, x: Tensor) -> Tensor:
        output = self.net(x)
        return output * self.scores(x.to(BF16)).softmax(1) + output.mean()


@case("low-precision-loss", says="softmax is taken in bfloat16")
def log_of_a_softmax_against_a_softmax_in_the_model(planted: bool) -> nn.Module:
    def loss_of(output: Tensor, target: Tensor) -> Tensor:
        return F.nll_loss((widened(output, planted).softmax(1).float() + 1e-9).log(), target)

    return in_bf16(loss_of, Pooling())


@case("low-precision-loss", says="value is rounded to bfloat16")
def policy_that_leaves_outputs_in_bf16(planted: bool) -> nn.Module:
    policy = pw.load_policy("fp32_master", output_dtype=None if planted else "float32")
    model = pw.wrap_model(Net(), policy, "single")
    return train(model, pw.wrap_optimizer(adamw(model), model), loss_of=F.cross_entropy)
