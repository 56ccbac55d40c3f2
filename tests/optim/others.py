"""Optimizers other than Adam and SGD, and a model whose gradients are given."""

import itertools

import torch
import transformers
from torch import nn, optim

import precisionwrap as pw
from precisionwrap.runtime.runtime import runtime_of
from tests.helpers import DEVICE, NO_CLIP


class Lion(optim.Optimizer):
    elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                p.sub_(average.lerp(p.grad, 0.1).sign(), alpha=group["lr"])
                average.lerp_(p.grad, 0.01)


class Whitened(optim.Optimizer):
    """Its state has a count, a moment, a list of tensors, and a key that appears in the second step."""

    per_tensor = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.seen = []

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                self.seen.append(tuple(p.shape))
                state, grad = self.state[p], p.grad.reshape(len(p) if p.ndim else 1, -1)
                state["count"] = state.get("count", 0) + 1
                state["sides"] = [grad.square().mean(1, keepdim=True) + state.get("sides", [0.1])[0]]
                if state["count"] > 1:
                    state["sum"] = state.get("sum", 0) + p.grad
                change = (grad / state["sides"][0].sqrt()).view_as(p) + 0.1 * state.get("sum", 0)
                p.sub_(change, alpha=group["lr"] / state["count"] ** 0.1)


# Each at a rate that moves a weight by something like `lr`, for gradients of about 1.
OPTIMIZERS = {
    "SGD": lambda params, lr, **more: optim.SGD(params, lr / 4, momentum=0.8, **more),
    "Adam": lambda params, lr, **more: optim.Adam(params, lr, amsgrad=True, **more),
    "AdamW": lambda params, lr, **more: optim.AdamW(params, lr, weight_decay=0.1, **more),
    "Adadelta": lambda params, lr, **more: optim.Adadelta(params, lr * 200, **more),
    "Adagrad": lambda params, lr, **more: optim.Adagrad(params, lr * 3, initial_accumulator_value=2, **more),
    "Adamax": lambda params, lr, **more: optim.Adamax(params, lr, **more),
    "ASGD": lambda params, lr, **more: optim.ASGD(params, lr, t0=1, **more),
    "NAdam": lambda params, lr, **more: optim.NAdam(params, lr, **more),
    "RAdam": lambda params, lr, **more: optim.RAdam(params, lr, weight_decay=0.1, **more),
    "RMSprop": lambda params, lr, **more: optim.RMSprop(params, lr / 8, momentum=0.5, centered=True, **more),
    "Rprop": lambda params, lr, **more: optim.Rprop(params, lr, step_sizes=(lr / 10, lr * 2), **more),
    "Lion": Lion,
    "Muon": lambda params, lr: optim.Muon([p for p in params if p.ndim == 2], lr * 5),
    "Adafactor": lambda params, lr, **more: optim.Adafactor(params, lr, weight_decay=0.1, **more),
    "transformers": lambda params, lr: transformers.Adafactor(params, lr, relative_step=False, beta1=0.5),
    "Whitened": Whitened,
}
PER_TENSOR = ["Muon", "Adafactor", "transformers", "Whitened"]
ELEMENTWISE = [name for name in OPTIMIZERS if name not in PER_TENSOR]


class Given(nn.Module):
    """Ragged and empty shards, a scalar, and a norm's weight, which stays whole and in fp32."""

    SHAPES = ((7, 19), (1, 45), (37,), (2, 3, 5), (), (19, 7), (11, 1))

    def __init__(self, shapes=SHAPES):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for index, shape in enumerate(shapes):
            values = (1 + torch.rand(shape, generator=generator)).bfloat16().float()
            self.register_parameter(f"w{index}", nn.Parameter(values))
        self.norm = nn.RMSNorm(5)


def build(name, policy, backend, lr=1e-2, mesh=None, shapes=Given.SHAPES, options=None, **overrides):
    """The optimizer is built before wrapping, except on fsdp2, which replaces the parameters."""
    model, make = Given(shapes), lambda: OPTIMIZERS[name](list(model.parameters()), lr, **(options or {}))
    inner = None if backend == "fsdp2" else make()
    policy = pw.load_policy(policy, **{"clip": NO_CLIP, "dither": False, **overrides})
    model = pw.wrap_model(model, policy, backend, mesh=mesh)
    return model, pw.wrap_optimizer(inner or make(), model)


def gradient(name, shape, step):
    """One that bf16 holds, with a steady part and a changing one."""
    steady, changing = (
        torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode()) * 1000 + seed))
        for seed in (999, step)
    )
    return (steady + 0.3 * changing).bfloat16().float().to(DEVICE)


def give_gradients(model, step):
    for shard in runtime_of(model).shards():
        if shard.param.numel():  # as after a backward, an empty flat piece has none
            shard.param.grad = torch.zeros_like(shard.param)
            shard.grad.copy_(gradient(shard.name, shard.shape, step).view(-1)[shard.start : shard.stop])


def run(model, optimizer, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(model, optimizer)


def run_plain(name, steps, lr=1e-2, shapes=Given.SHAPES):
    """The reference: torch alone, in fp32."""
    model = Given(shapes).to(DEVICE)
    optimizer = OPTIMIZERS[name](list(model.parameters()), lr)
    for step in steps:
        for key, param in model.named_parameters():
            param.grad = gradient(key, param.shape, step)
        optimizer.step()
    return {key: param.detach().cpu() for key, param in model.named_parameters()}


def snapshot(model, optimizer):
    """Whole weights, hidden bits and state, whatever the layout. Ranks that hold the same must agree."""
    from precisionwrap.internals.nested import tensors_in
    from precisionwrap.optim.state.layout import split

    runtime, mine = runtime_of(model), []
    for shard in runtime.shards():
        if shard.start < shard.stop:
            moments, rest = split(optimizer.state.get(shard.param, {}), shard)
            ranged = {"": shard.local, ":hidden": shard.hidden}
            ranged |= {f":{key}": shard.flat(moment) for key, moment in moments.items()}
            mine += [
                (shard.name + key, shard.start, t.cpu().clone()) for key, t in ranged.items() if t is not None
            ]
            for key, value in rest.items():
                whole = tensors_in(value)[0] if tensors_in(value) else torch.tensor(value)
                whole = whole.float() if key == "step" else whole
                mine.append((f"{shard.name}:{key}", 0, whole.cpu().flatten().clone()))
    parts = {}
    for name, start, values in itertools.chain(*runtime.ranks.all.gather(mine)):
        assert torch.equal(parts.setdefault(name, {}).setdefault(start, values), values), name
    return {name: torch.cat([ranges[start] for start in sorted(ranges)]) for name, ranges in parts.items()}
