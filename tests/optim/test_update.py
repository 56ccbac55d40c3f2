"""The update rules, compiled as users run them unless a test says otherwise."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn, optim
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import precisionwrap as pw
from precisionwrap.errors import PrecisionWarning
from precisionwrap.numerics import fusion, rounding
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.shards.values import full_precision
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    NO_CLIP,
    Dot,
    assert_identical,
    eager,
    gathered,
    on_ranks,
    rank,
    step,
    tensor,
    wrapped_sgd,
)  # fmt: skip
from tests.zoo import LLAMA, llama, randn, train, wrapped_adamw

RULES = ["bf16_sr", "bf16_master24", "bf16_8bit"]
OPTIMIZERS = {
    "adamw": (optim.AdamW, {"weight_decay": 0.3, "betas": (0.8, 0.95), "eps": 0.1, "fused": True}),
    "adam": (optim.Adam, {"weight_decay": 0.3, "maximize": True, "foreach": True}),
    "amsgrad": (optim.Adam, {"amsgrad": True, "betas": (0.9, 0.5), "lr": torch.tensor(0.02)}),
    "sgd": (optim.SGD, {"weight_decay": 0.3, "maximize": True}),
    "momentum": (optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
}


def ones():
    return torch.ones(4096, device=DEVICE)


def exact(model):
    shard = runtime_of(model).shards()[0]
    return full_precision(shard.local, shard.hidden).float()


def hand_set_steps(model, optimizer, grads):
    (param,) = model.parameters()
    for grad in grads:
        param.grad = grad.to(param.dtype, copy=True)
        optimizer.step()


@on_ranks("single", name=OPTIMIZERS)
def test_options_mean_what_they_do_in_torch(name):
    cls, options = OPTIMIZERS[name]
    torch.manual_seed(0)
    start, grads = randn(500), [randn(500) for _ in range(8)]
    model = pw.wrap_model(Dot(start), pw.load_policy("fp32", state_dtype="float32", clip={"max_norm": 3}))
    with eager():
        hand_set_steps(
            model, pw.wrap_optimizer(cls(model.parameters(), **{"lr": 0.02, **options}), model), grads
        )
    plain = Dot(start)
    theirs = cls(plain.parameters(), **{"lr": 0.02, **options})
    theirs.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(plain.parameters(), 3) and None)
    hand_set_steps(plain, theirs, grads)
    torch.testing.assert_close(exact(model) - start, plain.w.detach() - start, rtol=1e-4, atol=1e-6)


@on_ranks("single", policy=RULES)
def test_the_second_moment_and_weight_decay_reach_their_values(policy):
    model = pw.wrap_model(Dot(ones()), pw.load_policy(policy, clip=NO_CLIP))
    optimizer = pw.wrap_optimizer(optim.AdamW(model.parameters(), lr=1e-5, weight_decay=10), model)
    hand_set_steps(model, optimizer, [ones()] * 1000)
    (state,) = optimizer.state.values()
    v = state["exp_avg_sq"]
    if v.dtype == torch.int8:
        _, v = rounding.from_int8_moments(state["exp_avg"], v, torch.tensor(state["exp_avg_span"]))
    assert v.float().mean().item() == pytest.approx(0.632, abs=0.01)
    assert exact(model).mean().item() == pytest.approx(1.1 * (1 - 1e-4) ** 1000 - 0.1, abs=0.002)


@on_ranks("ddp")
def test_replicas_seeded_apart_round_alike():
    torch.manual_seed(rank())
    model, optimizer = wrapped_sgd(Dot(ones()), "bf16_sr", "ddp", 1e-3, clip=NO_CLIP)
    generator = torch.get_rng_state()
    with eager():
        for _ in range(20):
            step(model, optimizer, ones())
    assert torch.equal(*gathered(exact(model).cpu())) and torch.equal(generator, torch.get_rng_state())
    assert exact(model).mean().item() == pytest.approx(0.98, abs=0.001)


@on_ranks(("all", 2), policy=RULES)
def test_five_steps_are_bit_identical_on_every_backend(policy):
    states = []
    for backend in DISTRIBUTED:
        model, optimizer = wrapped_adamw(LLAMA, policy, backend, seed=rank(), clip=NO_CLIP)
        train(LLAMA, model, optimizer, range(5))
        states.append(pw.full_state_dict(model))
        assert_identical(states[-1], states[0])
    model, optimizer = wrapped_adamw(LLAMA, pw.load_policy(policy, seed=1), "ddp", clip=NO_CLIP)
    train(LLAMA, model, optimizer, range(5))
    assert not torch.equal(pw.full_state_dict(model)["lm_head.weight"], states[0]["lm_head.weight"])


@on_ranks("single", policy=RULES)
def test_compiled_and_eager_agree_and_nothing_recompiles(policy):
    def run(count, lr):
        torch.manual_seed(0)
        edges = tensor([0, 1e-40, -1e-38, 3.38e38, -3.38e38])
        model = pw.wrap_model(Dot(torch.cat([edges, randn(count)])), pw.load_policy(policy, clip=NO_CLIP))
        optimizer = pw.wrap_optimizer(optim.AdamW(model.parameters(), lr=lr), model)
        hand_set_steps(model, optimizer, [randn(count + 5) * 10.0**power for power in (0, -9, 3, 0)])
        assert exact(model).isfinite().all()
        return exact(model)

    run(1001, 1e-3)
    graphs = counters["stats"]["unique_graphs"]
    for count, lr in [(5, 1e-2), (77, 3e-4), (40_003, 1e-3)]:
        compiled = run(count, lr)
        with eager():
            plain = run(count, lr)
        # The last bit of a square root, or a GPU's fused multiply-add, may tip a rounding the other way.
        assert (compiled == plain).float().mean() > (0.999 if DEVICE.type == "cpu" else 0.98)
        torch.testing.assert_close(compiled, plain, rtol=2**-6, atol=lr / 4)
    assert counters["stats"]["unique_graphs"] == graphs > 0


@on_ranks("single")
def test_without_a_compiler_it_runs_eagerly_and_says_so():
    model, optimizer = wrapped_sgd(Dot(ones()), "bf16_master24", "single", 2**-12, clip=NO_CLIP, dither=False)
    with (
        pytest.MonkeyPatch.context() as patch,
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
    ):
        patch.setattr(fusion, "_failed", False)
        patch.setattr(fusion, "_compiled", fusion._compiled.__wrapped__)
        with (
            pytest.warns(PrecisionWarning, match="updates run eagerly")
            if DEVICE.type == "cpu"
            else nullcontext()
        ):
            step(model, optimizer, ones())
    assert exact(model).eq(1 - 2**-12).all()


@on_ranks("single", limit=[("bf16_master24", 9.1), ("bf16_sr", 8.1), ("bf16_8bit", 6.1)])
def test_bytes_per_parameter_and_no_wide_copy(limit):
    model = pw.wrap_model(llama(hidden_size=256, intermediate_size=8192, num_hidden_layers=1), limit[0])
    optimizer = pw.wrap_optimizer(optim.AdamW(model.parameters()), model)
    optimizer.backward(LLAMA.loss(model, 0))
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype.itemsize >= 4:
                sizes.append(result.numel())
            return result

    with eager(), Watch():  # the worse case: a compiled step makes no temporary at all
        optimizer.step()
    shards = runtime_of(model).shards()
    held = [t for s in shards for t in (s.local, s.grad, s.hidden, *optimizer.state[s.param].values())]
    total = sum(t.untyped_storage().nbytes() for t in held if isinstance(t, torch.Tensor))
    count = sum(len(s.local) for s in shards)
    assert limit[1] - 0.1 <= total / count <= limit[1] and max(sizes) <= count / 6
