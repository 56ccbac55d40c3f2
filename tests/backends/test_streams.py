"""The order of a GPU's streams, checked on a CPU. Planted faults show that the check can fail."""

from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from precisionwrap.backends.fsdp2 import Fsdp2
from precisionwrap.internals import torch_private
from precisionwrap.reduce import ordered
from tests.backends import streams
from tests.helpers import DEVICE, DISTRIBUTED, SHARDED, eager, on_ranks, rank

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="only a CPU's streams can be replaced")


class Case(NamedTuple):
    policy: pw.Policy
    shard: str = "zero3"
    mesh: tuple[int, ...] = (2,)
    recompute: bool = False
    is_large: bool = False  # ordered sums treat each tensor as they would a large one


CASES = {
    "fp16_master": Case(pw.load_policy("fp16_master", loss_scale=8), shard="zero2", recompute=True),
    "bf16_master24": Case(pw.load_policy("bf16_master24")),
    "bf16_lean": Case(pw.load_policy("bf16_lean")),
    "reproducible": Case(pw.load_policy("fp32_master", reproducible=True)),
    "reproducible_lean": Case(pw.load_policy("bf16_lean", reproducible=True), shard="zero2", is_large=True),
}
HYBRID_CASES = {"bf16_lean": Case(pw.load_policy("bf16_lean", accumulate_dtype="float32"), mesh=(2, 2))}


class Net(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.recompute = recompute
        self.first = nn.Linear(8, 8, bias=False)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 8, bias=False)) for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True) if self.recompute and x.requires_grad else layer(x)
        return x.float().square().mean()


def races_in(backend, case):
    """Two steps, the first of two micro-batches, and an evaluation."""
    torch.manual_seed(rank())
    mesh = init_device_mesh("cpu", case.mesh)
    options = {"average": False} if case.policy.reproducible else {}
    sizes = mock.patch.multiple(ordered, BUCKET=1, SMALL=0) if case.is_large else nullcontext()
    with streams.simulated_streams() as races, sizes, eager():  # a kernel's reads and writes cannot be seen
        model = pw.wrap_model(
            Net(case.recompute), case.policy, {"name": backend, "shard": case.shard}, mesh=mesh
        )
        optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)
        with races:
            for micro_batches in (2, 1):
                for left in reversed(range(micro_batches)):
                    with pw.no_sync(model, enabled=left > 0):
                        optimizer.backward(model(torch.randn(4, 8)), **options)
                optimizer.step()
                optimizer.zero_grad()
                assert not optimizer.last_step.skipped
            with torch.no_grad():
                model(torch.randn(4, 8))
    assert len(races.streams) > 1
    return "\n".join(sorted(races.found))


@pytest.mark.sweep
@on_ranks(*DISTRIBUTED, case=CASES)
def test_no_stream_runs_ahead(backend, case):
    found = races_in(backend, CASES[case])
    assert not found, found


@pytest.mark.slow
@on_ranks(*((name, 4) for name in SHARDED), case=HYBRID_CASES)
def test_no_stream_runs_ahead_on_a_hybrid_mesh(backend, case):
    found = races_in(backend, HYBRID_CASES[case])
    assert not found, found


@on_ranks(*DISTRIBUTED)
def test_it_finds_our_end_of_backward_ahead_of_torchs(backend):
    queue_once = torch.autograd.Variable._execution_engine.queue_callback
    with mock.patch.object(torch_private, "after_backward", queue_once):
        found = races_in(backend, CASES["bf16_master24"])
    assert "under precisionwrap/reduce/micro_batches.py" in found


@on_ranks("fsdp2")
def test_it_finds_an_early_update_ahead_of_its_reduction(backend):
    with mock.patch.object(Fsdp2, "_stream_of_reductions", streams.current_stream):
        assert "under precisionwrap/codegen/" in races_in(backend, CASES["bf16_lean"])


@on_ranks("fsdp1")
def test_it_finds_an_ordered_sum_that_does_not_wait(backend):
    with mock.patch.object(streams.Work, "wait"):
        assert "does not wait for c10d.alltoall" in races_in(backend, CASES["reproducible"])


@on_ranks(("any", 2), fault=["none", "no wait", "freed early"])
def test_it_finds_a_collective_that_is_not_waited_for(fault):
    with streams.simulated_streams() as races, races:
        sent, received = torch.ones(2), torch.empty(2)
        work = dist.all_to_all_single(received, sent, async_op=True)
        if fault == "freed early":
            with streams.branch(streams.current_stream()):
                sent.sum()
        if fault != "no wait":
            work.wait()
        received.add_(1)
        if fault == "freed early":
            del sent, work
            torch.ones(2)
    expected = {
        "none": set(),
        "no wait": {"aten.add_.Tensor does not wait for c10d.alltoall_base_.default"},
        "freed early": {"memory is freed and reused without waiting for aten.sum.default"},
    }
    assert races.found == expected[fault], races.found
