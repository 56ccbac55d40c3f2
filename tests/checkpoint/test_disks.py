"""Checkpoints and exports on disks that fail, and on disks that lack what a local one has."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file

import precisionwrap as pw
from precisionwrap.checkpoint import folder
from precisionwrap.errors import CheckpointError
from precisionwrap.exporting import write
from tests.architectures import tiny_causal_lm
from tests.exports import contents, on_rank_0
from tests.failing_disk import failing_disk
from tests.helpers import Dot, assert_identical, on_ranks, rank
from tests.limited_disk import limited_disk
from tests.zoo import SMALL, train, wrapped_adamw


@on_ranks("single", "fsdp2")
def test_a_bucket_takes_saves_exports_and_removals(backend, tmp_path):
    run = wrapped_adamw(SMALL, "fp32_master", backend)
    with limited_disk(tmp_path):
        for step in range(2):
            train(SMALL, *run, [step])
            pw.save_checkpoint(tmp_path / "saved", *run, extra=step)
            pw.export(run[0], tmp_path / "model")
            assert pw.load_checkpoint(tmp_path / "saved", *run) == step
        on_rank_0(folder.remove, tmp_path / "saved")
    assert os.listdir(tmp_path) == ["model"]
    assert_identical(load_file(tmp_path / "model" / "model.safetensors"), pw.full_state_dict(run[0]))


@pytest.mark.parametrize("killed", [False, True], ids=["full", "killed"])
@pytest.mark.parametrize("replaces", [False, True], ids=["first", "over another"])
def test_a_save_that_fails_at_any_moment_is_whole_or_no_checkpoint(tmp_path, replaces, killed):
    model = pw.wrap_model(Dot([1.0]), "fp32")
    for number in itertools.count(1):
        path, is_saved = tmp_path / str(number), False
        if replaces:
            pw.save_checkpoint(path, model, extra="old")
        with failing_disk(tmp_path, number, killed) as disk, contextlib.suppress(CheckpointError):
            pw.save_checkpoint(path, model, extra="new")
            is_saved = True
        if not disk.fired:
            break
        if is_saved or replaces:
            assert pw.load_checkpoint(path, model) == ("new" if is_saved else "old"), disk.fired
        elif killed and any(path.glob("*")):
            assert folder.is_unfinished(path), disk.fired
            with pytest.raises(folder.DamagedCheckpoint, match="its save did not finish"):
                pw.load_checkpoint(path, model)
        else:
            assert killed or not path.exists(), disk.fired
        pw.save_checkpoint(path, model, extra="again")
        assert pw.load_checkpoint(path, model) == "again" and len(os.listdir(path)) == 2, disk.fired
    assert number > 15


def test_a_removal_that_is_killed_leaves_no_half_checkpoint(tmp_path):
    model = pw.wrap_model(Dot([1.0]), "fp32")
    for number in itertools.count(1):
        pw.save_checkpoint(path := tmp_path / "saved", model, extra="whole")
        with failing_disk(tmp_path, number, killed=True) as disk, contextlib.suppress(OSError):
            folder.remove(path)
        if not disk.fired:
            break
        assert folder.is_unfinished(path) or pw.load_checkpoint(path, model) == "whole", disk.fired
        folder.remove(path)
        assert os.listdir(tmp_path) == [], disk.fired
    assert number > 5


@pytest.mark.parametrize("limit", [10**9, 70_000], ids=["one file", "parts"])
def test_an_export_that_is_killed_never_mixes_two_models(tmp_path, limit):
    old, new = (pw.wrap_model(tiny_causal_lm("llama", seed), "fp32") for seed in (1, 2))
    with mock.patch.dict(write.LARGEST_FILE, transformers=limit):
        pw.export(old, tmp_path / "old")
        pw.export(new, tmp_path / "new")
        whole = [contents(tmp_path / "old"), contents(tmp_path / "new")]
        for number in itertools.count(1):
            path = shutil.copytree(tmp_path / "old", tmp_path / str(number))
            with failing_disk(path, number, killed=True) as disk, contextlib.suppress(CheckpointError):
                pw.export(new, path)
            if not disk.fired:
                break
            left = {name: content for name, content in contents(path).items() if not name.startswith(".")}
            # Between the renames of several parts there is no index, so that no loader reads them.
            is_among_parts = limit < 10**9 and disk.fired.startswith("rename model")
            assert left in whole or (is_among_parts and "model.safetensors.index.json" not in left), (
                disk.fired
            )
    assert number > 10


@on_ranks("ddp")
def test_a_node_that_remembers_the_folder_as_missing_looks_again(backend, tmp_path):
    model, path = pw.wrap_model(Dot([1.0]), "fp32", backend), tmp_path / "saved"
    is_dir = Path.is_dir

    def cached(place):
        is_stale = rank() == 1 and mock.call(tmp_path) not in listdir.call_args_list
        return is_dir(place) and not (is_stale and place.is_relative_to(path))

    with mock.patch("os.listdir", wraps=os.listdir) as listdir, mock.patch.object(Path, "is_dir", cached):
        pw.save_checkpoint(path, model, extra="seen")
    assert pw.load_checkpoint(path, model) == "seen"


def write_with_fsspec(path):
    with fsspec.open(path, "wb") as file:
        file.write(b"some bytes")


WRITERS = {
    "torch": lambda path: torch.save(torch.ones(1), path),
    "safetensors": lambda path: save_file({"w": torch.ones(1)}, path),
    "fsspec": write_with_fsspec,
    "shutil": lambda path: shutil.copyfile(__file__, path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_the_failing_disk_catches_other_libraries_writes(tmp_path, writer):
    (tmp_path / "full").mkdir()
    with failing_disk(tmp_path / "full", 1) as disk:
        WRITERS[writer](tmp_path / "elsewhere")
        with pytest.raises(OSError, match="No space left"):
            WRITERS[writer](tmp_path / "full" / "file")
    assert disk.fired.endswith(" file")
