"""The example of a moving average runs, and diffusers reads what it exports."""

import torch
from diffusers import UNet2DModel
from PIL import Image

from tests.diagnostics.harness import example


def test_it_draws_samples_and_exports_the_average(tmp_path, capsys):
    example("diffusion_ema.py", "--steps", "3", "--sampling-steps", "1", "--out", str(tmp_path))
    last, average = (line.split()[-1] for line in capsys.readouterr().out.splitlines() if "loss" in line)
    assert last != average
    assert Image.open(tmp_path / "samples.png").size == (8 * 108, 3 * 108)
    weight = UNet2DModel.from_pretrained(tmp_path / "unet").conv_in.weight
    assert not torch.equal(weight, weight.bfloat16().float())  # the trained weights are bf16
