"""The wrapper around stock optimizers, and what it refuses."""

import copy
import warnings

import pytest
import torch
from torch import nn, optim

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import (
    DISTRIBUTED,
    NO_CLIP,
    Dot,
    assert_identical,
    distance,
    eager,
    gathered,
    on_ranks,
    rank,
    step,
    tensor,
    wrapped_sgd,
)  # fmt: skip
from tests.zoo import LLAMA, SMALL, Case, randn, train, wrapped_adamw


@on_ranks(("all", 2), options=[{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_stock_adamw_trains_alike_on_every_backend(options):
    states = []
    for backend in DISTRIBUTED:
        model, optimizer = wrapped_adamw(LLAMA, "fp32_master", backend, options=options)
        train(LLAMA, model, optimizer, range(3))
        states.append(pw.full_state_dict(model))
        assert distance(states[-1], states[0]) < 1e-6
    assert distance(states[0], LLAMA.build().state_dict()) > 0.05


@on_ranks()
def test_a_plain_loop_equals_the_wrapped_one(backend):
    model, optimizer = wrapped_adamw(SMALL, "fp32_master", backend, clip=NO_CLIP)
    train(SMALL, model, optimizer, range(2))
    plain = pw.wrap_model(SMALL.build(), "fp32_master", backend)
    stock = optim.AdamW(pw.param_groups(plain, 0.1), lr=1e-2)
    for index in range(2):
        SMALL.loss(plain, index * 8 + rank()).backward()
        SMALL.loss(plain, 99)  # leaves gathered weights behind, which the step makes stale
        stock.step()
        stock.zero_grad()
    assert_identical(pw.full_state_dict(plain), pw.full_state_dict(model))


@on_ranks()
def test_param_groups_go_by_true_shapes(backend):
    model = pw.wrap_model(SMALL.build(), "fp32_master", backend)
    names = {id(param): name for name, param in model.named_parameters()}
    decay, rest = pw.param_groups(model, 0.1)
    assert {names[id(p)] for p in decay["params"]} == {
        n for n, p in SMALL.build().named_parameters() if p.ndim == 2
    }
    assert (len(decay["params"]) + len(rest["params"]), decay["weight_decay"], rest["weight_decay"]) == (
        len(names),
        0.1,
        0,
    )


@on_ranks("single", policy=["fp32_master", "bf16_master24"], on_inner=[False, True])
def test_schedulers_drive_it(policy, on_inner):
    model = pw.wrap_model(Dot([1.0]), pw.load_policy(policy, dither=False))
    inner = optim.SGD(model.parameters(), lr=0.5)
    optimizer = pw.wrap_optimizer(inner, model)
    schedule = optim.lr_scheduler.ExponentialLR(inner if on_inner else optimizer, 0.5)
    with eager(), warnings.catch_warnings(action="error"):
        for _ in range(3):
            step(model, optimizer, tensor([0.5]))
            schedule.step()
    assert isinstance(optimizer, optim.Optimizer) and pw.full_state_dict(model)["w"].item() == 1 - 0.4375


@on_ranks("single")
def test_cycling_the_momentum_of_unlike_optimizers_names_the_ways_out():
    model = pw.wrap_model(torch.nn.Linear(2, 2), "fp32")
    optimizer = pw.wrap_optimizer([optim.Muon([model.weight]), optim.AdamW([model.bias])], model)
    with pytest.raises(pw.PolicyError, match="Muon and AdamW have one each.*cycle_momentum=False"):
        optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=False)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.004] * 2)


@on_ranks("fsdp1", "fsdp2", policy=["fp32_master", "bf16_sr"])
def test_bitsandbytes_optimizers_on_shards_are_sent_to_bf16_8bit_or_ddp(backend, policy):
    import bitsandbytes

    model = pw.wrap_model(torch.nn.Linear(2, 2), policy, backend)
    with pytest.raises(pw.PolicyError, match='bf16_8bit.*backend="ddp"'):
        pw.wrap_optimizer(bitsandbytes.optim.AdamW8bit(model.parameters()), model)


@on_ranks()
def test_lists_share_one_norm_over_exactly_the_parameters_held(backend):
    policy = pw.load_policy("fp16_master", loss_scale={"init": 64}, clip={"max_norm": 1.0})
    a, b, idle = (pw.wrap_model(Dot([0.0, 0.0]), policy, backend) for _ in range(3))
    optimizer = pw.wrap_optimizer([optim.SGD(a.parameters(), 1), optim.SGD(b.parameters(), 2)], [a, b, idle])
    optimizer.backward(a(tensor([3, 0])) + b(tensor([0, 4])) + idle(tensor([9, 9])))
    optimizer.step()
    assert optimizer.last_step.grad_norm == 5 and len(optimizer.param_groups) == 2
    weights = [value for model in (a, b, idle) for value in pw.full_state_dict(model)["w"].tolist()]
    assert weights == pytest.approx([-0.6, 0, 0, -1.6, 0, 0])


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Dot([0.0, 0.0]), Dot([0.0, 0.0])

    def forward(self, x, y):
        return self.a(x) + self.b(y)


@on_ranks()
def test_two_wrappers_on_one_model_share_its_scale(backend):
    model = pw.wrap_model(
        Pair(), pw.load_policy("fp16_master", loss_scale={"init": 64}, clip=NO_CLIP), backend
    )
    first, second = (pw.wrap_optimizer(optim.SGD([param], 1), model) for param in model.parameters())
    for y in ([torch.inf, 0], [3, 4]):
        first.backward(model(tensor([1, 2]), tensor(y)))
        for optimizer in (first, second):
            optimizer.step()
            optimizer.zero_grad()
    assert [w.tolist() for w in pw.full_state_dict(model).values()] == [[-2, -4], [-3, -4]]
    assert first.last_step.loss_scale == 32


@on_ranks(policy=["fp16_master", "bf16_sr"])
def test_a_policy_that_needs_the_wrapper_says_so(backend, policy):
    model = pw.wrap_model(Dot([1.0, 1.0]), policy, backend)
    stock = optim.SGD(model.parameters(), lr=1)
    model(tensor([1, 1])).backward()
    with pytest.raises(pw.PolicyError, match="wrap_optimizer"):
        stock.step()
    assert pw.full_state_dict(model)["w"].tolist() == [1, 1]


@on_ranks()
def test_only_a_loss_scale_needs_the_wrappers_backward(backend):
    model, optimizer = wrapped_sgd(Dot([1.0, 1.0]), "fp16_master", backend)
    model(tensor([1, 1])).backward()
    with pytest.raises(pw.PolicyError, match=r"optimizer.backward\(loss\)"):
        optimizer.step()
    model, optimizer = wrapped_sgd(Dot([1.0, 1.0]), "bf16_sr", backend)
    model(tensor([0.5, 0.25])).backward()
    with eager():
        optimizer.step()
    assert pw.full_state_dict(model)["w"].tolist() == [0.5, 0.75]


@on_ranks(wrapped=[True, False])
def test_an_optimizer_built_before_wrapping_works_or_is_refused(backend, wrapped):
    model = Dot([1.0])
    stock = optim.SGD(model.parameters(), lr=0.5)
    model = pw.wrap_model(model, pw.Policy(clip=NO_CLIP), backend)
    model(tensor([1.0])).backward()
    if backend == "fsdp2":
        with pytest.raises(pw.PolicyError, match="holds w as it was before"):
            pw.wrap_optimizer(stock, model) if wrapped else stock.step()
    else:
        (pw.wrap_optimizer(stock, model) if wrapped else stock).step()
        assert pw.full_state_dict(model)["w"].item() == 0.5


@on_ranks("fsdp1")
def test_optimizers_that_cannot_be_honoured(backend):
    def wrap(policy, cls, **options):
        model = pw.wrap_model(SMALL.build(), policy, backend if cls is Unknown else "ddp")
        return pw.wrap_optimizer(cls([*model.parameters(), *options.pop("more", [])], **options), model)

    class Tweaked(optim.AdamW):
        def step(self):
            super().step()

    class Unknown(optim.Adafactor):
        def step(self):
            super().step()

    for arguments, options, message in [
        (("fp32_master", Unknown), {}, "flat pieces.*per_tensor"),
        (("fp32_master", optim.LBFGS), {}, "closure"),
        (("fp32_master", optim.SGD), {"more": [nn.Parameter(torch.ones(3))]}, "outside the model"),
        (("bf16_sr", Tweaked), {}, "Tweaked.*elementwise.*per_tensor"),
        (("bf16_sr", optim.Adam), {"capturable": True}, "capturable"),
        (("bf16_8bit", optim.Adam), {"amsgrad": True}, "amsgrad.*bf16_sr"),
        (("bf16_8bit", optim.SGD), {"momentum": 0.9}, "momentum.*bf16_sr"),
    ]:
        with pytest.raises(pw.PolicyError, match=message):
            wrap(*arguments, **options)


@pytest.mark.sweep
@on_ranks(policy=["fp16_master", "bf16_master24", "bf16_8bit"])
def test_state_dict_round_trip(backend, policy):
    with eager():
        model, optimizer = wrapped_adamw(SMALL, policy, backend)
        train(SMALL, model, optimizer, range(2))
        resumed, other = wrapped_adamw(SMALL, policy, backend, seed=1)
        resumed.load_state_dict(model.state_dict())
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(SMALL, model, optimizer, range(2, 4))
        train(SMALL, resumed, other, range(2, 4))
    assert_identical(pw.full_state_dict(resumed), pw.full_state_dict(model))


WIDE = Case(lambda: nn.Linear(128, 64, bias=False), lambda model: model(randn(4, 128)).square().mean())


@on_ranks(*DISTRIBUTED, name=["AdamW8bit", "AdamW4bit"])
def test_torchaos_optimizers_keep_replicas_identical(backend, name, tmp_path):
    import torchao.optim

    def build():
        model = pw.wrap_model(WIDE.build(), "bf16_pure", backend)
        inner = getattr(torchao.optim, name)(model.parameters(), lr=1e-3, bf16_stochastic_round=True)
        return model, pw.wrap_optimizer(inner, model)

    def run(model, optimizer):
        for _ in range(2):
            optimizer.backward(WIDE.loss(model, rank()))  # leaves the ranks' generators apart
            generator = torch.get_rng_state()
            optimizer.step()
            optimizer.zero_grad()
            assert torch.equal(generator, torch.get_rng_state())
        return pw.full_state_dict(model)

    with torch.compiler.set_stance("force_eager"):
        model, optimizer = build()
        before = WIDE.loss(model, rank()).item()
        run(model, optimizer)
        pw.save_checkpoint(tmp_path / "saved", model, optimizer)
        resumed = build()
        pw.load_checkpoint(tmp_path / "saved", *resumed)
        # Quantised twice, so close but not equal. Fresh moments would differ by the rate, 1e-3.
        assert (run(*resumed)["weight"] - run(model, optimizer)["weight"]).abs().float().mean() < 2e-4
    assert WIDE.loss(model, rank()).item() < before
    if backend == "ddp":
        assert torch.equal(*gathered(runtime_of(model).shards()[0].local.cpu()))


@on_ranks("fsdp2")
def test_fused_adam_skips_dtensors_rule_only_inside_the_wrapped_step(backend):
    from torch.distributed.tensor import DTensor

    def steps(wrap):
        torch.manual_seed(0)
        model = pw.wrap_model(nn.Linear(3, 5), pw.load_policy("fp32", clip=NO_CLIP), backend)
        inner, seen = optim.AdamW(model.parameters(), 0.1, fused=True), []
        inner.register_step_post_hook(lambda *_: seen.append(is_local()))
        optimizer = pw.wrap_optimizer(inner, model) if wrap else inner
        for _ in range(2):
            model(torch.ones(2, 3) + rank()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert seen == [wrap, wrap] and not is_local()
        return pw.full_state_dict(model)

    def is_local():
        return torch.ops.aten._fused_adamw_.default in DTensor._op_dispatcher._custom_op_handlers

    assert_identical(steps(wrap=True), steps(wrap=False))


@on_ranks("single")
def test_a_plain_optimizer_may_not_step_a_stray_tensor_on_a_scaled_gradient(backend):
    model = pw.wrap_model(Dot([1.0]), pw.load_policy("fp16_master", loss_scale=64), backend)
    optimizer = pw.wrap_optimizer(optim.SGD(model.parameters(), lr=1), model)
    temperature = nn.Parameter(tensor(1.0))
    optimizer.backward(model(tensor([1.0])) * temperature)
    with pytest.raises(pw.PolicyError, match="carries the policy's loss scale"):
        optim.SGD([temperature], lr=1).step()
    assert temperature.item() == 1


@on_ranks("fsdp2")
def test_a_loss_on_a_parameter_from_before_sharding_is_an_error(backend):
    net = Dot([1.0, 2.0])
    before = net.w
    model = pw.wrap_model(net, "fp32", backend)
    optimizer = pw.wrap_optimizer(optim.SGD(model.parameters(), lr=1), model)
    with pytest.raises(pw.PolicyError, match="w as it was before the model was sharded"):
        optimizer.backward(model(tensor([1.0, 1.0])) + before.square().sum())
