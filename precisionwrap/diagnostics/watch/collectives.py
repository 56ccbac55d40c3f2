"""The collectives that a script calls by itself: gathers that cut the gradient, and sums in 16 bits."""

import itertools
import os
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.base.nested import tensors_in
from precisionwrap.diagnostics.records import SAMPLES, Gather, Record
from precisionwrap.diagnostics.watch import internals, sampling
from precisionwrap.policy.fields import dtype_name

# The operators with which a script puts its own slice back, and those with which it scales a loss.
_JOINS = {"cat", "concat", "concatenate", "stack", "vstack", "__setitem__", "index_copy", "index_copy_"}
_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_PACKAGE = __name__.partition(".")[0]
_WRAPPERS = ("torch.distributed.fsdp.", "torch.distributed.algorithms.", _PACKAGE + ".")


class GatherWatch(TorchFunctionMode):
    """Follows what a gather returned, to tell a loss that is built on it from a metric that is.

    Each call site is followed for one step, so other steps pay nothing.
    """

    def __init__(self, guard: Callable[[Any], Any]) -> None:
        super().__init__()
        self.guard = guard
        self.following = False
        self.sites: set[str] = set()  # of this step
        self.old_sites: set[str] = set()
        self.in_loss: list[Gather] = []
        self.sources = WeakIdKeyDictionary()  # storage -> the gathers that it came from, so views count too

    def before_gather(self, gathered: Any, sent: Tensor) -> None:
        if not sampling.is_arithmetic(sent) or internals.inside_function_forward():
            return
        site = _call_site()
        if site is None or site in self.old_sites or not sent.numel() or not _has_history(sent):
            return
        self.sites.add(site)
        ranks = len(gathered) if isinstance(gathered, list) else gathered.numel() // sent.numel()
        self.sources.update(dict.fromkeys(_storages(gathered), (Gather(site, ranks),)))
        if not self.following:
            self.following = True
            self.__enter__()

    def end_step(self) -> None:
        self.sources.clear()
        self.old_sites |= self.sites
        if self.following and internals.is_innermost(self):
            self.following = False
            self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        sources = [g for storage in _storages((args, kwargs)) for g in self.sources.get(storage, ())]
        if not (gathers := list(dict.fromkeys(sources))):
            return result
        name = getattr(func, "__name__", "")
        written = args[0] if func is Tensor.__setitem__ else result
        if func in (Tensor.backward, torch.autograd.backward):
            self.in_loss += [gather for gather in gathers if gather not in self.in_loss]
        elif name in _JOINS and written.requires_grad:
            gathers = [gather if gather.restored else self._restore(gather, written) for gather in gathers]
        elif name in _PRODUCTS and isinstance(written, Tensor) and written.numel() == 1:
            for gather in gathers:
                gather.factors += [float(arg) for arg in args if isinstance(arg, int | float)]
        self.sources.update(dict.fromkeys(_storages(written), tuple(gathers)))
        return result

    def _restore(self, gather: Gather, joined: Tensor) -> Gather:
        restored = Gather(gather.site, gather.ranks, restored=True)

        def see_gradient(grad: Tensor | None) -> None:
            # Columns, because a script may put its own rows first.
            if grad is not None and internals.is_readable(grad):
                columns = grad.detach().reshape(-1, grad.shape[-1] if grad.ndim > 1 else 1)[:, :SAMPLES]
                [restored.gradient] = sampling.to_host([columns.float().norm(dim=0)])

        joined.register_hook(self.guard(see_gradient))
        return restored


def note_sum(record: Record, tensor: Tensor, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> None:
    """Called for an all-reduce between the start of backward and the step."""
    if tensor.dtype not in sampling.HALVES or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        return
    # A handful of numbers is a metric, and a custom backward sums activations' gradients.
    if tensor.numel() > 4 and not internals.inside_function_backward() and (site := _call_site()):
        record.sums[site] = dtype_name(tensor.dtype)


def _storages(value: Any) -> Iterator[Any]:
    return (tensor.untyped_storage() for tensor in tensors_in(value) if internals.is_readable(tensor))


def _callers() -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    ours = (__name__.rpartition(".")[0] + ".", "torch._")
    return itertools.dropwhile(lambda frame: frame.f_globals.get("__name__", "").startswith(ours), frames)


def _call_site() -> str | None:
    """`file:line`, or None inside a wrapper, whose settings are read from the wrapper itself."""
    frame = next(_callers())
    if frame.f_globals.get("__name__", "").startswith(_WRAPPERS):
        return None
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _has_history(sent: Tensor) -> bool:
    """Whether the tensor is part of a graph, or is a `detach()` of one that its callers still hold."""
    nearby = [value for frame in itertools.islice(_callers(), 2) for value in frame.f_locals.values()]
    tensors = [value for value in (sent, *nearby) if type(value) is Tensor and internals.is_readable(value)]
    return any(tensor.grad_fn is not None and tensor.data_ptr() == sent.data_ptr() for tensor in tensors)
