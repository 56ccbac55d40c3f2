"""A process that has trained to its end exits with 0. One that has failed exits at once, and says why."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys, time
import torch, torch.distributed as dist
import precisionwrap as pw

{start}
group = dist.new_group(backend="gloo")

# Leave one of gloo's threads with the last reference to a tensor, and keep the GIL from it until the end.
sys.setswitchinterval(1000)
dist.all_gather([torch.empty(2**24)], torch.ones(2**24), group=group, async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""
WRAP = "model = pw.wrap_model(torch.nn.Linear(4, 4), 'fp32_master', 'ddp')"
OWN_GROUP = "dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)"


@pytest.mark.slow
@pytest.mark.parametrize("start", [WRAP, f"{OWN_GROUP}; {WRAP}"], ids=["our group", "the script's group"])
def test_a_collective_just_before_the_end_does_not_abort_the_process(start):
    command = [sys.executable, "-c", SCRIPT.format(start=start)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


# Each case runs in a fork, which saves the imports, and then goes through Python's whole shutdown.
FORKS = """
import atexit, gc, json, os, signal, sys, time
from unittest import mock
import torch, torch.distributed as dist
from torch.distributed import destroy_process_group
import precisionwrap as pw
import precisionwrap.backends.ddp, torch._dynamo
from tests.nccl_teardown import wait_for_peers_in_teardown

gc.freeze()
for name, case in json.loads(sys.argv[1]).items():
    os.mkdir(name)
    if not os.fork():
        os.chdir(name)
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 2)
        signal.alarm(30)
        wait_for_peers_in_teardown(".", 0, ranks=1)
        exec(case)
        break
    status = os.waitstatus_to_exitcode(os.wait()[1])
    with open(f"{name}/status", "w") as file:
        file.write(str(status))
"""
IN_FINALLY = f"{OWN_GROUP}; {WRAP}\ntry: {{}}\nfinally: destroy_process_group()"
AT_EXIT = f"{OWN_GROUP}; atexit.register(dist.destroy_process_group); {WRAP}; {{}}"  # as Lightning does
BUSY_DEVICE = (
    "answers = iter([False, False, True]); torch.accelerator.current_stream = stream = mock.Mock(); "
    "stream().query = lambda: next(answers) and not print('the device is idle', file=sys.stderr)"
)
# For each: the script, its exit status, what it shows, and whether it tears its group down.
ENDINGS = {
    "runs to its end": (WRAP, 0, "", True),
    "raises": (f"{WRAP}; raise ValueError('mine')", 1, "ValueError: mine", False),
    "exits with 3": (f"{WRAP}; sys.exit(3)", 3, "", False),
    "exits with what main returns": (
        f"def main(): {WRAP}; return 'mine'\nsys.exit(main())",
        1,
        "mine",
        False,
    ),
    "raises SystemExit": (f"{WRAP}; raise SystemExit(1)", 1, "", False),
    "exits with 0 while the device works": (f"{WRAP}; {BUSY_DEVICE}; sys.exit(0)", 0, "is idle", False),
    "catches its error": (f"{WRAP}\ntry: sys.exit(1)\nexcept SystemExit: pass", 0, "", True),
    "ends well through finally": (IN_FINALLY.format("pass"), 0, "", True),
    "exits with 0 through finally": (IN_FINALLY.format("sys.exit(0)"), 0, "", True),
    "raises through finally": (IN_FINALLY.format("raise ValueError('mine')"), 1, "ValueError: mine", False),
    "exits with 1 through finally": (IN_FINALLY.format("sys.exit(1)"), 1, "", False),
    "ends well with a handler": (AT_EXIT.format("pass"), 0, "", True),
    "raises with a handler": (AT_EXIT.format("raise ValueError('mine')"), 1, "ValueError: mine", False),
}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    scripts = json.dumps({name: script for name, (script, *_) in ENDINGS.items()})
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, "-c", FORKS, scripts], cwd=folder, env=environment, check=True, timeout=600
    )
    return folder


@pytest.mark.parametrize("name", ENDINGS)
def test_only_a_script_that_ends_well_tears_its_group_down(endings, name):
    _, status, shown, tears_down = ENDINGS[name]
    output = (endings / name / "output").read_text()
    assert int((endings / name / "status").read_text()) == status, output
    assert shown in output and "Exception ignored" not in output
    assert (endings / name / "teardown-0").exists() == tears_down


ONE_RANK_FAILS = """
import sys, time
from pathlib import Path
import torch, torch.distributed as dist
import precisionwrap as pw
from tests.nccl_teardown import wait_for_peers_in_teardown

{wrap}
wait_for_peers_in_teardown(".", dist.get_rank(), ranks=2)
if dist.get_rank() == 0:
    time.sleep(600)  # gloo's collectives notice a peer that has gone, and NCCL's do not.
Path("failing").touch()
{failure}
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.device_count() == 1, reason="needs two devices, or none")
@pytest.mark.parametrize("failure", ["raise ValueError('my own words')", "sys.exit('my own words')"])
def test_a_failed_rank_ends_a_torchrun_job(tmp_path, failure):
    (tmp_path / "train.py").write_text(ONE_RANK_FAILS.format(wrap=WRAP, failure=failure))
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    with (tmp_path / "output").open("w") as output:
        command = [sys.executable, *torchrun.split(), "train.py"]
        job = psutil.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while not (tmp_path / "failing").exists():
            assert job.poll() is None and time.monotonic() < deadline, (tmp_path / "output").read_text()
            time.sleep(0.05)
        assert job.wait(10) == 1
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*job.children(recursive=True), job]:
                process.kill()
    assert "my own words" in (tmp_path / "output").read_text()
