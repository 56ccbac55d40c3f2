"""`optimizer=muon`."""

from unittest import mock

import pytest
import torch

import precisionwrap as pw
from tests.recipes.runs import assert_same_weights, run, run_all

MUON = "optimizer=muon policy=bf16_sr policy.clip.max_norm=null max_steps=3 batch_size=2 sample_tokens=0"


@pytest.mark.parametrize("recipe", ["full_finetune", "lora_finetune"])
def test_hidden_matrices_go_to_muon_and_the_rest_to_adamw(tmp_path, base, recipe):
    with mock.patch.object(pw, "wrap_optimizer", wraps=pw.wrap_optimizer) as wrap:
        done = run(tmp_path / "run", f"{base} {MUON} policy=fp32", recipe)
    assert done.summary["held_out_loss_after"] < done.summary["held_out_loss_before"]
    (muon, adamw), model = wrap.call_args.args
    assert (type(muon), type(adamw)) == (torch.optim.Muon, torch.optim.AdamW)
    for name, param in model.named_parameters():
        stepped_by = [optimizer for optimizer in (muon, adamw) if param in optimizer.state]
        assert stepped_by == ([] if not param.requires_grad else [muon] if "_proj" in name else [adamw]), name


def test_both_fsdps_give_the_same_weights_across_a_resume(ranks, tmp_path, base):
    jobs = {
        "fsdp1": f"{base} {MUON} backend=fsdp1 save_every=2",
        "fsdp2": f"{base} {MUON} backend=fsdp2 resume={tmp_path}/fsdp1/checkpoints/step-000002",
    }
    runs = ranks(2)(run_all, tmp_path, jobs)[0]
    assert_same_weights(runs["fsdp1"], runs["fsdp2"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+optimizer.rest.lr=1", "shares optimizer.lr"),
        ("+optimizer.rest.beta=1", "beta"),
    ],
)
def test_what_is_refused(tmp_path, base, arguments, message):
    assert message in run(tmp_path / "run", f"{base} optimizer=muon {arguments}").error
