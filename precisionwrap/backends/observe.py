"""What the doctor must know of torch's wrappers, in a model that anyone wrapped.

Everything here only reads, and nothing communicates, so no rank can be left waiting.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FlatParameter, FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.parallel import DistributedDataParallel

from precisionwrap.internals import versions
from precisionwrap.internals.torch_private import WRAPPER_NAMES

SCALERS = (torch.amp.GradScaler, ShardedGradScaler)
SHARDED_CLIP = (FullyShardedDataParallel, "clip_grad_norm_")

_WRAPPERS = {FullyShardedDataParallel: "fsdp1", FSDPModule: "fsdp2", DistributedDataParallel: "ddp"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_COMPRESSION = {"fp16_compress": torch.float16, "bf16_compress": torch.bfloat16}


@dataclass
class LocalRange:
    """One rank's part of one weight: a box of `size` at `offset`, in the whole or in its flattened form."""

    param: Tensor  # the object that an optimizer holds
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    window: slice | None = None  # where the box lies in `param`, if it shares that with other weights
    compute: torch.dtype | None = None  # None: as stored
    reduce: torch.dtype | None = None  # None: as the gradient is held
    per_rank: bool = False  # the script told its wrapper that ranks hold different values

    def local(self, tensor: Tensor | None) -> Tensor | None:
        """This box of `param`, of its gradient or of an optimizer's state for it."""
        if tensor is None or tensor.layout != torch.strided or tensor.shape != self.param.shape:
            return None
        tensor = local_of(tensor)
        if self.window is not None:
            tensor = tensor[self.window]
        # Between micro-batches FSDP1 may show a whole tensor where the shard belongs.
        return tensor if tensor.numel() == math.prod(self.size) else None


def piece_of(param: Tensor) -> LocalRange:
    shape = tuple(param.shape)
    if isinstance(param, DTensor):
        size, offset = compute_local_shape_and_global_offset(shape, param.device_mesh, param.placements)
        return LocalRange(param, shape, offset, size)
    return LocalRange(param, shape, (0,) * len(shape), shape)


def local_of(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def spans_ranks(tensor: Tensor) -> bool:
    """Whether arithmetic on the tensor takes in the other ranks' parts by itself."""
    return isinstance(tensor, DTensor)


def named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Modules under the names that they had before any wrapper. A wrapper shares its child's name."""
    yield name, module
    for key, child in module.named_children():
        hidden = key in WRAPPER_NAMES or isinstance(module, DistributedDataParallel)
        yield from named_modules(child, name if hidden else join(name, key))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def backend_of(root: nn.Module) -> str | None:
    modules = list(root.modules())
    return next((name for cls, name in _WRAPPERS.items() if any(isinstance(m, cls) for m in modules)), None)


def weights(root: nn.Module) -> Iterator[tuple[nn.Module, str, LocalRange]]:
    """Each weight's module, attribute and piece, in the model's order. A tied weight comes once."""
    managed: dict[nn.Module, dict[str, LocalRange]] = {}
    for module in root.modules():
        for owner, attribute, piece in (*_fsdp1_weights(module), *_fsdp2_weights(module)):
            managed.setdefault(owner, {})[attribute] = piece
    seen = {id(piece.param) for pieces in managed.values() for piece in pieces.values()}
    ddps = [module for module in root.modules() if isinstance(module, DistributedDataParallel)]
    compression = {id(param): _compression(ddp) for ddp in ddps for param in ddp.parameters()}
    ignored = {
        id(param)
        for ddp in ddps
        for name, param in ddp.module.named_parameters()
        if name in ddp.parameters_to_ignore
    }
    for module in root.modules():
        own = managed.get(module, {})
        yield from ((module, attribute, piece) for attribute, piece in own.items())
        for attribute, param in module.named_parameters(recurse=False):
            flattened = isinstance(param, FlatParameter) or getattr(param, "_fsdp_flattened", False)
            if attribute in own or id(param) in seen or flattened or nn.parameter.is_lazy(param):
                continue
            seen.add(id(param))
            piece = piece_of(param)
            piece.reduce, piece.per_rank = compression.get(id(param)), id(param) in ignored
            yield module, attribute, piece


def sums_in_compute_dtype(root: nn.Module) -> bool:
    """Whether the running backward is under FSDP1's `no_sync`, which adds to the compute copy's gradient."""
    return isinstance(root, FullyShardedDataParallel) and not root._sync_gradients


def matmul_dtype(device: torch.device, modules: Iterable[nn.Module]) -> torch.dtype:
    """The format whose mantissa these modules' float32 products keep: TF32 has float16's.

    cuDNN uses TF32 unless told not to, but only in convolutions and recurrent layers.
    """
    if device.type != "cuda":
        return torch.float32
    cudnn: Any = torch.backends.cudnn
    settings = {torch.backends.cuda.matmul.fp32_precision}
    for module in modules if cudnn.enabled else ():
        if isinstance(module, _CONVOLUTIONS):
            settings.add(cudnn.conv.fp32_precision)
        elif isinstance(module, nn.RNNBase):
            settings.add(cudnn.rnn.fp32_precision)
    return torch.float16 if "tf32" in settings else torch.float32


def is_capturing() -> bool:
    """Whether kernels are being recorded into a graph, where reading a value is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _fsdp1_weights(module: nn.Module) -> Iterator[tuple[nn.Module, str, LocalRange]]:
    if not isinstance(module, FullyShardedDataParallel) or (handle := module._handle) is None:
        return
    flat = handle.flat_param
    for index, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        start, count = part.offset_in_shard or 0, part.numel_in_shard or 0
        piece = LocalRange(flat, tuple(flat._shapes[index]), (part.intra_param_start_idx or 0,), (count,))
        if flat._params is None:
            piece.window = slice(start, start + count)
        else:
            piece.param = flat._params[index]
        piece.compute, piece.reduce = handle._fwd_bwd_param_dtype, handle._reduce_dtype
        yield info.module, info.param_name, piece


def _fsdp2_weights(module: nn.Module) -> Iterator[tuple[nn.Module, str, LocalRange]]:
    if not isinstance(module, FSDPModule):
        return
    for group in versions.param_groups(module):
        for entry in group.fsdp_params:
            piece, policy = piece_of(entry.sharded_param), entry.mp_policy
            piece.compute, piece.reduce = policy.param_dtype, policy.reduce_dtype or policy.param_dtype
            yield entry._module_info.module, entry._module_info.param_name, piece


def _compression(ddp: DistributedDataParallel) -> torch.dtype | None:
    hook = str(ddp._get_ddp_logging_data().get("comm_hook", "")).lower()
    return next((dtype for word, dtype in _COMPRESSION.items() if word in hook), None)
