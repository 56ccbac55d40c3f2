"""Convolutions see their weights in the layout that the script chose."""

import copy

import torch
from torch import nn

import precisionwrap as pw
from tests.helpers import DEVICE, NO_CLIP, distance, on_ranks, step


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.layouts = nn.Conv2d(3, 4, 3), set()

    def forward(self, x):
        features = self.conv(x)
        self.layouts |= {
            t.is_contiguous(memory_format=torch.channels_last) for t in (self.conv.weight, features)
        }
        return (features.float() - 1).square().mean()


@on_ranks("single", "ddp", policy=["fp32", "bf16_autocast", "bf16_master24"], when=["before", "after"])
def test_forward_sees_channels_last_weights_and_trains_as_plain_torch_does(backend, policy, when):
    net, plain = Net(), Net().to(DEVICE, memory_format=torch.channels_last)
    if when == "before":
        net.to(memory_format=torch.channels_last)
    model = pw.wrap_model(net, pw.load_policy(policy, clip=NO_CLIP), backend)
    model.to(DEVICE, **({"memory_format": torch.channels_last} if when == "after" else {}))
    optimizer = pw.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5), model)
    theirs = torch.optim.SGD(plain.parameters(), lr=0.2, momentum=0.5)
    for images in torch.randn(3, 2, 3, 5, 5).to(DEVICE):
        step(model, optimizer, images)
        plain(images).backward()
        theirs.step()
        theirs.zero_grad()
    assert net.layouts == {True}
    assert copy.deepcopy(model).conv.weight.dtype == torch.float32  # as a moving average of it needs
    assert distance(model.state_dict(), plain.state_dict()) < (1e-6 if policy == "fp32" else 0.01)
