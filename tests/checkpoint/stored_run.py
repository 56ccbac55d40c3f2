"""The run from which the fixtures of format 3, and the state dicts of format 2, were taken after three steps."""

import torch
from torch import nn

import precisionwrap as pw
from tests.helpers import DEVICE

POLICIES = ("fp32_master", "bf16_master24", "bf16_8bit")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.Sequential(nn.Linear(5, 24), nn.LayerNorm(24), nn.Linear(24, 1)), 0

    def forward(self, x):
        self.calls += 1
        return (self.layers(x) - 1).float().square().mean()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def build(policy, backend):
    model = pw.wrap_model(
        Net(), pw.load_policy(policy, loss_scale={"init": 4, "growth_interval": 1}), backend
    )
    return model, pw.wrap_optimizer(torch.optim.AdamW(pw.param_groups(model, 0.1), lr=0.05), model)


def step(model, optimizer, number):
    optimizer.backward(model(torch.arange(number, number + 20.0, device=DEVICE).sin().view(4, 5)))
    optimizer.step()
    optimizer.zero_grad()
