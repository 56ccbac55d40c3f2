"""Runs on disks that fail, and on disks that lack what a local one has."""

import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from recipes.errors import RecipeError
from recipes.output import folder
from recipes.output.log import Log
from recipes.training import progress
from recipes.training.loop import Loop
from tests.exports import contents
from tests.failing_disk import failing_disk
from tests.helpers import rank
from tests.limited_disk import BUCKET, limited_disk
from tests.recipes.runs import assert_same_weights, run, run_all


@pytest.fixture(scope="module")
def quick(base):
    return f"{base} policy=fp32 schedule=constant warmup=0 sample_tokens=0 dataset.held_out=0"


def test_a_whole_run_and_its_resume_work_on_a_bucket(tmp_path, data):
    arguments = f"model=tiny dataset.path={data} sample_tokens=0 lora.merge=true save_every=1 resume=true"
    with limited_disk(tmp_path):
        assert run(tmp_path, f"{arguments} max_steps=3", "lora_finetune").error is None
        os.truncate(tmp_path / "checkpoints" / "step-000003" / "manifest.json", 50)
        done = run(tmp_path, f"{arguments} max_steps=4", "lora_finetune")
    assert done.error is None and "Resuming after step 2" in done.output
    assert done.checkpoints == ["step-000003", "step-000003.damaged-1", "step-000004"]
    assert all((tmp_path / name / "model.safetensors").is_file() for name in ("base", "merged"))
    assert sorted(path.name for path in tmp_path.glob(".*")) == [".lock", ".owner"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def test_without_locks_a_killed_job_keeps_no_later_one_out(tmp_path, quick, code):
    def as_a_kill_leaves_it(*_):
        shutil.copytree(tmp_path / "first", tmp_path / "killed")

    with limited_disk(tmp_path, ["lock"], code):
        with mock.patch.object(Log, "summarise", as_a_kill_leaves_it):
            assert run(tmp_path / "first", f"{quick} max_steps=1 resume=true").error is None
        assert run(tmp_path / "killed", f"{quick} max_steps=2 resume=true").column("step") == [1, 2]


@pytest.mark.parametrize("saves", ["save_every=1", "save_every=null"])
def test_without_locks_the_later_of_two_live_jobs_keeps_the_folder(ranks, tmp_path, quick, saves):
    path, left = tmp_path / "run", {}

    def start_another(*_):
        (other,) = ranks(1)(run, path, f"{quick} max_steps=1 save_every=1 seed=1")
        assert other.error is None
        left.update(contents(path))

    with limited_disk(path), mock.patch.object(Log, "step", start_another):
        first = run(path, f"{quick} max_steps=1 {saves}")
    assert "A later job has taken over" in first.error and contents(path) == left


@pytest.mark.parametrize("lack", ["append to a file", "rename a file", "delete a file"])
def test_a_disk_that_lacks_more_is_refused_before_the_first_step(tmp_path, quick, lack):
    with limited_disk(tmp_path, [*BUCKET, lack]), mock.patch.object(Loop, "step") as step:
        error = run(tmp_path, f"{quick} max_steps=1").error
    assert f"cannot {lack}" in error and "Put output_dir on a disk that can" in error and not step.called


def run_where_rank_1_cannot_save(root, arguments):
    with failing_disk(root, 1) if rank() == 1 else contextlib.nullcontext():
        return run_all(root, {"run": arguments})["run"].error


def test_a_rank_that_cannot_save_stops_all_before_the_first_step(ranks, tmp_path, quick):
    for error in ranks(2)(run_where_rank_1_cannot_save, tmp_path, f"{quick} max_steps=1"):
        assert "A trial save failed" in error and "rank 1 could not write" in error
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_save_that_fails_at_any_moment_leaves_a_run_that_resumes(tmp_path, quick):
    """Each attempt resumes from what the last one left, takes a step, and fails one operation later.

    It cannot even clean up, which is the worst case. tests/checkpoint/test_disks.py has the milder one too.
    """
    path, save, disks = tmp_path / "run", progress.save, []
    arguments = f"{quick} save_every=1 keep_checkpoints=1 resume=true"

    def failing_save(*args):
        with failing_disk(path, len(disks) + 1, killed=True) as disk:
            disks.append(disk)
            save(*args)
        if disk.fired:
            raise RecipeError("The disk failed where the save could do without it.")

    assert run(path, f"{arguments} max_steps=1").error is None
    while not disks or disks[-1].fired:
        newest = max(int(file.parent.name[5:]) for file in path.glob("checkpoints/*/manifest.json"))
        with mock.patch.object(progress, "save", failing_save):
            attempt = run(path, f"{arguments} max_steps={newest + 1}")
        assert f"Resuming after step {newest}," in attempt.output and "damaged" not in attempt.output
        assert (attempt.error is None) == (disks[-1].fired is None), attempt.error

    assert {"open", "write", "fsync", "rename"} <= {disk.fired.split()[0] for disk in disks[:-1]}
    assert attempt.checkpoints == [f"step-{newest + 1:06d}"]
    unbroken = run(tmp_path / "unbroken", f"{quick} max_steps={newest + 1}")
    assert_same_weights(attempt, unbroken)
    assert attempt.column("loss") == unbroken.column("loss")


def test_a_run_that_was_killed_in_its_first_save_starts_afresh(tmp_path, quick):
    arguments, save = f"{quick} max_steps=1 resume=true", progress.save
    with mock.patch.object(progress, "save", failing_disk(tmp_path, 12, killed=True)(save)):
        assert "was not saved" in run(tmp_path, arguments).error
    assert any(tmp_path.rglob("*.distcp"))
    again = run(tmp_path, arguments)
    assert again.error is None and "There is no checkpoint yet" in again.output


@pytest.mark.parametrize("replaces", [False, True], ids=["first", "over another"])
def test_results_that_are_killed_at_any_moment_do_not_pass_for_whole(tmp_path, replaces):
    def write(path, text):
        with folder.staged(path) as staging:
            (staging / "model.safetensors").write_text(text)
            (staging / "tokenizer.json").write_text("tokens")

    for number in itertools.count(1):
        path = tmp_path / str(number)
        if replaces:
            write(path, "old")
        with failing_disk(tmp_path, number, killed=True) as disk, contextlib.suppress(RecipeError):
            write(path, "new")
        if not disk.fired:
            break
        if replaces or folder.is_filled(path) or (path / "model.safetensors").exists():
            assert contents(path)["model.safetensors"] in (b"old", b"new"), disk.fired
            assert contents(path)["tokenizer.json"] == b"tokens", disk.fired
        write(path, "again")
        assert folder.is_filled(path) and not any(tmp_path.glob(".*")), disk.fired
    assert number > 10


def test_a_run_that_was_killed_while_its_model_moved_in_can_be_run_again(tmp_path, quick):
    replace = Path.replace

    def killed_at_the_weights(source, target):
        if target == tmp_path / "model" / "model.safetensors":
            raise KeyboardInterrupt
        return replace(source, target)

    with mock.patch.object(Path, "replace", killed_at_the_weights):
        assert run(tmp_path, f"{quick} max_steps=1").error == 130
    assert run(tmp_path, f"{quick} max_steps=1").weights
