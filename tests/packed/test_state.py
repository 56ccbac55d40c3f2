"""Saving, loading, copying, reading and writing a packed base."""

import copy
import io
import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import precisionwrap as pw
from precisionwrap.checkpoint.to_export import export_checkpoint
from precisionwrap.packed.base import PackedBase
from tests.helpers import DEVICE, SHARDED, assert_identical, on_ranks, rank
from tests.packed.models import adamw, adapted, base, loss_of, policy, train, twins

pytestmark = pytest.mark.sweep

UP = "base_model.model.model.layers.1.mlp.up_proj.base_layer.weight"


def up_proj(model):
    return model.base_model.model.model.layers[1].mlp.up_proj.base_layer


def with_trained_norms(case="experts", seed=0):
    model = base(case, seed=seed)
    for name, param in model.named_parameters():
        param.requires_grad_("norm" in name)
    return model


@on_ranks(("fsdp2", 3), "fsdp1", "ddp", "single", settings=["nf4 bf16_sr", "int8 fp32_master"])
def test_a_state_dict_has_the_dequantised_values_and_takes_no_others(backend, settings):
    form, name = settings.split()
    build = partial(adapted, dtype=torch.float32)
    packed, plain = twins(backend, build, name, form)
    state, expected = packed.state_dict(), plain.state_dict()
    assert list(state) == list(expected)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert_identical(state, expected)

    packed.load_state_dict(state)
    packed.load_state_dict({UP: build().state_dict()[UP]}, strict=False)  # the values that were packed
    one_changed = state[UP].clone()
    one_changed[-1, -1] += 1  # in the last rank's part
    adapters = {key: value + 1 for key, value in state.items() if "lora_" in key}
    for other in (one_changed, state[UP] * 2, state[UP] * torch.nan):  # twice the values have the same codes
        with pytest.raises(pw.PolicyError, match=f"other values for {UP}"):
            packed.load_state_dict(state | adapters | {UP: other})
    assert_identical(packed.state_dict(), expected)


@on_ranks("fsdp2", ("fsdp1", 3), "ddp", "single")
def test_an_export_has_the_dequantised_values_also_from_a_checkpoint(backend, tmp_path):
    packed, plain = twins(backend, with_trained_norms)
    pw.export(packed, tmp_path / "packed")
    pw.export(plain, tmp_path / "plain")
    pw.save_checkpoint(tmp_path / "checkpoint", packed)
    if rank() == 0:
        export_checkpoint(tmp_path / "checkpoint", tmp_path / "later")
        for folder in ("packed", "later"):
            assert_identical(
                *(load_file(tmp_path / each / "model.safetensors") for each in (folder, "plain"))
            )


@on_ranks("fsdp2", "fsdp1", "ddp")
def test_a_checkpoint_resumes_on_any_backend(backend, tmp_path):
    model = pw.wrap_model(adapted(), policy(), backend)
    optimizer = adamw(model)
    train(model, 1, optimizer=optimizer)
    pw.save_checkpoint(tmp_path, model, optimizer, trainable_only=True)
    assert json.loads((tmp_path / "manifest.json").read_text())["tensors"][UP]["packed"] == "nf4"

    resumed = pw.wrap_model(adapted(), policy(), "fsdp2" if backend == "ddp" else "ddp")
    other = adamw(resumed)
    pw.load_checkpoint(tmp_path, resumed, other)
    assert_identical(pw.full_state_dict(resumed), pw.full_state_dict(model))
    assert loss_of(resumed) == loss_of(model)


@on_ranks("fsdp2", "single")
def test_a_checkpoint_refuses_another_base_even_if_it_holds_its_own(backend, tmp_path):
    pw.save_checkpoint(tmp_path, pw.wrap_model(adapted(), policy(), backend))
    edited = adapted()
    up_proj(edited).weight[3, 5] += 0.02
    for wrong, settings, message in [
        (edited, policy(), f"other frozen weights: {UP} changed"),
        (adapted(), policy(form="int8"), "trained with frozen_dtype: nf4, but this model has int8"),
        (adapted(), policy(form=None), "trained with frozen_dtype: nf4, but this model has null"),
        (adapted(), policy(may_train=["*.1.mlp.up_proj"]), f"{UP}: packed in only one"),
    ]:
        with pytest.raises(pw.CheckpointError, match=message):
            pw.load_checkpoint(tmp_path, pw.wrap_model(wrong, settings, backend))


def test_save_pretrained_writes_the_adapter_without_dequantising_the_base(tmp_path, monkeypatch):
    packed, plain = twins("single")
    with monkeypatch.context() as patch:
        patch.delattr(PackedBase, "read")
        packed.save_pretrained(tmp_path / "packed")
    plain.save_pretrained(tmp_path / "plain")
    assert_identical(
        *(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("packed", "plain"))
    )
    assert type(packed.state_dict()[UP]) is torch.Tensor


def test_a_copy_is_a_plain_dequantised_model_into_which_adapters_merge():
    packed, plain = twins("single", name="fp32")
    before = pw.full_state_dict(packed)
    for merge in (packed.merge_and_unload, packed.merge_adapter):
        with pytest.raises(pw.PolicyError, match=r"copy.deepcopy\(model\).merge_and_unload\(\)"):
            merge()
    merged, expected = (copy.deepcopy(model).merge_and_unload() for model in (packed, plain))
    assert {type(param) for param in merged.parameters()} == {torch.nn.Parameter}
    assert_identical(merged.state_dict(), expected.state_dict())
    assert loss_of(merged) == loss_of(expected)
    assert_identical(pw.full_state_dict(packed), before)

    torch.save(up_proj(packed), file := io.BytesIO())
    layer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(layer.weight) is torch.nn.Parameter
    assert torch.equal(layer.weight, up_proj(plain).weight)


def test_a_cast_to_fp32_before_the_last_save_loses_nothing():
    packed, plain = twins("single")
    assert_identical(packed.float().state_dict(), plain.float().state_dict())
    assert up_proj(packed).weight.dtype == torch.float32
    with torch.no_grad():
        assert loss_of(packed) == loss_of(plain)


READS = [
    lambda w: w.float().norm(),
    lambda w: w.data.t()[3:7, ::2].clone(),
    lambda w: w.detach().reshape(-1, 8).chunk(2)[1] + 1,
    lambda w: torch.cat([w, w]),
    lambda w: w.view(torch.int16),
    lambda w: w.to("cpu", torch.float64),
    lambda w: torch.tensor(w.tolist()),
    lambda w: torch.ones_like(w).copy_(w),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_one_process_reads_a_packed_weight_outside_forward(mode):
    packed, plain = twins("single")
    loss_of(packed).backward()
    with mode():
        for read in READS:
            assert torch.equal(read(up_proj(packed).weight), read(up_proj(plain).weight))
    inner = [model.base_model.model.model.layers[1].mlp.up_proj.base_layer for model in (packed, plain)]
    x = torch.randn(2, 32, device=DEVICE, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(layer(x).square().sum(), x)[0] for layer in inner))


@on_ranks(*SHARDED)
def test_a_rank_that_holds_a_share_refuses_to_read_it_outside_forward(backend):
    model = pw.wrap_model(adapted(), policy(), backend)
    loss_of(model).backward()
    weight = up_proj(model).weight
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((48, 32), torch.bfloat16, False)
    assert not torch.zeros_like(weight).any()
    for read in READS:
        with pytest.raises(pw.PolicyError, match=f"{UP} was read while its block was not running"):
            read(weight)
    for call in (partial(copy.deepcopy, model), model.merge_and_unload, up_proj(model).state_dict):
        with pytest.raises(pw.PolicyError, match="only shards"):
            call()


@on_ranks("fsdp2", "single")
def test_a_weight_that_forward_has_handed_out_stays_readable(backend):
    packed, plain = twins(backend)
    kept = []
    up_proj(packed).register_forward_hook(lambda layer, *_: kept.append((type(layer), layer.weight.t())))
    train(packed, 1)
    assert kept[0][0] is torch.nn.Linear
    assert type(kept[0][1]) is torch.Tensor
    assert torch.equal(kept[0][1].cpu(), plain.state_dict()[UP].t())


WRITES = [
    lambda layer: layer.weight.mul_(2),
    lambda layer: layer.weight.data.add_(1),
    lambda layer: layer.weight.data[-1].zero_(),
    lambda layer: layer.weight.__setitem__((-1, -1), 3.0),
    lambda layer: torch.nn.init.normal_(layer.weight),
    lambda layer: torch._foreach_mul_([layer.weight], 2),
    lambda layer: setattr(layer.weight, "data", torch.ones_like(layer.weight)),
]


@on_ranks("fsdp2", "fsdp1", "single")
def test_a_write_outside_forward_is_an_error(backend):
    model = pw.wrap_model(adapted(), policy(), backend)
    for write in WRITES:
        with pytest.raises(pw.PolicyError, match=f"{UP} is packed.*may_train"):
            write(up_proj(model))
    up_proj(model).weight.requires_grad_(True)
    with pytest.raises(pw.PolicyError, match="may_train"):
        loss_of(model)
    up_proj(model).weight = torch.nn.Parameter(torch.ones(48, 32), requires_grad=False)
    with torch.no_grad(), pytest.raises(pw.PolicyError, match=f"{UP} is packed"):
        loss_of(model)


@on_ranks("fsdp2", "fsdp1", "ddp", "single")
def test_a_write_inside_forward_is_an_error_by_the_next_step(backend):
    model = pw.wrap_model(adapted(), policy(), backend)
    optimizer = adamw(model)
    before = train(model, 1, optimizer=optimizer)[UP]
    for write in WRITES:

        def before_layer(layer, _, write=write):
            write(layer)

        hook = up_proj(model).register_forward_pre_hook(before_layer)
        with hook, pytest.raises(pw.PolicyError, match=f"packed {UP}|{UP} is packed"):
            train(model, 1, optimizer=optimizer)
        optimizer.zero_grad()
    assert torch.equal(train(model, 1, optimizer=optimizer)[UP], before)
