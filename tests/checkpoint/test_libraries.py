"""Exports against what transformers, peft and diffusers write and read. scripts/sweeps/exports.py runs them all."""

import copy
import importlib
import json
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import precisionwrap as pw
from precisionwrap.checkpoint.to_export import export_checkpoint
from precisionwrap.errors import CheckpointError
from precisionwrap.exporting import write
from tests import adapters
from tests.adapters import adapted, check_adapter_export
from tests.architectures import (
    image_batch,
    noise_batch,
    text_batch,
    tiny_causal_lm,
    tiny_dit,
    tiny_llava,
    tiny_unet,
)
from tests.exports import (
    assert_same_files,
    assert_same_tensors,
    check_checkpoint_agrees,
    check_export,
    make_distinct,
    on_rank_0,
)
from tests.helpers import on_ranks, rank


@pytest.mark.slow
@on_ranks(("fsdp1", 3), "fsdp2")
def test_experts_leave_and_enter_shards_in_small_pieces(backend, tmp_path):
    with mock.patch.object(write, "CHUNK", 512):  # Pieces then end inside rows, experts and shards.
        check_export(tiny_causal_lm("mixtral"), tmp_path, backend)


# Renamed towers; a router's bias that is built in fp32.
@on_ranks("single", model_type=["gemma3", "deepseek_v3"])
def test_what_transformers_converts(backend, model_type, tmp_path):
    check_export(tiny_causal_lm(model_type), tmp_path, backend)


@pytest.mark.slow
@pytest.mark.skipif(
    "inkling2_loop_text" not in transformers.CONFIG_MAPPING, reason="this transformers lacks the architecture"
)
@on_ranks("single")
def test_tensors_that_transformers_computes(backend, tmp_path):
    check_export(tiny_causal_lm("inkling2_loop_text"), tmp_path, backend)


OTHERS = {
    "llava": (tiny_llava, lambda model: model(**image_batch()).logits),
    "unet": (tiny_unet, lambda model: model(*noise_batch()).sample),
    "dit": (tiny_dit, lambda model: model(*noise_batch(), class_labels=torch.tensor([1, 2])).sample),
}


@pytest.mark.slow
@on_ranks("fsdp2", name=OTHERS)
def test_models_of_images(backend, name, tmp_path):
    build, outputs = OTHERS[name]
    check_export(build(), tmp_path, backend, outputs)


@pytest.mark.slow
def test_diffusers_keeps_what_a_model_protects(tmp_path, monkeypatch):
    model = tiny_unet()
    monkeypatch.setattr(type(model), "_keep_in_fp32_modules", ["time_embedding"])
    check_export(model, tmp_path, outputs=OTHERS["unet"][1])
    tensors = load_file(tmp_path / "ours-bf16" / "diffusion_pytorch_model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32, torch.bfloat16}


def test_older_diffusers_files_are_read(tmp_path):
    expected = tiny_unet().state_dict()
    old = {
        key.replace("to_q", "query").replace("to_out.0", "proj_attn"): value
        for key, value in expected.items()
    }
    assert old.keys() != expected.keys()
    save_file(old, tmp_path / "diffusion_pytorch_model.safetensors")
    assert_same_tensors(
        pw.full_state_dict(pw.wrap_model(tiny_unet(1), "fp32", weights=tmp_path)), expected, "read"
    )


# These methods have saving code of their own.
OWN_SAVING = [
    "ADALORA",
    "ADAPTION_PROMPT",
    "MULTITASK_PROMPT_TUNING",
    "PROMPT_TUNING",
    "SHIRA",
    "TINYLORA",
    "XLORA",
]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["LORA", *OWN_SAVING, *adapters.VARIANTS])
def test_peft_methods(tmp_path, case):
    check_adapter_export(case, tmp_path)


@on_ranks("fsdp1", "fsdp2", case=["VERA", "PREFIX_TUNING-projected"])
def test_sharded_adapters(backend, case, tmp_path):
    check_adapter_export(case, tmp_path, backend)


def test_each_adapter_goes_where_peft_puts_it(tmp_path):
    model = adapted("LORA")
    model.add_adapter("ref", peft.LoraConfig(r=2, target_modules=["k_proj"]))
    model.save_pretrained(tmp_path / "theirs")
    wrapped = pw.wrap_model(model, "fp32")
    pw.export(wrapped, tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")
    check_checkpoint_agrees(wrapped, tmp_path, trainable_only=True)


def test_a_lone_named_adapter_is_at_the_top_too(tmp_path):
    model = peft.get_peft_model(tiny_causal_lm("llama"), adapters.adapter_config("LORA"), adapter_name="mine")
    model.save_pretrained(tmp_path / "theirs")
    pw.export(pw.wrap_model(model, "fp32"), tmp_path / "ours")
    assert_same_files(tmp_path / "ours" / "mine", tmp_path / "theirs" / "mine")
    peft.PeftModel.from_pretrained(tiny_causal_lm("llama"), tmp_path / "ours")


def test_an_adapter_added_by_transformers(tmp_path):
    model = tiny_causal_lm("llama")
    model.add_adapter(adapters.adapter_config("LORA"))
    model.save_pretrained(tmp_path / "theirs")
    pw.export(pw.wrap_model(model, "fp32"), tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


LORA_FILE = "pytorch_lora_weights.safetensors"


def conditioned_unet():
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {
        "block_out_channels": [8],
        "norm_num_groups": 4,
        "cross_attention_dim": 8,
        "attention_head_dim": 2,
    }
    return UNet2DConditionModel(layers_per_block=1, **blocks, **sizes)


def denoised(model):
    noise = torch.randn(2, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    return model.eval()(noise, torch.tensor([3, 500]), noise.view(2, 8, 8)).sample


def unet_with_adapters(*names, **options):
    model = conditioned_unet()
    for alpha, name in enumerate(names, 8):
        config = peft.LoraConfig(
            r=2, lora_alpha=alpha, target_modules=["to_q", "to_v"], init_lora_weights=False, **options
        )
        model.add_adapter(config, name)
    return model


def assert_same_lora(ours, theirs):
    def header(folder):
        with safe_open(folder / LORA_FILE, "pt") as file:
            config = json.loads(file.metadata()["lora_adapter_metadata"])
            return file.metadata() | {
                "lora_adapter_metadata": config | {"target_modules": set(config["target_modules"])}
            }

    assert_same_tensors(load_file(ours / LORA_FILE), load_file(theirs / LORA_FILE), LORA_FILE)
    assert header(ours) == header(theirs)


def assert_loads_to_the_same_outputs(folder, expected):
    loaded = conditioned_unet()
    loaded.load_lora_adapter(folder, prefix=None, weight_name=LORA_FILE, local_files_only=True)
    assert torch.equal(denoised(loaded), expected)


@on_ranks("single", "fsdp2")
def test_an_adapter_added_by_diffusers(backend, tmp_path):
    """huggingface/diffusers#9998"""
    model = unet_with_adapters("default", use_dora=backend == "single")
    on_rank_0(model.save_lora_adapter, tmp_path / "theirs")
    expected = denoised(model)
    wrapped = pw.wrap_model(model, "fp32", backend)
    pw.export(wrapped, tmp_path / "ours")
    assert [file.name for file in (tmp_path / "ours").iterdir()] == [LORA_FILE]
    assert_same_lora(tmp_path / "ours", tmp_path / "theirs")
    assert_loads_to_the_same_outputs(tmp_path / "ours", expected)
    check_checkpoint_agrees(wrapped, tmp_path, trainable_only=True)


def test_each_of_diffusers_adapters_has_a_folder_and_the_active_one_is_at_the_top(tmp_path):
    model = unet_with_adapters("frozen", "active")
    for name in model.peft_config:
        model.save_lora_adapter(tmp_path / name, name)
    wrapped = pw.wrap_model(model, "fp32")
    pw.export(wrapped, tmp_path / "ours")
    for folder, name in (("", "active"), ("active", "active"), ("frozen", "frozen")):
        assert_same_lora(tmp_path / "ours" / folder, tmp_path / name)
    check_checkpoint_agrees(wrapped, tmp_path, trainable_only=True)


def test_a_weight_unfrozen_by_hand_stays_with_diffusers_adapter(tmp_path):
    model = unet_with_adapters("default")
    make_distinct(model.conv_in.requires_grad_())
    expected = denoised(model)
    pw.export(pw.wrap_model(model, "fp32"), tmp_path)
    assert_loads_to_the_same_outputs(tmp_path, expected)


def test_a_diffusers_model_whose_adapter_was_fused_and_unloaded_is_exported_whole(tmp_path):
    model = unet_with_adapters("default")
    model.fuse_lora()
    model.unload_lora()
    model.save_pretrained(tmp_path / "theirs")
    pw.export(pw.wrap_model(model.requires_grad_(), "fp32"), tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_a_pruned_adalora(tmp_path):
    def pruned():
        model = adapted("ADALORA")
        names = [name for name, _ in model.base_model.model.named_parameters() if "lora_E" in name]
        model.peft_config["default"].rank_pattern = {name: [True, False] * 6 for name in names}
        return model

    pruned().save_pretrained(tmp_path / "theirs")
    pw.export(pw.wrap_model(pruned(), "fp32"), tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_adapter_brings_embeddings_that_were_resized(tmp_path):
    tiny_causal_lm("llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(130, mean_resizing=False)
    model = peft.get_peft_model(base, adapters.adapter_config("LORA"))
    with pytest.warns(match="resized"):
        model.save_pretrained(tmp_path / "theirs")
    pw.export(pw.wrap_model(model, "fp32"), tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_a_weight_unfrozen_by_hand_stays_with_the_adapter(tmp_path):
    model = adapted("LORA")
    model.base_model.model.model.norm.weight.requires_grad_().data.fill_(2)
    expected = model(**text_batch()).logits
    pw.export(pw.wrap_model(model, "fp32"), tmp_path)
    reloaded = peft.PeftModel.from_pretrained(tiny_causal_lm("llama"), tmp_path, torch_device="cpu")
    assert torch.equal(reloaded(**text_batch()).logits, expected)


def test_an_adapters_files_are_read_back_or_refused(tmp_path):
    trained = adapted("LORA-dora")
    trained.save_pretrained(tmp_path / "dora")
    fresh = peft.get_peft_model(tiny_causal_lm("llama"), adapters.adapter_config("LORA-dora"))
    read = pw.wrap_model(fresh, "fp32", weights=tmp_path / "dora")
    assert_same_tensors(pw.full_state_dict(read), trained.state_dict(), "read")
    adapted("P_TUNING").save_pretrained(tmp_path / "prompt")
    for case, folder in (("LORA", "dora"), ("P_TUNING", "prompt")):
        with pytest.raises(pw.PolicyError, match="PeftModel.from_pretrained"):
            pw.wrap_model(adapted(case), "fp32", weights=tmp_path / folder)


@on_ranks("fsdp2")
def test_experts_are_read_under_adapters_and_heads(backend, tmp_path):
    plain = tiny_causal_lm("mixtral")
    on_rank_0(plain.save_pretrained, tmp_path)
    with init_empty_weights():
        base, headless = type(plain)(plain.config), transformers.AutoModel.from_config(plain.config)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    for name, module in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            module.to_empty(device="cpu")
    key = "layers.1.mlp.experts.gate_up_proj"
    for outer, prefix in ((model, "base_model.model.model."), (torch.nn.Sequential(headless), "0.")):
        state = pw.full_state_dict(pw.wrap_model(outer, "fp32", backend, weights=tmp_path))
        assert torch.equal(state[prefix + key], plain.state_dict()[f"model.{key}"])


def test_files_that_disagree_with_a_tie_are_refused(tmp_path):
    def tied():
        model = tiny_causal_lm("llama")
        model.lm_head.weight = model.model.embed_tokens.weight
        return model

    save_file(
        {key: value.clone() for key, value in tied().state_dict().items()}, tmp_path / "same.safetensors"
    )
    pw.wrap_model(tied(), "fp32", weights=tmp_path / "same.safetensors")
    save_file(tiny_causal_lm("llama").state_dict(), tmp_path / "untied.safetensors")
    with pytest.raises(pw.PolicyError, match="lm_head.weight are one tied tensor"):
        pw.wrap_model(tied(), "fp32", weights=tmp_path / "untied.safetensors")


def test_remote_code_goes_with_the_model(tmp_path, monkeypatch):
    (tmp_path / "modeling_mine.py").write_text(REMOTE_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    code = importlib.import_module("modeling_mine")
    code.MyConfig.register_for_auto_class()
    code.MyModel.register_for_auto_class("AutoModel")
    model = code.MyModel(code.MyConfig())
    pw.export(pw.wrap_model(copy.deepcopy(model), "fp32"), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for name in ("ours", "theirs"):
        assert (tmp_path / name / "modeling_mine.py").read_text() == REMOTE_CODE
        (tmp_path / name / "modeling_mine.py").unlink()
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


REMOTE_CODE = """
import torch
import transformers

class MyConfig(transformers.PreTrainedConfig):
    model_type = "mine"

class MyModel(transformers.PreTrainedModel):
    config_class = MyConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()
"""


def test_torchs_wrappers_leave_no_trace(tmp_path):
    model = tiny_causal_lm("mixtral")
    model.save_pretrained(tmp_path / "theirs")
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    pw.export(pw.wrap_model(torch.compile(model), "fp32"), tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_export_replaces_an_earlier_model_in_any_number_of_files(tmp_path):
    def assert_holds(expected):
        state = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
        assert_same_tensors(state, expected, "from_pretrained")
        read = pw.wrap_model(tiny_causal_lm("llama", 9), "fp32", weights=tmp_path)
        assert_same_tensors(pw.full_state_dict(read), expected, "weights=")

    others = [
        "README.md",
        "model.fp16.safetensors",
        "optimizer-00001-of-00002.safetensors",
        "training_args.bin",
    ]
    for name in others:
        (tmp_path / name).write_text("mine")
    tiny_causal_lm("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    for seed, limit, count in ((1, 10**9, 1), (2, 30_000, 5), (3, 70_000, 2), (4, 10**9, 1)):
        with mock.patch.dict(write.LARGEST_FILE, transformers=limit):
            pw.export(pw.wrap_model(tiny_causal_lm("llama", seed), "fp32"), tmp_path)
        assert_holds(tiny_causal_lm("llama", seed).state_dict())
        assert len(list(tmp_path.glob("model-*"))) == (count if count > 1 else 0)
    assert [(tmp_path / name).read_text() for name in others] == ["mine"] * 4

    # transformers itself leaves the index of the parts that it has deleted.
    tiny_causal_lm("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    tiny_causal_lm("llama", 5).save_pretrained(tmp_path)
    assert_holds(tiny_causal_lm("llama", 5).state_dict())


@on_ranks("ddp")
def test_a_model_is_not_exported_under_an_adapter(backend, tmp_path):
    on_rank_0(adapted("LORA").save_pretrained, tmp_path)
    with pytest.raises(CheckpointError, match="holds an adapter"):
        pw.export(pw.wrap_model(tiny_causal_lm("llama"), "fp32", backend), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


@on_ranks("fsdp2")
def test_a_config_that_cannot_be_saved_costs_no_checkpoint(backend, tmp_path):
    model = pw.wrap_model(tiny_causal_lm("llama"), "fp32", backend)
    model.generation_config.temperature = 0.5  # save_pretrained refuses it without sampling
    pw.export(model, tmp_path / "model")
    assert json.loads((tmp_path / "model" / "generation_config.json").read_text())["temperature"] == 0.5

    model.config.unwritable = object()
    pw.save_checkpoint(tmp_path / "saved", model, extra="whole")
    assert pw.load_checkpoint(tmp_path / "saved", model) == "whole"
    with pytest.raises(CheckpointError, match="cannot be exported.*JSON"):
        export_checkpoint(tmp_path / "saved", tmp_path / str(rank()))
