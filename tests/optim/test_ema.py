"""The moving average: it follows fp64's, shows itself without bias, and leaves training alone."""

import copy
import gc

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import precisionwrap as pw
from precisionwrap.policy.sources import preset_names
from precisionwrap.runtime.runtime import runtime_of
from tests.checkpoint.test_resume import TWEAKS, everything
from tests.helpers import (
    DEVICE,
    NO_CLIP,
    Dot,
    assert_identical,
    collectives,
    eager,
    on_ranks,
    rank,
    step,
    tensor,
    wrapped_sgd,
)
from tests.zoo import MODELS, SMALL, train, wrapped_adamw


def whole(model, piece_of):
    runtime = runtime_of(model)
    trainable = [shard for shard in runtime.shards() if shard.plan.trainable]
    return {shard.name: shard.gather(piece_of(shard), runtime.ranks.all).cpu() for shard in trainable}


def average_of(model, ema):
    return whole(model, ema.values.get)


def exact(shard):
    """This rank's weights in fp64, with hidden bits read as the checkpoint format's page says."""
    if shard.hidden is None:
        return shard.local.double()
    return (shard.local.float().view(torch.int32) + (shard.hidden.int() << 8)).view(torch.float32).double()


def vector(tensors):
    return torch.cat([value.double().flatten() for value in tensors.values()])


def errors_against_fp64(policy, backend, steps, lr):
    """The fp32 average's error, and the share of the movement that the bf16 one made, after a steady drift."""
    torch.manual_seed(0)
    policy = pw.load_policy(policy, **TWEAKS.get(policy, {}))
    model = nn.Sequential(nn.Linear(128, 256, bias=False), nn.LayerNorm(256), nn.Linear(256, 1))
    model = pw.wrap_model(model.bfloat16(), policy, backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), lr=lr), model)
    wide, narrow = pw.Ema(model), pw.Ema(model, dtype="bfloat16")
    reference = {shard: exact(shard) for shard in runtime_of(model).shards()}
    start, narrow_start = vector(whole(model, reference.get)), vector(average_of(model, narrow))
    inputs, targets = torch.randn(16, 128).to(DEVICE), torch.randn(16, 1).to(DEVICE)
    for index in range(steps):
        if index % 20 == 0:  # updates of the average cost far less than steps
            optimizer.backward((model(inputs) * targets).mean())
            optimizer.step()
            optimizer.zero_grad()
            weights = {shard: exact(shard) for shard in reference}
        wide.update()
        narrow.update()
        reference = {shard: 0.999 * old + 0.001 * weights[shard] for shard, old in reference.items()}
    moved = vector(whole(model, reference.get)) - start
    error = (vector(average_of(model, wide)) - start - moved).norm() / moved.norm()
    share = (vector(average_of(model, narrow)) - narrow_start) @ moved / (moved @ moved)
    return float(error), float(share)


@pytest.mark.sweep
@on_ranks()
def test_it_follows_an_fp64_average_under_every_preset(backend):
    for policy in preset_names():
        error, share = errors_against_fp64(policy, backend, steps=60, lr=5e-4)
        assert error < 0.02 and abs(share - 1) < 0.1, policy


@pytest.mark.parametrize("policy", ["fp32_master", "bf16_master24"])
def test_it_follows_moves_that_a_plain_fp32_sum_would_lose(policy):
    model, optimizer = wrapped_sgd(Dot([1.0] * 20_000), policy, "single", 2**-13, dither=False, clip=NO_CLIP)
    ema = pw.Ema(model, decay=0.9999)
    step(model, optimizer, tensor([1.0, -1.0] * 10_000))  # under master24, only the hidden bits change
    for _ in range(100):
        ema.update()
    down, up = (average_of(model, ema)["w"].double() - 1).view(-1, 2).mean(0).tolist()
    assert (-down, up) == pytest.approx([2**-13 * (1 - 0.9999**100)] * 2, rel=0.02)


def test_decay_may_be_set_at_any_time():
    model, optimizer = wrapped_sgd(Dot([8.0]), "fp32", "single", clip=NO_CLIP)
    ema, seen = pw.Ema(model), []
    for ema.decay in (0.5, 1, 0.75, 0):
        step(model, optimizer, tensor([2.0]))
        ema.update()
        with ema.applied():
            seen.append(model(tensor([1.0])).item())
    assert seen == [7.0, 7.0, 5.75, 0.0]


@on_ranks("ddp", "fsdp1", "fsdp2")
def test_an_update_communicates_and_reads_nothing_and_makes_no_temporary(backend):
    ema = pw.Ema(pw.wrap_model(Dot([1.0] * 100_000), "bf16_master24", backend))
    ema.update()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with collectives() as seen:
        ema.update()
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        ema.update()
    assert not seen
    assert not {"aten::item", "aten::mul"} & {event.name for event in profile.events()}
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000


@pytest.mark.parametrize(
    ("policy", "low", "spacing"),
    [
        (pw.load_policy("bf16_sr"), 1.0, 2**-7),
        (pw.load_policy("bf16_pure"), -1.0, -(2**-7)),
        (pw.load_policy("bf16_master24", dither=False), 1.0, 2**-15),
        (pw.Policy(param_dtype="float16", compute_dtype="float16"), 1.0, 2**-10),
        (pw.Policy(param_dtype="float16", compute_dtype="float16"), -(2**-20), -(2**-24)),
    ],
)
@pytest.mark.filterwarnings("error::precisionwrap.PrecisionWarning", "ignore:Weights are stored")
def test_the_model_shows_it_without_bias_and_exports_it_unrounded(policy, low, spacing, tmp_path):
    model = pw.wrap_model(Dot([low] * 20_000), policy)
    ema = pw.Ema(model, decay=0.875)
    model.load_state_dict({"w": torch.full((20_000,), low + spacing)})
    ema.update()
    with ema.applied():
        shown = (whole(model, exact)["w"] - low) / spacing
        pw.export(model, tmp_path / "wide", torch.float32)
        if policy.update != "master24":
            pw.export(model, tmp_path / "stored")
            assert_identical(load_file(tmp_path / "stored/model.safetensors"), pw.full_state_dict(model))
    assert set(shown.tolist()) == {0, 1} and shown.mean() == pytest.approx(0.125, abs=0.01)
    assert set(load_file(tmp_path / "wide/model.safetensors")["w"].tolist()) == {low + spacing / 8}


@on_ranks()
def test_training_through_applied_is_bit_identical(backend):
    for policy, shard in [("fp32_master", "zero3"), ("bf16_master24", "zero2"), ("bf16_lean", "zero3")]:
        case, config = MODELS["custom_norm"], pw.BackendConfig(backend, shard)
        plain, averaged = (wrapped_adamw(case, policy, config) for _ in range(2))
        train(case, *plain, range(2))
        (model, optimizer), ema = averaged, pw.Ema(averaged[0], decay=0.5)
        for index in range(2):
            loss = case.loss(model, index * 8 + rank())
            with ema.applied(), torch.no_grad():  # a mean teacher, between the student's forward and backward
                assert index == 0 or case.loss(model, index * 8 + rank()) != loss
            optimizer.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            ema.update()
            with pytest.raises(KeyError), torch.inference_mode(), ema.applied():
                case.loss(model, 0)
                raise KeyError
        assert_identical(everything(*averaged), everything(*plain))


@on_ranks()
def test_forward_sees_the_average_and_buffers_come_back(backend, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2).requires_grad_(False))

    model, optimizer = wrapped_sgd(build(), "fp32", pw.BackendConfig(backend, "zero2"))
    ema, inputs = pw.Ema(model, decay=0.5), torch.randn(4, 3).to(DEVICE)
    reference = torch.optim.swa_utils.AveragedModel(build(), avg_fn=lambda old, new, _: (old + new) / 2)
    reference.update_parameters(plain := build())
    for _ in range(3):
        step(lambda x: model(x).exp().sum(), optimizer, inputs)
        ema.update()
        plain.load_state_dict(pw.full_state_dict(model))
        reference.update_parameters(plain)
    trained = model(inputs)  # which leaves weights gathered
    before = pw.full_state_dict(model)
    with ema.applied():
        torch.testing.assert_close(model(inputs).cpu(), reference(inputs.cpu()))
        pw.export(model, tmp_path / "average")
    exported = load_file(tmp_path / "average/model.safetensors")
    for name, param in reference.module.named_parameters():
        torch.testing.assert_close(exported[name], param.detach())
    assert_identical(pw.full_state_dict(model), before)
    assert torch.equal(model(inputs), trained)


@on_ranks("single", "fsdp2")
def test_what_would_lose_the_weights_is_refused(backend, tmp_path):
    model, optimizer = wrapped_adamw(SMALL, "fp32_master", backend)
    ema, stock = pw.Ema(model), torch.optim.SGD(model.parameters())
    train(SMALL, model, optimizer, [0])
    pw.save_checkpoint(tmp_path / "saved", model, optimizer, ema=ema)
    before = pw.full_state_dict(model)
    optimizer.backward(SMALL.loss(model, 0))
    calls = {
        "step": [optimizer.step, stock.step],
        "save_checkpoint": [lambda: pw.save_checkpoint(tmp_path / "other", model)],
        "load_checkpoint": [lambda: pw.load_checkpoint(tmp_path / "saved", model, ema=ema)],
        "load_state_dict": [lambda: model.load_state_dict(before)],
        "update": [ema.update],
        "applied": [lambda: ema.applied().__enter__()],
        "Ema": [lambda: pw.Ema(model)],
    }
    with ema.applied():
        for name, functions in calls.items():
            for function in functions:
                with pytest.raises(pw.PolicyError, match=rf"{name}\(\) was called inside `with ema.applied"):
                    function()
    assert_identical(pw.full_state_dict(model), before)
    assert not (tmp_path / "other").exists()
    optimizer.step()
    model.last.register_forward_hook(lambda *_: ema.update())
    with pytest.raises(pw.PolicyError, match="inside the model's forward"):
        SMALL.loss(model, 0)


def test_bad_arguments_are_named(tmp_path):
    model, other = (pw.wrap_model(SMALL.build(), "bf16_sr") for _ in range(2))
    partly = SMALL.build()
    partly.last.requires_grad_(False)
    partly = pw.wrap_model(partly, "bf16_sr")
    pw.save_checkpoint(tmp_path / "without", model)
    pw.save_checkpoint(tmp_path / "with", model, ema=pw.Ema(model))
    for call, said in [
        (lambda: pw.Ema(SMALL.build()), "result of wrap_model"),
        (lambda: pw.Ema(pw.wrap_model(SMALL.build().requires_grad_(False), "fp32")), "no trainable weight"),
        (lambda: pw.Ema(model, 999), "decay is 999"),
        (lambda: setattr(pw.Ema(model), "decay", float("nan")), "decay is nan"),
        (lambda: pw.Ema(model, dtype="float16"), "float32, bfloat16"),
        (lambda: copy.deepcopy(pw.Ema(model)), "ema=ema"),
        (lambda: pw.save_checkpoint(tmp_path / "a", model, extra=pw.Ema(model)), "ema=ema"),
        (lambda: pw.save_checkpoint(tmp_path / "a", model, ema=other), "Pass a precisionwrap.Ema"),
        (lambda: pw.save_checkpoint(tmp_path / "a", model, ema=pw.Ema(other)), "another model"),
        (lambda: pw.load_checkpoint(tmp_path / "without", model, ema=pw.Ema(model)), "holds no average"),
        (lambda: pw.load_checkpoint(tmp_path / "with", partly, ema=pw.Ema(partly)), "differ in last.bias"),
    ]:
        with pytest.raises(pw.PolicyError, match=said):
            call()
    gc.collect()
    ema = pw.Ema(model)
    ema.update()
    with pytest.warns(pw.PrecisionWarning, match="still averages the weights from before"):
        pw.load_checkpoint(tmp_path / "with", model)
    del ema


def averaged_steps(model, optimizer, ema, steps):
    for index in steps:
        train(SMALL, model, optimizer, [index], same_data=True)
        ema.update()
    with ema.applied():
        shown = {f"shown {name}": value for name, value in whole(model, exact).items()}
    return average_of(model, ema) | shown


def save_average(backend, dtype, path):
    model, optimizer = wrapped_adamw(SMALL, "bf16_master24", backend, clip=NO_CLIP)
    ema = pw.Ema(model, 0.5, dtype)
    ema.decay = 0.75
    saved = averaged_steps(model, optimizer, ema, range(2))
    pw.save_checkpoint(path, model, optimizer, ema=ema)
    return saved, averaged_steps(model, optimizer, ema, [2])


def load_averages(backend, size, saves):
    for path, (dtype, saved, then) in saves.items():
        model, optimizer = wrapped_adamw(SMALL, "bf16_master24", backend, seed=1, clip=NO_CLIP)
        ema = pw.Ema(model, dtype=dtype)
        pw.load_checkpoint(path, model, optimizer, ema=ema)
        assert_identical(averaged_steps(model, optimizer, ema, []), saved)
        if size != 3:  # a third of a gradient is not exact
            with eager():
                assert_identical(averaged_steps(model, optimizer, ema, [2]), then)


@pytest.mark.slow
def test_it_resumes_on_any_layout(ranks, tmp_path):
    saves = {}
    for backend, dtype in [("ddp", "float32"), ("fsdp1", "bfloat16"), ("fsdp2", "float32")]:
        saves[tmp_path / backend] = (dtype, *ranks(2)(save_average, backend, dtype, tmp_path / backend)[0])
    for backend, size in [("single", 1), ("ddp", 2), ("fsdp1", 3), ("fsdp2", 2)]:
        ranks(size)(load_averages, backend, size, saves)


def test_another_dtype_is_converted_without_bias(tmp_path):
    model = pw.wrap_model(Dot([1 + 2**-9] * 20_000), "fp32")
    pw.save_checkpoint(tmp_path / "saved", model, ema=pw.Ema(model))
    model = pw.wrap_model(Dot([0.0] * 20_000), "fp32")
    ema = pw.Ema(model, dtype="bfloat16")
    with pytest.warns(pw.PrecisionWarning, match="in float32, which was converted to bfloat16"):
        pw.load_checkpoint(tmp_path / "saved", model, ema=ema)
    assert average_of(model, ema)["w"].double().mean() - 1 == pytest.approx(2**-9, rel=0.05)
