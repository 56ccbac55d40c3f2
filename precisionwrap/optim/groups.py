"""Weight-decay groups."""

from typing import Any

from torch import nn

from precisionwrap.runtime.runtime import runtime_of


def param_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Two groups of trainable parameters: matrices, which decay, and biases and norm weights, which do not.

    What `may_train` names is among them, so it trains once it is unfrozen.
    It goes by each parameter's true shape. FSDP1 shows all as 1-D, so `p.ndim >= 2` would select nothing.
    """
    shards = [shard for shard in runtime_of(model).shards() if shard.plan.trainable]
    return [
        {"params": [shard.param for shard in shards if len(shard.shape) >= 2], "weight_decay": weight_decay},
        {"params": [shard.param for shard in shards if len(shard.shape) < 2], "weight_decay": 0.0},
    ]
