"""`update_in_backward`, and `clip.max_growth`, which takes the place of the global norm there."""

import contextlib
import copy
import itertools
import math
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import precisionwrap as pw
from precisionwrap.optim.lost import LostUpdates
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    SHARDED,
    Dot,
    assert_identical,
    collectives,
    distance,
    on_ranks,
    rank,
    tensor,
    world_size,
)  # fmt: skip
from tests.stack import Stack, adamw, batch, wrapped

GROWTH = {"max_norm": None, "max_growth": 2.0}
LOSS_FACTORS = (1, 1, 1000, 1)  # one step is a spike


def train(model, optimizer, micro_batches=1, factors=LOSS_FACTORS, loss=lambda model, ids: model(ids)):
    norms = []
    for step, factor in enumerate(factors):
        for index in range(micro_batches):
            with pw.no_sync(model, index < micro_batches - 1):
                optimizer.backward(loss(model, batch(100 * step + 10 * index + rank())) * factor)
        optimizer.step()
        optimizer.zero_grad()
        norms.append(optimizer.last_step.grad_norm)
    return pw.full_state_dict(model), norms


def assert_as_without(backend, policy="bf16_lean", model=Stack, micro_batches=1, loss=None, **options):
    (got, norms), (expected, expected_norms) = (
        train(
            *wrapped(policy, backend, model(), clip=GROWTH, update_in_backward=early, **options),
            micro_batches,
            **{"loss": loss} if loss else {},
        )
        for early in (True, False)
    )
    assert_identical(got, expected)
    assert norms == pytest.approx(expected_norms, rel=1e-6)


def with_gradients(model):
    return {name for name, param in model.named_parameters() if param.grad is not None and param.numel()}


# The bound on growth


@on_ranks()
def test_growth_is_bounded_as_in_plain_torch(backend):
    for clip in (GROWTH, {"max_norm": 50.0, "max_growth": 1.5}):
        plain, means = Stack().to(DEVICE), {}
        sgd = torch.optim.SGD(plain.parameters(), lr=0.1)
        for step, factor in enumerate((0, 1, 1, 1000, 0, 3, 1)):
            for source in range(world_size()):
                (plain(batch(100 * step + source)) * factor / world_size()).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), clip["max_norm"] or math.inf)
            for param in plain.parameters():
                if size := param.grad.norm().item():
                    kept = min(size, clip["max_growth"] * means.get(param, size))
                    param.grad *= kept / size
                    means[param] = 0.9 * means.get(param, size) + 0.1 * kept
            sgd.step()
            sgd.zero_grad()
        pair = wrapped("fp32", backend, make=lambda params: torch.optim.SGD(params, lr=0.1), clip=clip)
        got, _ = train(*pair, factors=(0, 1, 1, 1000, 0, 3, 1))
        assert distance(got, {name: value.cpu() for name, value in plain.state_dict().items()}) < 1e-5


@on_ranks("single")
def test_growth_follows_clipping_by_hand_a_loss_scale_and_any_optimizer(backend):
    class Unknown(torch.optim.Optimizer):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data -= param.grad

    for make in (lambda params: torch.optim.SGD(params, lr=1.0), lambda params: Unknown(params, {})):
        model, optimizer = wrapped("fp32", backend, Dot([0.0]), make, clip=GROWTH, loss_scale=64.0)
        # 4 is clipped to 1. Then 8 is bounded to 2, the mean moves to 1.1, and the overflow leaves it alone.
        for gradient, max_norm in ((4.0, 1.0), (8.0, None), (math.inf, None), (8.0, None)):
            optimizer.backward(model(tensor([gradient])))
            if max_norm:
                pw.clip_grad_norm_(model, max_norm)
            optimizer.step()
            optimizer.zero_grad()
        assert model.w.item() == pytest.approx(-(1 + 2 + 2.2), rel=1e-5)
    with pytest.raises(pw.PolicyError, match="Unknown .* update_in_backward"):
        wrapped("fp32", backend, Dot([0.0]), make, clip=GROWTH, update_in_backward=True)


@on_ranks("fsdp1")
def test_running_means_resume_on_another_backend(backend, tmp_path):
    model, optimizer = wrapped("bf16_lean", backend)
    train(model, optimizer, factors=(1, 1))
    pw.save_checkpoint(tmp_path, model, optimizer)
    other, its_optimizer = wrapped("bf16_lean", "fsdp2")
    pw.load_checkpoint(tmp_path, other, its_optimizer)
    assert_identical(
        train(other, its_optimizer, factors=(1000, 1))[0], train(model, optimizer, factors=(1000, 1))[0]
    )


def test_policies_that_cannot_update_early_are_refused():
    for overrides, cause in (({"clip": {"max_norm": 1.0}}, "max_norm"), ({"loss_scale": 8.0}, "loss_scale")):
        with pytest.raises(pw.PolicyError, match=cause):
            pw.load_policy("bf16_lean", **overrides)
    with pytest.raises(pw.PolicyError, match="above 1"):
        pw.Policy(clip={"max_growth": 1})


# The same weights, in less memory


@on_ranks("single", *DISTRIBUTED, ("fsdp1", 1), ("fsdp2", 1))
def test_the_weights_are_those_of_an_update_after_backward(backend):
    assert_as_without(backend)
    assert_as_without(backend, "bf16_master24", micro_batches=2)
    assert_as_without(backend, micro_batches=3, accumulate_dtype="float32")
    assert_as_without(backend, "fp32_master", make=lambda params: adamw(params, fused=True))
    assert_as_without(backend, "bf16_sr", make=lambda params: torch.optim.RMSprop(params))
    assert_as_without({"name": backend, "shard": "zero2"})


@on_ranks()
def test_blocks_may_be_checkpointed_shared_and_called_again(backend):
    for reentrant in (
        (None, False) if backend == "ddp" else (None, False, True)
    ):  # DDP itself refuses the third
        assert_as_without(backend, model=lambda r=reentrant: Stack((0, 1, 2, 1, 3), r))
    assert_as_without(backend, loss=lambda model, ids: model(ids) + model(ids.flip(1)))


@on_ranks(*((backend, 4) for backend in SHARDED))
def test_a_hybrid_mesh_gives_the_same_weights(backend):
    assert_as_without(backend, mesh=init_device_mesh(DEVICE.type, (2, 2)))


@on_ranks("single", *SHARDED, reentrant=[None, False, True])
def test_a_blocks_gradients_are_freed_once_backward_has_left_it(backend, reentrant):
    model, optimizer = wrapped("bf16_lean", backend, Stack(range(6), reentrant))
    held = []

    def look(_):
        held.append(
            {name.split(".")[1] for name in with_gradients(model) if "blocks" in name and "norm" not in name}
        )

    def watch(module, args, output):
        if output.requires_grad:
            output.register_hook(look)

    for block in model.blocks:
        block.up.register_forward_hook(watch)
    for _ in range(2):
        held.clear()
        optimizer.backward(model(batch(0)))
        assert len(held) == 6 and all(blocks <= {str(5 - i)} for i, blocks in enumerate(held)), held
        assert not with_gradients(model)
        optimizer.step()


@on_ranks(*SHARDED)
def test_a_unit_adds_one_collective(backend):
    counts = []
    for early in (False, True):
        model, optimizer = wrapped("bf16_lean", backend, Stack(range(4)), update_in_backward=early)
        train(model, optimizer, factors=(1,))
        with collectives() as seen:
            optimizer.backward(model(batch(0)))
            optimizer.step()
        counts.append(len(seen))
    assert counts[1] - counts[0] == 3  # the first block and the root share the one that a step always has


# What can go wrong


@on_ranks(policy=["bf16_lean", "fp32_master"])
def test_a_tensor_whose_gradient_is_not_finite_stays_alone(backend, policy):
    def run(poisoned_steps):
        source = Stack()
        source.blocks[2].down.register_forward_hook(lambda module, _, out: out + poison(module.bias))
        model, optimizer = wrapped(policy, backend, source, clip=GROWTH, update_in_backward=True)
        history = [pw.full_state_dict(model)]
        for step in range(3):
            state["on"] = step in poisoned_steps and rank() == world_size() - 1
            expected = pytest.warns(pw.PrecisionWarning, match=r"alone.*blocks\.2\.down\.bias is not finite")
            with expected if step in poisoned_steps else contextlib.nullcontext():
                history.append(train(model, optimizer, factors=(1,))[0])
            assert not optimizer.last_step.skipped
            assert math.isfinite(optimizer.last_step.grad_norm) == (step not in poisoned_steps)
        return history, optimizer.state.get(model.blocks[2].down.bias)

    def poison(bias):
        zero = bias * 0
        zero.register_hook(lambda grad: grad * math.inf if state["on"] else grad)
        return zero

    state = {}
    history, bias_state = run({0, 2})
    for step, (before, after) in enumerate(itertools.pairwise(history)):
        still = [name for name in before if torch.equal(before[name], after[name])]
        assert still == ([] if step == 1 else ["blocks.2.down.bias"])
    assert not bias_state or bias_state["step"] == 1


@on_ranks("single")
def test_steps_that_keep_failing_are_an_error(backend):
    model, optimizer = wrapped("bf16_lean", backend, max_skipped_steps=2)
    before = pw.full_state_dict(model)
    assert_identical(train(model, optimizer, factors=(math.nan, math.nan))[0], before)
    assert optimizer.last_step.skipped and not optimizer.state
    with pytest.raises(pw.PolicyError, match="3 steps in a row"):
        train(model, optimizer, factors=(math.nan,))


@on_ranks()
def test_what_would_come_too_late_is_refused(backend, tmp_path):
    expected, (norm,) = train(*wrapped("bf16_lean", backend), factors=(1,))
    model, optimizer = wrapped("bf16_lean", backend)
    optimizer.backward(model(batch(rank())))
    refused = {
        "no_sync": lambda: optimizer.backward(torch.ones((), requires_grad=True)),
        "max_growth": lambda: pw.clip_grad_norm_(model, 1.0),
        "Clipping came": lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        "step.. first": optimizer.zero_grad,
        "zero_grad": model.zero_grad,
        "Save after": lambda: pw.save_checkpoint(tmp_path, model, optimizer),
    }
    for way_out, call in refused.items():
        with pytest.raises(pw.PolicyError, match=way_out):
            call()
    optimizer.param_groups[0]["lr"] *= 2
    with pytest.raises(pw.PolicyError, match="lr changed"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] /= 2

    assert pw.clip_grad_norm_(model, math.inf).item() == pytest.approx(norm)
    optimizer.step()
    assert_identical(pw.full_state_dict(model), expected)

    optimizer.backward(model(batch(0)))
    model(batch(1)).backward()
    with pytest.raises(pw.PolicyError, match="another gradient"):
        optimizer.step()


@on_ranks()
def test_only_the_holders_own_backward_updates(backend):
    model, optimizer = wrapped("bf16_lean", backend)
    _, other = wrapped("bf16_lean", backend)
    before = pw.full_state_dict(model)
    model(batch(0)).backward()
    other.backward(model(batch(1)))
    with pw.no_sync(model):
        optimizer.backward(model(batch(2)))
    assert_identical(pw.full_state_dict(model), before)
    optimizer.step()
    assert distance(pw.full_state_dict(model), before) > 0


@on_ranks()
def test_after_a_failed_backward_updated_tensors_stay_and_training_goes_on(backend):
    def fail(module, args, output):
        output.register_hook(lambda _: 1 / 0)

    model, optimizer = wrapped("bf16_lean", backend)
    before = pw.full_state_dict(model)
    with model.blocks[0].up.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        optimizer.backward(model(batch(0)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.zero_grad()
    after = pw.full_state_dict(model)
    moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert moved == (set() if backend == "ddp" else {"1", "2"})
    assert ["stay updated" in str(warning.message) for warning in caught] == [True] * bool(moved)

    fresh = Stack()
    fresh.load_state_dict(after)
    (norm,) = train(*wrapped("bf16_lean", backend, fresh), factors=(1,))[1]
    assert train(model, optimizer, factors=(1,))[1] == [norm]


@on_ranks("single")
def test_a_weight_that_is_needed_again_is_right_or_an_error(backend):
    class Borrower(Stack):
        def __init__(self, use, reentrant=None):
            super().__init__(reentrant=reentrant)
            self.embed.register_forward_hook(lambda _, args, out: out + use(out, self.blocks[2].up.weight))

    def attached(x, weight):
        return (x @ weight.T).sum(-1, keepdim=True)

    def unsaved(x, weight):
        return weight.sum()

    assert_as_without(backend, model=lambda: Borrower(attached))
    with pytest.raises(pw.PolicyError, match="use_reentrant=False"):
        train(*wrapped("bf16_lean", backend, Borrower(unsaved, reentrant=True)))
    with pytest.raises(pw.PolicyError, match="update_in_backward changes"):
        train(*wrapped("bf16_lean", backend, Borrower(lambda x, weight: attached(x, weight.detach()))))


@on_ranks("single")
def test_hooks_fire_once_and_the_original_can_still_be_copied(backend):
    source = Stack()
    model, optimizer = wrapped("bf16_lean", backend, source)
    fired = []
    optimizer.optimizers[0].register_step_post_hook(lambda *_: fired.append(1))
    train(model, optimizer, factors=(1, 1))
    assert fired == [1, 1]
    twin = copy.deepcopy(source).float()
    twin(batch(0)).backward()
    assert len(with_gradients(twin)) == len(list(twin.parameters()))


@on_ranks("single", "fsdp2")
def test_lost_updates_are_still_measured(backend):
    shares = []
    for early in (False, True):
        make = lambda params: torch.optim.AdamW(params, lr=1e-6)  # noqa: E731
        model, optimizer = wrapped(
            "bf16_pure", backend, Stack(width=256), make, clip=GROWTH, update_in_backward=early
        )
        lost = LostUpdates(model)
        lost.expect()
        optimizer.backward(model(batch(0)))
        lost.before()
        optimizer.step()
        shares.append(lost.after())
    assert shares[0] == shares[1] > 0.5
