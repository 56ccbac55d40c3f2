"""What the ranks tell each other after a step. One collective and one host sync carry all of it."""

import math
import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from precisionwrap.tools import Group
from recipes.training.fingerprint import combine


@dataclass(frozen=True)
class Report:
    """The same on every rank.

    Attributes:
        loss: The sum of all micro-batches' parts.
        peak_gib: The highest rank's peak of memory.
        stop_signal: The number of a signal that any rank has got, or 0.
        save_is_due: Whether any rank's clock asks for a save.
        fingerprint: Of the weights, if the ranks gave their parts of it.
    """

    loss: float
    peak_gib: float
    stop_signal: int
    save_is_due: bool
    fingerprint: str | None


def gather_report(
    world: Group, losses: list[Tensor], stop_signal: int, save_is_due: bool, fingerprint: Tensor | None
) -> Report:
    """From this rank's fp32 losses and its int64 part of the fingerprint, which are still on the device."""
    # The values travel as bytes, since their dtypes differ. `layout` says how to read them again.
    layout = np.dtype(
        [
            ("stop_signal", np.float32),
            ("save_is_due", np.float32),
            ("peak_gib", np.float32),
            ("losses", np.float32, (len(losses),)),
            ("fingerprint", np.int64, (0 if fingerprint is None else 1,)),
        ]
    )
    from_host = (stop_signal, save_is_due, peak_memory(world.device) / 2**30)
    # `new_full` fills on the device. Copying a tensor there would be another sync.
    floats = [losses[0].new_full((), value) for value in from_host] + losses
    message = torch.stack(floats).view(torch.uint8)
    if fingerprint is not None:
        message = torch.cat([message, fingerprint.view(torch.uint8)])

    ranks = world.stack(message).cpu().numpy().view(layout)
    return Report(
        loss=exact_sum(ranks["losses"].ravel().tolist()),
        peak_gib=float(ranks["peak_gib"].max()),
        stop_signal=int(ranks["stop_signal"].max()),
        save_is_due=bool(ranks["save_is_due"].any()),
        fingerprint=None if fingerprint is None else combine(ranks["fingerprint"].ravel().tolist()),
    )


def exact_sum(values: list[float]) -> float:
    """The same in any order. `fsum` alone would raise where infinities of both signs meet."""
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)


def peak_memory(device: torch.device) -> int:
    """Bytes of tensors on an accelerator, or of the whole process on a CPU."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
