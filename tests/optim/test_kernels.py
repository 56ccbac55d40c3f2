"""The kernels that are written from the eager code, and the cache that holds them."""

import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from precisionwrap.codegen import cache, gpu, native, table
from tests.helpers import DEVICE
from tests.optim.kernel_cases import (
    MIXES,
    SHAPES,
    assert_gates_as_eager,
    assert_sums_as_eager,
    assert_updates_as_eager,
    trace_of,
)

CPU = torch.device("cpu")
BUILDER = native if DEVICE.type == "cpu" else gpu


@pytest.mark.parametrize("mix", MIXES)
def test_an_update_gives_the_eager_bits(mix):
    assert_updates_as_eager(BUILDER, mix, DEVICE)


on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the options are x86's")


@on_x86
@pytest.mark.parametrize("without", ["avx512f", "avx2"])
def test_an_older_processor_gives_the_same_bits(without, monkeypatch):
    """With AVX2 alone, kernels take elements in pairs. With more, or with less, they do not."""
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -mno-{without}")
    assert_updates_as_eager(native, "bf16_master24", CPU)
    assert_sums_as_eager(native, torch.bfloat16, CPU)


@on_x86
def test_kernels_build_for_avx512(monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -mavx512f -mavx512bw -mavx512vl")
    with mock.patch("ctypes.CDLL") as load:  # this processor may not be able to run it
        native.update_kernel(trace_of("bf16_sr"))
    assert Path(load.call_args.args[0]).stat().st_size


def test_gates_have_the_eager_bits():
    assert_gates_as_eager(BUILDER, DEVICE)


def test_a_gate_scales_or_skips_its_job():
    assert_updates_as_eager(BUILDER, "bf16_8bit", DEVICE, gated=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sums_of_squares_are_those_of_fp64(dtype):
    assert_sums_as_eager(BUILDER, dtype, DEVICE)


def test_threads_change_no_bit():
    shapes, before, sums = [*SHAPES, (40 * table.TILE + 5, 1)], torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            sums.append(assert_sums_as_eager(native, torch.float32, CPU, shapes))
        assert_updates_as_eager(native, "bf16_sr", CPU, shapes)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*sums, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux alone")
@pytest.mark.parametrize("check", ["interpret", "compile"])
def test_triton_without_a_gpu(check):
    subprocess.run(
        [sys.executable, "-m", "tests.optim.triton_checks", check],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": str(int(check == "interpret"))},
        check=True,
    )


def test_builders_that_race_each_see_a_whole_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    all_are_writing = threading.Barrier(4, timeout=30)

    def make(path):
        with path.open("a") as file:
            print("half", end="", file=file, flush=True)
            all_are_writing.wait()
            print(" and half", end="", file=file)

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: cache.file_for("one", ".txt", make).read_text(), range(4)))
    assert seen == ["half and half"] * 4
    assert list((tmp_path / "precisionwrap").iterdir()) == [cache.file_for("one", ".txt", pytest.fail)]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert_updates_as_eager(native, "sgd", CPU)
