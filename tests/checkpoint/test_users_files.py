"""What users pass to a save, and what they keep beside it."""

import contextlib
import json
import os
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from torch.distributed.checkpoint import filesystem

import precisionwrap as pw
from precisionwrap.checkpoint import folder
from precisionwrap.checkpoint.to_export import export_checkpoint
from precisionwrap.errors import CheckpointError
from tests.exports import contents
from tests.helpers import Dot, assert_identical, on_ranks
from tests.zoo import SMALL, llama, train, wrapped_adamw


def test_anothers_manifest_and_data_are_untouched(tmp_path):
    model = pw.wrap_model(Dot([1.0]), "fp32")
    for name in ("theirs", "ours"):
        if name == "ours":
            pw.save_checkpoint(tmp_path / name, model)
        (tmp_path / name / "data-20240115").mkdir(parents=True)
        (tmp_path / name / "data-20240115" / "rows.csv").write_text("1,2")
    (tmp_path / "theirs" / "manifest.json").write_text(json.dumps({"data": "data-20240115"}))
    before = contents(tmp_path / "theirs")
    with pytest.raises(CheckpointError, match="exists and is not a checkpoint"):
        pw.save_checkpoint(tmp_path / "theirs", model)
    folder.remove(tmp_path / "theirs")
    assert contents(tmp_path / "theirs") == before

    pw.save_checkpoint(tmp_path / "ours", model, extra=2)
    assert pw.load_checkpoint(tmp_path / "ours", model) == 2 and len(os.listdir(tmp_path / "ours")) == 3
    folder.remove(tmp_path / "ours")
    assert contents(tmp_path / "ours") == {"data-20240115/rows.csv": b"1,2"}


def test_the_working_directory_and_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    model = pw.wrap_model(Dot([1.0]), "fp32")
    for path in (".", ".", "~/x"):
        pw.save_checkpoint(path, model, extra=path)
        assert pw.load_checkpoint(path, model) == path
    pw.export(model, "~/live")
    export_checkpoint("~/x", "~/saved")
    assert pw.full_state_dict(pw.wrap_model(Dot([0.0]), "fp32", weights="~/saved"))["w"].item() == 1
    assert sorted(os.listdir(tmp_path / "home")) == ["live", "saved", "x"]
    assert len(os.listdir()) == 2


def test_numpys_numbers_are_numbers(tmp_path):
    model, optimizer = wrapped_adamw(
        SMALL, "fp32", "single", options={"betas": (np.float64(0.8), np.float64(0.9))}
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step + 1))
    extra = {"scheduler": scheduler.state_dict(), "best": np.float32(0.5), "seen": [np.int64(3), np.True_]}
    pw.save_checkpoint(tmp_path / "saved", model, optimizer, extra)
    fresh = wrapped_adamw(SMALL, "fp32", "single")
    assert pw.load_checkpoint(tmp_path / "saved", *fresh) == extra
    assert (fresh[1].param_groups[0]["lr"], fresh[1].param_groups[0]["betas"]) == (
        0.01 * np.cos(1),
        (0.8, 0.9),
    )


@on_ranks("fsdp1", "fsdp2")
def test_a_shard_in_extra_is_refused(backend, tmp_path):
    model = pw.wrap_model(SMALL.build(), "fp32", backend)
    shards = [{name: param.detach() for name, param in model.named_parameters()}]
    if backend == "fsdp2":
        shards.append([next(model.parameters()) * 2])
    for extra in shards:
        with pytest.raises(CheckpointError, match="one rank's part.*full_state_dict"):
            pw.save_checkpoint(tmp_path / "saved", model, extra={"average": extra})
    assert not (tmp_path / "saved").exists()


def lora(policy, backend, change=lambda weight: None):
    torch.manual_seed(0)
    base = llama()
    change(base.model.layers[1].mlp.up_proj.weight.data)
    return pw.wrap_model(
        peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])), policy, backend
    )


@on_ranks(("all", 2))
def test_adapters_resume_only_on_their_own_base(tmp_path):
    pw.save_checkpoint(tmp_path / "saved", lora("fp32_master", "fsdp1"), trainable_only=True)
    for policy, backend in (("fp32_master", "fsdp2"), ("fp32_master", "ddp"), ("bf16_sr", "fsdp2")):
        pw.load_checkpoint(tmp_path / "saved", lora(policy, backend))
    for policy, change in [
        ("fp32_master", lambda weight: weight[-1, -1].add_(1e-6)),
        ("fp32_master", lambda weight: weight.copy_(weight.flip(0))),
        ("bf16_sr", lambda weight: weight.mul_(1.05)),
    ]:
        model = lora(policy, "fsdp2", change)
        before = pw.full_state_dict(model)
        with pytest.raises(
            CheckpointError, match=r"other frozen weights: \S+layers.1.mlp.up_proj.weight changed"
        ):
            pw.load_checkpoint(tmp_path / "saved", model)
        assert_identical(pw.full_state_dict(model), before)


@on_ranks("fsdp1")
def test_a_save_holds_one_piece_on_the_host_at_a_time(backend, tmp_path):
    run = wrapped_adamw(SMALL, "fp32_master", backend)
    train(SMALL, *run, [0])
    written, write = [], filesystem._write_item

    def watched(transforms, stream, tensor, *rest):
        assert not any(earlier.untyped_storage().nbytes() for earlier in written)
        written.append(tensor)
        return write(transforms, stream, tensor, *rest)

    with mock.patch.object(filesystem, "_write_item", watched):
        pw.save_checkpoint(tmp_path / "saved", *run)
    assert len(written) > 10


@on_ranks("fsdp2")
def test_a_stale_listing_on_another_node_drops_no_file(backend, tmp_path):
    model, listdir = pw.wrap_model(SMALL.build(), "fp32", backend), os.listdir
    stale = mock.patch.object(os, "listdir", lambda path: [name for name in listdir(path) if "__1_" in name])
    with stale if torch.distributed.get_rank() else contextlib.nullcontext():
        pw.save_checkpoint(tmp_path / "saved", model)
    assert len(json.loads((tmp_path / "saved" / "manifest.json").read_text())["files"]) == 4
