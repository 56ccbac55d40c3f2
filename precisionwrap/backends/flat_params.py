"""FSDP1's flat tensors: their memory, their gradients, and the hooks that reduce those."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import _runtime_utils as fsdp
from torch.overrides import TorchFunctionMode

from precisionwrap.backends.sharded import outside_inference_mode
from precisionwrap.internals import torch_private

# Where a flat tensor holds the (node, handle) of the hook that reduces it.
_HOOK = "_post_backward_hook_state"
_WATCHED, _NDIM = "precisionwrap", "_true_ndim"


class ReductionHooks:
    """Sees to it that each backward reduces each flat tensor, whichever forwards it comes from.

    FSDP1 reduces a flat tensor from a hook on the autograd node that writes its gradient, and adds that hook
    only if there is none yet. Under mixed precision each forward has a node of its own, so a backward that
    leaves out the first forward would silently reduce nothing. Hence two steps: after each forward its hook
    is taken out of FSDP1's sight, so that the next adds one too, and a backward then keeps the right one.
    """

    def __init__(self, flats: Sequence[Any]) -> None:
        self._flats = flats
        self.aside: dict[Any, list[tuple[Any, Any]]] = {}  # for each flat tensor, one from each forward

    @torch_private.never_compiled
    def before_forward(self) -> None:
        """A forward of a frozen model leaves a hook that only reshards, in the same place. If the model has
        been unfrozen since, as in a GAN, that hook would keep FSDP1 from adding the one that reduces."""
        for flat in self._flats:
            if len(vars(flat).get(_HOOK, ())) == 1 and any(param.requires_grad for param in flat._params):
                vars(flat).pop(_HOOK)[0].remove()

    @torch_private.never_compiled
    def after_forward(self) -> None:
        for flat in self._flats:
            if flat.requires_grad and _HOOK in vars(flat) and not torch_private.in_backward():
                self.aside.setdefault(flat, []).append(vars(flat).pop(_HOOK))

    def before_backward(self) -> None:
        while self.aside:
            flat, hooks = self.aside.popitem()
            # Of the forwards in this backward, the earliest is differentiated last, when the sum is complete.
            # Reentrant checkpointing hides the nodes of them all, and then recomputes with the latest one's.
            chosen = next((hook for hook in hooks if torch_private.will_execute(hook[0])), hooks[-1])
            if flat.requires_grad:
                setattr(flat, _HOOK, chosen)
            for hook in hooks:
                if hook is not chosen or not flat.requires_grad:
                    hook[1].remove()

    def skip(self, flat: Tensor) -> None:
        """Keep FSDP1 from reducing this tensor in the running backward."""
        getattr(flat, _HOOK)[-1].remove()

    def remove_all(self) -> None:
        for flat in self._flats:
            for hook in [*self.aside.pop(flat, []), vars(flat).pop(_HOOK, None)]:
                if hook is not None:
                    hook[-1].remove()


class FlattenWithoutCopy(TorchFunctionMode):
    """FSDP1 flattens a unit by concatenation, and so holds it twice. Blank tensors can be freed first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.cat:
            return func(*args, **(kwargs or {}))
        pieces = args[0]
        for piece in pieces:
            piece.untyped_storage().resize_(0)
        return pieces[0].new_empty(sum(piece.numel() for piece in pieces))


def watch_pieces(flat: Any, note: Callable[[list[bool]], None]) -> None:
    """Have backward tell `note` which pieces of a gathered flat tensor it has a gradient for.

    The weights that forward sees are views of one `torch.split`, so one hook on its node sees them all.
    """
    view = flat._tensors[0].grad_fn
    if view is None:
        return
    split = view.next_functions[0][0]
    if _WATCHED not in split.metadata:  # a recomputation may use the first forward's views again
        split.metadata[_WATCHED] = True
        places = [place for place, is_padding in enumerate(flat._is_padding_mask) if not is_padding]
        split.register_prehook(lambda grads: note([grads[place] is not None for place in places]))


class _TrueNdim(nn.Parameter):
    """A flat piece that gives its whole weight's number of dimensions, by which scripts choose what decays.

    Pieces do so only until training begins, since optimizers expect `ndim` to go with the shape.
    """

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self.dim()

    def dim(self) -> int:
        return vars(self).get(_NDIM, len(self.shape))

    ndimension = dim


def show_true_ndim(param: nn.Parameter, ndim: int) -> None:
    if type(param) is nn.Parameter and param.requires_grad:
        param.__class__, vars(param)[_NDIM] = _TrueNdim, ndim


def show_flat_ndim(param: nn.Parameter) -> None:
    if vars(param).pop(_NDIM, None) is not None:
        param.__class__ = nn.Parameter


def drop_gradient(flat: Tensor) -> None:
    vars(flat).pop("_saved_grad_shard", None)
    flat.grad = None


def hide_gradient(handle: Any) -> None:
    """While a flat tensor is gathered, its `.grad` from earlier micro-batches is a shard, and torch.compile
    fails on the two sizes. So forward moves it to where FSDP1 itself holds it during backward."""
    if handle and handle.uses_sharded_strategy and not torch_private.in_backward():
        flat = handle.flat_param
        if flat.grad is not None:
            flat._saved_grad_shard, flat.grad = flat.grad, None


def restore_gradient(handle: Any) -> None:
    if handle and "_saved_grad_shard" in vars(handle.flat_param) and not torch_private.in_backward():
        handle.flat_param.grad = vars(handle.flat_param).pop("_saved_grad_shard")


def is_gathered(handle: Any) -> bool:
    if handle.uses_sharded_strategy:
        return not handle.needs_unshard()
    # On a lone rank, FSDP1 leaves a frozen unit's views in its modules after backward, and would then adopt them.
    return not handle.flat_param.requires_grad and not _shows_shards(handle.flat_param)


def _shows_shards(flat: Any) -> bool:
    return all(
        getattr(i.module, i.param_name) is p for i, p in zip(flat._param_infos, flat._params, strict=True)
    )


def reshard(wrapper: Any) -> None:
    handle = wrapper._handle
    with outside_inference_mode():
        if _shows_shards(handle.flat_param):
            handle._writeback_orig_params()  # resharding would undo an assignment to `.data`
        fsdp._reshard(wrapper, handle, free_unsharded_flat_param=handle.uses_sharded_strategy)


def unflattened(module: nn.Module) -> list[nn.Parameter]:
    return [param for param in module.parameters() if not getattr(param, "_fsdp_flattened", False)]
