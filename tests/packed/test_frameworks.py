"""A packed base under Trainer, accelerate and Lightning. Each is imported in the ranks only, which takes seconds."""

import importlib

import pytest
import torch

import precisionwrap as pw
from precisionwrap.packed.formats import FORMATS
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import assert_identical, on_ranks
from tests.packed.models import adapted, base, dequantise, loss_of, policy

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def helpers(name):
    return importlib.import_module(f"tests.integrations.{name}")


def packed_names(model):
    return [tensor.name for tensor in runtime_of(model).plan.params if tensor.packed]


@on_ranks(kind=["sft_lora", "dpo_lora", "dpo"])
def test_trainer_trains_as_on_the_dequantised_base_and_resumes(backend, kind, tmp_path):
    def run(folder, form, resume=None):
        options = {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
        trainer = helpers("trainers").build(kind, tmp_path / folder, **options)
        if kind == "dpo":  # the reference model must pack the same weights, though all of its own are frozen
            trainer.model.model.layers[0].requires_grad_(False)
            trainer.ref_model.requires_grad_(True).model.layers[0].requires_grad_(False)
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if form is None and model is not None:
                dequantise(model)
        trainer = pw.wrap_trainer(trainer, policy(form=form), backend)
        history = helpers("trainers").train(trainer, resume_from_checkpoint=resume)
        assert bool(packed_names(trainer.model)) == (form is not None)
        return history, pw.full_state_dict(trainer.model)

    expected_history, expected = run("plain", None)
    for history, weights in (run("packed", "nf4"), run("resumed", "nf4", f"{tmp_path}/packed/checkpoint-2")):
        assert history == expected_history
        assert_identical(weights, expected)


@on_ranks()
def test_an_accelerator_packs_the_models_that_have_a_frozen_base_and_resumes(backend, tmp_path):
    def run(form, resume=False):
        accelerator = helpers("accelerate_scripts").accelerator_under(policy(form=form), backend)
        model, other = adapted() if form else dequantise(adapted()), base("conv1d")
        optimizer = torch.optim.AdamW([*model.parameters(), *other.parameters()], lr=1e-2)
        other, model, optimizer = accelerator.prepare(other, model, optimizer)
        assert (len(packed_names(model)), packed_names(other)) == (21 if form else 0, [])
        if resume:
            accelerator.load_state(tmp_path / str(form))
        for step in [1] if resume else [0, 1]:
            accelerator.backward(loss_of(model, step) + loss_of(other, step))
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                accelerator.save_state(tmp_path / str(form))
                accelerator.wait_for_everyone()
        return accelerator.get_state_dict(model)

    expected = run(None)
    assert_identical(run("nf4"), expected)
    assert_identical(run("nf4", resume=True), expected)


@on_ranks(kind=["Regressor", "Adversaries"])
def test_lightning_trains_as_on_the_dequantised_base_and_resumes(backend, kind, tmp_path):
    lightning = helpers("lightning_modules")

    def run(folder, form, resume=None):
        module = getattr(lightning, kind)()
        net = module.net if kind == "Regressor" else module.critic  # the generator has nothing to pack
        weight = net.blocks[1][1].weight.requires_grad_(False)
        if form is None:
            codes, scales = FORMATS["nf4"].pack(weight.flatten())
            weight.copy_(FORMATS["nf4"].unpack(codes, scales, weight.dtype).view(weight.shape))
        trainer = lightning.trainer(tmp_path / folder, policy(form=form), backend, keep=-1)
        trainer.fit(module, lightning.loader(0), lightning.loader(1), ckpt_path=resume)
        assert len(packed_names(module if kind == "Regressor" else net)) == (form is not None)
        return torch.load(tmp_path / folder / "epoch=1.ckpt", weights_only=False)["state_dict"]

    expected = run("plain", None)
    assert_identical(run("packed", "nf4"), expected)
    assert_identical(run("resumed", "nf4", tmp_path / "packed" / "epoch=0.ckpt"), expected)
