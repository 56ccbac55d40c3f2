"""No backward uses a weight that is newer than its forward."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import precisionwrap as pw
from tests.helpers import DEVICE, NO_CLIP, distance, on_ranks


class Net(nn.Module):
    def __init__(self, seed, recomputes=False):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.recomputes = recomputes
        self.bfloat16().float()

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return x


def noise():
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_()


@on_ranks(policy=["bf16_sr", "fp32_master"], change=["step", "load"], recomputes=[False, True])
def test_a_change_between_forward_and_backward_is_unseen_or_an_error(backend, policy, change, recomputes):
    model = pw.wrap_model(Net(0, recomputes), policy, backend)
    optimizer = pw.wrap_optimizer(torch.optim.SGD(model.parameters(), 1.0), model)
    before, after = noise(), noise()
    model(before).sum().backward()
    loss = model(after).sum()
    optimizer.step() if change == "step" else model.load_state_dict(Net(1).state_dict())
    # Only a cast copy outlives the change.
    if policy == "fp32_master" and backend in ("single", "ddp") and not recomputes:
        loss.backward()
        assert torch.equal(after.grad, before.grad)
        return
    with pytest.raises((RuntimeError, pw.PolicyError), match="modified by an inplace|as forward saw it"):
        loss.backward()


def gan_update(policy, backend, shares_graph, recomputes=False):
    """Both backwards, and then both steps. Returns the generator's movement."""
    nets = [Net(0), Net(1, recomputes)]
    nets = [pw.wrap_model(net, policy, backend) if policy else net.to(DEVICE) for net in nets]
    optimizers = [torch.optim.SGD(net.parameters(), 10.0) for net in nets]
    if policy:
        optimizers = [pw.wrap_optimizer(*pair) for pair in zip(optimizers, nets, strict=True)]
    backwards = [getattr(optimizer, "backward", torch.Tensor.backward) for optimizer in optimizers]
    generator, critic = nets
    fake = generator(noise())
    score = critic(fake)
    if shares_graph:
        backwards[1](score.square().mean(), retain_graph=True, inputs=list(critic.parameters()))
        backwards[0](-score.mean(), inputs=list(generator.parameters()))
    else:
        backwards[1](critic(fake.detach()).square().mean())
        backwards[0](-score.mean())
    for optimizer in optimizers:
        optimizer.step()
    return {k: v.float().cpu() - Net(0).state_dict()[k] for k, v in generator.state_dict().items()}


@on_ranks("single", "ddp")
def test_a_graph_that_is_kept_puts_off_the_early_update(backend):
    assert distance(gan_update("bf16_lean", backend, True), gan_update(None, backend, True)) < 0.03


@on_ranks("single", "ddp", "fsdp2", recomputes=[False, True])
def test_another_graph_over_weights_that_backward_has_updated_is_refused(backend, recomputes):
    policy = pw.load_policy("bf16_sr", clip=NO_CLIP, update_in_backward=True)
    with pytest.raises(pw.PolicyError, match="update_in_backward.*retain_graph=True"):
        gan_update(policy, backend, False, recomputes)
