"""The metric `lost_updates`: which steps measure it, and the warning when a run learns little."""

import torch
from torch import nn

from precisionwrap.tools import LostUpdates, warn
from recipes.config import Config
from recipes.training.schedule import is_due, warmup_steps

_EVERY = 10


class LostUpdatesWatch:
    """Call `before_backward`, `before_update` and `after_update` in each step. Most steps measure nothing."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        self._config = config
        self._sample = LostUpdates(model)
        self._is_measuring = self._has_warned = False

    def before_backward(self, step: int, steps: int) -> None:
        first_after_warmup = min(warmup_steps(self._config, steps) + 1, steps)
        self._is_measuring = step == first_after_warmup or is_due(step, _EVERY)
        if self._is_measuring:
            self._sample.expect()

    def before_update(self) -> None:
        if self._is_measuring:
            self._sample.before()

    def after_update(self) -> float | None:
        """The share of this step's updates that rounding lost, if it was measured. Collective."""
        return self._sample.after() if self._is_measuring else None

    def warn_if_many(self, lost: float, step: int, rate: float) -> None:
        is_meant_to_be_small = rate < self._config.optimizer.lr / 2  # as at the ends of a schedule
        if lost <= 0.5 or is_meant_to_be_small or self._has_warned:
            return
        self._has_warned = True
        way_out = "Use policy=bf16_sr, which keeps them in the same memory, or policy=fp32_master."
        if self._config.policy.param_dtype == torch.float32:
            way_out = "Even fp32 cannot hold steps this small: raise optimizer.lr."
        warn(f"Rounding lost {lost:.0%} of step {step}'s updates: little is learnt. {way_out}")
