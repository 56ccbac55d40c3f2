"""A process that has trained to its end exits with 0, whatever gloo's threads are still doing."""

import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("start", [WRAP, f"{OWN_GROUP}; {WRAP}"], ids=["our group", "the script's group"])
def test_a_collective_just_before_the_end_does_not_abort_the_process(start):
    command = [sys.executable, "-c", SCRIPT.format(start=start)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
