"""The only code that names DDP, FSDP1, FSDP2 or DTensor."""

import torch
from torch import nn

from precisionwrap.backends.base import Backend
from precisionwrap.base import modules
from precisionwrap.errors import PolicyError


def backend_class(name: str) -> type[Backend]:
    # Imported here, because FSDP takes most of a second to import.
    from precisionwrap.backends.ddp import Ddp
    from precisionwrap.backends.fsdp1 import Fsdp1
    from precisionwrap.backends.fsdp2 import Fsdp2

    return {"single": Backend, "ddp": Ddp, "fsdp1": Fsdp1, "fsdp2": Fsdp2}[name]


def refuse_parallel(model: nn.Module) -> None:
    """Raise if something else has already spread the model over ranks or devices."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel, FSDPModule)
    for name, module in modules.named_modules(model):
        if isinstance(module, wrappers):
            raise PolicyError(
                f"{name or 'The model'} is already a {type(module).__name__}. "
                "Pass the plain model, and choose the wrapper with `backend`."
            )
    for name, param in model.named_parameters():
        if isinstance(param, DTensor):
            raise PolicyError(
                f"{modules.clean(name)} is a DTensor, and tensor-parallel models are not supported. "
                "Pass the model whole, and shard it with backend fsdp2."
            )


def has_float8(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.get_device_capability(device) >= ((9, 4) if torch.version.hip else (8, 9))
