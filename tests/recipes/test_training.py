"""Both recipes in one process, through their command line."""

import math

import peft
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaModel

from recipes.config import parse
from tests.recipes import reference
from tests.recipes.conftest import save_model, write_pairs
from tests.recipes.reference import HELD_OUT, PLAIN, STEPS, assert_follows, mean_loss
from tests.recipes.runs import assert_same_weights, run


@pytest.fixture(scope="module")
def expected(pretrained):
    return reference.train(pretrained, STEPS)


@pytest.mark.parametrize(
    "layout", ["batch_size=4", "batch_size=1 grad_accum=4", "activations=recompute", "model.attention=eager"]
)
def test_training_follows_plain_torch(tmp_path, base, expected, layout):
    assert_follows(run(tmp_path, f"{base} {PLAIN} {layout}"), expected)


def test_a_run_leaves_its_config_metrics_and_a_model(tmp_path, data):
    done = run(tmp_path, f"model=tiny dataset.path={data} optimizer.lr=3e-3 max_steps=6 eval_every=3")
    assert done.summary["held_out_loss_after"] < done.summary["held_out_loss_before"] - 0.5
    assert done.column("step") == [1, 2, 3, 4, 5, 6]
    assert [loss is not None for loss in done.column("held_out_loss")] == [False, False, True] * 2
    assert min(done.column("tokens_per_second") + done.column("peak_memory_gib")) > 0
    assert "bytes per parameter" in done.output and "Sample: " in done.output
    config = parse(yaml.safe_load((tmp_path / "config.yaml").read_text()))
    assert (config.max_steps, config.optimizer.lr, config.output_dir) == (6, 3e-3, tmp_path)

    model, tokenizer = (
        auto.from_pretrained(tmp_path / "model") for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert mean_loss(model, tokenizer, HELD_OUT).item() == pytest.approx(
        done.summary["held_out_loss_after"], abs=5e-3
    )
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert prompt == "<|start|>Hi\n"


def test_a_row_with_no_target_leaves_the_loss_to_the_others(tmp_path, base, pretrained):
    """huggingface/trl#6668"""
    file = write_pairs(tmp_path / "cut.jsonl", [("p" * 32, "never seen"), ("p", "r")])
    done = run(tmp_path / "out", f"{base} {PLAIN} dataset.path={file} max_seq_len=16")
    model = AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    alone = mean_loss(model, AutoTokenizer.from_pretrained(pretrained), [("p", "r")]).item()
    assert done.column("loss")[0] == pytest.approx(alone, abs=1e-5)
    assert "1 dropped with no target left" in done.output


def test_packing_trains_on_the_same_tokens(tmp_path, base):
    whole_epoch = f"{base} policy=fp32 batch_size=45 max_seq_len=100"
    packed, plain = (run(tmp_path / pack, f"{whole_epoch} pack={pack}") for pack in ("true", "false"))
    assert "(45 sequences, packed 9" in packed.output
    for key in ("loss", "grad_norm"):
        assert packed.column(key) == pytest.approx(plain.column(key), abs=1e-5)


def test_float8_packs_and_needs_no_mask_for_padding(tmp_path, base, monkeypatch):
    own, seen = LlamaModel.forward, set()

    def forward(self, *args, attention_mask=None, **kwargs):
        if torch.is_grad_enabled():
            layer = self.layers[0].mlp.up_proj
            seen.add((attention_mask, layer.forward.__qualname__))
        return own(self, *args, attention_mask=attention_mask, **kwargs)

    monkeypatch.setattr(LlamaModel, "forward", forward)
    float8 = f"{base} policy=fp8 policy.float8.emulate=true compile=false batch_size=45 max_seq_len=100"
    packed, padded = (
        run(tmp_path / pack, f"{float8} sample_tokens=0 pack={pack}") for pack in ("true", "false")
    )
    assert packed.error is None and packed.column("loss") == pytest.approx(padded.column("loss"), abs=0.01)
    assert seen == {(None, "Float8Linear.forward")}


def test_epochs_end_with_a_short_step_and_own_held_out_file(tmp_path, base, data):
    done = run(tmp_path, f"{base} epochs=2 batch_size=40 dataset.held_out_path={data}")
    assert done.column("epoch") == [0.8, 1.6, 2.0]
    assert "Training on 50 rows, with 50 held out" in done.output


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ("schedule=linear warmup=2", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("schedule=cosine warmup=0.4", [0.5, 1, 1, 0.75, 0.25]),
        ("schedule=linear warmup=2 min_lr=4e-4", [0.5, 1, 1, 0.8, 0.6]),
    ],
)
def test_schedules(tmp_path, base, settings, rates):
    done = run(tmp_path, f"{base} max_steps=5 optimizer.lr=1e-3 {settings}")
    assert done.column("lr") == pytest.approx([1e-3 * rate for rate in rates])


def test_lost_updates_are_logged_and_the_cure_is_named(tmp_path, base):
    pure, master = (
        run(tmp_path / p, f"{base} max_steps=1 optimizer.lr=6e-7 policy={p}")
        for p in ("bf16_pure", "fp32_master")
    )
    assert pure.column("lost_updates")[0] > 0.9 and "little is learnt. Use policy=bf16_sr" in pure.output
    assert master.column("lost_updates")[0] < 0.1 and "little is learnt" not in master.output


def test_updating_in_backward_changes_no_bit_and_no_metric(tmp_path, base):
    lean = f"{base} policy=bf16_lean max_steps=3 warmup=2 batch_size=2 grad_accum=2 activations=recompute"
    early, late = (run(tmp_path / on, f"{lean} policy.update_in_backward={on}") for on in ("true", "false"))
    assert_same_weights(early, late)
    assert early.column("grad_norm") == pytest.approx(late.column("grad_norm"), rel=1e-6)


def test_lost_updates_are_seen_in_backward_too(tmp_path, base):
    early = "policy=bf16_pure policy.update_in_backward=true policy.clip.max_norm=null"
    assert run(tmp_path, f"{base} max_steps=1 optimizer.lr=6e-7 {early}").column("lost_updates")[0] > 0.9


def test_weights_arrive_in_the_files_dtype_whatever_the_config_says(tmp_path, base):
    config = save_model(tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace("bfloat16", "float32"))
    assert "dithered" in run(tmp_path / "out", f"{base} max_steps=1 model.name={config.parent}").output


def test_a_skipped_step_is_valid_json(tmp_path, base):
    done = run(tmp_path, f"{base} max_steps=2 policy=fp16_master policy.loss_scale.init=1e12")
    assert done.column("skipped") == [True, True] and done.column("grad_norm") == [None, None]
    assert all(map(math.isfinite, done.column("loss")))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "policy",
    [
        "fp32",
        "bf16_autocast",
        "fp16_master",
        "bf16_pure",
        "bf16_sr",
        "bf16_master24",
        "bf16_8bit",
        "bf16_lean",
        "fp8 policy.float8.emulate=true",
    ],
)
@pytest.mark.parametrize("recipe", ["full_finetune", "lora_finetune"])
def test_every_policy_learns(tmp_path, base, recipe, policy):
    with torch.compiler.set_stance("force_eager"):
        summary = run(
            tmp_path, f"{base} max_steps=5 batch_size=2 optimizer.lr=1e-2 policy={policy}", recipe
        ).summary
    assert summary["held_out_loss_after"] < summary["held_out_loss_before"] - 0.05


@pytest.mark.parametrize("model", ["", "model=tiny model.name=null"])
def test_adapters_load_with_peft_and_merge_in_fp32(tmp_path, base, model):
    done = run(tmp_path, f"{base} {PLAIN} lora.merge=true save_every=9 {model}", "lora_finetune")
    assert all("lora_" in name for name in done.weights)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for loaded in (adapted, merged):
        loss = mean_loss(loaded, tokenizer, HELD_OUT).item()
        assert loss == pytest.approx(done.summary["held_out_loss_after"], abs=1e-5)
    saved = b"".join(file.read_bytes() for file in (tmp_path / "checkpoints").glob("*/*/.metadata"))
    assert b"lora_A" in saved and b"embed_tokens" not in saved


def test_adapters_on_the_head_and_embedding_of_another_architecture(tmp_path, base):
    gpt2 = save_model(tmp_path / "gpt2", "gpt2", tie_word_embeddings=False)
    done = run(
        tmp_path / "out",
        f"{base} max_steps=4 model.name={gpt2} lora.targets=[c_attn,wte,lm_head]",
        "lora_finetune",
    )
    assert "logits are held whole" in done.output
    assert done.summary["held_out_loss_after"] < done.summary["held_out_loss_before"]


def test_fp32_outputs_with_adapters(tmp_path, base):
    arguments = f"{base} max_steps=2 sample_tokens=0 model.name={save_model(tmp_path / 'untied')}"
    on_head = f"{arguments} lora.targets=[q_proj,lm_head] policy.keep_fp32.outputs"
    refused = run(tmp_path / "refused", f"{on_head}=[lm_head]", "lora_finetune")
    assert "lm_head.base_layer" in refused.error and "keep_fp32.names" in refused.error
    beside, on = (
        run(tmp_path / name, each, "lora_finetune")
        for name, each in (
            ("beside", f"{arguments} policy.keep_fp32.outputs=[lm_head]"),
            ("on", f"{on_head}=[lm_head.base_layer,lm_head.lora_B.default]"),
        )
    )
    # New adapters add nothing, so the chunked loss and the whole logits must agree.
    assert "held whole" in on.output and "held whole" not in beside.output
    assert on.column("loss")[0] == pytest.approx(beside.column("loss")[0], abs=2e-6)
    assert on.summary["held_out_loss_after"] < on.summary["held_out_loss_before"]


def test_the_seed_decides_the_run(tmp_path, data):
    one, again, other = (
        run(tmp_path / name, f"model=tiny dataset.path={data} max_steps=2 sample_tokens=0 seed={seed}")
        for name, seed in (("one", 1), ("again", 1), ("other", 2))
    )
    assert_same_weights(one, again)
    assert one.column("loss") != other.column("loss")
