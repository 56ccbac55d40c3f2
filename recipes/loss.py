"""A Hugging Face model's own loss, without its logits.

Weights are valid only inside the wrapped forward, so the loss is computed there, by the head. The model's
`loss_function` then hands it on, and the model adds what is its own, such as a router's balancing loss.
No architecture is named: what a model does after its head is measured, and where it is more than a scale
and a cap, the model keeps its plain loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recipes.cross_entropy import Squash, cross_entropy
from recipes.data.batches import Batch, Collator
from recipes.data.tokens import Tokens
from recipes.errors import RecipeError

# So small that a cap leaves it alone, so large that it gives the cap itself, and some in between.
_PROBE = (2.0**-10, 2.0**20, -40.0, -3.0, 1.0, 12.0)


class ChunkedLoss:
    """Make it from the transformers model before `wrap_model`, and `calibrate` it on the wrapped one."""

    def __init__(self, model: Any) -> None:
        self.squash: Squash | None = None  # None is the plain loss
        self._head = model.get_output_embeddings()
        self._own_loss = model.loss_function
        # Both are set only during our own forwards, so that generation finds the model as it was.
        self._head_does: Callable[[Tensor], Tensor] | None = None
        self._loss_does: Callable[[Tensor], Tensor] | None = None
        self._result = torch.empty(0)
        if type(self._head) is nn.Linear:
            self._head.forward = self._head_forward  # type: ignore[method-assign, assignment]
            model.loss_function = self._loss_function

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        """The mean over the batch's targets."""
        if self.squash is None:
            return model(**batch.inputs, use_cache=False).loss
        head = partial(self._mean_loss, batch, self.squash)
        return self._forward(model, batch, head, lambda _: self._result.sum()).loss

    @torch.no_grad()
    def calibrate(self, model: nn.Module, collate: Collator) -> bool:
        """Have the head give known logits, and see what reaches the loss. False if it cannot be chunked."""
        if type(self._head) is not nn.Linear:
            return False
        given = torch.tensor(_PROBE).repeat(self._head.out_features)[: self._head.out_features]
        seen: list[Tensor] = []

        def note(logits: Tensor) -> Tensor:
            seen.append(logits[0, 0].float().cpu())
            return logits.new_zeros(())

        batch = collate([[_tokens(0, 1)]])
        output = self._forward(model, batch, lambda h: given.to(h.device).repeat(*h.shape[:-1], 1), note)
        # Anything added to our zero, unless it is the routers', came from the logits.
        if len(seen) != 1 or seen[0].shape != given.shape or (output.loss and output.get("aux_loss") is None):
            return False
        scale, largest = (seen[0][0] / given[0]).item(), seen[0][1].item()
        squash = Squash(scale, largest if largest < scale * _PROBE[1] / 2 else None)
        if torch.allclose(squash.apply_(given.clone()), seen[0], rtol=1e-4):
            self.squash = squash
        return self.squash is not None

    def _forward(
        self, model: nn.Module, batch: Batch, head: Callable[..., Tensor], loss: Callable[..., Tensor]
    ) -> Any:
        self._head_does, self._loss_does = head, loss
        try:
            return model(**batch.inputs, use_cache=False)
        finally:
            self._head_does, self._loss_does, self._result = None, None, torch.empty(0)

    def _mean_loss(self, batch: Batch, squash: Squash, hidden: Tensor) -> Tensor:
        hidden = hidden.flatten(0, -2).index_select(0, batch.predictors)
        losses = cross_entropy(hidden, self._head.weight, self._head.bias, batch.targets, squash)
        # The head returns this very tensor: if it is sharded on its own, its output's gradient gathers it.
        self._result = losses.view(-1, 1, 1).mean(0, keepdim=True)
        return self._result

    def _head_forward(self, hidden: Tensor) -> Tensor:
        return nn.Linear.forward(self._head, hidden) if self._head_does is None else self._head_does(hidden)

    def _loss_function(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._own_loss(logits, *args, **kwargs) if self._loss_does is None else self._loss_does(logits)


@torch.no_grad()
def require_isolation(model: nn.Module, collate: Collator) -> None:
    """Refuse to pack for a model that lets one example reach the next, as recurrent layers do."""

    def reach(packed: bool) -> float:
        """How far the last tokens' logits move when the tokens before them change."""
        logits = []
        for before in ((3, 4, 5, 6), (7, 8, 9, 10)):
            row = [_tokens(*before), _tokens(11, 12)] if packed else [_tokens(*before, 11, 12)]
            inputs = collate([row] * min(collate.batch_size, 2)).inputs  # some kernels pack one row only
            logits.append(model(**inputs, use_cache=False).logits[:, -2:].float())
        return (logits[0] - logits[1]).norm().item()

    # Not zero: experts' products round differently as their batches change.
    if any(collate.world.gather(reach(packed=True) > reach(packed=False) / 5)):
        raise RecipeError(
            "pack is true, but this model lets each example see the one before it. Use pack=false; "
            "with flash attention, batch_size=1 may do."
        )


def _tokens(*ids: int) -> Tokens:
    return Tokens(np.array(ids), np.arange(len(ids)) > 0)
