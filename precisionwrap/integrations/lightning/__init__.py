"""PyTorch Lightning under a policy: `lightning.Trainer(strategy=PolicyStrategy("bf16_sr"))`."""

from precisionwrap.integrations.lightning.strategy import PolicyStrategy

__all__ = ["PolicyStrategy"]
