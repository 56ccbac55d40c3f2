"""Questions that a few tokens put to a model, so that no list of architectures has to answer them."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from recipes.data.batches import Collator
from recipes.data.tokens import Tokens
from recipes.errors import RecipeError


@contextmanager
def without_float8(model: nn.Module) -> Iterator[None]:
    """Run torchao's float8 layers as plain ones.

    Their scale is taken from a whole tensor, so any token changes how every other one is rounded. A probe would
    take that for attention.
    """
    # By name, since importing torchao takes seconds. FSDP2 may have given a layer a subclass.
    layers: list[Any] = [
        module for module in model.modules() if type(module).__name__.endswith("Float8Linear")
    ]
    for layer in layers:
        layer.forward = functools.partial(nn.Linear.forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def padding_matters(model: nn.Module, collate: Collator) -> bool:
    """Whether the loss depends on what follows a row's last token, as a router's balancing loss does."""
    outputs = []
    for padding in ((5, 6, 7), (8, 9, 10)):
        tokens = Tokens(np.array([3, 4, 11, *padding]), np.array([False, True, True, False, False, False]))
        outputs.append(model(**collate([[tokens]]).inputs, use_cache=False))
    one, other = outputs
    return one.get("aux_loss") is not None or not math.isclose(
        one.loss.item(), other.loss.item(), rel_tol=1e-6
    )


def shifts_labels(model: nn.Module, collate: Collator) -> bool:
    """False for decoders such as BART's, which want each label under the token that predicts it."""
    inputs = collate([[sequence(3, 4, 5)]]).inputs
    # Nothing predicts the first token, so a model that shifts never reads its label.
    other = inputs["labels"].clone()
    other[0, 0] = 6
    losses = [
        model(**inputs | {"labels": labels}, use_cache=False).loss for labels in (inputs["labels"], other)
    ]
    return math.isclose(losses[0].item(), losses[1].item(), rel_tol=1e-6)


@torch.no_grad()
def require_isolation(model: nn.Module, collate: Collator) -> None:
    """Refuse to pack for a model that lets one example reach the next, as recurrent layers do."""
    collate = dataclasses.replace(collate, max_width=0)  # so that the last tokens are not padding

    def reach(packed: bool) -> float:
        """How far the last tokens' logits move when the tokens before them change."""
        logits = []
        for before in ((3, 4, 5, 6), (7, 8, 9, 10)):
            row = [sequence(*before), sequence(11, 12)] if packed else [sequence(*before, 11, 12)]
            inputs = collate([row] * min(collate.batch_size, 2)).inputs  # some kernels pack one row only
            logits.append(model(**inputs, use_cache=False).logits[:, -2:].float())
        return (logits[0] - logits[1]).norm().item()

    # Not zero: experts' products round differently as their batches change.
    if any(collate.world.gather(reach(packed=True) > reach(packed=False) / 5)):
        raise RecipeError(
            "pack is true, but this model lets each example see the one before it. Use pack=false; "
            "with flash attention, batch_size=1 may do."
        )


def sequence(*ids: int) -> Tokens:
    return Tokens(np.array(ids), np.arange(len(ids)) > 0)
