"""A damaged file in the kernel cache is built again."""

import inspect
import sys
from unittest import mock

import pytest
import torch

from precisionwrap.codegen import gpu, native, table

DAMAGE = {
    "cut short": lambda content: content[: len(content) // 4],
    "zeroed": lambda content: content[:64] + bytes(len(content) - 64),
}


@pytest.fixture(params=DAMAGE)
def damage(request, tmp_path, monkeypatch):
    """Damages every file of a cache of the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def damage():
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        assert files
        for file in files:
            file.write_bytes(DAMAGE[request.param](file.read_bytes()))

    return damage


def test_a_c_kernel(damage):
    with mock.patch("ctypes.CDLL"):  # Only build it, since a process loads no path a second time.
        native.norm_kernel(torch.float32)
    damage()
    ones, sums = torch.ones(5), torch.zeros(1, dtype=torch.float64)
    rows = table.build([[5, 0, 0, 0, 0, ones.data_ptr()]], ones.device)
    native.norm_kernel(torch.float32)(rows, sums.clone(), sums)
    assert sums.item() == 5


def test_a_triton_kernel(damage, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    whole = gpu.norm_module(torch.float32).sum_tiles.src
    damage()
    module = gpu.norm_module(torch.float32)
    assert module.sum_tiles.src == whole and "def sum_rows" in inspect.getsource(module)
