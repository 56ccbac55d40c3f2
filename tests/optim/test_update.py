"""The update rules, compiled as users run them unless a test says otherwise."""

import functools
import os
import warnings
from unittest.mock import patch

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

import precisionwrap as pw
from precisionwrap.codegen import fusion, table
from precisionwrap.errors import PrecisionWarning, RankWarning
from precisionwrap.numerics import noise, rounding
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


@on_ranks("single", "fsdp1", "fsdp2", policy=RULES)
def test_kernels_train_to_the_eager_bits(backend, policy):
    def run():
        model, optimizer = wrapped_adamw(LLAMA, policy, backend)
        train(LLAMA, model, optimizer, range(3))
        return pw.full_state_dict(model)

    with warnings.catch_warnings(action="error", category=PrecisionWarning):
        by_kernels = run()
    with eager():
        assert_identical(by_kernels, run())


@on_ranks("single")
def test_a_tensor_is_cut_where_its_noise_changes_key():
    def run(block):
        model, optimizer = wrapped_sgd(Dot(ones()), "bf16_sr", "single", 2**-9, clip=NO_CLIP)
        with patch.object(noise, "BLOCK", block):
            step(model, optimizer, ones())
        return exact(model)

    whole, cut = run(4096), run(1024)
    assert torch.equal(whole[:1024], cut[:1024]) and not torch.equal(whole[1024:], cut[1024:])
    assert all(block.mean().item() == pytest.approx(1 - 2**-9, abs=3e-4) for block in cut.split(1024))
    assert len(cut.view(4, 1024).unique(dim=0)) == 4  # no block repeats the noise of another


@on_ranks("single", policy=RULES)
def test_a_steps_operations_and_launches_do_not_grow_with_its_tensors(policy):
    def work(layers):
        model = pw.wrap_model(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), policy)
        optimizer = pw.wrap_optimizer(optim.AdamW(model.parameters()), model)
        model(randn(2)).float().sum().backward()
        optimizer.step()
        operations = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                operations.append(func)
                return func(*args, **(kwargs or {}))

        optimizer.param_groups[0]["lr"] /= layers
        with patch.object(table, "build", wraps=table.build) as launches, Watch():
            optimizer.step()
        return len(operations), launches.call_count

    few, many = work(2), work(40)
    assert few == many and many[1] == (3 if policy == "bf16_8bit" else 2)  # the norm, any units, the update


@on_ranks("single")
def test_state_of_another_size_is_refused():
    model, optimizer = wrapped_sgd(Dot(ones()), "bf16_sr", "single", clip=NO_CLIP)
    optimizer.param_groups[0]["momentum"] = 0.9
    optimizer.state[next(model.parameters())]["momentum_buffer"] = ones()[:100].bfloat16()
    with pytest.raises(pw.PolicyError, match=r"differ in size: \[100, 4096\]"):
        step(model, optimizer, ones())
    assert exact(model).eq(1).all()


@on_ranks("single", compiler=["no-such-compiler", "false", "cc -D__builtin_sqrtf=__builtin_fabsf"])
def test_without_a_sound_compiler_it_runs_eagerly_and_says_so(compiler):
    if DEVICE.type != "cpu":
        return
    model = pw.wrap_model(Dot(ones()), pw.load_policy("bf16_master24", clip=NO_CLIP, dither=False))
    optimizer = pw.wrap_optimizer(optim.Adam(model.parameters(), 2**-12, betas=(0.5, 0.75), eps=0), model)
    with (
        patch.dict(os.environ, CC=compiler),
        patch.object(fusion, "_update_kernel", functools.cache(fusion._update_kernel.__wrapped__)),
        patch.object(fusion, "_norm_kernel", functools.cache(fusion._norm_kernel.__wrapped__)),
        pytest.warns(RankWarning, match="updates run eagerly.*C compiler") as caught,
    ):
        hand_set_steps(model, optimizer, [ones() * 2] * 2)
    assert len(caught) == 1 and optimizer.last_step.grad_norm == 128
    assert exact(model).sub(1 - 2**-11).abs().max() <= 2**-15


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
