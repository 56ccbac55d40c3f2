"""What `wrap_model` does for long context, in its order."""

import torch
from torch import nn

from precisionwrap.context.batches import SameBatch
from precisionwrap.context.layout import Layout
from precisionwrap.context.probe import find_layout
from precisionwrap.context.split import Split
from precisionwrap.context.trade import Traders
from precisionwrap.errors import PolicyError
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.ranks.purposes import Ranks


def probe(model: nn.Module, policy: Policy, config: BackendConfig, device: torch.device) -> Layout | None:
    """Refuse what cannot be split, and change nothing. `None` if no split is asked for."""
    if config.context == 1:
        return None
    if policy.reproducible:
        raise PolicyError(
            f"backend.context is {config.context}, but reproducible promises the same bits on any layout, and a "
            "split sequence is summed in another order. Turn one of them off."
        )
    return find_layout(model, config.context, device)


def notes(config: BackendConfig, world_size: int) -> list[str]:
    """For `describe`."""
    if config.context == 1:
        return []
    groups = world_size // config.context
    reads = "all read the same data" if groups == 1 else f"the data is split over {groups} such groups"
    return [f"context: {config.context} ranks share each sequence, and {reads}"]


def split(layout: Layout, ranks: Ranks) -> Split:
    """Cut the model's sequences from now on. Collective."""
    installed = Split(layout, Traders(ranks.context), SameBatch(ranks).require)
    installed.install()
    return installed
