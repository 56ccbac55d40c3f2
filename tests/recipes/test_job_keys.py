"""The keys that a team's job uses: the best model, a profile, TensorBoard, and a model's revision and own code."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import precisionwrap as pw
from recipes.data.tokens import Tokens
from recipes.training.flops import FlopCounter
from tests.architectures import tiny_config
from tests.recipes.conftest import save_model, write_pairs
from tests.recipes.reference import HELD_OUT, mean_loss
from tests.recipes.runs import assert_same_weights, run, run_all
from tests.recipes.test_loss import build

LORA = "lora_finetune"


@pytest.fixture(scope="module")
def quick(base):
    return f"{base} policy=fp32 schedule=constant warmup=0 sample_tokens=0"


def best_weights(done):
    return load_file(done.folder / "best" / "model.safetensors")


def test_the_best_step_is_kept_across_a_resume(tmp_path, quick):
    arguments = f"{quick} keep_best=true eval_every=1 resume=true"
    first = run(tmp_path, f"{arguments} max_steps=2").weights
    ruined = run(tmp_path, f"{arguments} max_steps=4 optimizer.lr=3")
    losses = ruined.column("held_out_loss")
    assert min(losses) == losses[1] == ruined.summary["best_held_out_loss"]
    assert ruined.summary["best_step"] == 2
    torch.testing.assert_close(best_weights(ruined), first, rtol=0, atol=0)
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "best") for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert mean_loss(model, tokenizer, HELD_OUT).item() == pytest.approx(losses[1], abs=1e-5)


def test_losses_on_other_held_out_examples_are_not_compared(tmp_path, quick):
    arguments = f"{quick} keep_best=true eval_every=1 resume=true dataset.held_out_path=held.jsonl"
    write_pairs(tmp_path / "held.jsonl", HELD_OUT)
    easy = run(tmp_path / "out", f"{arguments} max_steps=3").summary
    write_pairs(tmp_path / "held.jsonl", [("?", "xyzzy")])
    hard = run(tmp_path / "out", f"{arguments} max_steps=4").summary
    assert hard["best_step"] == 4 and hard["best_held_out_loss"] > easy["best_held_out_loss"]


def test_no_best_model_is_overwritten_by_another_run(tmp_path, quick):
    arguments = f"{quick} keep_best=true eval_every=1 max_steps=1"
    assert run(tmp_path / "killed", arguments).error is None
    shutil.rmtree(tmp_path / "killed" / "model")
    assert "earlier run's best model" in run(tmp_path / "killed", arguments).error
    (tmp_path / "mine" / "best").mkdir(parents=True)
    assert "best is not this run's" in run(tmp_path / "mine", arguments).error


def test_on_shards_the_best_model_and_a_profile_change_no_bit(ranks, tmp_path, quick):
    plain = f"{quick} policy=bf16_sr max_steps=3"
    jobs = {"plain": plain, "watched": f"{plain} keep_best=true eval_every=2 profile=2"}
    runs, _ = ranks(2)(run_all, tmp_path, jobs)
    done = runs["watched"]
    assert_same_weights(done, runs["plain"])
    assert done.summary["best_step"] == 3  # which only the evaluation after training sees
    torch.testing.assert_close(best_weights(done), done.weights, rtol=0, atol=0)

    (trace,) = done.folder.glob("profile*")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert trace.name == "profile-step-000002.json" and names.count("_CrossEntropyBackward") == 1


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path, quick):
    arguments = f"{quick} logger=tensorboard max_steps=4 save_every=2 eval_every=2 resume=true"
    assert run(tmp_path, arguments).error is None
    shutil.rmtree(tmp_path / "checkpoints" / "step-000004")
    done = run(tmp_path, f"{arguments} optimizer.lr=1e-2")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag in ("loss", "lr", "grad_norm", "tflops", "held_out_loss"):
        expected = [(step, value) for step, value in enumerate(done.column(tag), 1) if value is not None]
        np.testing.assert_allclose(
            [(event.step, event.value) for event in events.Scalars(tag)], expected, 1e-6
        )


@pytest.mark.parametrize(
    ("kind", "settings", "frozen"),
    [
        ("llama", {"tie_word_embeddings": True}, ()),
        ("llama", {}, ("mlp", "lm_head")),
        ("mixtral", {"num_local_experts": 4, "experts_implementation": "eager"}, ()),
    ],
)
def test_flops_are_what_torch_counts(kind, settings, frozen):
    model = build(kind, attn_implementation="eager", **settings)
    for name, param in model.named_parameters():
        param.requires_grad_(not any(part in name for part in frozen))
    ids = torch.randint(3, 1000, (2, 24))
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    rows = [[Tokens(row.numpy(), np.ones(24, bool))] for row in ids]
    assert FlopCounter(pw.wrap_model(model, "fp32"))(rows) == pytest.approx(
        counter.get_total_flops(), rel=1e-3
    )


def test_flops_are_counted_where_layers_differ_in_size():
    config = tiny_config(transformers.CONFIG_MAPPING["gemma4_text"])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ids = torch.randint(3, 100, (2, 24))
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    rows = [[Tokens(row.numpy(), np.ones(24, bool))] for row in ids]
    assert FlopCounter(pw.wrap_model(model, "fp32"))(rows) == pytest.approx(
        counter.get_total_flops(), rel=1e-2
    )


def test_tflops_are_of_one_rank(ranks, tmp_path, quick):
    def flops_a_token(done):
        return done.column("tflops")[0] / done.column("tokens_per_second")[0]

    one = run(tmp_path / "one", f"{quick} max_steps=1 batch_size=4")
    two = ranks(2)(run_all, tmp_path, {"two": f"{quick} max_steps=1 batch_size=2"})[0]["two"]
    assert flops_a_token(two) * 2e12 == pytest.approx(flops_a_token(one) * 1e12)
    assert 6 * 20_000 < flops_a_token(one) * 1e12 < 6 * 40_000  # The model has 29,000 weights.


def publish(cache, revision, commit, **changes):
    """A revision of team/model, as the hub's cache holds it."""
    repository = cache / "models--team--model"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit * 40)
    return save_model(repository / "snapshots" / (commit * 40), **changes)


@pytest.fixture
def cache(tmp_path, monkeypatch, offline):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def test_a_revision_is_trained_merged_and_recorded(tmp_path, quick, cache):
    shutil.rmtree(publish(cache, "main", "a"))  # so that any call which forgets the revision fails
    old = publish(cache, "v1", "b")
    arguments = f"{quick} max_steps=1 lora.merge=true"
    done = run(tmp_path / "hub-run", f"{arguments} model.name=team/model model.revision=v1", LORA)
    assert_same_weights(done, run(tmp_path / "folder-run", f"{arguments} model.name={old}", LORA))
    assert json.loads((done.folder / "model" / "adapter_config.json").read_text())["revision"] == "v1"
    assert "model.revision 'v2'" in run(None, f"{quick} model.name=team/model model.revision=v2").error


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted_and_is_exported(tmp_path, quick, cache, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = publish(cache, "v1", "c")
    (folder / "own.py").write_text(OWN_CODE)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))

    arguments = f"{quick} max_steps=1 model.name=team/model model.revision=v1"
    assert "set model.trust_remote_code=true" in run(tmp_path / "refused", arguments).error
    assert not list(tmp_path.glob("modules/**/own.py"))
    for name in ("first", "second"):  # The second finds the class registered, as a sweep's jobs do.
        done = run(tmp_path / name, f"{arguments} model.trust_remote_code=true")
        assert done.error is None and (done.folder / "model" / "own.py").read_text() == OWN_CODE
    model = AutoModelForCausalLM.from_pretrained(done.folder / "model", trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
