"""Which device a rank takes. Ranks confer through their group's store, since a collective needs a device."""

import functools
import json
import os
import socket
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from precisionwrap.errors import PolicyError

_settled: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def claim(kind: str, group: dist.ProcessGroup | None) -> torch.device:
    """This rank's device, which is made the current one. Collective, the first time for each group."""
    if kind == "cpu":
        return torch.device("cpu")
    if group is None or f"{kind}:fake" in dist.get_backend_config(group):
        _choose(position=0)
    elif group not in _settled:
        _spread_out(kind, group)
        if f"{kind}:nccl" in dist.get_backend_config(group):
            _refuse_sharing(kind, group)
        _settled.add(group)
    return torch.device(kind, torch.accelerator.current_device_index())


def identity(device: torch.device) -> str:
    """Equal for the ranks of one node that share this rank's device."""
    return "cpu" if device.type == "cpu" else _current_id(device.type) or str(device)


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Numbers from the host as a tensor, without waiting for the device."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


@functools.lru_cache(maxsize=4096)
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`upload`, for numbers that come again in every step. The tensor is shared, so nothing may write to it."""
    return upload(values, dtype, device)


def _spread_out(kind: str, group: dist.ProcessGroup) -> None:
    """Give each rank of this node a device of its own, unless the user or a framework has done so."""
    host = socket.gethostname()
    places = _gather(group, "before", host, _current_id(kind))
    on_this_node = {rank: device for rank, (node, device) in enumerate(places) if node == host}
    are_apart = 1 < len(on_this_node) == len(set(on_this_node.values()))
    if not are_apart:
        _choose(position=list(on_this_node).index(group.rank()))


def _choose(position: int) -> None:
    """`position` among the node's ranks stands in for LOCAL_RANK, which `mp.spawn` does not set."""
    index = int(os.environ.get("LOCAL_RANK", position)) % torch.accelerator.device_count()
    if index and torch.accelerator.current_device_index() == 0:  # any other was chosen on purpose
        torch.accelerator.set_device_index(index)


def _refuse_sharing(kind: str, group: dist.ProcessGroup) -> None:
    """NCCL's own refusal comes at the first collective, as "invalid usage". It tells nodes apart as this does."""
    places = _gather(group, "after", os.environ.get("NCCL_HOSTID") or socket.gethostname(), _current_id(kind))
    holders: dict[tuple[str, str], int] = {}
    for rank, (node, device) in enumerate(places):
        if device and holders.setdefault((node, device), rank) != rank:
            raise PolicyError(
                f"Ranks {holders[node, device]} and {rank} are on the same GPU of {node}, which NCCL refuses. "
                "Start no more ranks on a node than it has GPUs. To try several ranks on the CPU, "
                'set CUDA_VISIBLE_DEVICES="".'
            )


def _current_id(kind: str) -> str:
    """Names the current device whichever others a rank can see. Empty for a kind that does not tell."""
    try:
        module = torch.get_device_module(kind)
        return str(module.get_device_properties(torch.accelerator.current_device_index()).uuid)
    except AttributeError:
        return ""


def _gather(group: dist.ProcessGroup, topic: str, *words: str) -> list[list[str]]:
    store = group.get_group_store()
    keys = [f"precisionwrap/device/{topic}/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], json.dumps(words))
    return [json.loads(value) for value in store.multi_get(keys)]


def has_float8(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.get_device_capability(device) >= ((9, 4) if torch.version.hip else (8, 9))
