"""`PolicyStrategy`, against plain Lightning."""

import contextlib
import importlib
import itertools
import os

import pytest
import torch

import precisionwrap as pw
from tests.failing_disk import failing_disk
from tests.helpers import DISTRIBUTED, assert_identical, distance, on_ranks

GROUPS = (("single", 1), ("all", 2))


def backends(backend):
    return DISTRIBUTED if backend == "all" else [backend]


def helpers():
    """Imported in the ranks only, since Lightning takes seconds to import."""
    return importlib.import_module("tests.integrations.lightning_modules")


def fit(kind, folder, policy=None, backend="auto", resume=None, **options):
    module = getattr(helpers(), kind)()
    trainer = helpers().trainer(folder, policy, backend, **options)
    trainer.fit(module, helpers().loader(0), helpers().loader(1), ckpt_path=resume)
    return module, trainer


def weights(trainer, path):
    trainer.save_checkpoint(path, weights_only=True)
    return torch.load(path, map_location="cpu")["state_dict"]


CLIPPING = {
    "by norm": {"gradient_clip_val": 0.3},
    "by value": {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    "off": {"gradient_clip_val": 0},
    "never asked for": {},
}


@pytest.mark.sweep
@on_ranks(*GROUPS, clipping=CLIPPING)
def test_under_fp32_it_equals_plain_lightning(backend, clipping, tmp_path):
    options = {"accumulate_grad_batches": 2, **CLIPPING[clipping]}
    plain, _ = fit("Regressor", tmp_path, **options)
    for each in backends(backend):
        for policy in ("fp32", pw.load_policy("fp32", loss_scale=1024)):
            module, trainer = fit("Regressor", tmp_path, policy, each, precision="bf16-mixed", **options)
            assert module.seen == pytest.approx(plain.seen, rel=1e-4) and len(module.seen) > 8
            assert distance(weights(trainer, tmp_path / "last"), plain.state_dict()) < 1e-5
        if clipping == "by norm":
            assert [
                pw.describe(module).count(f"on {each}"),
                trainer.optimizers[0].last_step.grad_norm > 0.3,
            ] == [1, True]


@on_ranks(*GROUPS)
def test_several_optimizers_equal_plain_lightning(backend, tmp_path):
    plain, _ = fit("Adversaries", tmp_path)
    for each in backends(backend):
        module, trainer = fit(
            "Adversaries", tmp_path, pw.load_policy("fp32", loss_scale=64, clip={"max_norm": None}), each
        )
        assert module.seen == pytest.approx(plain.seen, rel=1e-4)
        assert distance(weights(trainer, tmp_path / "last"), plain.state_dict()) < 1e-5


@pytest.mark.sweep
@on_ranks(*GROUPS, setting=[("Regressor", "bf16_sr"), ("Adversaries", "fp16_master")])
def test_a_resumed_run_is_bit_identical_and_resumes_on_another_backend(backend, setting, tmp_path):
    kind, policy = setting
    policy = pw.load_policy(policy, keep_fp32={"names": ["*.last"]})
    for each in backends(backend):
        folder = tmp_path / each
        module, trainer = fit(kind, folder, policy, each, keep=-1)
        expected = weights(trainer, tmp_path / "whole")
        assert module.dtypes == {torch.float32}
        _, resumed = fit(kind, tmp_path / "again", policy, each, folder / "epoch=0.ckpt")
        assert_identical(weights(resumed, tmp_path / "resumed"), expected)
    _, moved = fit(kind, tmp_path / "moved", policy, "ddp", folder / "epoch=0.ckpt")
    assert distance(weights(moved, tmp_path / "other"), expected) < 5e-3


@on_ranks("single", "fsdp1")
def test_checkpoints_rotate_and_load_without_the_strategy(backend, tmp_path):
    module, trainer = fit("Regressor", tmp_path, "bf16_master24", backend, keep=1)
    trainer.strategy.barrier()
    assert sorted(os.listdir(tmp_path)) == ["epoch=1.ckpt", "epoch=1.ckpt.precisionwrap"]
    (ours,) = trainer.validate(module, helpers().loader(1), ckpt_path="best", verbose=False)
    loaded = type(module).load_from_checkpoint(tmp_path / "epoch=1.ckpt")
    (theirs,) = helpers().trainer(tmp_path).validate(loaded, helpers().loader(1), verbose=False)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.02) and ours != theirs
    if trainer.is_global_zero:
        (tmp_path / "epoch=1.ckpt").rename(tmp_path / "alone.ckpt")
    trainer.strategy.barrier()
    with pytest.raises(pw.CheckpointError, match="alone.ckpt.precisionwrap is missing"):
        fit("Regressor", tmp_path, "bf16_master24", backend, tmp_path / "alone.ckpt")


@on_ranks("single")
def test_a_step_gets_fp32_outputs_and_limits_that_disagree_are_refused(tmp_path):
    module, _ = fit("Regressor", tmp_path, "bf16_sr")
    assert module.dtypes == {torch.float32} and module.net.last.weight.dtype == torch.bfloat16
    with pytest.raises(
        pw.PolicyError, match="gradient_clip_val is 0.3, but the policy's clip.max_norm is 2.0"
    ):
        fit("Regressor", tmp_path, pw.Policy(clip={"max_norm": 2.0}), gradient_clip_val=0.3)


@on_ranks("single")
def test_an_average_of_16_bit_weights_is_held_in_fp32_through_validations(tmp_path):
    from lightning.pytorch.callbacks import WeightAveraging
    from torch.optim.swa_utils import get_ema_multi_avg_fn

    averages = []
    for batches in (0, 1):
        trainer = helpers().trainer(tmp_path, "bf16_sr", val_check_interval=1, limit_val_batches=batches)
        trainer.callbacks.append(callback := WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.999)))
        trainer.fit(helpers().Regressor().bfloat16(), helpers().loader(0), helpers().loader(1))
        averages.append(callback._average_model.module.state_dict())
    assert_identical(*averages)
    weight = averages[0]["net.last.weight"]
    assert weight.dtype == torch.float32 and (weight != weight.bfloat16()).all()


@on_ranks("single", "fsdp2")
def test_all_averages_resume_in_the_order_of_their_making(backend, tmp_path):
    from lightning.pytorch.callbacks import Callback

    class Averages(Callback):
        def on_fit_start(self, trainer, module):
            self.emas = [pw.Ema(module, 0.5)]

        def on_train_batch_end(self, trainer, module, *_):
            self.emas += [pw.Ema(module, 0.9, "bfloat16")] if len(self.emas) == 1 else []
            for ema in self.emas:
                ema.update()

    ends = []
    for resume in (None, tmp_path / "0" / "epoch=0.ckpt"):
        module, trainer = (
            helpers().Regressor(),
            helpers().trainer(tmp_path / str(len(ends)), "fp32", backend, -1),
        )
        trainer.callbacks.append(callback := Averages())
        trainer.fit(module, helpers().loader(0), ckpt_path=resume)
        ends.append([])
        for ema in callback.emas:
            with ema.applied():
                ends[-1].append(pw.full_state_dict(module))
    for unbroken, resumed in zip(*ends, strict=True):
        assert_identical(resumed, unbroken)


@on_ranks("single")
def test_weights_that_a_hook_puts_into_the_file_are_the_ones_that_resume(tmp_path):
    def zero_the_bias(checkpoint):
        checkpoint["state_dict"]["net.last.bias"] = torch.zeros(4)

    fit("Regressor", tmp_path, "fp32_master", keep=-1)
    module, trainer = helpers().Regressor(), helpers().trainer(tmp_path / "again", "fp32_master")
    module.on_load_checkpoint = zero_the_bias
    trainer.fit(module, helpers().loader(0), ckpt_path=tmp_path / "epoch=1.ckpt")
    assert not module.net.last.bias.any() and trainer.optimizers[0].state


@pytest.mark.slow
@on_ranks("single")
def test_whichever_write_of_a_save_fails_the_file_still_resumes(tmp_path):
    _, trainer = fit("Regressor", tmp_path, "bf16_master24", limit_train_batches=1, limit_val_batches=0)
    path = tmp_path / "latest.ckpt"
    for number in itertools.count(1):
        trainer.save_checkpoint(path)
        with failing_disk(tmp_path, number, killed=True) as disk, contextlib.suppress(Exception):
            trainer.save_checkpoint(path)
        if not disk.fired:
            break
        _, resumed = fit(
            "Regressor", tmp_path, "bf16_master24", resume=path, limit_train_batches=1, limit_val_batches=0
        )
        assert resumed.optimizers[0].own_state()["steps"] == 2, disk.fired
    assert number > 10 and len(os.listdir(tmp_path / "latest.ckpt.precisionwrap")) == 1


@on_ranks("single")
def test_fp32_outputs_under_manual_optimization(tmp_path):
    module = helpers().Adversaries()
    module.critic = torch.nn.Linear(4, 1)
    policy = pw.load_policy("bf16_sr", keep_fp32={"outputs": ["generator.last", "critic"]}, output_dtype=None)
    helpers().trainer(tmp_path, policy, limit_train_batches=1).fit(module, helpers().loader(0))
    x = torch.ones(1, 4, device=module.device)
    assert module.generator(x).dtype == module.critic(x).dtype == torch.float32


@on_ranks("fsdp1", "fsdp2")
def test_what_shards_cannot_do_is_refused_at_the_start(backend, tmp_path):
    from lightning.pytorch import callbacks

    trainer = helpers().trainer(tmp_path, "fp32", backend)
    trainer.callbacks.append(callbacks.StochasticWeightAveraging(0.1))
    with pytest.raises(pw.PolicyError, match='backend="ddp"'):
        trainer.fit(helpers().Regressor(), helpers().loader(0))
    with pytest.raises(pw.PolicyError, match="cannot honour backend.context"):
        fit("Regressor", tmp_path, "fp32", pw.BackendConfig(backend, context=2))
    module, trainer = fit("Regressor", tmp_path, "fp32", backend, limit_train_batches=1)
    assert_identical(module.state_dict(), pw.full_state_dict(module))
    with pytest.raises(pw.PolicyError, match=r"Rank 0 has \[2\] prediction batches and rank 1 has \[1\]"):
        trainer.predict(module, torch.utils.data.DataLoader(torch.ones(9, 4), batch_size=4))


@on_ranks("single")
def test_policies_that_lightning_cannot_honour_are_refused(backend, tmp_path):
    for policy, field in (
        ("bf16_lean", "update_in_backward"),
        (pw.Policy(reproducible=True), "reproducible"),
    ):
        with pytest.raises(pw.PolicyError, match=f"cannot honour {field}"):
            helpers().trainer(tmp_path, policy, backend)


@on_ranks(*GROUPS)
def test_a_backbone_that_a_callback_unfreezes_trains_and_resumes_as_in_plain_lightning(backend, tmp_path):
    from lightning.pytorch.callbacks import BackboneFinetuning

    def run(policy, backend, resume=None, epochs=2):
        module, trainer = helpers().WithBackbone(), helpers().trainer(tmp_path, policy, backend)
        trainer.fit_loop.max_epochs = epochs
        trainer.callbacks.append(BackboneFinetuning(1, backbone_initial_ratio_lr=0.5))
        trainer.fit(module, helpers().loader(0), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.state_dict()

    # Plain Lightning's DDP never averages what is unfrozen late, so every rank reads the same batches here.
    expected = run(None, "auto")
    resumed = run(None, "auto", tmp_path / "last.ckpt", epochs=3)
    assert not torch.equal(
        expected["backbone.first.weight"].cpu(), helpers().WithBackbone().backbone.first.weight
    )
    for each in backends(backend):
        assert distance({k: v.cpu() for k, v in run("fp32", each).items()}, expected) < 1e-5
        assert (
            distance({k: v.cpu() for k, v in run("fp32", each, tmp_path / "last.ckpt", 3).items()}, resumed)
            < 1e-5
        )
