"""A few numbers that tell whether two runs saw the same batch, and from which it cannot be read back.

Each is a sum over rows, so it does not depend on how ranks and micro-batches divide a step's examples.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from precisionwrap.diagnostics.watch.sampling import scatter

_COLUMNS = 1 << 14
_PROJECTIONS = 4


def fingerprint(tensor: Tensor) -> list[Any]:
    """One exact hash for integers. For floats, which a script may round: their energy and projections."""
    rows = tensor.detach().reshape(len(tensor), -1)
    rows = rows[:, :: rows.shape[1] // _COLUMNS + 1].cpu()
    width = rows.shape[1]
    if not rows.is_floating_point():
        hashes = rows.to(torch.int64).numpy() @ scatter(width)
        # Without this mixing, swapping tokens between rows would leave the sum as it was.
        return [sum(pow(int(value) + 3, 5, 2**31 - 1) for value in hashes)]
    values = np.nan_to_num(rows.double().numpy(), posinf=0.0, neginf=0.0)
    signs = (scatter(width * _PROJECTIONS) >> 30).reshape(width, _PROJECTIONS) * 2.0 - 1.0
    return [float(np.square(values).sum()), *(values.sum(axis=0) @ signs).tolist()]
