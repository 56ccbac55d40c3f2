"""What a finished run leaves, and what it leaves alone."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.inkling import modeling_inkling

from recipes.model.tokenizer import byte_tokenizer
from tests.architectures import tiny_config
from tests.exports import contents
from tests.recipes.conftest import save_model, write_pairs
from tests.recipes.reference import HELD_OUT, mean_loss
from tests.recipes.runs import run

LORA = "lora_finetune"


def save_architecture(folder, model_type):
    config = tiny_config(transformers.CONFIG_MAPPING[model_type])
    text = config.get_text_config()
    text.vocab_size = 272
    if hasattr(text, "unpadded_vocab_size"):
        text.unpadded_vocab_size = 272
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("recipe", "result"), [("full_finetune", "model"), (LORA, "merged")])
def test_a_base_model_stops_on_the_token_that_it_learnt(tmp_path, recipe, result):
    """hiyouga/LlamaFactory#7454"""
    folder, tokenizer = save_model(tmp_path / "base", initializer_range=0.3), byte_tokenizer()
    tokenizer.add_tokens(["<user>", "<assistant>", "<done>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<done>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(folder)
    # A setting that transformers refuses to save, once anything else has changed.
    (folder / "generation_config.json").write_text('{"eos_token_id": 1, "temperature": 0.6}')
    data = write_pairs(tmp_path / "one.jsonl", [("Up?", "Down.")])
    arguments = (
        f"model.name={folder} dataset.path={data} policy=fp32 batch_size=1 max_steps=40 optimizer.lr=2e-2"
    )
    done = run(tmp_path / "out", arguments + (" lora.merge=true" if recipe == LORA else ""), recipe)
    assert "Sample: 'Down.'" in done.output

    prompt = tokenizer("<user>Up?<done><assistant>", return_tensors="pt", add_special_tokens=False).input_ids
    written = AutoModelForCausalLM.from_pretrained(done.folder / result).generate(prompt, max_new_tokens=20)
    assert tokenizer.decode(written[0, prompt.shape[1] :]) in ("Down.<done>", "Down.<done><|end|>")
    assert written[0, -1] in transformers.GenerationConfig.from_pretrained(done.folder / "model").eos_token_id


def test_a_multimodal_model_keeps_its_published_names_and_its_processor(tmp_path, base):
    folder = save_architecture(tmp_path / "gemma", "gemma3")
    transformers.SiglipImageProcessorPil(size={"height": 24, "width": 24}).save_pretrained(folder)
    done = run(tmp_path / "out", f"{base} model.name={folder} max_steps=1 policy=fp32")
    assert done.weights.keys() == load_file(folder / "model.safetensors").keys()
    assert contents(done.folder / "model").keys() - {"chat_template.jinja"} == contents(folder).keys()
    assert transformers.SiglipImageProcessorPil.from_pretrained(done.folder / "model").size.height == 24


def test_adapters_on_a_mixture_of_experts_that_is_read_empty(tmp_path, base):
    experts = save_model(tmp_path / "mixtral", "mixtral", num_local_experts=2)
    done = run(tmp_path / "out", f"{base} model.name={experts} policy=fp32 max_steps=3 lora.merge=true", LORA)
    merged = AutoModelForCausalLM.from_pretrained(done.folder / "merged")
    loss = mean_loss(merged, AutoTokenizer.from_pretrained(done.folder / "merged"), HELD_OUT).item()
    assert loss == pytest.approx(done.summary["held_out_loss_after"], abs=1e-5)
    assert loss < done.summary["held_out_loss_before"] - 0.01


@pytest.mark.parametrize("targets", ["[lm_head]", "[embed_tokens,q_proj]"])
def test_a_merge_into_tied_embeddings_equals_the_adapters(tmp_path, base, targets):
    done = run(tmp_path, f"{base} max_steps=4 optimizer.lr=3e-2 lora.merge=true lora.targets={targets}", LORA)
    assert done.error is None
    ids = AutoTokenizer.from_pretrained(tmp_path / "merged")("Count to 3", return_tensors="pt").input_ids
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)
    assert not merged.config.tie_word_embeddings


@pytest.mark.skipif(
    not hasattr(modeling_inkling, "InklingNormedEmbedding"),
    reason="this transformers normalises after the layer",
)
def test_a_merge_that_would_differ_is_refused_before_training(tmp_path, base):
    """Inkling's embedding layer normalises what it looks up. Gemma's only scales it, which peft allows for."""
    arguments = f"{base} max_steps=1 sample_tokens=0 policy=fp32 lora.merge=true lora.targets=[embed_tokens]"
    inkling, gemma = (
        run(
            tmp_path / f"out-{kind}",
            f"{arguments} model.name={save_architecture(tmp_path / kind, kind)}",
            LORA,
        )
        for kind in ("inkling_text", "gemma3_text")
    )
    assert (
        "does more than apply its weight" in inkling.error and not (inkling.folder / "metrics.jsonl").exists()
    )
    assert gemma.error is None


@pytest.mark.parametrize(
    "name",
    [
        "merged/config.json",
        "base/config.json",
        "model/README.md",
        "config.yaml",
        "metrics.jsonl",
        "summary.json",
    ],
)
def test_a_run_refuses_to_overwrite_what_no_run_wrote(tmp_path, data, name):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text("policy: mine")
    error = run(tmp_path / "out", f"model=tiny dataset.path={data} max_steps=1 lora.merge=true", LORA).error
    assert "give another output_dir" in error
    assert contents(tmp_path / "out") == {name: b"policy: mine"}


def test_what_a_user_adds_to_a_run_stays_when_it_goes_on(tmp_path, data):
    arguments = (
        f"model=tiny dataset.path={data} sample_tokens=0 lora.merge=true save_every=1 keep_checkpoints=1"
    )
    assert run(tmp_path, f"{arguments} max_steps=1", LORA).error is None
    added = ["model/README.md", "merged/README.md", "base/README.md"]
    added += ["checkpoints/step-000001/notes.txt", "checkpoints/.best-step-1/notes.txt"]
    for name in added:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)

    assert "changed" in run(tmp_path, f"{arguments} max_steps=3 resume=true seed=1", LORA).error
    assert contents(tmp_path / "base") == {k[5:]: v for k, v in before.items() if k.startswith("base/")}
    assert run(tmp_path, f"{arguments} max_steps=3 resume=true", LORA).error is None
    after = contents(tmp_path)
    assert [after[name] for name in added] == [b"mine"] * len(added)
    assert all(
        after[name] != before[name]
        for name in ("model/adapter_model.safetensors", "merged/model.safetensors")
    )
    assert [name for name in after if name.endswith("manifest.json")] == [
        "checkpoints/step-000003/manifest.json"
    ]


def test_adapters_do_not_resume_on_a_changed_base(tmp_path, base, pretrained):
    folder = shutil.copytree(pretrained, tmp_path / "model")
    arguments = f"{base} model.name={folder} save_every=1 sample_tokens=0 resume=true"
    assert run(tmp_path / "out", f"{arguments} max_steps=1", LORA).error is None
    config = json.loads((folder / "config.json").read_text())
    save_model(folder, tie_word_embeddings=True, initializer_range=2 * config["initializer_range"])
    assert "other frozen weights" in run(tmp_path / "out", f"{arguments} max_steps=2", LORA).error
