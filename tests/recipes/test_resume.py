"""Saving, retention, signals, and what a resumed run refuses."""

import os
import shutil
import signal

import filelock
import pytest
import torch

import precisionwrap as pw
from recipes.output.log import Log
from recipes.training import progress
from recipes.training.loop import Loop
from scripts.sweeps.kills import run_trials
from tests.recipes.conftest import PAIRS, write_pairs
from tests.recipes.runs import assert_same_weights, run


@pytest.fixture(scope="module")
def six(base):
    return f"{base} +model.config.attention_dropout=0.2 max_steps=6 save_every=2 sample_tokens=0"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, six):
    return run(tmp_path_factory.mktemp("unbroken"), six)


@pytest.fixture
def finished(tmp_path, unbroken):
    return shutil.copytree(unbroken.folder, tmp_path / "run")


def test_only_the_newest_checkpoints_are_kept(tmp_path, six, unbroken):
    assert unbroken.checkpoints == ["step-000004", "step-000006"]
    every = run(tmp_path, f"{six} save_every=4 keep_checkpoints=null max_steps=9")
    assert every.checkpoints == ["step-000004", "step-000008", "step-000009"]


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("full_finetune", "pack=true max_seq_len=64"),
        ("lora_finetune", "lora.dropout=0.1"),
    ],
)
def test_sigterm_saves_and_the_run_goes_on_exactly(tmp_path, six, monkeypatch, recipe, settings):
    arguments = f"{six} {settings} save_every=null"
    whole, log_step = run(tmp_path / "whole", arguments, recipe), Log.step

    def signal_after_two(log, metrics):
        log_step(log, metrics)
        if metrics["step"] == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Log, "step", signal_after_two)
    stopped = run(tmp_path / "run", arguments, recipe)
    assert (stopped.error, stopped.checkpoints) == (143, ["step-000003"])
    resumed = run(tmp_path / "run", f"{arguments} resume=true", recipe)
    assert_same_weights(resumed, whole)
    assert resumed.column("loss") == whole.column("loss") and resumed.summary == whole.summary


def test_a_run_that_is_resumed_without_max_seq_len_keeps_its_saved_one(tmp_path, six):
    whole = run(tmp_path / "whole", f"{six} pack=true max_seq_len=24")
    resumed = run(tmp_path / "resumed", f"{six} pack=true resume={whole.folder}/checkpoints/step-000004")
    assert_same_weights(resumed, whole)


def test_a_run_that_read_its_file_by_earlier_rules_is_told_the_keys(tmp_path, six, monkeypatch):
    file = write_pairs(
        tmp_path / "ended.jsonl", [(question, answer + "<|end|>") for question, answer in PAIRS]
    )
    arguments, keys = f"{six} dataset.path={file}", "dataset.allow=[doubled_markup]"
    save = progress.save_with_files

    def save_as_version_0_2(path, model, optimizer, extra, *more, **options):
        data = {key: value for key, value in extra["data"].items() if "start and end tokens" not in key}
        save(path, model, optimizer, extra | {"data": data}, *more, **options)

    monkeypatch.setattr(progress, "save_with_files", save_as_version_0_2)
    whole = run(tmp_path / "whole", f"{arguments} {keys}")
    arguments += f" resume={whole.folder}/checkpoints/step-000004"
    assert f"add {keys}," in run(tmp_path / "refused", arguments).error
    assert_same_weights(run(tmp_path / "resumed", f"{arguments} {keys}"), whole)


@torch.compiler.set_stance("force_eager")  # torchao would compile its step for each shape
def test_torchaos_moments_resume_to_within_their_own_rounding(tmp_path, six):
    whole = run(tmp_path / "whole", arguments := f"{six} optimizer=adamw_8bit schedule=constant")
    resumed = run(tmp_path / "resumed", f"{arguments} resume={whole.folder}/checkpoints/step-000004")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=1e-3)  # a step is 3e-3


def signal_before(monkeypatch, owner, name, number, call=1):
    """Send this process a signal, twice, just before a function's call of that count."""
    function, calls = getattr(owner, name), []

    def signalling(*args, **kwargs):
        calls.append(name)
        if len(calls) == call:
            signal.raise_signal(number)
            signal.raise_signal(number)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, signalling)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda n: n.name)
def test_a_signal_cuts_the_last_evaluation_short_and_saves(
    tmp_path, six, unbroken, monkeypatch, request, number
):
    before = signal.signal(number, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(number, before))
    signal_before(monkeypatch, Loop, "evaluate", number, call=2)
    stopped = run(tmp_path, f"{six} save_every=null")
    assert (stopped.error, stopped.checkpoints) == (128 + number, ["step-000006"])
    assert "after training" not in stopped.output and signal.getsignal(number) is signal.default_int_handler
    resumed = run(tmp_path, f"{six} save_every=null resume=true")
    assert_same_weights(resumed, unbroken)
    assert resumed.summary == unbroken.summary


def test_a_signal_in_the_export_lets_it_finish_but_ends_a_sweep(tmp_path, six, unbroken, monkeypatch):
    signal_before(monkeypatch, pw, "export", signal.SIGINT)
    done = run(tmp_path / "one", f"{six} save_every=null sample_tokens=2")
    assert_same_weights(done, unbroken)
    assert "Sample" not in done.output
    signal_before(monkeypatch, pw, "export", signal.SIGTERM)
    assert run(tmp_path / "sweep", f"{six} max_steps=1 seed=0,1 hydra.mode=MULTIRUN").error == 143
    assert [path.parent.name for path in tmp_path.glob("sweep/*/model")] == ["0"]


def test_nohup_is_respected(tmp_path, six, monkeypatch, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    signal_before(monkeypatch, Log, "step", signal.SIGHUP)
    assert run(tmp_path, f"{six} max_steps=3").summary["steps"] == 3


def test_a_requeued_job_that_had_finished_ends_well(tmp_path, six):
    first = run(tmp_path, arguments := f"{six} save_every=null max_steps=2 resume=true").weights
    torch.testing.assert_close(run(tmp_path, arguments).weights, first, rtol=0, atol=0)


@pytest.mark.slow
def test_real_signals_at_any_moment_lose_no_run(tmp_path):
    assert all(trial.passed for trial in run_trials(tmp_path, 4, []))


@pytest.mark.parametrize("file", ["manifest.json", "data-*/__0_0.distcp"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(finished, six, unbroken, file):
    os.truncate(next((finished / "checkpoints" / "step-000006").glob(file)), 50)
    resumed = run(finished, f"{six} resume=true")
    assert "step-000006 is damaged" in resumed.output and "Resuming after step 4" in resumed.output
    assert resumed.checkpoints == ["step-000004", "step-000006", "step-000006.damaged-1"]
    assert_same_weights(resumed, unbroken)
    assert resumed.column("loss") == unbroken.column("loss")


def test_a_run_does_not_start_afresh_when_every_checkpoint_is_damaged(finished, six):
    for manifest in finished.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    refused = run(finished, f"{six} resume=true")
    assert "no whole checkpoint" in refused.error and refused.checkpoints == ["step-000004", "step-000006"]


def test_a_path_resumes_into_another_folder_with_its_history(tmp_path, six, unbroken):
    resumed = run(tmp_path, f"{six} resume={unbroken.folder / 'checkpoints' / 'step-000004'}")
    assert "Resuming after step 4" in resumed.output
    assert_same_weights(resumed, unbroken)
    assert resumed.column("loss") == unbroken.column("loss")


def test_steps_after_the_checkpoint_and_a_torn_line_are_logged_once(finished, six, unbroken):
    shutil.rmtree(finished / "checkpoints" / "step-000006")
    with (finished / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert run(finished, f"{six} resume=true").column("loss") == unbroken.column("loss")


def test_the_command_line_outranks_the_checkpoint(tmp_path, six, unbroken):
    changed = run(
        tmp_path, f"{six} resume={unbroken.folder}/checkpoints/step-000004 optimizer.weight_decay=9"
    )
    assert "optimizer.weight_decay was 0.01, and is now 9" in changed.output
    name = "model.embed_tokens.weight"
    assert changed.weights[name].norm() < 0.995 * unbroken.weights[name].norm()


def test_a_stalled_run_goes_on_under_another_policy(tmp_path, six):
    assert run(tmp_path, f"{six} policy=bf16_pure max_steps=2").error is None
    assert run(tmp_path, f"{six} policy=fp32_master resume=true").column("step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "up to step-000006"),
        ("resume=run/checkpoints/step-000004", "up to step-000006"),
        ("resume=true dataset.path=edited.jsonl", "the data has changed"),
        ("resume=true seed=1", "seed has changed"),
        ("resume=true max_steps=5", "past the end"),
    ],
)
def test_a_refused_run_leaves_the_old_one_as_it_was(tmp_path, finished, six, arguments, message):
    def contents():
        return {path: path.read_bytes() for path in finished.rglob("[!.]*") if path.is_file()}

    write_pairs(tmp_path / "edited.jsonl", [*PAIRS[:-1], ("Count to 1", "one")])
    before = contents()
    assert message in run(finished, f"{six} {arguments}").error
    assert contents() == before


def test_a_model_is_not_overwritten_either(finished, six):
    shutil.rmtree(finished / "checkpoints")
    assert "finished run's model" in run(finished, six).error


def test_two_jobs_cannot_share_a_folder(finished, six):
    with filelock.FileLock(finished / ".lock"):
        assert "Another job" in run(finished, f"{six} resume=true").error
