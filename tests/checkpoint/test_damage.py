"""A save is complete or absent, and a bad checkpoint changes nothing."""

import json
import math
import os
import pickle
import resource
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import precisionwrap as pw
from precisionwrap.checkpoint import folder
from precisionwrap.checkpoint.checksums import read_fingerprint
from precisionwrap.checkpoint.tensors import FlatRange
from precisionwrap.errors import CheckpointError
from tests.helpers import assert_identical, on_ranks, rank
from tests.zoo import SMALL, train, wrapped_adamw


def saved(path, backend):
    run = wrapped_adamw(SMALL, "fp32_master", backend)
    train(SMALL, *run, [0])
    pw.save_checkpoint(path, *run, extra="first")
    return run


def on_rank_0(action):
    dist.barrier()
    if rank() == 0:
        action()
    dist.barrier()


def part(path, name="__1_0.distcp"):
    return next(path.glob(f"data-*/{name}"))


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def replace(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def plant(path, name, content):
    """Put content in a part, and make the checksums agree with it."""
    part(path, name).write_bytes(content)
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["crc32"]
    manifest["files"][name] = read_fingerprint(part(path, name))
    (path / "manifest.json").write_text(json.dumps({**manifest, "crc32": folder._checksum(manifest)}))


class Payload:
    def __reduce__(self):
        return os.getpid, ()


DAMAGE = {
    "__1_0.distcp is truncated": lambda path: os.truncate(part(path), 100),
    "__1_0.distcp is corrupted": lambda path: flip(part(path)),
    "__1_0.distcp is missing": lambda path: part(path).unlink(),
    ".metadata is corrupted": lambda path: flip(part(path, ".metadata")),
    "manifest.json is corrupted": lambda path: replace(path / "manifest.json", "bfloat16", "float16"),
    "is not a checkpoint": lambda path: (path / "manifest.json").unlink(),
    "format 4, which is newer": lambda path: replace(path / "manifest.json", '"format": 3', '"format": 4'),
    "refers to posix.getpid": lambda path: plant(path, ".metadata", pickle.dumps(Payload())),
    "only by running code": lambda path: plant(path, "state.pt", pickle.dumps(Payload(), protocol=2)),
}


@on_ranks("fsdp2", message=DAMAGE)
def test_damage_is_named_on_every_rank_before_anything_changes(backend, message, tmp_path):
    run = saved(path := tmp_path / "saved", backend)
    train(SMALL, *run, [1])
    before = pw.full_state_dict(run[0])
    on_rank_0(lambda: DAMAGE[message](path))
    with pytest.raises(CheckpointError, match=message):
        pw.load_checkpoint(path, *run)
    assert_identical(pw.full_state_dict(run[0]), before)


@on_ranks("ddp", "fsdp1")
def test_another_model_or_optimizer_is_named(backend, tmp_path):
    saved(path := tmp_path / "saved", backend)
    wider = SMALL.build()
    wider.last = nn.Linear(16, 6)
    with pytest.raises(CheckpointError, match=r"last.weight has shape \[5, 16\], not \[6, 16\]"):
        pw.load_checkpoint(path, pw.wrap_model(wider, "fp32_master", backend))
    model = pw.wrap_model(SMALL.build(seed=1), "fp32_master", backend)
    for optimizer, message in [
        (torch.optim.AdamW(model.parameters()), "2 parameter groups, not 1"),
        (torch.optim.SGD(pw.param_groups(model, 0)), "AdamW's state, not SGD's"),
        (torch.optim.AdamW(pw.param_groups(model, 0)[::-1]), "groups differ in"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            pw.load_checkpoint(path, model, optimizer)
    assert_identical(pw.full_state_dict(model), SMALL.build(seed=1).state_dict())


@on_ranks("fsdp2", full=[0, 1])
@mock.patch(
    "precisionwrap.ranks.meeting.Meetings.meet", mock.Mock()
)  # the limit would also hit the suite's store
def test_a_full_disk_leaves_the_last_checkpoint_whole(backend, full, tmp_path):
    run = saved(path := tmp_path / "saved", backend)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        if rank() == full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        for target in (path, tmp_path / "new"):
            with pytest.raises(CheckpointError, match=f"not saved: rank {full}.*too large"):
                pw.save_checkpoint(target, *run, extra="second")
        if full == 0:
            with pytest.raises(CheckpointError, match="not written.*too large"):
                pw.export(run[0], tmp_path / "export")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert pw.load_checkpoint(path, *run) == "first"
    assert {file.relative_to(tmp_path).parts[0] for file in tmp_path.rglob("*") if file.is_file()} == {
        "saved"
    }
    pw.save_checkpoint(path, *run, extra="second")
    assert pw.load_checkpoint(path, *run) == "second" and len(list(path.iterdir())) == 2


@on_ranks("ddp")
def test_saves_that_are_refused(backend, tmp_path):
    run = saved(tmp_path / "saved", backend)
    for path, extra, message in [
        (tmp_path, None, "exists and is not a checkpoint"),
        (tmp_path / "saved" / "manifest.json" / "inside", None, "was not saved"),
        (tmp_path / "new", {"where": Path()}, "running code.*Path"),
        (tmp_path / "new", lambda: 0, "running code"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            pw.save_checkpoint(path, *run, extra=extra)
    with pytest.raises(CheckpointError, match="Name one in it, such as .*saved"):
        pw.load_checkpoint(tmp_path, *run)


@on_ranks(("fsdp1", 3))
def test_torchs_own_tools_read_the_data(backend, tmp_path):
    model, _ = saved(tmp_path / "saved", backend)
    dcp_to_torch_save(next(tmp_path.glob("saved/data-*")), file := tmp_path / f"{rank()}.pt")
    tensors = {k.removeprefix("model."): v for k, v in torch.load(file).items() if k.startswith("model.")}
    assert_identical(tensors, pw.full_state_dict(model))


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_cover_any_flat_range_exactly(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    whole, covered = torch.arange(math.prod(shape)).view(shape), 0
    for chunk, view in FlatRange(torch.arange(start, stop), whole.shape, start).boxes():
        assert torch.equal(
            view, whole[tuple(slice(o, o + s) for o, s in zip(chunk.offsets, chunk.sizes, strict=True))]
        )
        covered += view.numel()
    assert covered == stop - start
