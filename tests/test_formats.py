"""No change of format has a bias, and what the policy does not own is left alone."""

import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import precisionwrap as pw
from precisionwrap.checkpoint.to_export import export_checkpoint
from tests.exports import on_rank_0
from tests.helpers import DEVICE, NO_CLIP, Dot, assert_identical, gathered, on_ranks, step

SIZE, RATE, STEPS = 128, 3e-6, 4
MASTERS = ["fp32_master", "bf16_autocast", "fp16_master", "bf16_master24"]


def pretrained(grid=torch.bfloat16):
    return (torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0)) * 0.02).to(grid)


def layer(values):
    linear = nn.Linear(SIZE, SIZE, bias=False)
    linear.weight.data = values.clone()
    return linear


def seen(model):
    """The weight as forward sees it."""
    with torch.no_grad():
        return model(torch.eye(SIZE, device=DEVICE)).T.float().cpu()


def train(model):
    """Move every weight down by a tenth of a typical bf16 step."""
    optimizer = pw.wrap_optimizer(torch.optim.Adam(model.parameters(), RATE), model)
    for _ in range(STEPS):
        optimizer.backward(model(torch.eye(SIZE, device=DEVICE)).mean())
        optimizer.step()
        optimizer.zero_grad()


def share_kept(start, end):
    return (start.float() - end.float()).mean().item() / (RATE * STEPS)


def arrive(route, values, policy, backend, folder):
    if route == "wrap_model":
        return pw.wrap_model(layer(values), policy, backend)
    if route == "weights":
        on_rank_0(save_file, {"weight": values}, folder / "model.safetensors")
        return pw.wrap_model(layer(values).to("meta"), policy, backend, weights=folder)
    model = pw.wrap_model(layer(torch.rand(SIZE, SIZE)), policy, backend)
    if route == "load_state_dict":
        model.load_state_dict({"weight": values})
    else:
        pw.save_checkpoint(folder / "saved", pw.wrap_model(layer(values), "fp32", backend))
        pw.load_checkpoint(folder / "saved", model)
    return model


ROUTES = ["wrap_model", "weights", "load_state_dict", "checkpoint"]


@on_ranks("single", "fsdp1", route=ROUTES)
def test_16_bit_values_that_arrive_in_fp32_learn_at_full_pace(backend, route, tmp_path):
    for policy in MASTERS:
        for grid in (torch.bfloat16, torch.float16):
            model = arrive(route, pretrained(grid).float(), policy, backend, tmp_path)
            start = seen(model)
            assert torch.equal(
                start, pretrained(grid).to(torch.half if "fp16" in policy else torch.bfloat16).float()
            )
            train(model)
            assert share_kept(start, seen(model)) == pytest.approx(1, abs=0.15), (policy, grid)


@on_ranks("single", "fsdp2", route=ROUTES)
def test_narrowing_keeps_what_was_learnt_and_exact_values_stay(backend, route, tmp_path):
    model = arrive(route, pretrained().float() - RATE * STEPS, "bf16_sr", backend, tmp_path)
    assert share_kept(pretrained(), seen(model)) == pytest.approx(1, abs=0.15)
    model = arrive(route, pretrained().float(), "bf16_sr", backend, tmp_path)
    assert torch.equal(seen(model), pretrained().float())


@on_ranks("ddp", "fsdp1", "fsdp2", route=ROUTES[:3])
def test_the_whole_tensor_decides_whichever_part_a_rank_holds(backend, route, tmp_path):
    halves = torch.ones(SIZE, SIZE)
    halves[SIZE // 2 :] = 2
    one_off = pretrained().float()
    one_off[-1, -1] = 0.1
    for values, stays in [(torch.ones(SIZE, SIZE), True), (one_off, True), (halves, False)]:
        weight = pw.full_state_dict(arrive(route, values, "fp32_master", backend, tmp_path))["weight"]
        assert (weight == values).float().mean().item() == pytest.approx(float(stays), abs=1e-3)


@on_ranks("single", "fsdp2", policy=[*MASTERS, "fp32"])
def test_an_export_keeps_the_fine_tune_and_is_a_function_of_the_checkpoint(backend, policy, tmp_path):
    model = pw.wrap_model(layer(pretrained().float()), policy, backend)
    train(model)
    pw.save_checkpoint(tmp_path / "saved", model)
    resumed = pw.wrap_model(layer(torch.rand(SIZE, SIZE)), policy, backend)
    pw.load_checkpoint(tmp_path / "saved", resumed)
    for dtype in (torch.bfloat16, torch.float16):
        with warnings.catch_warnings(action="error"):
            pw.export(model, tmp_path / "live", dtype)
        pw.export(resumed, tmp_path / "resumed", dtype)
        on_rank_0(export_checkpoint, tmp_path / "saved", tmp_path / "later", dtype)
        live, *others = (
            load_file(tmp_path / name / "model.safetensors") for name in ("live", "resumed", "later")
        )
        assert share_kept(pretrained(), live["weight"]) == pytest.approx(1, abs=0.15)
        for other in others:
            assert_identical(other, live)
        gathered("the files may now be replaced")


@on_ranks("single")
def test_dithered_weights_go_back_to_their_own_dtype_with_no_noise(tmp_path):
    model = pw.wrap_model(layer(pretrained().float()), "fp32_master")
    pw.export(model, tmp_path, torch.bfloat16)
    assert torch.equal(load_file(tmp_path / "model.safetensors")["weight"], pretrained())
    pw.save_checkpoint(tmp_path / "saved", model)
    narrow = pw.wrap_model(layer(torch.rand(SIZE, SIZE)), "bf16_sr")
    pw.load_checkpoint(tmp_path / "saved", narrow)
    assert torch.equal(seen(narrow), pretrained().float())


@on_ranks("single", kind=["SGD", "RMSprop"], through=["rebuilding", "a blank state", "a checkpoint"])
def test_rounding_noise_does_not_repeat_under_a_new_optimizer(kind, through, tmp_path):
    def build():
        return pw.wrap_model(Dot(torch.full((2048,), 1.5)), pw.load_policy("bf16_sr", clip=NO_CLIP))

    def optimizer_for(model):  # each step is an eighth of bf16's
        options = {"alpha": 0.0} if kind == "RMSprop" else {}
        return pw.wrap_optimizer(getattr(torch.optim, kind)(model.parameters(), 2**-10, **options), model)

    model = build()
    optimizer = optimizer_for(model)
    blank = optimizer.state_dict()
    for _ in range(24):
        step(model, optimizer, torch.ones(2048, device=DEVICE))
        if through == "a checkpoint":
            pw.save_checkpoint(tmp_path / "saved", model)
            pw.load_checkpoint(tmp_path / "saved", model := build())
        optimizer = optimizer_for(model)
        if through == "a blank state":
            optimizer.load_state_dict(blank)
    assert (model.w == 1.5).float().mean() < 0.08  # (7/8)^24 is 0.04, and one draw would leave 7/8


class Packed(nn.Module):
    """A layer in the manner of GPTQ's, beside a running count."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer("count", torch.tensor(2.0**25, dtype=torch.float64))
        self.quantised = nn.Module()
        self.quantised.register_buffer("qweight", torch.ones(2, 2, dtype=torch.int32))
        self.quantised.register_buffer("scales", torch.full((2,), 0.1, dtype=torch.float16))
        self.quantised.offsets = nn.Parameter(torch.full((2,), 0.1), requires_grad=False)

    def forward(self, x):
        self.count += 1
        return self.layer(x)


@on_ranks(policy=["bf16_sr", "bf16_pure"])
def test_fp64_buffers_and_the_scales_of_quantised_weights_are_left_alone(backend, policy):
    model = pw.wrap_model(Packed(), policy, backend)
    model(torch.ones(2, device=DEVICE))
    state = pw.full_state_dict(model)
    assert state["count"].item() == 2**25 + 1
    assert_identical(
        *({k: v for k, v in each.items() if "quantised" in k} for each in (state, Packed().state_dict()))
    )


@on_ranks("single", policy=["fp16_master", "fp32"])
def test_codes_that_bitsandbytes_packs_in_floats_are_never_cast(policy):
    import bitsandbytes

    torch.manual_seed(0)
    packed = bitsandbytes.nn.Linear4bit(
        64, 64, bias=False, compute_dtype=torch.bfloat16, quant_storage=torch.bfloat16
    )
    net, x = nn.Sequential(packed.to(DEVICE), nn.Linear(64, 8).to(DEVICE)), torch.randn(2, 64, device=DEVICE)
    codes, expected = packed.weight.data.clone(), net(x)
    torch.testing.assert_close(pw.wrap_model(net, policy)(x), expected, atol=2e-3, rtol=0)
    assert torch.equal(packed.weight.data.view(torch.uint8), codes.view(torch.uint8))
