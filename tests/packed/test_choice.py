"""What is packed, what is refused, and what `describe` says of it."""

import re

import peft
import pytest
import transformers as hf
from accelerate import init_empty_weights
from torch import nn

import precisionwrap as pw
from precisionwrap import auto
from precisionwrap.internals.modules import starred
from precisionwrap.packed.choice import choose_packed
from precisionwrap.plan.plan import make_plan
from precisionwrap.tools import preview
from tests.architectures import tiny_causal_lm
from tests.helpers import on_ranks
from tests.packed.models import PACKED, WEIGHTS, adapted, base, blocks, policy, train
from tests.zoo import llama

pytestmark = pytest.mark.sweep


def outcomes(model, config=None, **overrides):
    """For each frozen weight, its format or why it has none."""
    settings = policy(**overrides)
    plan = make_plan(model, settings, config or pw.BackendConfig())
    choose_packed(plan, model, settings)
    return {starred(t.name): t.packed or t.not_packed or t.kept for t in plan.params if not t.trainable}


@pytest.mark.parametrize("case", ["lora", "dora", "conv1d", "experts"])
def test_the_matrices_of_the_blocks_are_packed_whatever_the_units_are(case):
    found = outcomes(adapted(case))
    expected = {starred(name) for name, _ in adapted(case).named_parameters() if PACKED.search(name)}
    assert {name for name, outcome in found.items() if outcome == "nf4"} == expected
    assert outcomes(adapted(case), pw.BackendConfig(units=["*.mlp"], unused_params=True)) == found


def test_the_rest_stays_as_it_is_for_a_reason():
    model = peft.get_peft_model(llama(intermediate_size=33, attention_bias=True), peft.LoraConfig(r=4))
    model.add_adapter("reference", peft.LoraConfig(r=4, inference_mode=True))
    found = outcomes(model, keep_fp32={"names": ["*.o_proj"]}, may_train=["*.k_proj"])
    found = {re.sub(r".*(model|self_attn|mlp)\.", "", name): outcome for name, outcome in found.items()}
    assert found.items() >= {
        ("embed_tokens.weight", "embedding"),
        ("lm_head.weight", "head"),
        ("q_proj.base_layer.weight", "nf4"),
        ("q_proj.base_layer.bias", "not a layer's matrix"),
        ("q_proj.lora_A.reference.weight", "adapter"),
        ("o_proj.weight", "keep_fp32.names: *.o_proj"),
        ("up_proj.weight", "not a multiple of 64 elements"),
        ("norm.weight", "norm layer"),
    }
    assert "k_proj.weight" not in found


@pytest.mark.parametrize(
    ("architecture", "left"),
    [
        ("qwen2_moe", {"mlp.gate.weight": "router", "shared_expert_gate.weight": "not a layer's matrix"}),
        ("gpt_oss", {"router.weight": "router", "gate_up_proj_bias": "not a layer's matrix"}),
        ("mamba", {"A_log": "not a layer's matrix", "conv1d.weight": "not a layer's matrix"}),
    ],
)
def test_routers_and_tables_are_told_from_matrices(architecture, left):
    found = outcomes(tiny_causal_lm(architecture).requires_grad_(False))
    for ending, reason in left.items():
        assert {outcome for name, outcome in found.items() if name.endswith(ending)} == {reason}
    assert {found[name] for name in found if re.search(r"(up_proj|in_proj)(\.weight)?$", name)} == {"nf4"}


def test_a_model_of_ones_own_has_routers_and_heads_too():
    class Block(nn.Sequential):
        def __init__(self, **layers):
            super().__init__()
            for name, layer in layers.items():
                self.add_module(name, layer)

    def linear(size=8):
        return nn.Linear(size, size, bias=False).requires_grad_(False)

    layers = [Block(gate=linear(), up=linear()), Block(gate=linear(), experts=Block(gate=linear()))]
    model = nn.ModuleDict({"stem": linear(), "layers": nn.ModuleList(layers)})
    plan = make_plan(model, policy(), pw.BackendConfig())
    choose_packed(plan, model, policy())
    assert [t.not_packed for t in plan.params] == ["outside the blocks", None, None, "router", None]

    plan = make_plan(stack := nn.Sequential(linear(512), linear(512)), policy(), pw.BackendConfig())
    choose_packed(plan, stack, policy())
    assert [t.not_packed for t in plan.params] == [None, "head"]


def quantised():
    import bitsandbytes

    model = adapted()
    blocks(model)[0].mlp.up_proj = bitsandbytes.nn.Linear4bit(32, 48, bias=False).to("cpu")
    return model


@pytest.mark.parametrize(
    ("build", "overrides", "message"),
    [
        (base, {}, "nothing to pack.*every weight of this one trains"),
        (adapted, {"may_train": ["*.layers"]}, r"nothing to pack.*embed_tokens.weight \(embedding\)"),
        (quantised, {}, r"quantised already, in .*mlp.up_proj.weight"),
        (adapted, {"float8": {"emulate": True}}, "frozen_dtype and float8 would both quantise .*q_proj"),
    ],
    ids=["all trains", "all may train", "quantised", "float8"],
)
def test_what_cannot_be_packed_is_refused_with_the_model_untouched(build, overrides, message):
    model = build()
    before = dict(model.named_parameters())
    for call in (pw.wrap_model, lambda *args: preview(*args, "fsdp2", 2)):
        with pytest.raises(pw.PolicyError, match=message):
            call(model, policy(**overrides))
    assert all(before[name] is param for name, param in model.named_parameters())


def test_float8_may_take_the_layers_that_train():
    model = base()
    model.model.layers[:2].requires_grad_(False)
    with pytest.raises(pw.PolicyError, match="would both quantise"):
        pw.wrap_model(model, policy(float8={"emulate": True}))

    model = base("experts")
    for block in model.model.layers:
        block.mlp.experts.requires_grad_(False)
    model = pw.wrap_model(model, policy(float8={"emulate": True}))
    assert "runs 8 of 9 linear layers" in pw.describe(model) and " nf4 " in pw.describe(model)
    assert train(model, 1)["loss 0"].isfinite()


@on_ranks("fsdp2", "ddp")
def test_describe_lists_both_kinds_and_agrees_with_a_preview(backend):
    expected = preview(adapted("experts"), policy(), backend, 2).splitlines()
    text = pw.describe(pw.wrap_model(adapted("experts"), policy(), backend))
    assert re.search(r"frozen +12 +43,008 +nf4 +bfloat16 +packed", text)
    assert re.findall(r"not packed: (.*)", text) == ["embedding", "router", "head"]
    assert text.splitlines()[-4:] == expected[-4:]


def test_a_preview_counts_llama_70b_on_two_cards():
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
    with init_empty_weights():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=128256, num_hidden_layers=80, **sizes))
    text = preview(model.bfloat16().requires_grad_(False), policy(), "fsdp2", 2)
    assert (
        "a packed weight takes 0.53 bytes; on each rank: packed weights 16.9 GiB, other weights 2.0 GiB"
        in text
    )
    assert "widened at once: up to 2.0 GiB more" in text


def test_auto_counts_the_packed_bytes():
    plain, packed = (auto._state_bytes(pw.BackendConfig(), adapted(), policy(form=f)) for f in (None, "nf4"))
    assert plain - packed == WEIGHTS * (2 - 34 / 64)
