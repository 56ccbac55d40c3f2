"""Faults on one process. Each function trains with its fault planted, or as its healthy twin."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import precisionwrap as pw
from tests.diagnostics.loops import HandNorm, Net, adamw, clip_by_hand, cross_entropy, train
from tests.helpers import DEVICE


@dataclass(frozen=True)
class Case:
    train: Callable[[bool], nn.Module]
    code: str
    where: str | None  # one of the names that the finding must give
    says: str  # a part of its message


def collector(cases: dict[str, Case]) -> Callable[..., Callable]:
    def case(code: str, where: str | None = None, says: str = "") -> Callable:
        def add(function: Callable[[bool], nn.Module]) -> None:
            cases[function.__name__] = Case(function, code, where, says)

        return add

    return case


CASES: dict[str, Case] = {}
case = collector(CASES)


def without_norms(dtype: torch.dtype = torch.float32) -> nn.Module:
    return Net(nn.Identity).to(dtype)


class HandAdam(torch.optim.Optimizer):
    """Computes in float32, and rounds the result to bfloat16 in one of three ways."""

    def __init__(self, model: nn.Module, rounding: str) -> None:
        super().__init__(model.parameters(), {"lr": 1e-5, "betas": (0.9, 0.999)})
        self.rounding = rounding

    @torch.no_grad()
    def step(self) -> None:
        for p in self.param_groups[0]["params"]:
            state, zeros = self.state[p], torch.zeros_like(p, dtype=torch.float32)
            state["step"] = step = state.get("step", 0) + 1
            m = state["exp_avg"] = state.get("exp_avg", zeros).lerp(p.grad.float(), 0.1)
            v = state["exp_avg_sq"] = state.get("exp_avg_sq", zeros).lerp(p.grad.float().square(), 0.001)
            new = p.float() - 1e-5 * m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
            if self.rounding == "stochastic":
                noise = torch.randint_like(new, 1 << 16, dtype=torch.int32)
                new = ((new.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32)
            elif self.rounding == "kahan":
                new += state.get("rest", zeros)
                state["rest"] = new - new.bfloat16().float()
            p.copy_(new)


@case("lost-updates", "layers.1.fc.weight", "of updates changed no weight")
def bf16_weights(planted: bool) -> nn.Module:
    model = without_norms(torch.bfloat16 if planted else torch.float32)
    return train(model, adamw(model, 6e-7))


@case("lost-updates", "layers.1.fc.weight", "second moment")
def bf16_second_moment(planted: bool) -> nn.Module:
    model = without_norms(torch.bfloat16)
    return train(model, adamw(model, 2e-2, betas=(0.9, 0.999 if planted else 0.95)))


@case("lost-updates", "stem.weight")
def own_optimizer_against_stochastic_rounding(planted: bool) -> nn.Module:
    model = without_norms(torch.bfloat16)
    return train(model, HandAdam(model, "nearest" if planted else "stochastic"))


@case("lost-updates", "stem.weight")
def own_optimizer_against_kahan_sums(planted: bool) -> nn.Module:
    model = without_norms(torch.bfloat16)
    return train(model, HandAdam(model, "nearest" if planted else "kahan"))


@case("lost-updates", "stem.weight", "float32")
def steps_too_small_for_fp32(planted: bool) -> nn.Module:
    model = Net()
    return train(model, torch.optim.SGD(model.parameters(), lr=1e-10 if planted else 1e-2))


@case("lost-updates", "stem.weight")
def policy_rounding(planted: bool) -> nn.Module:
    model = pw.wrap_model(without_norms(), "bf16_pure" if planted else "bf16_8bit", "single")
    return train(model, pw.wrap_optimizer(adamw(model, 6e-7), model))


@case("stalled-compute-weights", "layers.0.fc.weight", "of the distance")
def masters_from_a_bf16_checkpoint(planted: bool) -> nn.Module:
    model = Net().bfloat16().float() if planted else Net()
    model.head.reset_parameters()  # a new head is not stalled, and must not hide the layers that are
    return train(model, adamw(model, 6e-7), autocast=torch.bfloat16)


@case("stalled-compute-weights", "stem.weight")
def masters_at_a_rate_that_outruns_the_stall(planted: bool) -> nn.Module:
    model = Net().bfloat16().float()
    return train(model, adamw(model, 1e-6 if planted else 1e-3), autocast=torch.bfloat16)


@case("stalled-compute-weights", "stem.weight")
def policy_dither(planted: bool) -> nn.Module:
    model = pw.wrap_model(Net().bfloat16(), pw.load_policy("fp32_master", dither=not planted), "single")
    return train(model, pw.wrap_optimizer(adamw(model, 6e-7), model))


@case("stalled-compute-weights", "optimizer#1.params.0")
def masters_kept_by_hand(planted: bool) -> nn.Module:
    model = without_norms(torch.bfloat16)
    pairs = [(p, p.detach().float().requires_grad_()) for p in model.parameters()]

    def copy_gradients(step: int) -> None:
        for p, master in pairs:
            master.grad, p.grad = p.grad.float(), None

    def copy_weights(step: int) -> None:
        for p, master in pairs:
            p.data.copy_(master)

    optimizer = torch.optim.AdamW([master for _, master in pairs], lr=6e-7 if planted else 1e-3)
    return train(model, optimizer, before_step=copy_gradients, before_forward=copy_weights)


def scaled(
    clip: Callable[[nn.Module], object], unscale: bool, scale: float = 1024, **options: bool
) -> nn.Module:
    model = Net()
    optimizer, scaler = adamw(model, **options), torch.amp.GradScaler(DEVICE.type, init_scale=scale)

    def before_step(step: int) -> None:
        if unscale:
            scaler.unscale_(optimizer)
        clip(model)

    return train(model, optimizer, autocast=torch.float16, scaler=scaler, before_step=before_step)


@case("clip-before-unscale", says="1024 times")
def grad_scaler(planted: bool) -> nn.Module:
    return scaled(lambda model: clip_grad_norm_(model.parameters(), 1.0), unscale=not planted)


@case("clip-before-unscale", says="1024 times")
def fused_step_that_unscales(planted: bool) -> nn.Module:
    return scaled(lambda model: clip_grad_norm_(model.parameters(), 1.0), unscale=not planted, fused=True)


@case("clip-before-unscale", says="1024 times")
def threshold_not_scaled(planted: bool) -> nn.Module:
    return scaled(
        lambda model: clip_grad_norm_(model.parameters(), 1.0 if planted else 1024.0), unscale=False
    )


@case("clip-before-unscale", says="norm of 35 while they are 512 times")
def large_threshold(planted: bool) -> nn.Module:
    return scaled(lambda model: clip_grad_norm_(model.parameters(), 35), unscale=not planted, scale=512)


@case("clip-before-unscale", says="norm of 35 while they are 512 times")
def large_threshold_by_hand(planted: bool) -> nn.Module:
    return scaled(lambda model: clip_by_hand(model, 35), unscale=not planted, scale=512)


@case("clip-before-unscale", says="a value of 35 while they are 512 times")
def large_value_against_one_that_no_gradient_reaches(planted: bool) -> nn.Module:
    limit = 35 if planted else 5000
    return scaled(lambda model: nn.utils.clip_grad_value_(model.parameters(), limit), False, scale=512)


@case("clip-before-unscale", says="norm of 0.5 ")
def scaled_clip_by_hand(planted: bool) -> nn.Module:
    return scaled(lambda model: clip_by_hand(model, 0.5), unscale=not planted)


@case("clip-before-unscale", says="a value of 1 while they are 1024 times")
def clip_by_value(planted: bool) -> nn.Module:
    return scaled(lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0), unscale=not planted)


@case("clip-before-unscale", says="a value of 0.02 ")
def clip_by_value_that_was_imported_early(planted: bool) -> nn.Module:
    limit = 0.02 if planted else 0.02 * 1024
    return scaled(lambda model: clip_grad_value_(model.parameters(), limit), unscale=False, fused=True)


@case("clip-before-unscale", says="a value of 1 ")
def clamp_in_a_hook(planted: bool) -> nn.Module:
    model, limit = Net(), 1.0 if planted else 1024.0
    for p in model.parameters():
        p.register_hook(lambda grad: grad.clamp(-limit, limit))
    return train(model, autocast=torch.float16, scaler=torch.amp.GradScaler(DEVICE.type, init_scale=1024))


@case("clip-before-unscale", says="128 times")
def loss_scale_by_hand(planted: bool) -> nn.Module:
    return scaled_by_hand(lambda params: clip_grad_norm_(params, 1), planted)


@case("clip-before-unscale", says="a value of 1 while they are 128 times")
def clip_by_value_under_a_scale_by_hand(planted: bool) -> nn.Module:
    return scaled_by_hand(lambda params: nn.utils.clip_grad_value_(params, 1), planted)


def scaled_by_hand(clip: Callable, planted: bool) -> nn.Module:
    model = Net()
    turns = [lambda: [p.grad.div_(128) for p in model.parameters()], lambda: clip(model.parameters())]
    return train(
        model,
        loss_of=lambda output, target: cross_entropy(output, target) * 128,
        before_step=lambda step: [turn() for turn in turns[:: -1 if planted else 1]],
    )


@case("clip-before-unscale", says="1024 times")
def clip_by_hand_under_a_policy(planted: bool) -> nn.Module:
    model = pw.wrap_model(Net(), pw.load_policy("fp16_master", loss_scale=1024), "single")
    clip = (lambda: clip_by_hand(model, 1.0)) if planted else lambda: pw.clip_grad_norm_(model)
    return train(model, pw.wrap_optimizer(adamw(model), model), before_step=lambda step: clip())


@case("low-precision-buffer", "layers.1.table")
def rounded_table(planted: bool) -> nn.Module:
    model = Net()
    model.layers[1].register_buffer("table", torch.rand(8).to(torch.bfloat16 if planted else torch.float32))
    model.register_buffer("mask", torch.ones(8, 8, dtype=torch.bfloat16).tril())
    return train(model)


@case("low-precision-norm", "layers.2.norm", "mean or variance is taken in bfloat16")
def statistics_in_bf16(planted: bool) -> nn.Module:
    return train(Net(functools.partial(HandNorm, widen=not planted)), autocast=torch.bfloat16)


@case("low-precision-norm", "layers.2.norm.weight", "6 norm weights in bfloat16")
def norm_weights_in_bf16(planted: bool) -> nn.Module:
    model = Net().bfloat16()
    for layer in model.layers:
        layer.norm.requires_grad_(planted)
    return train(model, adamw(model, 5e-2, betas=(0.9, 0.95)))


@case("low-precision-sum", "stem.weight", "4 micro-batches in bfloat16")
def accumulation(planted: bool) -> nn.Module:
    model = pw.wrap_model(
        Net(), pw.load_policy("bf16_sr", accumulate_dtype=None if planted else "fp32"), "single"
    )
    return train(model, pw.wrap_optimizer(adamw(model), model), micro_batches=4)


@case("stale-optimizer", "head.weight", "holds 2 tensors that the model no longer uses")
def head_replaced_after_the_optimizer(planted: bool) -> nn.Module:
    model = Net()
    early = adamw(model)
    model.head = nn.Linear(32, 5, device=DEVICE)
    return train(model, early if planted else adamw(model))


@case("stale-optimizer", "layers.0.fc.bias", "6 of 16 trainable")
def second_optimizer_never_stepped(planted: bool) -> nn.Module:
    model = Net()
    biases = [p for name, p in model.named_parameters() if name.startswith("layers") and "bias" in name]
    others = torch.optim.AdamW([p for p in model.parameters() if all(p is not bias for bias in biases)])
    second = torch.optim.SGD(biases, lr=0.1)
    return train(model, others, before_step=lambda step: planted or (second.step(), second.zero_grad()))


def adversarial(every: int | None, steps: int = 30) -> nn.Module:
    """The critic steps on every batch, and the generator once in `every`."""
    critic, generator = Net(), nn.Linear(32, 32, device=DEVICE)
    model, rare = nn.Sequential(generator, critic), adamw(generator)

    def step_generator(step: int) -> None:
        if every and step % every == 1 and step > 1:
            rare.step()
            rare.zero_grad()

    return train(model, adamw(critic), before_step=step_generator, steps=steps)


@case("stale-optimizer", "0.weight", "One holds them, but did not step")
def generator_that_steps_every_25th_batch(planted: bool) -> nn.Module:
    return adversarial(None if planted else 25)


@case("grad-layout", "stem.weight", "not explain a worse loss")
def gradient_set_by_hand(planted: bool) -> nn.Module:
    model = Net()

    def transpose(step: int) -> None:
        grad = model.stem.weight.grad.T.contiguous().T
        model.stem.weight.grad = grad if planted else grad.contiguous()

    return train(model, before_step=transpose)


@case("non-finite", "layers.1.fc", "step 3, in the forward of layers.1.fc (Linear)")
def overflow_in_forward(planted: bool) -> nn.Module:
    """The twin overflows too, but only in its scaled gradients, which is how a scaler works."""
    model = Net()

    def blow_up(step: int) -> None:
        if planted and step == 3:
            model.layers[1].fc.register_forward_hook(lambda module, args, output: output * 1e6)

    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**22)
    return train(model, autocast=torch.float16, scaler=scaler, before_forward=blow_up)


class Root(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return (x * (x > 0) + self.eps).sqrt()


@case("non-finite", "layers.1.act", "in the backward of layers.1.act (Root)")
def root_of_zero(planted: bool) -> nn.Module:
    model = Net()
    model.layers[1].act = Root(0.0 if planted else 1e-2)
    return train(model)


@case("non-finite", says="in the loss")
def loss_of_no_targets(planted: bool) -> nn.Module:
    return train(Net(), loss_of=lambda output, target: cross_entropy(output, target) / (0 if planted else 1))


@case("non-finite", "stem.weight", "the optimizer turns")
def adam_without_eps(planted: bool) -> nn.Module:
    model = Net()
    model.stem.weight.register_hook(torch.zeros_like)
    return train(model, adamw(model, eps=0.0 if planted else 1e-8))
