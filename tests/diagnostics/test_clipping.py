"""A clip of scaled gradients is a finding for any threshold and scale, unless it does what it would unscaled."""

import math
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from precisionwrap.diagnostics.checks import caveats
from tests.diagnostics.cases import scaled_by_hand
from tests.diagnostics.harness import findings, read, watch
from tests.diagnostics.loops import Net, adamw, cross_entropy, train
from tests.helpers import DEVICE

CODE = "clip-before-unscale"


def clip_while_scaled(
    folder: Path,
    limit: Callable[[GradScaler], float],
    scale: float,
    norm: float = 100,
    grow_every: int = 2000,
) -> list[str]:
    """The codes that are found. The unscaled gradient's norm is about `norm`."""
    model, scaler = Net(), GradScaler(DEVICE.type, init_scale=scale, growth_interval=grow_every)

    def script() -> None:
        train(
            model,
            adamw(model),
            scaler=scaler,
            steps=3,
            loss_of=lambda output, target: cross_entropy(output, target) * norm,
            before_step=lambda step: nn.utils.clip_grad_norm_(model.parameters(), limit(scaler)),
        )

    watch(script, folder)
    return list(findings(folder))


PAIRS = [(35, 512), (1000, 1024), (100, 2), (1, 2), (0.25, 128), (0.001, 65536), (35, 1000), (80, 0.25)]


@pytest.mark.parametrize(("limit", "scale"), PAIRS)
def test_a_threshold_that_ignores_the_scale(limit: float, scale: float, tmp_path: Path) -> None:
    assert clip_while_scaled(tmp_path, lambda scaler: limit, scale) == [CODE]
    assert findings(tmp_path)[CODE].evidence == {"max_norm": limit, "loss_scale": scale}


@pytest.mark.parametrize(("limit", "scale"), PAIRS)
def test_a_threshold_that_is_multiplied_by_the_scale(limit: float, scale: float, tmp_path: Path) -> None:
    assert clip_while_scaled(tmp_path, lambda scaler: limit * scaler.get_scale(), scale) == []


def test_a_script_that_only_logs_its_scale(tmp_path: Path) -> None:
    assert clip_while_scaled(tmp_path, lambda scaler: scaler.get_scale() and 35, 512) == [CODE]


def test_a_threshold_that_looks_multiplied_is_a_note(tmp_path: Path) -> None:
    assert clip_while_scaled(tmp_path, lambda scaler: 512, 512) == []
    assert any("taken to be 1 times the loss scale" in note for note in caveats(read(tmp_path)))


@pytest.mark.parametrize("follows", [False, True])
def test_a_threshold_must_follow_a_scale_that_changes(follows: bool, tmp_path: Path) -> None:
    limit = GradScaler.get_scale if follows else lambda scaler: 512
    assert clip_while_scaled(tmp_path, limit, 512, grow_every=1) == ([] if follows else [CODE])
    assert caveats(read(tmp_path)) == []


@pytest.mark.parametrize("limit", [5, math.inf])
def test_a_clip_that_nothing_reaches_is_at_most_a_note(limit: float, tmp_path: Path) -> None:
    assert clip_while_scaled(tmp_path, lambda scaler: limit, 512, norm=1e-3) == []
    assert sum("did not reach" in note for note in caveats(read(tmp_path))) == math.isfinite(limit)


def test_a_clip_whose_every_step_overflows(tmp_path: Path) -> None:
    model, scaler = Net(), GradScaler(DEVICE.type, init_scale=2.0**40)

    def clip(step: int) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 35)

    watch(lambda: train(model, autocast=torch.float16, scaler=scaler, before_step=clip, steps=2), tmp_path)
    assert list(findings(tmp_path)) == [CODE]


@pytest.mark.parametrize(("limit", "codes"), [(35, [CODE]), (0.25 * 128, [])])
def test_a_scale_that_is_written_by_hand(limit: float, codes: list[str], tmp_path: Path) -> None:
    watch(lambda: scaled_by_hand(lambda params: nn.utils.clip_grad_norm_(params, limit), True), tmp_path)
    assert list(findings(tmp_path)) == codes
