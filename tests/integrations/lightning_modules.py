"""Small LightningModules, written as Lightning's own tutorials write them."""

import logging
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from precisionwrap.integrations.lightning import PolicyStrategy
from tests.helpers import rank, world_size

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Net(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 8), nn.Linear(8, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()) for _ in range(2)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.seen, self.dtypes = [], set()

    def note(self, loss):
        self.seen.append(loss.item())
        self.dtypes.add(loss.dtype)
        return loss


class Regressor(Base):
    def __init__(self):
        super().__init__()
        self.net = Net(4, 4)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return self.note((self.net(batch[0]) - 1).square().mean())

    def validation_step(self, batch, index):
        self.log("loss", self.note(F.mse_loss(self.net(batch[0]), batch[1])), sync_dist=True)

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if (p.ndim > 1) == wide], "weight_decay": 0.5 * wide}
            for wide in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.02, eps=1e-3)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        ]


class Filtering(Regressor):
    """Leaves a frozen layer out of its checkpoints, and keeps only the keys that it knows."""

    def __init__(self):
        super().__init__()
        self.strict_loading = False
        self.net.first.requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.first.weight"]
        checkpoint["state_dict"] = {name: tensor.cpu() for name, tensor in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, checkpoint):
        keys = ("state_dict", "optimizer_states", "lr_schedulers", "loops", "epoch", "global_step")
        known = {key: checkpoint[key] for key in keys}
        checkpoint.clear()
        checkpoint.update(known)


class WithBackbone(Base):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Net(4, 4), nn.Linear(4, 1)
        self.register_buffer("inputs", torch.randn(3, 4))
        for param in self.backbone.parameters():
            param.data += 0.1 * torch.randn_like(param)  # Lightning takes equal values for one parameter

    def training_step(self, batch, index):
        return (self.head(self.backbone(self.inputs + index)) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.005, momentum=0.5)


class Adversaries(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = Net(4, 4), Net(4, 1)
        self.register_buffer("batches", torch.zeros(()))

    def training_step(self, batch, index):
        noise, real = batch
        self.batches += 1
        losses = [
            lambda: F.softplus(-self.critic(self.generator(noise))).mean(),
            lambda: (
                F.softplus(self.critic(self.generator(noise).detach())) + F.softplus(-self.critic(real))
            ).mean(),
        ]
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.note(loss()))
            self.clip_gradients(optimizer, 0.2)
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def validation_step(self, batch, index):
        self.note(self.critic(batch[1]).mean())

    def configure_optimizers(self):
        return [
            torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.5) for part in (self.generator, self.critic)
        ]


class StartedRanks(LightningEnvironment):
    creates_processes_externally = True


def loader(seed):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(TensorDataset(*torch.randn(2, 16, 4, generator=generator)), batch_size=2)


def trainer(folder, policy=None, backend="auto", keep=0, **options):
    """On this group of ranks. Without a policy it is plain Lightning."""
    os.environ["LOCAL_RANK"] = str(rank())
    plain = "ddp_find_unused_parameters_true" if world_size() > 1 else "auto"
    return lightning.Trainer(
        strategy=plain if policy is None else PolicyStrategy(policy, backend),
        devices=world_size(), plugins=[StartedRanks()], max_epochs=2, logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing=bool(keep),
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=keep)] if keep else [], **options,
    )  # fmt: skip
