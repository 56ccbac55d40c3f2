"""Spellings, sweeps, the dry run, wandb, and what a mistake ends with."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import wandb
import yaml

from tests.recipes.conftest import save_model
from tests.recipes.runs import ROOT, run


@pytest.mark.parametrize(
    ("arguments", "param_dtype", "max_norm"),
    [
        ("", "float32", 1.0),
        ("+policy=bf16_pure", "bfloat16", 1.0),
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


@pytest.mark.parametrize(
    ("arguments", "state"),
    [
        ("nproc=8 policy=bf16_sr", "8.0 bytes per parameter, 7.5 GiB per rank"),  # of 8.03 billion
        ("nproc=8", "16.0 bytes per parameter, 15.0 GiB per rank"),
        ("nproc=8 replicas=2", "29.9 GiB per rank"),
        ("nproc=8 backend=ddp", "119.7 GiB per rank"),
    ],
)
def test_a_dry_run_needs_no_weights(tmp_path, arguments, state):
    assert state in run(None, f"--config-name llama3_1_8b dry_run=true {arguments}").output
    assert not list(tmp_path.iterdir())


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
    "dataset.path=absent.jsonl": "absent.jsonl: there is no such file",
    "dataset.columns.prompt=q": "count.jsonl:1: dataset.columns.prompt is 'q'",
    "max_seq_len=4": "count.jsonl:1: no example has a target",
    "model.name=./absent": "no such folder",
    "model.name=.": "no config.json",
    "model.attention=quick": "model.attention",
    "+model.config.dropuot=0.1": "model.config has dropuot",
    "+model.config.hidden_size=64": "no weights that fit",
    "+model.config.max_position_embeddings=16": "Set max_seq_len=16",
    "model=tiny model.name=null model.config.vocab_size=16": "the model has 16 embeddings",
    "resume=true": "Give output_dir",
    "resume=absent": "neither a checkpoint",
    "output_dir=/dev/null/out": "cannot be written",
    "--config-name lora_finetune": "recipes.lora_finetune",
    "lora.targets=[q_proj,vproj]": 'Closest: "v_proj"',
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_ends_with_one_short_line(base, mistake):
    recipe = "lora_finetune" if mistake.startswith("lora") else "full_finetune"
    error = run(None, f"{base} {mistake}", recipe).error
    assert MISTAKES[mistake] in error
    assert "\n" not in error and len(error) < 600


def test_a_model_without_its_tokenizer_is_refused(tmp_path, base):
    for file in save_model(tmp_path / "bare", "gpt2").glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in run(None, f"{base} model.name={tmp_path / 'bare'}").error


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
