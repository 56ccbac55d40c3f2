"""`reproducible`, and `backward(loss, average=False)`."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import precisionwrap as pw
from precisionwrap.reduce import native, ordered
from tests.helpers import (
    DEVICE,
    DISTRIBUTED,
    SHARDED,
    Dot,
    assert_identical,
    collectives,
    distance,
    eager,
    on_ranks,
    rank,
    tensor,
    world_size,
)  # fmt: skip
from tests.stack import Stack, adamw, batch, wrapped

MICRO_BATCHES = 6
CLIP = {"max_norm": 0.3}
CASES = {
    "fp32_master": {"make": functools.partial(adamw, fused=True)},
    # The scale starts too high, and then grows again.
    "fp16_master": {"loss_scale": {"init": 2.0**21, "growth_interval": 3}},
    "bf16_sr": {},
    "bf16_8bit": {},
    "bf16_lean": {"clip": {"max_growth": 1.1}},
}


def small_buckets():
    """So that even this model has several buckets, which ranks split between them."""
    return mock.patch.multiple(ordered, BUCKET=150, SMALL=200)


def add_micro_batches(model, optimizer, step, no_sync=True):
    numbers = range(rank(), MICRO_BATCHES, world_size())
    for number in numbers:
        with pw.no_sync(model, no_sync and number != numbers[-1]):
            loss = model(batch(10 * step + number), use_extra=number % 3 != 1)
            optimizer.backward(loss / MICRO_BATCHES, average=False)


def train(model, optimizer, steps, no_sync=True):
    reports = []
    for step in steps:
        add_micro_batches(model, optimizer, step, no_sync)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        reports.append(repr(optimizer.last_step))
    return pw.full_state_dict(model), reports


def reproducible(policy, backend, model=None, **options):
    with small_buckets():
        return wrapped(policy, backend, model, **{"clip": CLIP, "reproducible": True, **options})


def run_cases(backends, names):
    return {
        (backend, name): train(
            *reproducible(name, backend, **CASES[name]), range(10), no_sync=name != "bf16_sr"
        )
        for backend in backends
        for name in names
    }


@pytest.fixture(scope="module")
def on_one_process(ranks):
    return {name: result for (_, name), result in ranks(1)(run_cases, ["single"], list(CASES))[0].items()}


# Ranks, and the cases that they run without `--all-layouts`.
QUICK = {1: ["bf16_sr"], 2: ["bf16_8bit"], 3: ["fp32_master", "fp16_master", "bf16_lean"], 6: []}


@pytest.mark.slow
@pytest.mark.parametrize("size", QUICK)
def test_any_layout_gives_the_same_bits(ranks, on_one_process, size, pytestconfig):
    if not (names := list(CASES) if pytestconfig.option.all_layouts else QUICK[size]):
        pytest.skip("it takes a minute, so it needs --all-layouts")
    assert any("skipped=True" in report for report in on_one_process["fp16_master"][1])
    for (backend, name), (weights, reports) in ranks(size)(run_cases, DISTRIBUTED, names)[0].items():
        assert reports == on_one_process[name][1], (backend, name)
        assert_identical(weights, on_one_process[name][0])


@on_ranks("single", *((backend, 3) for backend in DISTRIBUTED), policy=["fp32", "bf16_sr"])
def test_the_gradient_is_a_plain_fp32_sum_in_order(backend, policy):
    dtype = torch.float32 if policy == "fp32" else torch.bfloat16
    plain, total = Stack().to(DEVICE, dtype), {}
    plain.embed.forward = lambda ids: torch.embedding(plain.embed.weight.float(), ids).to(dtype)
    for number in range(MICRO_BATCHES):
        (plain(batch(number), use_extra=number % 3 != 1) / MICRO_BATCHES).backward()
        for name, param in plain.named_parameters():
            total[name] = total.get(name, 0) + (0 if param.grad is None else param.grad.float().cpu())
        plain.zero_grad()
    for options in ({}, {"shard": "zero2"}):
        model, optimizer = reproducible(
            policy, {"name": backend, **options}, Stack().to(dtype), keep_fp32={"norms": False}
        )
        add_micro_batches(model, optimizer, 0)
        assert_identical(pw.full_grads(model), {name: value.to(dtype) for name, value in total.items()})


def save_midway(backend, folder):
    model, optimizer = reproducible("bf16_8bit", backend)
    train(model, optimizer, range(5))
    pw.save_checkpoint(folder, model, optimizer)


def resume(backend, folder):
    model, optimizer = reproducible("bf16_8bit", backend, Stack(reentrant=False))
    pw.load_checkpoint(folder, model, optimizer)
    with eager():
        return train(model, optimizer, range(5, 10))[0]


def test_a_run_may_change_its_layout_midway(ranks, on_one_process, tmp_path):
    ranks(3)(save_midway, "fsdp1", tmp_path)
    assert_identical(ranks(2)(resume, "fsdp2", tmp_path)[0], on_one_process["bf16_8bit"][0])


def norms_of(backend):
    """Squares of very different sizes, whose plain fp64 sum depends on where the shards end."""
    from precisionwrap.clipping import norm
    from precisionwrap.runtime.runtime import runtime_of

    torch.manual_seed(0)
    values = torch.randn(100_003) * 10 ** torch.empty(100_003).uniform_(-6, 0)
    model, optimizer = wrapped("fp32", backend, Dot(values), reproducible=True)
    optimizer.backward(model(values.to(DEVICE)) * (rank() == 0), average=False)
    (shard,) = runtime_of(model).shards()
    rough = values.double().square().sum()[None].to(DEVICE)
    exact = norm._exact_sums_of_squares([shard.grad], rough)
    with eager():
        assert norm._exact_sums_of_squares([shard.grad], rough) == exact
    return exact.item(), rough.item()


def test_the_norm_is_exact_wherever_shards_end(ranks):
    ((whole, rough),) = ranks(1)(norms_of, "single")
    assert whole == pytest.approx(rough, rel=1e-11)
    assert [sum(part for part, _ in ranks(size)(norms_of, "fsdp2")) for size in (2, 3)] == [whole, whole]


@on_ranks(*DISTRIBUTED)
def test_gradients_travel_in_the_compute_dtype_during_backward(backend):
    model, optimizer = reproducible("fp32_master", backend, keep_fp32={"norms": False})
    before_the_end = []

    def watch(module, args, output):
        output.register_hook(lambda _: before_the_end.extend(seen))

    model.embed.register_forward_hook(watch)
    loss = model(batch(rank()))
    with collectives() as seen:
        optimizer.backward(loss, average=False)
    assert {dtype for name, dtype in seen if "alltoall" in name} == {torch.bfloat16}
    assert [dtype for name, dtype in seen if "reduce" in name] == [torch.uint8]  # which weights were used
    assert sum("alltoall" in name for name, _ in before_the_end) >= 2


@on_ranks()
def test_gradients_may_be_changed_between_micro_batches_and_a_failure_forgotten(backend):
    def fail(module, args, output):
        output.register_hook(lambda _: 1 / 0)

    expected, _ = train(*reproducible("bf16_sr", backend), range(2))
    model, optimizer = reproducible("bf16_sr", backend)
    add_micro_batches(model, optimizer, 7)
    optimizer.zero_grad(set_to_none=False)
    train(model, optimizer, [0])
    add_micro_batches(model, optimizer, 7)
    with model.blocks[0].up.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        optimizer.backward(model(batch(0)), average=False)
    optimizer.zero_grad()
    with pw.no_sync(model):  # even the last
        add_micro_batches(model, optimizer, 1)
    optimizer.step()
    assert_identical(pw.full_state_dict(model), expected)


@on_ranks()
def test_what_cannot_be_reproduced_is_refused(backend):
    def refuses(cause, run, model=None, **options):
        model, optimizer = reproducible("fp32_master", backend, model, **options)
        with pytest.raises(pw.PolicyError, match=cause):
            run(model, optimizer)

    def once(model, optimizer):
        optimizer.backward(model(batch(0)), average=False)

    refuses("average=False", lambda model, optimizer: optimizer.backward(model(batch(0))))
    refuses("average=False", lambda model, _: model(batch(0)).backward())
    refuses(
        "several calls", lambda model, opt: opt.backward(model(batch(0)) + model(batch(1)), average=False)
    )
    refuses("use_reentrant", once, Stack((0, 1, 0), reentrant=True))
    refuses("Use 2 or inf", lambda model, _: pw.clip_grad_norm_(model, 1.0, norm_type=3))
    with_statistics = Stack()
    with_statistics.extra = nn.BatchNorm1d(5)
    refuses("extra .* running statistics", once, copy.deepcopy(with_statistics))
    once(*reproducible("fp32_master", backend, with_statistics.eval()))
    with pytest.raises(pw.PolicyError, match="reduce_dtype"):
        pw.Policy(reproducible=True, reduce_dtype="bfloat16")
    if backend in SHARDED:
        with pytest.raises(pw.PolicyError, match="replicate, shard"):
            reproducible("fp32_master", backend, mesh=init_device_mesh(DEVICE.type, (2, 1)))


# Without `reproducible`


@on_ranks(policy=["fp32", "fp16_master"])
def test_gradients_are_summed_over_ranks_on_request(backend, policy):
    model, optimizer = wrapped(policy, backend, Dot([0.0] * 3), torch.optim.SGD, clip={"max_norm": None})
    optimizer.param_groups[0]["lr"] = 1.0
    for _ in range(2):
        optimizer.backward(model(tensor([0.25] * 3) * (rank() + 1)) / 4, average=False)
    for other in (optimizer.backward, torch.Tensor.backward):
        with pytest.raises(pw.PolicyError, match="mixes"):
            other(model(tensor([0.0] * 3)))
    optimizer.step()
    optimizer.zero_grad()
    assert pw.full_state_dict(model)["w"].tolist() == [-sum(range(world_size() + 1)) / 8] * 3
    optimizer.backward(model(tensor([0.0] * 3)))  # the next step may average


@on_ranks("ddp")
def test_ddps_first_backward_widens_a_piece_at_a_time(backend):
    results, sizes, all_reduce = [], [], torch.distributed.all_reduce

    def recording(sent, *args, **options):
        sizes.append(sent.numel())
        return all_reduce(sent, *args, **options)

    for piece in (native.PIECE, 100):
        model, optimizer = wrapped("bf16_sr", backend)
        sizes.clear()
        with (
            mock.patch.object(native, "PIECE", piece),
            mock.patch("torch.distributed.all_reduce", recording),
        ):
            optimizer.backward(model(batch(rank())))
        results.append((pw.full_grads(model), max(sizes)))
    assert distance(results[0][0], results[1][0]) == 0
    assert results[0][1] > results[1][1] == 100
