"""The wheel holds all that the checkout does."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_runs_away_from_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "precisionwrap",
        "recipes",
    }
    assert all((site / "precisionwrap/codegen" / name).is_file() for name in ("native.c", "gpu.triton"))
    templates = "precisionwrap/diagnostics/pages/templates"
    assert sorted(os.listdir(site / templates)) == sorted(os.listdir(ROOT / templates))
    command = [
        sys.executable,
        "-m",
        "recipes.full_finetune",
        "+policy=fp32_master",
        "model=tiny",
        "max_steps=1",
    ]
    subprocess.run(
        [*command, "output_dir=run"], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True
    )
    assert (tmp_path / "run/model/model.safetensors").is_file()
