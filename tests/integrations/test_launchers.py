"""A trl script and a loop on accelerate, each with its one line, started as users start it."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = """
import accelerate, json, sys, torch, trl
import precisionwrap as pw
from tests.integrations.trainers import model, rows, tokenizer

args = trl.SFTConfig(
    sys.argv[1], max_steps=2, per_device_train_batch_size=2, use_cpu=not torch.accelerator.is_available(), report_to=[]
)
trainer = trl.SFTTrainer(model(), args, train_dataset=rows("sft", 8, 0), processing_class=tokenizer())
pw.wrap_trainer(trainer, "fp32_master", "fsdp2")
loss = trainer.train().training_loss

accelerator = pw.wrap_accelerator(accelerate.Accelerator(cpu=args.use_cpu), "fp32", "fsdp2")
net = torch.nn.Linear(1, 2, bias=False)
torch.nn.init.zeros_(net.weight)
net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=1))
accelerator.backward(net(torch.full((1,), float(accelerator.process_index))).sum())
optimizer.step()
assert accelerator.get_state_dict(net)["weight"].tolist() == [[-0.5], [-0.5]]
if trainer.is_world_process_zero():
    print("RESULT", json.dumps([pw.describe(trainer.model).splitlines()[0], loss]))
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.device_count() == 1, reason="needs 2 devices")
def test_accelerate_launch_shards_over_its_ranks(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    # --multi_gpu is how accelerate starts local ranks itself, on CPUs too.
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_port",
        port,
    ]
    done = subprocess.run(
        [sys.executable, *launcher, tmp_path / "train.py", tmp_path / "out"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    heading, loss = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
    assert "on fsdp2" in heading and "2 ranks" in heading and 3 < loss < 4
    assert (tmp_path / "out" / "checkpoint-2" / "model.safetensors").exists()
