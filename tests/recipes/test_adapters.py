"""peft's own fields, going on from a saved adapter, and all-linear on mixtures of experts."""

import json
import re

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.recipes.conftest import save_model
from tests.recipes.reference import HELD_OUT, mean_loss
from tests.recipes.runs import run, run_all
from tests.recipes.test_results import save_architecture

LORA = "lora_finetune"
DORA = "+lora.use_dora=true +lora.modules_to_save=[lm_head,norm]"


@pytest.fixture(scope="module")
def quick(base):
    return f"{base} policy=fp32 schedule=constant warmup=0 sample_tokens=0 max_steps=2"


def assert_loads_as_trained(done, tolerance=1e-5):
    """By peft alone, and merged by transformers alone."""
    after = done.summary["held_out_loss_after"]
    assert after < done.summary["held_out_loss_before"]
    tokenizer = AutoTokenizer.from_pretrained(done.folder / "model")
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(done.folder / "model", dtype=torch.float32),
        AutoModelForCausalLM.from_pretrained(done.folder / "merged"),
    ):
        assert mean_loss(model, tokenizer, HELD_OUT).item() == pytest.approx(after, abs=tolerance)


def test_dora_with_modules_to_save_exports_what_peft_loads_and_goes_on_from_it(ranks, tmp_path, quick):
    sharded = f"{quick} batch_size=2 lora.merge=true {DORA}"
    first = ranks(2)(run_all, tmp_path, {"lora": sharded})[0]["lora"]
    assert_loads_as_trained(first)
    assert all(any(part in name for name in first.weights) for part in ("magnitude", "lm_head", "model.norm"))

    adapter = f"{quick} lora.adapter={first.folder / 'model'}"
    unmoved = run(tmp_path / "unmoved", f"{adapter} optimizer.lr=0", LORA)
    torch.testing.assert_close(unmoved.weights, first.weights, rtol=0, atol=0)
    second = run(tmp_path / "second", f"{adapter} lora.merge=true", LORA)
    assert second.summary["held_out_loss_before"] == pytest.approx(
        first.summary["held_out_loss_after"], abs=1e-5
    )
    assert_loads_as_trained(second)


def test_dora_resumes_bit_for_bit(tmp_path, quick):
    arguments = f"{quick} policy=fp32_master save_every=1 activations=recompute {DORA}"
    whole = run(tmp_path / "whole", arguments, LORA)
    resumed = run(tmp_path / "resumed", f"{arguments} resume={whole.folder}/checkpoints/step-000001", LORA)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "saved", "tolerance"),
    [
        (
            "+lora.r=4 +lora.use_rslora=true +lora.use_dora=no",
            {"r": 4, "use_rslora": True, "use_dora": False},
            1e-5,
        ),
        # The run takes the adapters' part out of a bf16 base, and this test out of an fp32 one.
        ("+lora.init_lora_weights=pissa lora.rank=4", {"init_lora_weights": "pissa"}, 3e-3),
        (
            "+lora.layer_replication=[[1,2],[0,1]] activations=recompute",
            {"layer_replication": [[1, 2], [0, 1]]},
            1e-5,
        ),
    ],
)
def test_a_field_of_pefts_is_trained_with_and_exported(tmp_path, quick, settings, saved, tolerance):
    done = run(tmp_path, f"{quick} lora.merge=true {settings}", LORA)
    assert_loads_as_trained(done, tolerance)
    assert saved.items() <= json.loads((tmp_path / "model" / "adapter_config.json").read_text()).items()


def test_a_dry_run_counts_dora_and_a_saved_adapter(tmp_path, quick):
    def trainable(done):
        return re.search(r"(?m)^trainable +(\d+) +([\d,]+)", done.output).groups()

    done = run(tmp_path, f"{quick} max_steps=1 {DORA}", LORA)
    for settings in (DORA, f"lora.adapter={done.folder / 'model'}"):
        assert trainable(run(None, f"{quick} dry_run=true {settings}", LORA)) == trainable(done)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}])
def test_an_adapter_for_another_model_is_refused(tmp_path, quick, other):
    folder = save_model(tmp_path / "other", **other)
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained("adapter")
    error = run(None, f"{quick} lora.adapter=adapter", LORA).error
    assert f"Set model.name to the base of lora.adapter, which is {folder}" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "odd"), [("llama4_text", "router"), ("phimoe", "router"), ("deepseek_v4", "o_a_proj")]
)
def test_all_linear_leaves_out_what_is_no_plain_linear(tmp_path, quick, kind, odd):
    arguments = f"{quick} model.name={save_architecture(tmp_path / kind, kind)}"
    done = run(tmp_path / "out", f"{arguments} lora.merge=true", LORA)
    assert_loads_as_trained(done)
    assert not [name for name in done.weights if odd in name]
    assert "LoRA cannot adapt it" in run(None, f"{arguments} lora.targets=[{odd}]", LORA).error


def test_all_linear_takes_a_subclass_that_maps_like_a_linear(tmp_path, quick):
    falcon = save_architecture(tmp_path / "falcon", "falcon")
    done = run(tmp_path / "out", f"{quick} max_steps=1 model.name={falcon}", LORA)
    assert any("query_key_value" in name for name in done.weights)
