"""Noticing torch's own `clip_grad_norm_`, left in a loop where it would clip by the wrong norm."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from precisionwrap.backends import Backend
from precisionwrap.base import torch_private
from precisionwrap.errors import warn
from precisionwrap.shards.shard import Shard


class _Witness(NamedTuple):
    """A gradient as backward left it. Clipping multiplies every gradient in place, so one is enough."""

    shard: Shard
    grad: "weakref.ref[Tensor]"
    version: int
    sample: Tensor | None
    danger: str


class ForeignClip:
    def __init__(self, backend: Backend, trainable: list[Shard]) -> None:
        self._backend, self._trainable = backend, trainable
        self._witness: _Witness | None = None
        # Where torch does not count the change, values are compared. That is a read, so it is done only once.
        self._needs_sample = not backend.counts_changes

    def after_backward(self, *, scaled: bool, local: bool) -> None:
        self._witness = None
        danger = self._danger(scaled, local)
        shard = next((shard for shard in self._trainable if shard.param.grad is not None), None)
        if danger and shard is not None and (grad := shard.param.grad) is not None:
            sample = self._sample() if self._needs_sample else None
            self._witness = _Witness(shard, weakref.ref(grad), torch_private.version(grad), sample, danger)

    def forget(self) -> None:
        self._witness = None

    def check(self) -> None:
        witness, self._witness = self._witness, None
        if witness is None or (grad := witness.grad()) is None or grad is not witness.shard.param.grad:
            return
        changed = torch_private.version(grad) != witness.version
        if witness.sample is not None and witness.sample.isfinite():
            changed, self._needs_sample = changed or bool(self._sample() != witness.sample), False
        if changed:
            warn(
                f"Other code changed the gradients in place while {witness.danger}. If that was torch's "
                "clip_grad_norm_, it clipped by the wrong norm: call precisionwrap.clip_grad_norm_(model, "
                "max_norm) in its place."
            )

    def _danger(self, scaled: bool, local: bool) -> str | None:
        if scaled:
            return "they still carried the loss scale"
        if self._backend.shard_count > 1 and not self._backend.keeps_shapes:
            return "each rank saw only its own pieces"
        if local and self._backend.world.size > 1:
            return "ranks had not averaged them yet"
        return None

    def _sample(self) -> Tensor:
        grads = [grad for shard in self._trainable if (grad := shard.grad) is not None]
        return torch.cat([grad[:: len(grad) // 64 + 1].float() for grad in grads]).abs().sum()
