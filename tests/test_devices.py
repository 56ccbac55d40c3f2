"""Which device each rank takes. The ranks and their store are real, and the GPUs make-believe but in the last test."""

import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from precisionwrap.errors import PolicyError
from precisionwrap.ranks import devices, startup

TWO, ONE = ("a", "b"), ("a",)


def seat(sees=TWO, current=0, host="node", **variables):
    return {"sees": sees, "current": current, "host": host, "variables": variables}


def take_device(seats, backend):
    """The name of the GPU that this rank ends on, or its error."""
    mine = SimpleNamespace(**seats[dist.get_rank()])
    for name in ("LOCAL_RANK", "NCCL_HOSTID"):
        os.environ.pop(name, None)
    os.environ.update(mine.variables)
    group = dist.new_group(backend="gloo")
    stand_ins = {
        "torch.accelerator.current_accelerator": lambda **_: torch.device("cuda"),
        "torch.accelerator.device_count": lambda: len(mine.sees),
        "torch.accelerator.current_device_index": lambda: mine.current,
        "torch.accelerator.set_device_index": lambda index: setattr(mine, "current", index),
        "torch.cuda.get_device_properties": lambda index: SimpleNamespace(uuid=mine.sees[index]),
        "torch.distributed.get_backend_config": lambda _: f"cuda:{backend}",
        "torch.distributed.group": SimpleNamespace(WORLD=group),
        "socket.gethostname": lambda: mine.host,
    }
    try:
        with ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(mock.patch(name, stand_in))
            device = startup.connect().device
            assert device == startup.connect().device == torch.device("cuda", mine.current)
            return mine.sees[device.index]
    except PolicyError as error:
        return str(error)
    finally:
        dist.destroy_process_group(group)


TAKEN = {
    "torchrun": ([seat(LOCAL_RANK="0"), seat(LOCAL_RANK="1")], "ab"),
    "the launcher's order": ([seat(LOCAL_RANK="1"), seat(LOCAL_RANK="0")], "ba"),
    "mp.spawn": ([seat(), seat()], "ab"),
    "mp.spawn on two nodes": ([seat(host="x"), seat(host="y")], "aa"),
    "set_device": ([seat(current=1, LOCAL_RANK="0"), seat(current=0, LOCAL_RANK="1")], "ba"),
    "one visible to each": ([seat(("a",), LOCAL_RANK="0"), seat(("b",), LOCAL_RANK="1")], "ab"),
    "a column of a larger job": ([seat(host=host, LOCAL_RANK="1") for host in "xy"], "bb"),
    "shared, as two nodes": ([seat(ONE, NCCL_HOSTID=name) for name in "xy"], "aa"),
}
REFUSED = {
    "nproc=2 on one GPU": [seat(ONE, LOCAL_RANK="0"), seat(ONE, LOCAL_RANK="1")],
    "mp.spawn on one GPU": [seat(ONE), seat(ONE)],
    "set_device(1) on both": [seat(current=1), seat(current=1)],
}


@pytest.mark.parametrize("case", TAKEN)
def test_each_rank_takes_its_gpu(ranks, case):
    seats, expected = TAKEN[case]
    assert ranks(2)(take_device, seats, "nccl") == list(expected)


@pytest.mark.parametrize("case", REFUSED)
def test_nccl_on_a_shared_gpu_is_refused_on_every_rank(ranks, case):
    first, second = ranks(2)(take_device, REFUSED[case], "nccl")
    assert first == second and "Ranks 0 and 1 are on the same GPU of node" in first


def test_gloo_may_share_a_gpu(ranks):
    assert ranks(2)(take_device, REFUSED["nproc=2 on one GPU"], "gloo") == ["a", "a"]


def connect_as_one_node():
    os.environ.pop("NCCL_HOSTID", None)
    with pytest.raises(PolicyError, match="same GPU"):
        devices.claim("cuda", dist.new_group(backend="nccl"))


@pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one GPU")
def test_a_real_gpu_is_seen_to_be_shared(ranks):
    ranks(2)(connect_as_one_node)
