"""A Hugging Face model's own loss, computed without ever holding all of its logits.

The head's weight is valid only inside the wrapped model's forward, so the loss is computed there:

1. The head's `forward` is replaced. It returns the mean cross-entropy in place of logits.
2. The model's `loss_function` is replaced. It returns that same mean.
3. The model adds what is its own, such as a router's balancing loss.

Some models scale or cap their logits between 1 and 2. No architecture is named here: `calibrate` measures
what the model does, and one that does anything else keeps its plain loss.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.tools import context_of, plan_of
from recipes.data.batches import Batch, Collator
from recipes.loss.cross_entropy import Squash, cross_entropy
from recipes.loss.probes import padding_matters, sequence, shifts_labels

StandIn = Callable[[Tensor], Tensor]

_TINY = 2.0**-10  # a cap leaves this logit alone, so it shows the scale
_HUGE = 2.0**20  # a cap turns this one into the cap itself
_PROBE_LOGITS = (_TINY, _HUGE, -40.0, -3.0, 1.0, 12.0)


class ChunkedLoss:
    """Make it from the transformers model before `wrap_model`, and `calibrate` it on the wrapped one."""

    def __init__(self, model: Any) -> None:
        self.squash: Squash | None = None  # None is the plain loss
        self._needs_mask = True
        self._shifts_labels = True
        self._head_is_kept = self._head_is_unrounded = False
        self._head = model.get_output_embeddings()
        self._own_loss_function = model.loss_function
        # These are set only during our own forwards, so that generation finds the model as it was.
        self._head_stand_in: StandIn | None = None
        self._loss_stand_in: StandIn | None = None
        self._is_packed = False
        if type(self._head) is nn.Linear:
            model.loss_function = self._loss_function
        model.get_decoder().register_forward_pre_hook(self._hide_mask_if_packed, with_kwargs=True)

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        """The mean over the batch's targets, plus the model's auxiliary losses."""
        squash = self.squash
        if squash is None:
            return self._forward(model, batch).loss
        context = context_of(model)
        means: list[Tensor] = []

        def head(hidden: Tensor) -> Tensor:
            hidden = hidden.flatten(0, -2)
            weight, bias = self._head.weight, self._head.bias

            def score(predictors: Tensor, targets: Tensor) -> Tensor:
                chosen = hidden.index_select(0, predictors)
                return cross_entropy(chosen, weight, bias, targets, squash, self._head_is_unrounded)

            # Ranks that share a sequence take equally many targets, wherever in it those lie.
            with torch.autocast(hidden.device.type, enabled=False) if self._head_is_kept else nullcontext():
                losses = context.share(score, batch.predictors, batch.targets)
            # Shaped as logits are, since the model may go on to scale or slice it.
            means.append(losses.mean().view(1, 1, 1))
            return means[0]

        # The loss is made from the very tensor that the head returned. A head that is sharded on its own
        # gathers its weight for backward when that tensor's gradient arrives.
        with context.whole_head(), self._standing_in(head, loss=lambda logits: means[0].sum()):
            return self._forward(model, batch).loss

    @torch.no_grad()
    def calibrate(self, model: nn.Module, collate: Collator) -> bool:
        """Find what the model does to logits and with padding. False if its loss cannot be chunked."""
        collate = dataclasses.replace(collate, max_width=0)
        self._needs_mask = padding_matters(model, collate)
        self._shifts_labels = shifts_labels(model, collate)
        if type(self._head) is nn.Linear:
            plan = plan_of(model)
            self._head_is_kept = self._head in plan.kept
            self._head_is_unrounded = self._head in plan.fp32_outputs
            # Only now, since wrapping may give the head a forward of the policy's own.
            vars(self._head)["forward"] = functools.partial(self._head_forward, self._head.forward)
            self.squash = self._find_squash(model, collate([[sequence(0, 1)]]))
        return self.squash is not None

    def _find_squash(self, model: nn.Module, batch: Batch) -> Squash | None:
        """Have the head give known logits, and fit a scale and a cap to what reaches the loss."""
        size = self._head.out_features
        given = torch.tensor(_PROBE_LOGITS).repeat(size)[:size]
        arrived, added = self._send_logits(model, batch, given)
        # What the model adds must not come from the logits, as a z-loss does.
        _, added_to_zeros = self._send_logits(model, batch, torch.zeros_like(given))
        if (
            arrived is None
            or arrived.shape != given.shape
            or not math.isclose(added, added_to_zeros, rel_tol=1e-3)
        ):
            return None
        scale, largest = arrived[0].item() / _TINY, arrived[1].item()
        is_capped = largest < scale * _HUGE / 2
        squash = Squash(scale, largest if is_capped else None)
        return squash if torch.allclose(squash.apply_(given), arrived, rtol=1e-4) else None

    def _send_logits(self, model: nn.Module, batch: Batch, logits: Tensor) -> tuple[Tensor | None, float]:
        """What becomes of these logits on their way to the loss function, and what is added to its result."""
        arrived: list[Tensor] = []

        def head(hidden: Tensor) -> Tensor:
            return logits.to(hidden.device).repeat(*hidden.shape[:-1], 1)

        def loss(squashed: Tensor) -> Tensor:
            arrived.append(squashed[0, 0].float().cpu())
            return squashed.new_zeros(())

        with self._standing_in(head, loss):
            added = self._forward(model, batch).loss.item()
        return arrived[0] if len(arrived) == 1 else None, added

    def _forward(self, model: nn.Module, batch: Batch) -> Any:
        inputs = dict(batch.inputs)
        if not self._shifts_labels:
            inputs["labels"] = inputs["labels"].roll(-1, 1)  # the first, which goes last, is never a target
        # A mask costs attention its fastest kernels, so only a model that needs one gets it.
        if self._needs_mask and batch.attention_mask is not None:
            inputs["attention_mask"] = batch.attention_mask
        self._is_packed = "position_ids" in inputs
        try:
            return model(**inputs, use_cache=False)
        finally:
            self._is_packed = False

    def _hide_mask_if_packed(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Attention keeps packed examples apart only if it has no mask. The routers' loss still gets it."""
        if self._is_packed and "attention_mask" in kwargs:
            return args, kwargs | {"attention_mask": None}
        return None

    @contextmanager
    def _standing_in(self, head: StandIn, loss: StandIn) -> Iterator[None]:
        self._head_stand_in, self._loss_stand_in = head, loss
        try:
            yield
        finally:
            self._head_stand_in = self._loss_stand_in = None

    def _head_forward(self, own_forward: StandIn, hidden: Tensor) -> Tensor:
        if self._head_stand_in is not None:
            return self._head_stand_in(hidden)
        return own_forward(hidden)

    def _loss_function(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._loss_stand_in is not None:
            return self._loss_stand_in(logits)
        return self._own_loss_function(logits, *args, **kwargs)
