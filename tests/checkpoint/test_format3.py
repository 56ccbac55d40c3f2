"""The checkpoints were written by two fsdp1 ranks, and the state dicts by one process. Never write them again."""

from pathlib import Path

import torch
from safetensors.torch import load_file

import precisionwrap as pw
from precisionwrap.checkpoint.load import Checkpoint
from precisionwrap.checkpoint.to_export import export_checkpoint
from precisionwrap.runtime.runtime import runtime_of
from tests.checkpoint.stored_run import POLICIES, build, step
from tests.checkpoint.test_resume import everything
from tests.helpers import assert_identical, distance, on_ranks, rank

FIXTURE = Path(__file__).with_name("format3")


def part(tensors, prefix):
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def assert_goes_on_to(expected, model, optimizer):
    """As the run that was saved did, but for rounding noise and another processor's arithmetic."""
    before = pw.full_state_dict(model)
    step(model, optimizer, 3)
    moves = [
        {k: end[k].float() - before[k].float() for k in before}
        for end in (pw.full_state_dict(model), expected)
    ]
    assert distance(*moves) < 0.1 and optimizer.last_step.loss_scale == 32


@on_ranks("single", ("fsdp2", 3), policy=POLICIES)
def test_format_3_still_loads_and_exports(backend, policy, tmp_path):
    expected = part(load_file(FIXTURE / "expected.safetensors"), f"{policy}/")
    model, optimizer = build(policy, backend)
    saved = Checkpoint(FIXTURE / policy, runtime_of(model), optimizer)
    saved.load()
    saved.fill_emas()
    assert (saved.extra, model.calls, runtime_of(model).updates) == ({"step": 3}, 3, 3)
    assert_identical(everything(model, optimizer), part(expected, "state/"))
    for index, dtype in enumerate(("float32", "bfloat16")):
        with pw.Ema(model, dtype=dtype).applied():
            assert_identical(pw.full_state_dict(model), part(expected, f"average{index}/"))
    assert_goes_on_to(part(expected, "next/"), model, optimizer)

    export_checkpoint(FIXTURE / policy, out := tmp_path / str(rank()), "bfloat16")
    assert_identical(load_file(out / "model.safetensors"), part(expected, "export/"))
    assert (out / "tokenizer.model").read_bytes() == b"\x00\xff"


@on_ranks("single", "fsdp1", policy=POLICIES, version=[2, 3], optimizer_first=[False, True])
def test_earlier_state_dicts_resume(backend, policy, version, optimizer_first):
    saved = torch.load(FIXTURE.with_name(f"format{version}") / "state-dicts.pt")[policy]
    model, optimizer = build(policy, backend)
    loads = [
        lambda: model.load_state_dict(saved["model"], strict=version > 2),  # it had no extra state
        lambda: optimizer.load_state_dict(saved["optimizer"]),
    ]
    for load in loads[:: -1 if optimizer_first else 1]:
        load()
    assert_identical(everything(model, optimizer), saved["state"])
    assert_goes_on_to(saved["next"], model, optimizer)
