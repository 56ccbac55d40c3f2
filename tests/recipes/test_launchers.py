"""Whole jobs as separate processes: `nproc`, torchrun on two nodes, and Slurm."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

from scripts.sweeps.kills import steps_logged
from tests.recipes import reference
from tests.recipes.reference import PLAIN, assert_follows
from tests.recipes.runs import ROOT, Run, run

pytestmark = pytest.mark.skipif(torch.accelerator.device_count() == 1, reason="needs two devices, or none")

RECIPE, TORCHRUN = "-m recipes.full_finetune", "-m torch.distributed.run"


@pytest.fixture
def start(tmp_path):
    """Start Python with arguments. Whatever is left of it ends with the test."""
    started = []

    def start(arguments, output=None, **variables):
        with (tmp_path / f"{len(started)}.err").open("w") as errors:
            environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables
            command = [sys.executable, *arguments.split()]
            started.append(
                psutil.Popen(command, env=environment, stderr=output or errors, stdout=output or errors)
            )
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 300
    while steps_logged(folder) < step:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_success(processes, folder):
    """Fail as soon as one fails: the others would wait for it."""
    deadline = time.monotonic() + 300
    while (codes := {process.poll() for process in processes}) != {0}:
        going_well = codes <= {0, None} and time.monotonic() < deadline
        assert going_well, "\n".join(path.read_text() for path in sorted(folder.glob("*.err")))
        time.sleep(0.1)


@pytest.mark.slow
def test_nproc_passes_sigterm_on_and_saves(tmp_path, base, start):
    job = start(f"{RECIPE} {base} nproc=2 max_steps=100000 output_dir=out")
    wait_for_step(job, tmp_path / "out", 2)
    job.send_signal(signal.SIGTERM)
    assert job.wait(120) == 143
    stopped = Run(tmp_path / "out", "", None)
    last = stopped.column("step")[-1]
    assert stopped.checkpoints == [f"step-{last:06d}"]
    assert f"saved step {last}" in (tmp_path / "0.err").read_text().splitlines()[-1]


@pytest.mark.slow
def test_ctrl_c_saves_though_it_also_ends_the_reader_of_the_output(tmp_path, base, start):
    """As in `python -m recipes... 2>&1 | tee log`."""
    job = start(f"{RECIPE} {base} max_steps=100000 eval_every=1 output_dir=out", output=subprocess.PIPE)
    wait_for_step(job, tmp_path / "out", 2)
    job.stdout.close()
    job.stderr.close()
    wait_for_step(job, tmp_path / "out", steps_logged(tmp_path / "out") + 2)
    job.send_signal(signal.SIGINT)
    assert job.wait(120) == 130
    stopped = Run(tmp_path / "out", "", None)
    assert stopped.checkpoints == [f"step-{stopped.column('step')[-1]:06d}"]


def test_nproc_ends_a_mistake_with_one_line(tmp_path, base, capfd):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": cut\n')
    error = run(tmp_path / "out", f"{base} nproc=2 dataset.path=bad.jsonl").error
    assert error.startswith("bad.jsonl:2: this is not valid JSON")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_two_nodes_started_apart_make_one_run(tmp_path, base, pretrained, start):
    """hydra-ecosystem/hydra#2070"""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"{TORCHRUN} --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    # The default folder is named by the clock, and these two are an hour apart.
    nodes = [
        start(
            f"{torchrun} --node-rank {node} {RECIPE} {base} {PLAIN} max_steps=2 batch_size=2 logger=wandb",
            TZ=f"UTC+{node}",
            **({"CUDA_VISIBLE_DEVICES": str(node)} if torch.accelerator.is_available() else {}),
        )
        for node in range(2)
    ]
    wait_for_success(nodes, tmp_path)
    (folder,) = (tmp_path / "outputs").iterdir()
    assert_follows(Run(folder, "", None), reference.train(pretrained, 2))
    assert len(list(tmp_path.rglob("*.wandb"))) == 1


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_rank_is_killed(tmp_path, base, pretrained, start):
    torchrun = (
        f"{TORCHRUN} --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    )
    settings = "max_steps=12 batch_size=2 save_every=2 resume=true output_dir=out"
    job = start(f"{torchrun} {RECIPE} {base} {PLAIN} {settings}")
    wait_for_step(job, tmp_path / "out", 3)
    next(rank for rank in job.children() if rank.environ()["RANK"] == "1").kill()
    assert job.wait(300) == 0, (tmp_path / "0.err").read_text()
    assert "Resuming after step" in (tmp_path / "0.err").read_text()
    assert_follows(Run(tmp_path / "out", "", None), reference.train(pretrained, 12))


FAILING = "-m tests.recipes.failing_recipe"
ON_TWO_RANKS = f"{TORCHRUN} --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 {FAILING}"


def end_of_a_failing_job(job, folder):
    """Its output, once it has ended within ten seconds of the failure, with no teardown."""
    deadline = time.monotonic() + 300
    while not (folder / "failing").exists():
        assert job.poll() is None and time.monotonic() < deadline, (folder / "0.err").read_text()
        time.sleep(0.05)
    assert job.wait(10) == 1
    assert not any(folder.glob("teardown-*"))
    return (folder / "0.err").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "shown"),
    [
        ("raise ValueError('longer than a pipe\\n' * 9000 + 'my own words')", "\nmy own words"),
        ("sys.exit(1)", "Rank 1 called sys.exit(1)."),
    ],
    ids=["raises", "exits"],
)
def test_a_failed_rank_ends_an_nproc_job_which_listened_on_loopback_only(
    tmp_path, base, start, failure, shown
):
    job = start(f"{FAILING} {base} nproc=2", FAILURE=failure)
    assert shown in end_of_a_failing_job(job, tmp_path)
    addresses = (tmp_path / "failing").read_text().split()
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "failure", "shown"),
    [
        ("--multirun seed=0,1", "raise torch.OutOfMemoryError('No room')", "\nNo room. Lower batch_size"),
        ("", "sys.exit(1)", "Rank 0 stops, because rank 1 failed: SystemExit: 1."),
    ],
    ids=["raises in a sweep", "exits"],
)
def test_a_failed_rank_ends_a_torchrun_job(tmp_path, base, start, arguments, failure, shown):
    job = start(f"{ON_TWO_RANKS} {arguments} {base}", FAILURE=failure)
    assert shown in end_of_a_failing_job(job, tmp_path)


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do echo "$1" >> srun-options; shift; done
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & tasks+=($!); done
wait "${tasks[0]}" && wait "${tasks[1]}"
"""


@pytest.mark.slow
def test_the_slurm_example_runs_as_pasted(tmp_path, data, pretrained, start):
    """On stand-ins for Slurm's commands, and an allocation of one node with two tasks and two cores."""
    (script,) = re.findall(
        r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/multi-node.md").read_text(), re.DOTALL
    )
    (tmp_path / "bin").mkdir()
    programs = {
        "job": script,
        "srun": SRUN,
        "scontrol": "#!/bin/sh\necho 127.0.0.1\n",
        "python": f'#!/bin/sh\nexec {sys.executable} "$@" max_steps=2 sample_tokens=0\n',
    }
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    shutil.copy(data, tmp_path / "train.jsonl")
    shutil.copytree(pretrained, tmp_path / "ORG" / "MODEL")
    job_id = str(os.getpid())  # The port follows from it, and lies below those that the system hands out.
    slurm = {
        "SLURM_JOB_ID": job_id,
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_CPUS_ON_NODE": "2",
    }
    job = start("-c __import__('os').execlp('job','job')", PATH=f"{tmp_path}/bin:/usr/bin:/bin", **slurm)
    wait_for_success([job], tmp_path)
    assert Run(tmp_path / "runs" / "my-model", "", None).checkpoints == ["step-000002"]
    assert "--cpus-per-task=1" in (tmp_path / "srun-options").read_text().split()
