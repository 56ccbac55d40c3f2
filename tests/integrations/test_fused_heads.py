"""trl's losses never call the head, and still get the logits that the policy asks for."""

import peft
import pytest
import torch

import precisionwrap as pw
from tests.helpers import DEVICE, on_ranks
from tests.integrations.test_trainer import helpers, run


def gap(model):
    """Between the log-probabilities of trl's kernel and those of the head's own logits."""
    ids = torch.arange(3, 27, device=DEVICE).view(2, 12)
    with torch.no_grad():
        fused = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
        logits = model(input_ids=ids).logits
    assert not torch.equal(logits, logits.bfloat16().float())
    return (fused - logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]).abs().max().item()


@on_ranks(
    ("fsdp2", 2),
    setting=[
        ("sft_lora", "bf16_autocast", "outputs"),
        ("dpo", "fp32_master", "outputs"),
        ("sft", "fp32_master", "names"),
    ],
)
def test_trls_kernel_has_fp32_logits_where_the_head_has(backend, setting, tmp_path):
    kind, preset, field = setting
    policy = pw.load_policy(preset, keep_fp32={field: ["lm_head"]})
    trainer, history = run(kind, tmp_path, policy, backend, max_steps=1)
    assert history[1] > 0
    for model in [trainer.model, *([trainer.ref_model] if kind == "dpo" else [])]:
        assert gap(model) < 2e-6


@on_ranks("single")
def test_a_head_that_peft_trains_a_copy_of(backend, tmp_path):
    policy = pw.load_policy("fp32_master", keep_fp32={"outputs": ["lm_head.modules_to_save.default"]})
    adapters = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    trainer, _ = run("sft", tmp_path, policy, backend, max_steps=1, trainer_options={"peft_config": adapters})
    assert gap(trainer.model) < 2e-6


@on_ranks("single")
def test_what_would_round_them_is_refused(tmp_path):
    policy = pw.load_policy("fp32_master", keep_fp32={"outputs": ["lm_head"]})
    with pytest.raises(pw.PolicyError, match="fused_linear_cross_entropy"):
        pw.wrap_trainer(helpers().build("plain", tmp_path, use_liger_kernel=True), policy)
    with pytest.raises(pw.PolicyError, match="cast_lm_head_to_fp32"):
        pw.wrap_trainer(helpers().build("grpo", tmp_path, cast_lm_head_to_fp32=True), policy)
