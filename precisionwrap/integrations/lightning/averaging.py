"""Lightning's callbacks that average weights, for a model that is stored in 16 bits."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn

from precisionwrap.averages import stock_averages
from precisionwrap.policy import Policy


def keep_in_fp32(callbacks: Iterable[Any], policy: Policy) -> None:
    if policy.update == "nearest":
        return
    for callback in callbacks:
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            stock_averages.widen(callback._average_model.parameters())
        if isinstance(callback, WeightAveraging):
            callback._swap_models = _LosslessSwap(callback)


class _LosslessSwap:
    """For each validation the callback swaps its average into the model and back, which would round it."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._unrounded: list[Tensor] = []  # in host memory, while the model holds the average

    def __call__(self, module: nn.Module) -> None:
        averages = list(self._callback._average_model.parameters())
        earlier = self._unrounded
        self._unrounded = [] if earlier else [average.data.to("cpu", copy=True) for average in averages]
        type(self._callback)._swap_models(self._callback, module)
        for average, values in zip(averages, earlier, strict=False):
            average.data.copy_(values)
