"""A rank that has come alone to a call that needs them all says so."""

import multiprocessing
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import precisionwrap as pw
from precisionwrap.ranks import meeting
from tests.helpers import DEVICE, DISTRIBUTED, collectives, on_ranks, rank

CALLS = {
    "state_dict()": lambda model, path: model.state_dict(),
    "save_checkpoint()": lambda model, path: pw.save_checkpoint(path / "saved", model),
    "export()": lambda model, path: pw.export(model, path / "exported"),
    "the first forward in evaluation mode": lambda model, path: model.eval()(torch.ones(4, device=DEVICE)),
}


@on_ranks("fsdp2", call=CALLS)
def test_a_rank_that_waits_names_the_call_and_waits_on(backend, call, tmp_path):
    model, before_the_warning = pw.wrap_model(nn.Linear(4, 4), "fp32", backend), []

    def warn(message):
        before_the_warning.append((message, list(seen)))
        (tmp_path / "warned").touch()

    while rank() == 1 and not (tmp_path / "warned").exists():
        time.sleep(0.01)
    patience = 0.05 if rank() == 0 else 60
    with mock.patch.multiple(meeting, PATIENCE_SECONDS=patience, warn=warn), collectives() as seen:
        CALLS[call](model, tmp_path)
    if rank() == 0:
        ((message, started),) = before_the_warning
        assert f"waited a minute in {call}, which 1 of 2 ranks" in message and not started


@on_ranks("fsdp1")
def test_ranks_that_come_for_different_calls_all_raise(backend, tmp_path):
    model = pw.wrap_model(nn.Linear(4, 4), "fp32", backend)
    with pytest.raises(pw.PolicyError, match=r"came to (state_dict|export)\(\) while another came to"):
        CALLS[["state_dict()", "export()"][rank()]](model, tmp_path)
    assert len(model.state_dict()) == 2


def save_on_rank_0_alone(number, folder, answers):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=number, world_size=2)
    model = pw.wrap_model(nn.Linear(4, 4), "fp32", "fsdp2")
    if number == 0:
        try:
            answers.put(len(model.state_dict()))
        except pw.PolicyError as error:
            answers.put(str(error))


def test_it_raises_once_another_rank_has_exited(tmp_path):
    context = multiprocessing.get_context("spawn" if torch.accelerator.is_available() else "forkserver")
    answers = context.Queue()
    processes = [context.Process(target=save_on_rank_0_alone, args=(n, tmp_path, answers)) for n in range(2)]
    for process in processes:
        process.start()
    try:
        answer = answers.get(timeout=120)
    finally:
        for process in processes:
            process.kill()
    assert (
        answer.startswith("state_dict() needs every rank, but rank 1 has exited")
        and 'backend="ddp"' in answer
    )


def reproducible_step(backend, count, pads):
    """The loop for reproducible runs in docs/policy.md."""
    torch.manual_seed(0)
    model = pw.wrap_model(nn.Linear(4, 4), pw.load_policy("bf16_sr", reproducible=True), backend)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), 0.1), model)
    for number in range(rank(), count + count % 2 * pads, 2):
        loss = model(torch.full((4,), number % count + 1.0, device=DEVICE)).sum() / count
        optimizer.backward(loss * (number < count), average=False)
    optimizer.step()
    return pw.full_grads(model)


@on_ranks(*DISTRIBUTED, count=[1, 3])
def test_uneven_micro_batches_under_reproducible_are_refused_and_padding_copes(backend, count):
    with pytest.raises(pw.PolicyError, match="same number of micro-batches"):
        reproducible_step(backend, count, pads=False)
    grads = reproducible_step(backend, count, pads=True)
    assert grads["weight"].float().mean().item() == pytest.approx((count + 1) / 2, rel=0.01)
