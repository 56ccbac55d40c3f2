"""The collectives that a script calls by itself: gathers that cut the gradient, and sums in 16 bits."""

import itertools
import os
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.diagnostics.records import SAMPLES, Gather, Record, Role
from precisionwrap.diagnostics.watch import internals, roles, sampling
from precisionwrap.internals.nested import tensors_in
from precisionwrap.policy.fields import dtype_name

_PACKAGE = __name__.partition(".")[0]
_WRAPPERS = ("torch.distributed.fsdp.", "torch.distributed.algorithms.", _PACKAGE + ".")


class _Link(NamedTuple):
    """Ties a tensor to one gather that it was made from."""

    gather: Gather
    sent: roles.Sent
    role: Role


class GatherWatch(TorchFunctionMode):
    """Follows what a gather returned, to tell a loss that is built on it from a metric or a normaliser.

    Each call site is followed for one step, so other steps pay nothing.
    """

    def __init__(self, guard: Callable[[Any], Any]) -> None:
        super().__init__()
        self.guard = guard
        self._follow = guard(self._after_call)
        self.following = False
        self.sites: set[str] = set()  # of this step
        self.old_sites: set[str] = set()
        self.in_loss: list[Gather] = []
        self.sources = WeakIdKeyDictionary()  # storage -> its links, so views count too

    def before_gather(self, gathered: Any, sent: Tensor) -> None:
        if not sampling.is_arithmetic(sent) or internals.inside_function_forward():
            return
        site = _call_site()
        if site is None or site in self.old_sites or not sent.numel():
            return
        if not (originals := _with_history(sent)):
            return
        self.sites.add(site)
        ranks = len(gathered) if isinstance(gathered, list) else gathered.numel() // sent.numel()
        own = roles.Sent(sent.shape, detached=not (sent.requires_grad and torch.is_grad_enabled()))
        for original in originals:
            original.register_hook(self.guard(own.see_gradient))
        link = _Link(Gather(site, ranks), own, "values")
        for tensor in _readable(gathered):
            self.sources[tensor.untyped_storage()] = [link]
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
        self._follow(func, args, kwargs or {}, result)
        return result

    def _after_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operands = [(tensor, link) for tensor in _readable((args, kwargs)) for link in self._links(tensor)]
        if func in (Tensor.backward, torch.autograd.backward):
            for _, link in operands:
                self._note_in_loss(link)
        elif operands:
            call = roles.Call(getattr(func, "__name__", ""), args, kwargs)
            for written in _readable(args[0] if func is Tensor.__setitem__ else result):
                self._pass_on(call, operands, written)

    def _links(self, tensor: Tensor) -> list[_Link]:
        return self.sources.get(tensor.untyped_storage(), [])

    def _pass_on(self, call: roles.Call, operands: list[tuple[Tensor, _Link]], written: Tensor) -> None:
        # A view shares its memory with a tensor that still has the roles it had.
        links = list(self._links(written))
        for operand, link in operands:
            links.append(link._replace(role=roles.role_after(call, operand, written, link.role, link.sent)))
        links = list(dict.fromkeys(links))
        if call.name in roles.JOINS and written.requires_grad:
            links = [self._restore(link, written) for link in links]
        elif call.name in roles.PRODUCTS and written.numel() == 1:
            for gather in {link.gather for link in links}:
                gather.factors += [float(arg) for arg in call.args if isinstance(arg, int | float)]
        self.sources[written.untyped_storage()] = links

    def _note_in_loss(self, link: _Link) -> None:
        gather = link.gather
        gather.of_losses = link.sent.is_flat and link.sent.reached
        if link.role not in gather.roles:
            gather.roles.append(link.role)
        if gather not in self.in_loss:
            self.in_loss.append(gather)

    def _restore(self, link: _Link, joined: Tensor) -> _Link:
        if link.gather.restored or link.role != "values":
            return link
        restored = Gather(link.gather.site, link.gather.ranks, restored=True)

        def see_gradient(grad: Tensor | None) -> None:
            # Columns, because a script may put its own rows first.
            if grad is not None and internals.is_readable(grad):
                columns = grad.detach().reshape(-1, grad.shape[-1] if grad.ndim > 1 else 1)[:, :SAMPLES]
                [restored.gradient] = sampling.to_host([columns.float().norm(dim=0)])

        joined.register_hook(self.guard(see_gradient))
        return link._replace(gather=restored)


def note_sum(record: Record, tensor: Tensor, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> None:
    """Called for an all-reduce between the start of backward and the step."""
    if tensor.dtype not in sampling.HALVES or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        return
    # A handful of numbers is a metric, and a custom backward sums activations' gradients.
    if tensor.numel() > 4 and not internals.inside_function_backward() and (site := _call_site()):
        record.sums[site] = dtype_name(tensor.dtype)


def _readable(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if internals.is_readable(tensor)]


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


def _with_history(sent: Tensor) -> list[Tensor]:
    """The tensor if it is part of a graph, and any in a graph that its callers hold and that it is a view of."""
    nearby = [value for frame in itertools.islice(_callers(), 2) for value in frame.f_locals.values()]
    tensors = [value for value in (sent, *nearby) if type(value) is Tensor and internals.is_readable(value)]
    return [
        tensor for tensor in tensors if tensor.grad_fn is not None and tensor.data_ptr() == sent.data_ptr()
    ]
