"""What a save asks of the disk: each byte is written once, by ranks in equal shares, and none is read back."""

import io
import json
import zlib
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import precisionwrap as pw
from tests.helpers import DEVICE, Dot, assert_identical, on_ranks, rank, world_size


def trained(backend, seed=0, mesh=None):
    torch.manual_seed(seed)
    net = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8)), nn.LayerNorm(128))
    net[0].requires_grad_(False)
    net[1].requires_grad_(False)
    model = pw.wrap_model(net, "fp32_master" if mesh else "bf16_master24", backend, mesh=mesh)
    optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters()), model)
    ema = pw.Ema(model, 0.5)
    step(model, optimizer, ema)
    return model, optimizer, ema


def step(model, optimizer, ema):
    inputs = torch.randn(2, 128, generator=torch.Generator().manual_seed(rank()))
    optimizer.backward(model(inputs)[:, 0].sum())
    optimizer.step()
    optimizer.zero_grad()
    ema.update()


def recording_opens():
    return mock.patch.object(io, "open", wraps=io.open)


def opened(record, folder):
    """The name and mode of each file under the folder, in order."""
    calls = [(call.args[0], call.args[1]) for call in record.call_args_list]
    return [(file.name, mode) for file, mode in calls if str(file).startswith(str(folder))]


@on_ranks("single", "ddp", "fsdp2")
def test_a_save_reads_nothing_back_and_its_checksums_are_those_of_the_files(backend, tmp_path):
    model, optimizer, ema = trained(backend)
    with recording_opens() as record:
        pw.save_checkpoint(tmp_path / "saved", model, optimizer, ema=ema)
    of_data = opened(record, tmp_path / "saved/data-")
    assert (f"__{rank()}_0.distcp", "wb") in of_data
    assert {mode for _, mode in of_data} == {"wb"} and len(set(of_data)) == len(of_data)

    manifest = json.loads((tmp_path / "saved/manifest.json").read_text())
    contents = {file.name: file.read_bytes() for file in (tmp_path / "saved" / manifest["data"]).iterdir()}
    assert manifest["files"] == {
        name: {"bytes": len(content), "crc32": zlib.crc32(content)} for name, content in contents.items()
    }


@on_ranks("ddp", ("fsdp2", 4))
def test_replicas_write_equal_shares_that_resume_bit_for_bit(backend, tmp_path):
    names = ("replicate", "shard")
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=names) if backend == "fsdp2" else None
    model, optimizer, ema = first = trained(backend, mesh=mesh)
    pw.save_checkpoint(tmp_path / "saved", model, optimizer, ema=ema)
    sizes = [file.stat().st_size for file in tmp_path.glob("saved/data-*/*.distcp")]
    assert len(sizes) == world_size() and max(sizes) < 1.1 * min(sizes)

    model, optimizer, ema = second = trained(backend, seed=1, mesh=mesh)
    pw.load_checkpoint(tmp_path / "saved", model, optimizer, ema=ema)
    results = []
    for model, optimizer, ema in (first, second):
        step(model, optimizer, ema)
        with ema.applied():
            average = pw.full_state_dict(model)
        results.append((pw.full_state_dict(model), average))
    for got, expected in zip(*results, strict=True):
        assert_identical(got, expected)


def test_an_export_opens_each_file_once(tmp_path):
    """A bucket mount uploads the whole of a file each time that it is closed."""
    model = pw.wrap_model(Dot(torch.ones(1000)), "fp32")
    with mock.patch("precisionwrap.exporting.write.CHUNK", 10), recording_opens() as record:
        pw.export(model, tmp_path)
    assert opened(record, tmp_path) == [(".model.safetensors.partial", "wb")]
