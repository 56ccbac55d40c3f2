"""Train a small diffusers UNet in bf16, sample from its moving average, and export that. Nothing is downloaded.

    python examples/diffusion_ema.py
    torchrun --nproc-per-node 2 examples/diffusion_ema.py

It writes samples.png, whose rows are the data, the last weights and the average, and a folder for from_pretrained.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.utils import make_image_grid, pt_to_pil
from torch import Tensor

import precisionwrap as pw

SIZE, BATCH, SAMPLES = 16, 16, 8

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--out", type=Path, default=Path("outputs/diffusion_ema"))
parser.add_argument("--policy", default="bf16_sr")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--sampling-steps", type=int, default=20)
args = parser.parse_args()
rank = int(os.environ.get("RANK", 0))


def discs(count: int) -> Tensor:
    """White discs on black, of any size and place."""
    axis = torch.linspace(-1, 1, SIZE)
    x, y, radius = torch.rand(3, count, 1, 1, 1)
    distance = torch.hypot(axis - (x - 0.5) * 0.8, axis[:, None] - (y - 0.5) * 0.8)
    return ((0.3 + 0.3 * radius - distance) * SIZE).clamp(-1, 1)


torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=SIZE,
    in_channels=1,
    out_channels=1,
    block_out_channels=(8, 16, 32),
    down_block_types=("DownBlock2D",) * 3,
    up_block_types=("UpBlock2D",) * 3,
    layers_per_block=1,
    norm_num_groups=4,
)
scheduler = DDIMScheduler(
    beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", timestep_spacing="trailing"
)

model = pw.wrap_model(unet, args.policy)
optimizer = pw.wrap_optimizer(torch.optim.AdamW(model.parameters(), lr=3e-3), model)
ema = pw.Ema(model)


def loss_on(images: Tensor) -> Tensor:
    noise, times = torch.randn_like(images), torch.randint(len(scheduler), (len(images),))
    prediction = model(scheduler.add_noise(images, noise, times), times).sample
    return F.mse_loss(prediction, scheduler.get_velocity(images, noise, times).to(prediction.device))


@torch.no_grad()
def evaluate(title: str) -> Tensor:
    """Print the loss on fixed data, and return samples from fixed noise. Every rank takes part."""
    torch.manual_seed(0)
    loss = loss_on(discs(4 * BATCH)).item()
    if rank == 0:
        print(f"held-out loss of {title}: {loss:.4f}")
    images = torch.randn(SAMPLES, 1, SIZE, SIZE)
    scheduler.set_timesteps(args.sampling_steps)
    for time in scheduler.timesteps:
        images = scheduler.step(model(images, time).sample.cpu(), time, images).prev_sample
    return images


torch.manual_seed(1 + rank)
for step in range(args.steps):
    optimizer.backward(loss_on(discs(BATCH)))
    optimizer.step()
    optimizer.zero_grad()
    ema.decay = min(0.999, (1 + step) / (10 + step))  # so that the random start is soon forgotten
    ema.update()

model.eval()
rows = [discs(SAMPLES), evaluate("the last weights")]
with ema.applied():
    rows.append(evaluate("the average"))
    pw.export(model, args.out / "unet", torch.float32)

if rank == 0:
    pictures = pt_to_pil(F.interpolate(F.pad(torch.cat(rows), (1, 1, 1, 1)), scale_factor=6))
    make_image_grid(pictures, len(rows), SAMPLES).save(args.out / "samples.png")
    print(f"wrote {args.out / 'samples.png'} and {args.out / 'unet'}")
