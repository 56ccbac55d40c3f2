"""Spellings, sweeps, the dry run, wandb, and what a mistake ends with."""

import json
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import wandb
import yaml
from transformers import AutoTokenizer

from recipes.model.tokenizer import byte_tokenizer
from tests.recipes.conftest import save_model
from tests.recipes.runs import ROOT, run


@pytest.mark.parametrize(
    ("arguments", "param_dtype", "max_norm"),
    [
        ("", "float32", "auto"),
        ("+policy=bf16_pure", "bfloat16", "auto"),
        ("policy=bf16_pure policy.clip.max_norm=0.5", "bfloat16", 0.5),
    ],
)
def test_ways_to_choose_a_policy(tmp_path, base, arguments, param_dtype, max_norm):
    assert run(tmp_path, f"{base} max_steps=1 {arguments}").error is None
    policy = yaml.safe_load((tmp_path / "config.yaml").read_text())["policy"]
    assert (policy["param_dtype"], policy["clip"]["max_norm"]) == (param_dtype, max_norm)


def test_a_sweep_gives_each_job_a_folder(tmp_path, base):
    assert run(None, f"--multirun {base} max_steps=1 +policy=fp32,bf16_pure").error is None
    (sweep,) = (tmp_path / "outputs").iterdir()
    configs = [yaml.safe_load((sweep / job / "config.yaml").read_text()) for job in "01"]
    assert [config["policy"]["compute_dtype"] for config in configs] == ["float32", "bfloat16"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "state"),
    [
        ("nproc=8 policy=bf16_sr", "8.0 bytes per parameter, 7.5 GiB per rank"),  # of 8.03 billion
        ("nproc=8", "16.0 bytes per parameter, 15.0 GiB per rank"),
        ("nproc=8 replicas=2", "29.9 GiB per rank"),
        ("nproc=8 backend=ddp", "119.7 GiB per rank"),
        ("policy=bf16_lean grad_accum=1", "4.0 bytes per parameter, 29.9 GiB per rank"),
        ("policy=bf16_lean grad_accum=8", "6.0 bytes per parameter, 44.9 GiB per rank"),
        ("nproc=8 policy=bf16_master24", "13.0 bytes per parameter, 12.2 GiB per rank"),  # with its fp32 sum
        ("nproc=8 optimizer=adamw_8bit", "AdamW8bit state (2.0): 10.0 bytes"),
        (
            "nproc=8 optimizer=muon",
            "Muon/AdamW state (4.5): 12.5 bytes",
        ),  # 13% of it is not in hidden matrices
    ],
)
@pytest.mark.usefixtures("offline")
def test_a_dry_run_needs_no_weights(tmp_path, arguments, state):
    assert state in run(None, f"--config-name llama3_1_8b dry_run=true {arguments}").output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", ["max_steps=1", "dry_run=true"])
def test_one_example_is_shown_with_its_targets(base, arguments):
    shown = "count.jsonl:1, with its targets between « and »:\n  <|start|>Count to 1\n  «1<|end|>»"
    assert shown in run(None, f"{base} {arguments}").output


def test_a_dry_run_refuses_bad_data_and_goes_on_without_any(tmp_path, base):
    arguments = f"{base} dry_run=true dataset.path=a.jsonl"
    done = run(None, arguments)
    assert "bytes per parameter" in done.output and "a.jsonl: there is no such file" in done.output
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"question": "b"}')
    assert run(None, arguments).error.startswith("a.jsonl:2: ")


@pytest.mark.parametrize("source", ["chat.jinja", "chat.json", "other"])
def test_a_chat_template_is_trained_with_and_exported(tmp_path, base, source):
    template = (
        "{% for m in messages %}{{ m.content }}\n{{ 'A:' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    (tmp_path / "chat.jinja").write_text(template, "utf-16", newline="\r\n")
    (tmp_path / "chat.json").write_text(json.dumps({"chat_template": template}))
    other = byte_tokenizer()
    other.chat_template = template
    other.save_pretrained(tmp_path / "other")
    done = run(tmp_path / "out", f"{base} max_steps=1 dataset.chat_template={source}")
    assert "Count to 1\n  A:«1\n  <|end|>»" in done.output
    assert AutoTokenizer.from_pretrained(tmp_path / "out" / "model").chat_template == template


MISTAKES = {
    "+policy=fp32_mastr": 'Closest: "fp32_master"',
    "policy.clip.maxnorm=1": 'Closest: "max_norm"',
    "+policy.computetype=bf16": 'Closest: "compute_dtype"',
    "policy.compute_dtype=bfloat61": 'Closest: "bfloat16"',
    "backend=fsdp": "Use one of auto, ddp, fsdp1, fsdp2, single",
    "max_step=3": 'Closest: "max_steps"',
    "batch_size=0": "batch_size is 0",
    "optimizer.lr=fast": "optimizer.lr is 'fast'",
    "+optimizer.beta=1": "unexpected keyword argument 'beta'",
    "max_steps=1 epochs=1": "both set",
    "seed=${nothing}": "nothing",
    "seed==": "Write key=value",
    "replicas=2": "shards nothing",
    "compile=sometimes": "Use true, false or auto",
    "compile=true policy.reproducible=true": "Use compile=false",
    "save_minutes=0": "save_minutes is 0. Use a number above zero, or null",
    "save_minutes=30m": "save_minutes is '30m'",
    "timeout_minutes=0": "timeout_minutes is 0",
    "timeout_minutes=1e30": "which is a week",
    "dataset.path=absent.jsonl": "absent.jsonl: there is no such file",
    "dataset.columns.prompt=q": "count.jsonl:1: dataset.columns.prompt is 'q'",
    "dataset.encoding=polish": "dataset.encoding is 'polish'",
    "dataset.chat_template=absent.jinja": "no such file",
    "dataset.chat_template=.": "nor a model that loads",
    "max_seq_len=4": "count.jsonl:1: no example has a target",
    "model.name=./absent": "no such folder",
    "model.name=.": "no config.json",
    "model.attention=quick": "model.attention",
    "+model.config.dropuot=0.1": "model.config has dropuot",
    "+model.config.hidden_size=64": "no weights that fit",
    "+model.config.max_position_embeddings=16": "Set max_seq_len=16",
    "model=tiny model.name=null model.config.vocab_size=16": "the model has 16 embeddings",
    "min_lr=-1": "min_lr is -1. Use a number, 0 or more",
    "min_lr=1": "above optimizer.lr",
    "min_lr=1e-6 schedule=constant": "never falls",
    "keep_best=yes": "keep_best is 'yes'. Use true or false",
    "keep_best=true": "Set eval_every",
    "keep_best=true eval_every=1 dataset.held_out=0": "no example is held out",
    "profile=true": "profile is True. Use a whole number",
    "profile=3 max_steps=2": "the run has 2 steps",
    "logger=tensorboard +logger.project=a": "no option project",
    "model.revision=v1": "only a model on the hub",
    "model.revision=1.10": "in quotes",
    "model.trust_remote_code=yes": "Use true or false",
    "lora.use_dora=true": "write +lora.use_dora=VALUE",
    "+lora.usedora=true": 'Closest: "use_dora"',
    "+lora.bias=some": "lora.bias is 'some'",
    "+lora.modules_to_save=[lmhead]": 'Closest: "lm_head"',
    "+lora.init_lora_weights=eva": "name it in lora.adapter",
    "+lora.task_type=SEQ_CLS": "set by the recipe",
    "+lora.use_dora=true +lora.lora_bias=true": "peft refuses",
    "+lora.lora_bias=true lora.merge=true": "lora.merge=false",
    "lora.rank=4 +lora.r=8": "one setting",
    "lora.adapter=absent": "no folder with an adapter_config.json",
    "lora.adapter=absent lora.rank=4": "brings its own settings",
    "resume=true": "Give output_dir",
    "resume=absent": "neither a checkpoint",
    "output_dir=/dev/null/out": "cannot be written",
    "--config-name lora_finetune": "recipes.lora_finetune",
    "lora.targets=[q_proj,vproj]": 'Closest: "v_proj"',
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_ends_with_one_short_line(base, mistake):
    recipe = "lora_finetune" if "lora." in mistake else "full_finetune"
    error = run(None, f"{base} {mistake}", recipe).error
    assert MISTAKES[mistake] in error
    assert "\n" not in error and len(error) < 600


@pytest.mark.parametrize(("arguments", "seconds"), [("", 3 * 3600), ("timeout_minutes=0.5", 30)])
def test_the_group_gets_the_timeout(base, arguments, seconds):
    with mock.patch("recipes.launch.start.connect", side_effect=KeyboardInterrupt) as connect:
        run(None, f"{base} {arguments}")
    assert connect.call_args.kwargs["timeout"].total_seconds() == seconds


def test_a_model_without_its_tokenizer_is_refused(tmp_path, base):
    for file in save_model(tmp_path / "bare", "gpt2").glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in run(None, f"{base} model.name={tmp_path / 'bare'}").error


@pytest.mark.slow
def test_an_unreachable_hub_ends_with_a_way_out(tmp_path):
    with socket.socket() as closed:  # bound and never listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-m", "recipes.full_finetune"],
            env=os.environ | hub | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "model=tiny" in done.stderr.splitlines()[-1]


def test_wandb_works_without_an_account_and_resumes_its_run(tmp_path, base):
    for steps in (2, 3):
        done = run(tmp_path, f"{base} logger=wandb max_steps={steps} save_every=2 resume=true")
        assert done.error is None and "wandb failed" not in done.output
    wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    logged = b"".join(file.read_bytes() for file in files)
    for expected in (b"compute_dtype", b"bytes per parameter", b"lost_updates", b"held_out_loss_after"):
        assert expected in logged
    assert json.dumps(done.column("loss")[2]).encode()[:8] in logged


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log"])
def test_losing_wandb_does_not_lose_the_run(tmp_path, base, monkeypatch, broken):
    def fail(*args, **kwargs):
        raise ConnectionError("The service is gone")

    monkeypatch.setattr(broken, fail)
    done = run(tmp_path, f"{base} logger=wandb logger.mode=offline max_steps=3")
    wandb.teardown()
    assert done.summary["steps"] == 3 and done.column("step") == [1, 2, 3]
    assert len(re.findall("wandb failed: The service is gone", done.output)) == 1
