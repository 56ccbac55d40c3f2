"""What blocks keep for backward under each value of `activations`."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.recipes.conftest import save_model
from tests.recipes.runs import assert_same_weights, run

ONE_STEP = "max_steps=1 sample_tokens=0 dataset.held_out=0"


@pytest.mark.parametrize("activations", ["selective", "recompute", "offload"])
def test_activations_are_really_recomputed(tmp_path, base, activations):
    calls = []

    def count(module, _):
        if type(module).__name__ == "LlamaMLP" and torch.is_grad_enabled():
            calls.append(module)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        done = run(tmp_path, f"{base} {ONE_STEP} activations={activations}")
    if activations == "offload" and not torch.accelerator.is_available():
        assert "Use recompute" in done.error
    else:
        assert done.error is None and len(calls) == 2 * len(set(calls)) == 4


def test_selective_computes_no_product_twice(tmp_path, base):
    flops = {}
    for activations in ("keep", "selective", "recompute"):
        with FlopCounterMode(display=False) as counter:
            assert run(tmp_path / activations, f"{base} {ONE_STEP} activations={activations}").error is None
        flops[activations] = counter.get_total_flops()
    assert flops["keep"] == flops["selective"] < flops["recompute"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "arguments", "recipe"),
    [
        ("llama", "policy=bf16_autocast", "full_finetune"),
        ("llama", "lora.dropout=0.2", "lora_finetune"),
        ("gpt2", "", "full_finetune"),  # with dropout
        ("mixtral", "", "full_finetune"),
    ],
)
def test_selective_changes_no_bit(tmp_path, base, kind, arguments, recipe):
    arguments = f"{base} {ONE_STEP} max_steps=2 model.name={save_model(tmp_path / kind, kind)} {arguments}"
    runs = [run(tmp_path / each, f"{arguments} activations={each}", recipe) for each in ("keep", "selective")]
    assert_same_weights(*runs)


def test_selective_refuses_a_model_that_overwrites_what_it_keeps(tmp_path, base):
    model = save_model(tmp_path / "olmo", "olmo", clip_qkv=0.1)  # it clamps its queries in place
    done = run(tmp_path / "run", f"{base} {ONE_STEP} model.name={model} activations=selective")
    assert "aten.clamp_" in done.error and "Use activations=recompute" in done.error
