"""The command line, with real scripts in real processes."""

import json
import os
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import precisionwrap as pw
from precisionwrap.cli import main
from precisionwrap.diagnostics import trace
from precisionwrap.policy.sources import preset_names
from tests.diagnostics.processes import free_port, python, torchrun

LOOP = """
import os, sys, torch
import torch.distributed as dist

def train(steps, wrap=lambda model: model, each=lambda step: None):
    model = wrap(torch.nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        each(step)
    return model
"""


def script(folder: Path, body: str) -> str:
    (folder / "train.py").write_text(LOOP + textwrap.dedent(body))
    return str(folder / "train.py")


def test_a_script_runs_as_itself_with_fixed_seeds_and_keeps_its_bits(
    tmp_path: Path, capfd: pytest.CaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "sitecustomize.py").write_text("print('my own sitecustomize')")
    script(tmp_path, "print(__name__, sys.argv[1:], train(3).weight.tolist())")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = ["--out", str(tmp_path / "out"), "--steps", "3", "--deterministic"]
    assert main(["doctor", *options, "-m", "train", "--steps", "a b", "-m", "--", "-h"]) == 0

    torch.manual_seed(0)
    exec(LOOP, plain := {})
    printed = capfd.readouterr().out
    assert f"__main__ ['--steps', 'a b', '-m', '--', '-h'] {plain['train'](3).weight.tolist()}" in printed
    assert "my own sitecustomize" in printed and "No findings in 3 steps of train" in printed
    assert sorted(os.listdir(tmp_path / "out")) == ["findings.json", "report.html", "trace.json"]
    assert json.loads((tmp_path / "out" / "findings.json").read_text()) == []


@pytest.mark.slow
def test_an_endless_script_is_stopped_even_if_it_catches_everything(tmp_path: Path) -> None:
    body = """
        model = torch.nn.Linear(8, 8).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        while True:
            try:
                model(torch.ones(8).bfloat16()).float().sum().backward()
                optimizer.step()
            except BaseException:
                pass
    """
    assert main(["doctor", "--out", str(tmp_path), script(tmp_path, body)]) == 1
    [finding] = json.loads((tmp_path / "findings.json").read_text())
    assert finding["code"] == "lost-updates" and finding["tensors"] == ["weight", "bias"]
    assert "float32" in finding["fix"] and "fp32_master" in finding["policy_fix"]
    assert trace.load(tmp_path).steps == 10


@pytest.mark.slow
def test_ranks_that_a_script_spawns_are_watched_and_stopped_together(
    tmp_path: Path, capfd: pytest.CaptureFixture
) -> None:
    body = """
        def run(rank):
            dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
            train(10**9, torch.nn.parallel.DistributedDataParallel)

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
    """
    assert main(["doctor", "--out", str(tmp_path), script(tmp_path, body), str(tmp_path / "store")]) == 0
    printed = capfd.readouterr()
    assert (
        "No findings in 10 steps of train.py (ddp, 2 ranks" in printed.out and "Traceback" not in printed.err
    )


@pytest.mark.slow
def test_the_report_is_titled_with_the_script_and_not_its_launcher(
    tmp_path: Path, capfd: pytest.CaptureFixture
) -> None:
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert main(["doctor", "--out", str(tmp_path), *launcher, script(tmp_path, "train(2)")]) == 0
    assert "No findings in 2 steps of train.py" in capfd.readouterr().out
    assert "<title>Doctor: train.py</title>" in (tmp_path / "report.html").read_text()
    assert trace.load(tmp_path).setup["script"] == "train.py"


@pytest.mark.slow
def test_under_torchrun_one_ranks_error_is_shown_and_none_hangs(tmp_path: Path) -> None:
    body = """
        import time

        def each(step):
            if step == 3:
                dist.barrier()
                time.sleep(10**6 if dist.get_rank() == 0 else 0)
                raise KeyError("the script's own error")

        dist.init_process_group("gloo")
        train(10, torch.nn.parallel.DistributedDataParallel, each)
    """
    result = torchrun("-m", "precisionwrap", "doctor", "--out", tmp_path, script(tmp_path, body))
    assert result.returncode != 0
    assert 'KeyError: "the script\'s own error"' in result.stderr and "failed on rank 1" in result.stderr
    assert "in 3 steps of train.py (ddp, 2 ranks" in result.stdout
    assert "This run is incomplete" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "without stepping a torch.optim.Optimizer"),
        ("1 / 0", "ZeroDivisionError"),
        ("exit(3)", "status 3"),
    ],
)
def test_a_script_that_never_trains_leaves_no_old_report(
    source: str, message: str, tmp_path: Path, capfd: pytest.CaptureFixture
) -> None:
    (tmp_path / "findings.json").write_text("[]")
    (tmp_path / "idle.py").write_text(source)
    assert main(["doctor", "--out", str(tmp_path), str(tmp_path / "idle.py")]) == 2
    assert message in capfd.readouterr().err and os.listdir(tmp_path) == ["idle.py"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("doctor --out out", "Name the script"),
        ("doctor --out out absent.py", "absent.py does not exist"),
        ("doctor --out out -m", "Name the script"),
        ("doctor --out out --steps 0 file", "at least 1"),
        ("doctor --out file file", "file"),
        ("compare absent absent", "absent holds no trace.json"),
        ("compare file file", "not a trace"),
        ("export absent out", "absent"),
    ],
)
def test_a_mistake_is_a_short_message_and_status_2(
    line: str, message: str, tmp_path: Path, capsys: pytest.CaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(SystemExit) as ending:
        raise SystemExit(main(line.split()))
    error = capsys.readouterr().err
    assert ending.value.code == 2 and message in error.splitlines()[-1] and "Traceback" not in error


def test_policies_lists_every_preset(capsys: pytest.CaptureFixture) -> None:
    assert main(["policies"]) == 0
    rows = {line.split()[0]: line.split()[1:5] for line in capsys.readouterr().out.splitlines()[1:]}
    assert list(rows) == preset_names()
    assert rows["bf16_sr"] == ["bfloat16", "bfloat16", "float32", "stochastic"]


def test_export_turns_a_checkpoint_into_safetensors(tmp_path: Path) -> None:
    model = pw.wrap_model(torch.nn.Linear(4, 3).bfloat16(), "fp32_master")
    pw.save_checkpoint(tmp_path / "checkpoint", model)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out"), "--dtype", "bf16"]) == 0
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert torch.equal(exported["weight"], pw.full_state_dict(model)["weight"].bfloat16())


@pytest.mark.slow
def test_a_recipe_starts_beside_a_recipes_folder_of_the_users(tmp_path: Path) -> None:
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "__init__.py").write_text("raise SystemExit('the wrong recipes')")
    result = python("-m", "precisionwrap", "lora_finetune", "+policy=bf16_sr", "--cfg", "job", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "update: stochastic" in result.stdout
