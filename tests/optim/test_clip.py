"""The global norm, and skipped steps."""

import contextlib
import math

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import precisionwrap as pw
from precisionwrap.clipping import clip, norm
from precisionwrap.errors import PrecisionWarning
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import (
    DEVICE,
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
from tests.zoo import LLAMA, SMALL, randn, train, wrapped_adamw

UNEVEN = ("single", *DISTRIBUTED, ("fsdp1", 3), ("fsdp2", 3))


@pytest.mark.sweep
@on_ranks(*UNEVEN, norm_type=[2.0, math.inf, 1.0], policy=["fp32_master", "bf16_sr"])
def test_the_norm_is_the_unsharded_one(backend, norm_type, policy):
    model = pw.wrap_model(LLAMA.build(), policy, backend)
    LLAMA.loss(model, rank()).backward()
    before = pw.full_grads(model)
    expected = torch.cat([grad.double().flatten() for grad in before.values()]).norm(norm_type).item()
    total = pw.clip_grad_norm_(model, expected / 4, norm_type)
    assert (type(total), total.dtype, total.shape) == (torch.Tensor, torch.float32, ())
    assert total.item() == pytest.approx(expected, rel=1e-6) and len(set(gathered(total.item()))) == 1
    assert distance(pw.full_grads(model), {name: grad / 4 for name, grad in before.items()}) < 1e-4


@on_ranks("single", "fsdp2", size=[1e-30, 1.0, 1e30], widest=[torch.float64, torch.float32])
def test_a_long_gradient_neither_overflows_nor_drifts(backend, size, widest):
    torch.manual_seed(0)
    x = randn(600_001) * size
    model = pw.wrap_model(Dot(torch.zeros(len(x))), "fp32", backend)
    model(x).backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(norm, "_widest", lambda device: widest)  # fp32: as on a device without fp64
        total = pw.clip_grad_norm_(model, math.inf).item()
    assert total / x.double().norm().item() == pytest.approx(1, rel=1e-6 if widest == torch.float64 else 1e-4)


@on_ranks(how=["step", "fused", "by_hand", "measured_first"])
def test_unscaling_comes_before_clipping_and_both_happen_once(backend, how):
    policy = pw.load_policy("fp16_master", loss_scale={"init": 1024}, clip={"max_norm": 1.0})
    model = pw.wrap_model(Dot([0.0, 0.0]), policy, backend)
    optimizer = pw.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=1, fused=how == "fused"), model)
    optimizer.backward(model(tensor([3, 4])))
    assert pw.full_grads(model)["w"].tolist() == [3, 4]
    if how in ("by_hand", "measured_first"):
        assert pw.clip_grad_norm_(model, 2.5 if how == "by_hand" else math.inf).item() == 5
    optimizer.step()
    assert (optimizer.last_step.grad_norm, optimizer.last_step.loss_scale) == (5, 1024)
    assert pw.full_state_dict(model)["w"].tolist() == pytest.approx(
        [-1.5, -2] if how == "by_hand" else [-0.6, -0.8]
    )


@on_ranks()
def test_measuring_between_micro_batches_keeps_the_scales_straight(backend):
    model, optimizer = wrapped_sgd(Dot([0.0, 0.0]), "fp16_master", backend, loss_scale=1024, clip=NO_CLIP)
    for expected in (5, 10):
        optimizer.backward(model(tensor([3, 4])))
        assert pw.clip_grad_norm_(model).item() == expected
    optimizer.step()
    assert pw.full_state_dict(model)["w"].tolist() == [-6, -8]


@on_ranks(*DISTRIBUTED, bad=[math.inf, math.nan], culprit=[0, 1], norm_type=[2.0, math.inf])
def test_one_ranks_overflow_skips_the_step_on_all(backend, bad, culprit, norm_type):
    options = {"loss_scale": {"init": 1024}, "clip": {"norm_type": norm_type}}
    model, optimizer = wrapped_adamw(SMALL, "fp16_master", backend, options={"fused": True}, **options)
    train(SMALL, model, optimizer, [0])
    shards = runtime_of(model).shards()

    def snapshot():
        state = {
            (s.name, k): s.flat(v).clone()
            for s in shards
            for k, v in optimizer.state.get(s.param, {}).items()
        }
        return state | pw.full_state_dict(model)

    before = snapshot()
    optimizer.backward(SMALL.loss(model, rank()))
    if rank() == culprit:
        next(s.grad for s in shards if s.grad is not None and len(s.grad))[0] = bad
    optimizer.step()
    optimizer.zero_grad()
    assert optimizer.last_step.skipped
    assert_identical(snapshot(), before)
    train(SMALL, model, optimizer, [1])
    assert (optimizer.last_step.skipped, optimizer.last_step.loss_scale) == (False, 512)


@on_ranks(policy=["fp32_master", "bf16_sr"])
def test_skips_warn_with_the_tensors_name_and_then_end_the_run(backend, policy):
    model, optimizer = wrapped_sgd(Dot([1.0, 1.0]), policy, backend, max_skipped_steps=2)
    bad = tensor([1, math.nan if rank() == 0 else 1])
    with eager():
        for x in (bad, bad, tensor([0, 0]), bad, bad):
            with (
                pytest.warns(PrecisionWarning, match="gradient of w is")
                if x is bad
                else contextlib.nullcontext()
            ):
                step(model, optimizer, x)
    with pytest.raises(pw.PolicyError, match="3 steps in a row.*gradient of w"):
        step(model, optimizer, bad)
    assert pw.full_state_dict(model)["w"].tolist() == [1, 1]


@on_ranks("single")
def test_the_scale_follows_torchs_grad_scaler():
    settings = {"init": 2.0**14, "growth_interval": 2}
    model, optimizer = wrapped_sgd(
        Dot([1.0]), "fp16_master", "single", 1e-3, loss_scale=settings, clip=NO_CLIP
    )
    weight = tensor([1.0]).requires_grad_()
    theirs, scaler = (
        torch.optim.SGD([weight], 1e-3),
        torch.amp.GradScaler(DEVICE.type, 2.0**14, growth_interval=2),
    )
    scales = []
    for x in [1, 1, 1, 9, 9, 9, 9, 1, 1, 1, 1]:
        step(model, optimizer, tensor([x]))
        scales.append(scaler.get_scale())
        assert optimizer.last_step.loss_scale == scales[-1]
        scaler.scale((weight.half() * x).float().sum()).backward()
        scaler.step(theirs)
        scaler.update()
        theirs.zero_grad()
    assert len(set(scales)) > 3 and pw.full_state_dict(model)["w"].item() == weight.item()


@on_ranks(policy=["fp16_master", "bf16_sr"])
def test_a_step_reads_from_the_device_once(backend, policy):
    model, optimizer = wrapped_adamw(SMALL, policy, backend, options={"fused": True})
    reads = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__"):
                reads.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with eager():
        train(SMALL, model, optimizer, [0])
        optimizer.backward(SMALL.loss(model, rank()))
        with Watch():
            optimizer.step()
    assert reads == ["tolist"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_factor_is_not_rounded_to_the_gradients_dtype(dtype):
    factor = tensor(1.003 * 2.0**-26)  # zero in fp16, and 0.3% off in bf16
    grad = torch.linspace(1e3, 6e4, 999, device=DEVICE).to(dtype)
    expected = (grad.float() * factor).to(dtype)
    clip.multiply_([grad], factor)
    assert torch.equal(grad, expected)

    # Any device but a CPU brings both operands to their common dtype first.
    common = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "mul" in func.__name__:
                common.append(torch.result_type(tree_leaves(args)[0], args[1]))
            return func(*args, **(kwargs or {}))

    with Watch():
        clip.multiply_([grad.to("meta")], factor.to("meta"))
    assert common == [torch.float32]
