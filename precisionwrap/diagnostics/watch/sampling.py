"""A fixed number of elements from each tensor: the same ones on every rank, backend and machine."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from precisionwrap.backends.observe import LocalRange
from precisionwrap.diagnostics.records import SAMPLES, Array

HALVES = (torch.float16, torch.bfloat16)
_CHUNK = 1 << 18


def scatter(count: int) -> NDArray[np.int64]:
    """Patternless integers below 2**31. Traces depend on them, and a library's generator may change."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(33)).astype(np.int64)


def positions(numel: int) -> NDArray[np.int64]:
    """One flat index in each of `SAMPLES` equal stretches. An even stride would stay in one column."""
    count = min(numel, SAMPLES)
    edges = np.arange(count + 1) * numel // max(count, 1)
    return edges[:-1] + scatter(count) % np.diff(edges)


def locate(piece: LocalRange) -> tuple[list[int], Tensor]:
    """Which of the whole tensor's samples lie in this piece, and their flat indices within it."""
    flat = positions(math.prod(piece.shape))
    size, offset = np.array(piece.size or (1,)), np.array(piece.offset or (0,))
    whole = flat[:, None] if len(size) == 1 else np.stack(np.unravel_index(flat, piece.shape), axis=1)
    inside = whole - offset
    slots = np.flatnonzero(((inside >= 0) & (inside < size)).all(axis=1))
    strides = np.array([math.prod(size[axis + 1 :]) for axis in range(len(size))])
    return slots.tolist(), torch.from_numpy(inside[slots] @ strides)


def norm(tensor: Tensor) -> Tensor:
    """The 2-norm in float32, which is not finite if any element is not."""
    # A CPU would first copy the whole tensor to float32, and its long sums are inexact.
    if tensor.is_cpu and tensor.numel() > _CHUNK and tensor.is_contiguous():
        tensor = torch.stack([norm(chunk) for chunk in tensor.view(-1).split(_CHUNK)])
    if tensor.dtype == torch.float64:
        return torch.linalg.vector_norm(tensor).float()
    return torch.linalg.vector_norm(tensor, dtype=torch.float32)


def to_host(vectors: Sequence[Tensor | None]) -> list[Array | None]:
    """Float32 arrays, in one transfer: waiting for the device once a tensor would cost the most."""
    present = _on_one_device([vector for vector in vectors if vector is not None])
    joined = torch.cat(present).float().cpu().numpy() if present else np.empty(0, np.float32)
    ends = itertools.accumulate((vector.shape[0] for vector in present), initial=0)
    parts = (joined[start:stop] for start, stop in itertools.pairwise(ends))
    return [None if vector is None else next(parts) for vector in vectors]


def read_numbers(scalars: list[Tensor]) -> list[float]:
    return torch.stack(_on_one_device(scalars)).tolist() if scalars else []


def _on_one_device(tensors: list[Tensor]) -> list[Tensor]:
    devices = {tensor.device for tensor in tensors}
    return [tensor.to(tensors[0].device) for tensor in tensors] if len(devices) > 1 else tensors


def is_arithmetic(tensor: Tensor) -> bool:
    """Floating, and wide enough to have kernels of its own, which float8 is not."""
    return tensor.is_floating_point() and tensor.element_size() > 1
