"""The plan needs no process group and no weights."""

import pytest
import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.describe import preview
from precisionwrap.plan.plan import make_plan
from tests.zoo import MODELS, llama


def plan_of(model, policy="fp32_master", backend=None, **overrides):
    return make_plan(model, pw.load_policy(policy, **overrides), pw.BackendConfig(**backend or {}))


def kept(plan):
    return {tensor.name for tensor in plan.params if tensor.kept}


def test_storage_follows_the_policy_but_for_frozen_and_quantised_weights():
    model = nn.ParameterDict({
        "trained": nn.Parameter(torch.ones(2).bfloat16()),
        "frozen_bf16": nn.Parameter(torch.ones(2).bfloat16(), False),
        "frozen_fp16": nn.Parameter(torch.ones(2).half(), False),
        "packed": nn.Parameter(torch.ones(2, dtype=torch.uint8), False),
    })  # fmt: skip
    assert {tensor.name: tensor.storage for tensor in plan_of(model).params} == {
        "trained": torch.float32,
        "frozen_bf16": torch.bfloat16,
        "frozen_fp16": torch.float32,
        "packed": torch.uint8,
    }


def test_norms_are_known_by_class_or_by_name_and_childlessness():
    def custom(name, child=False):
        module = type(name, (nn.Module,), {"forward": lambda self, x: x})()
        module.weight = nn.Linear(2, 2) if child else nn.Parameter(torch.ones(2))
        return module

    model = nn.Sequential(
        nn.GroupNorm(1, 2), nn.BatchNorm1d(2, affine=True), custom("FusedLayerNorm"), custom("RMSNormGated"),
        custom("AdaLayerNorm", child=True), custom("NormHead"), custom("Normal"),
    )  # fmt: skip
    assert {name[0] for name in kept(plan_of(model))} == set("0123")
    assert not kept(plan_of(model, "bf16_pure"))


def test_a_kept_weight_takes_its_bias_and_its_ties_along():
    plan = plan_of(llama(attention_bias=True), keep_fp32={"norms": False, "names": ["*.0.*.q_proj.weight"]})
    assert kept(plan) == {f"model.layers.0.self_attn.q_proj.{name}" for name in ("weight", "bias")}
    model = llama(tie_word_embeddings=True)
    plan = plan_of(model, keep_fp32={"names": ["lm_head"]})
    assert (plan.kept[model.lm_head], plan.kept[model.model.embed_tokens]) == ("fp32", "compute")


def test_classes_match_anywhere_in_the_mro():
    model = nn.Sequential(nn.Linear(2, 2), nn.modules.linear.NonDynamicallyQuantizableLinear(2, 2, False))
    assert len(kept(plan_of(model, keep_fp32={"classes": ["Linear"]}))) == 3


def test_a_models_own_request_depends_on_the_dtype():
    asked = {"decoder.block.0.layer.2.DenseReluDense.wo.weight"}
    assert asked <= kept(plan_of(MODELS["t5"].build(), "fp16_master"))
    assert not asked & kept(plan_of(MODELS["t5"].build(), "fp32_master"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"keep_fp32": {"names": ["*.gate_prj"]}},
            r'nothing in LlamaForCausalLM. Closest: "model.layers.\*.mlp.gate_proj"',
        ),
        ({"keep_fp32": {"classes": ["LlamaMlp"]}}, 'Closest: "LlamaMLP"'),
        ({"backend": {"units": ["*.ffn"]}}, "backend.units"),
        ({"backend": {"units": ["lm_head"]}}, "shares a weight with model.embed_tokens.weight"),
        ({"backend": {"units": ["model.layers"]}}, "container"),
    ],
)
def test_patterns_that_cannot_be_honoured(options, message):
    with pytest.raises(pw.PolicyError, match=message):
        plan_of(llama(tie_word_embeddings=True), **options)


def test_units_are_blocks_and_large_exclusions_on_the_meta_device():
    with torch.device("meta"):
        model = llama(vocab_size=10_000)
    plan = plan_of(model, backend={"units": ["*.1.mlp"]}, keep_fp32={"names": ["lm_head"]})
    assert [(unit.name, unit.compute) for unit in plan.units] == [
        ("model.layers.1.mlp", torch.bfloat16),
        ("model.layers.0", torch.bfloat16),
        ("model.layers.1", torch.bfloat16),
        ("model.embed_tokens", torch.bfloat16),
        ("lm_head", torch.float32),
        ("", torch.bfloat16),
    ]
    assert {tensor.name for tensor in plan.params if tensor.whole} == kept(plan) - {"lm_head.weight"}


@pytest.mark.parametrize(
    ("policy", "size"), [("fp32_master", 16), ("bf16_master24", 9), ("bf16_sr", 8), ("bf16_8bit", 6)]
)
def test_preview_counts_the_state_of_a_large_model(policy, size):
    with torch.device("meta"):
        model = llama(hidden_size=4096, intermediate_size=14336, num_hidden_layers=8)
    count = sum(param.numel() for param in model.parameters())
    table = preview(model, policy, "fsdp2", 8)
    assert f"{size}.0 bytes per parameter, {count * size / 8 / 2**30:.1f} GiB per rank" in table
    assert "norm layer; whole on every rank" in table
