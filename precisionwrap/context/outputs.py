"""Whole results from slices: the decoder's outputs, and the loss."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from precisionwrap.context.attention import SplitMask
from precisionwrap.context.trade import Traders
from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import map_tensors


@torch_private.never_compiled
def join_outputs(output: Any, mask: SplitMask) -> None:
    """Make the decoder's outputs whole, in place."""
    from transformers import Cache

    traders, mine = mask.traders, len(mask.tokens.ranges[mask.traders.rank])
    last = output.last_hidden_state

    def join(states: Tensor) -> Tensor:
        if states is last and output.last_hidden_state is not last:
            return output.last_hidden_state
        if states.ndim == 2:  # most routers put the rows end to end
            return join(states.view(len(last), mine, -1)).flatten(0, 1)
        return traders.join(states, 1, mask.length) if states.shape[1] == mine else states

    # A router's balancing loss is a product of means over the batch, so it needs all the tokens' logits.
    for name in ("last_hidden_state", "hidden_states", "router_logits"):
        if output.get(name) is not None:
            output[name] = map_tensors(join, output[name])
    for name, value in list(output.items()):
        if isinstance(value, Cache):
            output[name] = NoCache()


def loss_of_slices(
    traders: Traders, own: Callable[..., Tensor], /, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The whole batch's loss, from this rank's slice of the logits."""
    ignored = kwargs.get("ignore_index", -100)
    targets = kwargs.get("shift_labels")
    if targets is None:  # Shift before cutting: a slice's last token predicts the next slice's first.
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=ignored)
    if kwargs.get("num_items_in_batch") is None:
        kwargs["num_items_in_batch"] = (targets != ignored).sum()
    part = own(logits, traders.cut(labels, 1), *args, **kwargs | {"shift_labels": traders.cut(targets, 1)})
    return traders.join(part.view(1), 0, traders.size).sum()


class NoCache:
    """Is returned in place of a key-value cache that holds only a slice."""

    class Error(PolicyError, AttributeError):
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise self.Error(
            "This cache comes from a forward whose sequence was split by backend.context, so it is not whole. "
            "Call the model in evaluation mode with use_cache=True, or use generate."
        )
