"""What Trainer saves under a policy is whole, and is what comes back."""

import contextlib
import importlib
import itertools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import precisionwrap as pw
from tests.failing_disk import failing_disk
from tests.helpers import assert_identical, on_ranks


def helpers():
    return importlib.import_module("tests.integrations.trainers")


def trained(folder, policy="bf16_sr", backend="auto", resume=None, callback=None, **options):
    options = {
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
        "gradient_accumulation_steps": 1,
        **options,
    }
    trainer = helpers().build("plain", folder, **options)
    if callback:
        trainer.add_callback(callback)
    if policy:
        pw.wrap_trainer(trainer, policy, backend)
    helpers().train(trainer, resume_from_checkpoint=resume)
    return trainer


@on_ranks("single")
def test_the_best_model_is_never_that_of_an_earlier_run_in_the_same_folder(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    trained(tmp_path, learning_rate=1e-5, **options)
    second = trained(tmp_path, save_only_model=True, **options)
    assert second.evaluate()["eval_loss"] == pytest.approx(second.state.best_metric, abs=1e-6)


@on_ranks("single", by=["a run without a policy", "an edit"])
def test_our_folder_beside_other_weights_is_refused(by, tmp_path):
    trained(tmp_path, "fp32")
    if by == "an edit":
        weights = load_file(file := tmp_path / "checkpoint-2" / "model.safetensors")
        save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 2}, file)
    else:
        trained(tmp_path, None, learning_rate=1e-5)
    with pytest.raises(pw.CheckpointError, match="are not those that .*precisionwrap was saved with"):
        trained(tmp_path / "again", "fp32", resume=str(tmp_path / "checkpoint-2"))


@on_ranks("single", "fsdp2")
def test_averages_resume(backend, tmp_path):
    from transformers import TrainerCallback

    class Averages(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.emas = [pw.Ema(model, 0.5), pw.Ema(model, 0.9)]

        def on_step_end(self, *_, **__):
            for ema in self.emas:
                ema.update()

    def averages(folder, resume):
        trainer = trained(folder, "bf16_sr", backend, resume, callback := Averages())
        for ema in callback.emas:
            with ema.applied():
                yield pw.full_state_dict(trainer.model)

    unbroken = list(averages(tmp_path, None))
    for got, expected in zip(
        averages(tmp_path / "again", str(tmp_path / "checkpoint-2")), unbroken, strict=True
    ):
        assert_identical(got, expected)


@pytest.mark.slow
@on_ranks("single")
def test_whichever_write_of_a_save_fails_an_earlier_checkpoint_resumes(tmp_path):
    first = trained(tmp_path / "whole")
    expected = pw.full_state_dict(first.model)
    for number in itertools.count(1):
        run = tmp_path / str(number)
        shutil.copytree(tmp_path / "whole" / "checkpoint-2", run / "checkpoint-2")
        first.args.output_dir = str(run)
        with failing_disk(run, number, killed=True) as disk, contextlib.suppress(Exception):
            first.is_in_train = True
            first._save_checkpoint(first.model, None)
        if not disk.fired:
            break
        resumed = trained(run, resume=True, save_strategy="no")
        assert_identical(pw.full_state_dict(resumed.model), expected)
        if (run / "checkpoint-4").exists():
            with pytest.raises(pw.CheckpointError, match="cut short. Resume from .*checkpoint-2"):
                resumed.train(resume_from_checkpoint=str(run / "checkpoint-4"))
    assert number > 20


@on_ranks("single")
def test_every_checkpoint_has_the_same_file_names_so_the_hub_keeps_one(tmp_path):
    trained(tmp_path)
    names = [
        {file.relative_to(folder) for file in folder.rglob("*")} for folder in tmp_path.glob("checkpoint-*")
    ]
    assert len(names) == 2 and names[0] == names[1]


@on_ranks("single", "fsdp2")
def test_updates_in_backward_work_with_sync_each_batch(backend, tmp_path):
    ends = []
    for syncs in (True, False):
        config = {"gradient_accumulation_kwargs": {"sync_each_batch": syncs}}
        options = {
            "gradient_accumulation_steps": 2,
            "max_grad_norm": 0,
            "save_strategy": "no",
            "max_steps": 2,
        }
        ends.append(
            trained(tmp_path, "bf16_lean", backend, accelerator_config=config, **options).model.state_dict()
        )
    torch.testing.assert_close(*ends, atol=1e-3, rtol=0.01)
