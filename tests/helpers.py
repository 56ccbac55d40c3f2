"""Small models and checks that many tests share."""

import contextlib
import importlib
import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import precisionwrap as pw

DISTRIBUTED = ("ddp", "fsdp1", "fsdp2")
SHARDED = ("fsdp1", "fsdp2")
NO_CLIP = {"max_norm": None}
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def on_ranks(*layouts, **cases):
    """Make a function a test, whose body runs on real ranks with `backend` as its first argument.

    A layout is a backend's name (on two ranks, or on one for `single`), or a (backend, ranks) pair.
    Keywords give lists of values for further arguments, and `tmp_path` is shared by the ranks.
    """
    layouts = layouts or ("single", *DISTRIBUTED)
    layouts = [(item, 1 if item == "single" else 2) if isinstance(item, str) else item for item in layouts]

    def decorate(body):
        wanted = inspect.signature(body).parameters

        def test(ranks, tmp_path, layout, case):
            values = {"backend": layout[0], "tmp_path": tmp_path, **case}
            ranks(layout[1])(_run_body, body.__module__, body.__name__, {k: values[k] for k in wanted})

        grid = [dict(zip(cases, row, strict=True)) for row in itertools.product(*cases.values())]
        test.body = body
        test = pytest.mark.parametrize(
            "case", grid, ids=["-".join(map(str, c.values())) or "" for c in grid]
        )(test)
        return pytest.mark.parametrize("layout", layouts, ids=[f"{name}x{size}" for name, size in layouts])(
            test
        )

    return decorate


def _run_body(module, name, arguments):
    getattr(importlib.import_module(module), name).body(**arguments)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def gathered(value):
    values = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


class Dot(nn.Module):
    """The loss is `sum(w * x)`, so the gradient is `x`."""

    def __init__(self, values):
        super().__init__()
        self.w = nn.Parameter(torch.as_tensor(values, dtype=torch.float32).clone())

    def forward(self, x):
        return (self.w * x).float().sum()


def wrapped_sgd(model, policy, backend, lr=1.0, **overrides):
    model = pw.wrap_model(model, pw.load_policy(policy, **overrides), backend)
    return model, pw.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=lr), model)


def step(model, optimizer, *inputs):
    optimizer.backward(model(*inputs))
    optimizer.step()
    optimizer.zero_grad()


def assert_identical(got, expected):
    assert got.keys() == expected.keys()
    different = [k for k in got if got[k].dtype != expected[k].dtype or not torch.equal(got[k], expected[k])]
    assert not different


def distance(got, expected):
    """The relative error of a dict of tensors, taken as one vector."""
    assert got.keys() == expected.keys()
    error = sum((got[k].double() - expected[k].double()).square().sum() for k in expected)
    return float(error / sum(v.double().square().sum() for v in expected.values())) ** 0.5


def eager():
    """Updates and norms run as the eager code that specifies their kernels."""
    return torch._dynamo.config.patch(disable=True)


@contextlib.contextmanager
def collectives():
    """Records each collective that torch really runs, as (name, dtype)."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                first = tree_leaves(args)[0]
                seen.append((func.__name__.split(".")[0].strip("_"), first.dtype))
            return func(*args, **(kwargs or {}))

    with Watch():
        yield seen
