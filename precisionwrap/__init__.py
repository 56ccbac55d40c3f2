"""One mixed-precision policy, with the same arithmetic on DDP, FSDP1, FSDP2 and one process."""

from precisionwrap.averages.ema import Ema
from precisionwrap.checkpoint.load import load_checkpoint
from precisionwrap.checkpoint.save import save_checkpoint
from precisionwrap.clipping.clip import clip_grad_norm_
from precisionwrap.describe import describe
from precisionwrap.errors import CheckpointError, PolicyError, PrecisionWarning
from precisionwrap.exporting.write import export
from precisionwrap.integrations import wrap_accelerator, wrap_trainer
from precisionwrap.optim.groups import param_groups
from precisionwrap.optim.optimizer import wrap_optimizer
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.policy.sources import load_policy
from precisionwrap.runtime.whole_tensors import full_grads, full_state_dict
from precisionwrap.wrap import data_split, no_sync, wrap_model

__version__ = "0.3.0"

__all__ = [
    "BackendConfig",
    "CheckpointError",
    "Ema",
    "Policy",
    "PolicyError",
    "PrecisionWarning",
    "clip_grad_norm_",
    "data_split",
    "describe",
    "export",
    "full_grads",
    "full_state_dict",
    "load_checkpoint",
    "load_policy",
    "no_sync",
    "param_groups",
    "save_checkpoint",
    "wrap_accelerator",
    "wrap_model",
    "wrap_optimizer",
    "wrap_trainer",
]
