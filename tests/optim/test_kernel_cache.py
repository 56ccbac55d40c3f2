"""A damaged file in the kernel cache is built again."""

import inspect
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


def test_tritons_source_is_not_kept_where_other_ranks_write(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "def sum_rows" in inspect.getsource(gpu.norm_module(torch.float32))
    assert not list(tmp_path.iterdir())
