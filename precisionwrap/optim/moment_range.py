"""Warning when gradients leave the range of 8-bit moments. It needs only the norm, which a step reads anyway."""

import math
from collections.abc import Sequence

import torch

from precisionwrap.errors import warn
from precisionwrap.numerics.rounding import INT8_LARGEST_ROOT, INT8_SMALLEST_ROOT
from precisionwrap.policy import Clip
from precisionwrap.shards.shard import Shard

_MEMORY = 0.999  # like Adam's second moment, the check is not misled by a few faint steps


class MomentRange:
    def __init__(self) -> None:
        self._recent_peak = 0.0
        self._has_warned = False

    def check(self, shards: Sequence[Shard], norm: float, clip: Clip, clipped_by_hand: bool) -> None:
        """`norm` is the one before clipping. If the user has clipped, it only bounds what the update reads."""
        sizes = [s.plan.numel for s in shards if s.plan.state_dtype is torch.int8 and s.plan.numel]
        if self._has_warned or not sizes:
            return
        norm, norm_type = norm if clipped_by_hand else min(norm, clip.max_norm or math.inf), clip.norm_type
        self._recent_peak = max(norm, self._recent_peak * _MEMORY)
        typical = self._recent_peak / sum(sizes) ** (1 / norm_type)
        # The whole norm may lie in the smallest tensor.
        at_worst = norm / min(sizes) ** (1 / norm_type)
        if 0 < typical < INT8_SMALLEST_ROOT:
            self._warn(
                f"Gradients are about {typical:.0e} an element, but 8-bit moments are coarse below "
                f"{INT8_SMALLEST_ROOT:.0e}, so updates differ from Adam's. Use bf16_sr, or scale the loss up."
            )
        elif at_worst > INT8_LARGEST_ROOT and not clipped_by_hand:
            self._warn(
                f"The gradient's norm is {norm:.3g}, but 8-bit moments saturate at {INT8_LARGEST_ROOT:.0f} an "
                "element, so updates may be larger than Adam's. Use bf16_sr, or a clip.max_norm such as 1."
            )

    def _warn(self, message: str) -> None:
        self._has_warned = True
        warn(message)
