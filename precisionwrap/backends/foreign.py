"""Refusing a model that something else spreads over ranks, before wrapping or after."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor, nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules

_OUTER_DDP = (
    "DistributedDataParallel was put around a wrapped model, whose gradients are averaged over ranks already. "
    "Remove it. With accelerate use wrap_accelerator in place of wrap_model, and with a Trainer wrap_trainer."
)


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


def forbid_outer_ddp(model: nn.Module) -> None:
    """Make DDP's constructor refuse the model, before it overwrites each rank's shards with rank 0's."""
    vars(model)["_ddp_params_and_buffers_to_ignore"] = _RefusesDdp()


def refuse_outer_ddp(params: Iterable[Tensor]) -> None:
    """Raise if this forward runs inside a DDP that holds the model as one of its parts."""
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is not None and ddp.process_group.size() > 1:
        held = {id(param) for param in ddp._module_parameters}
        if any(id(param) in held for param in params):
            raise PolicyError(_OUTER_DDP)


class _RefusesDdp:
    """Stands for the list of names that DDP's constructor reads first of all."""

    def __iter__(self) -> NoReturn:
        raise PolicyError(_OUTER_DDP)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # a copy of the model is outside the policy
