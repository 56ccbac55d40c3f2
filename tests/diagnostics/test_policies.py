"""The doctor on scripts that update in backward, keep an `Ema`, use Muon or are reproducible."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import precisionwrap as pw
from precisionwrap.diagnostics.checks import caveats
from tests.diagnostics.harness import STEPS, findings, read, watch, watch_and_check_bits
from tests.diagnostics.loops import Net, adamw, batches, cross_entropy, train
from tests.helpers import world_size

LAYOUTS = [("single", 1), ("ddp", 2), ("fsdp1", 2), ("fsdp2", 2)]


def lean(backend: str, **overrides: object) -> nn.Module:
    model = pw.wrap_model(Net(), pw.load_policy("bf16_lean", **overrides), backend)
    return train(model, pw.wrap_optimizer(adamw(model), model))


def averaged(backend: str) -> nn.Module:
    model = pw.wrap_model(Net(), "bf16_sr", backend)
    ema = pw.Ema(model, 0.9999, "bfloat16")

    def evaluate(step: int) -> None:
        ema.update()
        with ema.applied(), torch.no_grad():
            model(next(batches())[0])

    return train(model, pw.wrap_optimizer(adamw(model), model), before_forward=evaluate)


def muon(backend: str) -> nn.Module:
    net = Net()
    hidden = [layer.fc.weight for layer in net.layers]
    rest = [name for name, param in net.named_parameters() if all(param is not p for p in hidden)]
    early = torch.optim.Muon(hidden, lr=1e-4) if backend == "fsdp1" else None
    model = pw.wrap_model(net, "bf16_sr", backend)
    params = dict(model.named_parameters())
    optimizers = [
        early or torch.optim.Muon([params[name] for name in params if name not in rest], lr=1e-4),
        torch.optim.AdamW([params[name] for name in rest]),
    ]
    optimizer = pw.wrap_optimizer(optimizers, model)
    pw.describe(model)  # it steps stand-ins, to count their state
    return train(model, optimizer)


def reproducible(backend: str) -> nn.Module:
    """The same four micro-batches a step, on any number of ranks."""
    model = pw.wrap_model(Net(), pw.load_policy("bf16_sr", reproducible=True), backend)
    optimizer, rank = pw.wrap_optimizer(adamw(model), model), torch.distributed.get_rank()
    for step in range(STEPS):
        for index in range(rank, 4, world_size()):
            x = torch.randn(16, 32, generator=torch.Generator().manual_seed(4 * step + index))
            output = model(x)
            optimizer.backward(cross_entropy(output, x[:, :5].argmax(1).to(output.device)) / 4, average=False)
        optimizer.step()
        optimizer.zero_grad()
    return model


def log_all(backend: str, folder: Path) -> None:
    watch_and_check_bits(functools.partial(lean, backend), folder / "lean")
    watch(functools.partial(lean, backend, update_in_backward=False), folder / "late")
    for script in (averaged, muon, reproducible):
        watch(functools.partial(script, backend), folder / script.__name__)


@pytest.mark.slow
def test_sound_scripts_are_seen_whole_and_give_no_finding(ranks: Callable, tmp_path: Path) -> None:
    for backend, size in LAYOUTS:
        ranks(size)(log_all, backend, folder := tmp_path / backend)
        for name in ("lean", "averaged", "muon", "reproducible"):
            run = read(folder / name)
            assert (findings(folder / name), caveats(run), run.steps) == ({}, [], STEPS), (backend, name)
            assert (run.grad_norm > 0).all() and not any(record.averages for record in run.records)

        early, late = read(folder / "lean"), read(folder / "late")
        for name, series in late.tensors.items():
            for key in ("before", "after", "grad", "grad_norm"):
                np.testing.assert_array_equal(getattr(early.tensors[name], key), getattr(series, key))
        np.testing.assert_allclose(
            read(folder / "reproducible").loss, read(tmp_path / "single/reproducible").loss, rtol=1e-6
        )


@pytest.mark.filterwarnings("ignore::precisionwrap.errors.PrecisionWarning")
def test_a_gradient_that_is_used_up_in_backward_is_still_checked(tmp_path: Path) -> None:
    def script() -> None:
        model = pw.wrap_model(Net(), "bf16_lean", "single")
        model.layers[1].fc.weight.register_hook(lambda grad: grad * torch.inf)
        train(model, pw.wrap_optimizer(adamw(model), model))

    watch(script, tmp_path)
    assert findings(tmp_path)["non-finite"].tensors == ["layers.1.fc.weight"]
