"""Training scripts on accelerate, in the shapes that people write. With `policy=None` they are the stock script."""

import copy
import os
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import precisionwrap as pw
from tests.helpers import DEVICE, rank, world_size


def accelerator_under(policy, backend="auto", **options):
    """One on this group of ranks, which accelerate takes to have been started by torchrun."""
    os.environ.update(RANK=str(rank()), WORLD_SIZE=str(world_size()), LOCAL_WORLD_SIZE=str(world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    accelerator = Accelerator(cpu=DEVICE.type == "cpu", **options)
    return accelerator if policy is None else pw.wrap_accelerator(accelerator, policy, backend)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.inner(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self, outputs=16, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(16, outputs)

    def forward(self, x):
        return self.head(self.blocks(x))


def loader(rows=20):
    inputs, targets = torch.randn(2, rows, 16, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, 3 * targets), batch_size=2)


def weights(accelerator, *models):
    states = [accelerator.get_state_dict(model) for model in models]
    return {
        f"{i}.{key}": value.cpu().clone() for i, state in enumerate(states) for key, value in state.items()
    }


def regression(accelerator, order="together", seed=0, optimizer_class=torch.optim.AdamW):
    """An encoder and a decoder under one optimizer and schedule, all built before `prepare`."""
    encoder, decoder = Net(seed=seed), Net(seed=seed + 1)
    encoder.blocks[0].requires_grad_(False)
    params = [param for net in (encoder, decoder) for param in net.parameters() if param.requires_grad]
    groups = [
        {"params": [param for param in params if param.ndim == 2], "weight_decay": 0.1},
        {"params": [param for param in params if param.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = optimizer_class(groups, lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    made = {
        "encoder": encoder,
        "decoder": decoder,
        "optimizer": optimizer,
        "schedule": schedule,
        "data": loader(),
    }
    if order == "together":
        made = dict(zip(made, accelerator.prepare(*made.values()), strict=True))
    else:
        names = (
            ["encoder", "decoder", "optimizer"]
            if order == "models first"
            else ["optimizer", "encoder", "decoder"]
        )
        made = {name: accelerator.prepare(made[name]) for name in [*names, "schedule", "data"]}
    return SimpleNamespace(
        accelerator=accelerator, params=params, models=(made["encoder"], made["decoder"]), **made
    )


def epoch(run, clip="norm", after_step=lambda: None):
    """Returns every rank's losses, each gradient norm and each learning rate."""
    accelerator, log = run.accelerator, []
    for inputs, targets in run.data:
        with accelerator.accumulate(*run.models):
            with accelerator.autocast():
                loss = F.mse_loss(run.decoder(run.encoder(inputs)), targets)
            accelerator.backward(loss)
            if accelerator.sync_gradients and clip == "norm":
                log.append(accelerator.clip_grad_norm_(run.params, 0.5).item())
            if accelerator.sync_gradients and clip == "value":
                accelerator.clip_grad_value_(run.params, 0.1)
            run.optimizer.step()
            run.schedule.step()
            run.optimizer.zero_grad()
        log += [
            *accelerator.gather_for_metrics(loss.detach().repeat(2)).tolist(),
            *run.schedule.get_last_lr(),
        ]
        if accelerator.sync_gradients:
            after_step()
    return log


def gan(accelerator):
    generator, critic = Net(), Net(outputs=1, seed=1)
    for_generator = torch.optim.Adam(generator.parameters(), 1e-2, betas=(0.5, 0.9))
    for_critic = torch.optim.Adam(critic.parameters(), 2e-2, betas=(0.5, 0.9))
    generator, for_generator = accelerator.prepare(generator, for_generator)
    critic, for_critic, data = accelerator.prepare(critic, for_critic, loader())
    for noise, real in data:
        fake = generator(noise)
        for_critic.zero_grad()
        accelerator.backward(F.softplus(-critic(real)).mean())
        accelerator.backward(F.softplus(critic(fake.detach())).mean())
        for_critic.step()
        for_generator.zero_grad()
        accelerator.backward(F.softplus(-critic(fake)).mean())
        for_generator.step()
    return weights(accelerator, generator, critic)


def language_model(accelerator, folder, resume=None):
    """Tied weights, `save_state` on every rank, and `save_pretrained` of the unwrapped model."""
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32,
        n_embd=16,
        n_layer=2,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5)
    data = DataLoader(torch.randint(32, (16, 6)), batch_size=2)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    if resume:
        accelerator.load_state(resume)
    for number in range(1 if resume else 0, 2):
        for tokens in data:
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(folder / f"epoch_{number}")
    accelerator.unwrap_model(model).save_pretrained(
        folder, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
    )
    accelerator.wait_for_everyone()


def diffusion(accelerator, folder, resume=None):
    """diffusers' average, hooks that save with `save_pretrained`, and saves from rank 0 alone."""
    from diffusers import UNet2DModel
    from diffusers.training_utils import EMAModel

    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=4, in_channels=1, out_channels=1,
        block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, add_attention=False,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
    )  # fmt: skip
    average = EMAModel(copy.deepcopy(unet).parameters(), model_cls=UNet2DModel, model_config=unet.config)

    def save(models, states, path):
        if accelerator.is_main_process:
            average.save_pretrained(os.path.join(path, "unet_ema"))
            models[0].save_pretrained(os.path.join(path, "unet"))
            states.pop()

    def load(models, path):
        average.load_state_dict(
            EMAModel.from_pretrained(os.path.join(path, "unet_ema"), UNet2DModel).state_dict()
        )
        average.to(accelerator.device)
        models.pop().load_state_dict(UNet2DModel.from_pretrained(path, subfolder="unet").state_dict())

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-3, eps=1e-4)
    unet, optimizer, data = accelerator.prepare(
        unet, optimizer, DataLoader(torch.randn(8, 1, 4, 4), batch_size=2)
    )
    average.to(accelerator.device)
    if resume:
        accelerator.load_state(resume)
    for number in range(1 if resume else 0, 2):
        for images in data:
            accelerator.backward(F.mse_loss(unet(images, 3).sample, images.flip(-1)))
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            average.step(unet.parameters())
        if accelerator.is_main_process:
            accelerator.save_state(folder / f"checkpoint-{number}")
    if accelerator.is_main_process:
        unet = accelerator.unwrap_model(unet).to(torch.float32)
        average.copy_to(unet.parameters())
        accelerator.save_model(unet, folder)
    accelerator.wait_for_everyone()
