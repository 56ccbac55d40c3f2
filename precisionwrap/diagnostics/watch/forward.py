"""What passes between modules: the batch, the size of each output, and the first inf or NaN."""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.diagnostics.records import Origin, Record
from precisionwrap.diagnostics.watch import internals, sampling
from precisionwrap.diagnostics.watch.fingerprint import fingerprint
from precisionwrap.diagnostics.watch.inventory import Inventory
from precisionwrap.internals import torch_private
from precisionwrap.internals.modules import is_leaf
from precisionwrap.internals.nested import tensors_in
from precisionwrap.plan.exclusions import is_norm

# A script may run any number of forwards without a backward.
_MOST_POINTS = 50_000
_STATISTICS = ("Mean", "Var", "Std", "Sum", "Norm", "LinalgVectorNorm")


@dataclass
class _Point:
    """A tensor on its way through the model."""

    maker: nn.Module | None  # None: it came with the batch
    is_output: bool  # if not, `maker`'s own code made it and handed it to a child
    norm: Tensor
    count: int
    grad_norm: Tensor | None = None
    fp16_grad_size: Tensor | None = None  # the root mean square of the elements that are not zero

    def see_gradient(self, grad: Tensor | None) -> None:
        if grad is not None and internals.is_readable(grad):
            self.grad_norm = sampling.norm(grad.detach())
            if grad.dtype == torch.float16:
                self.fp16_grad_size = self.grad_norm / grad.count_nonzero().clamp(min=1).sqrt()


class ForwardWatch:
    def __init__(self, inventory: Inventory, guard: Callable[[Any], Any]) -> None:
        self.inventory, self.guard = inventory, guard
        self.training = False  # between a model's call with gradients on and the end of its backward
        self.calls: list[tuple[nn.Module, Any]] = []  # modules now running, with any hook of ours on them
        self.entry: nn.Module | None = None
        self.thread = 0
        self.points: list[_Point] = []
        self.measured: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.inspected: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.half_statistics: dict[nn.Module, torch.dtype] = {}

    def before_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_followed():
            return
        if not self.calls and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
            self.inventory.called.add(module)
            if not self.training:
                self.training, self.entry, self.thread = True, module, threading.get_ident()
                self._measure(args, None, is_output=False)
        if not self.training:
            return
        if is_leaf(module):
            self._measure(args and args[0], self.calls[-1][0] if self.calls else None, is_output=False)
            self._note_autocast(args)
        hook = None
        if internals.has_own_forward_hooks(module):
            # Global hooks run first. What the module's own hooks do to its output is the module's doing.
            hook = module.register_forward_hook(self.guard(self._after_own_hooks))
        self.calls.append((module, hook))

    def after_call(self, record: Record, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if module not in self.inspected:
            self._inspect_norm(module, args, output)
        if not self._is_innermost(module):
            return
        if module is self.entry:
            self.entry = None
            self._note_autocast((args, kwargs))
            _note_batch(record, args, kwargs)
        if self.calls[-1][1] is None or output is None:  # after an error, the module's hooks never run
            self._after_own_hooks(module, args, output)

    def after_backward(self, record: Record) -> None:
        """Read this micro-batch's measurements into the step's record."""
        points, self.points, self.training = self.points, [], False
        self.measured.clear()
        while self.calls:  # calls that an error cut short
            self._leave()
        values = sampling.read_numbers([point.norm for point in points])
        for point, value in zip(points, values, strict=True):
            if point.is_output and (name := self.inventory.module_name(point.maker)) is not None:
                squares, count = record.outputs.get(name, (0.0, 0))
                record.outputs[name] = (squares + value * value, count + point.count)
        self._note_fp16_gradients(record, points)
        record.origin = record.origin or self._origin(points, [math.isfinite(value) for value in values])

    def _note_fp16_gradients(self, record: Record, points: list[_Point]) -> None:
        sizes = [(point.maker, point.fp16_grad_size) for point in points if point.fp16_grad_size is not None]
        for (module, _), size in zip(sizes, sampling.read_numbers([size for _, size in sizes]), strict=True):
            if module is not None and (name := self.inventory.module_name(module)) is not None:
                name = name or "the model's output"
                size = size if math.isfinite(size) else math.inf
                record.fp16_gradients[name] = max(size, record.fp16_gradients.get(name, 0.0))

    def _origin(self, points: list[_Point], finite: list[bool]) -> Origin | None:
        # A mask of -inf is sound, and what reads it is finite again. A fault spreads to the next tensor.
        for point, ok, next_ok in zip(points, finite, [*finite[1:], False], strict=False):
            if not ok and not next_ok:
                return self._blame("forward", point)
        reached = [(index, p.grad_norm) for index, p in enumerate(points) if p.grad_norm is not None]
        norms = sampling.read_numbers([norm for _, norm in reached])
        bad = [index for (index, _), norm in zip(reached, norms, strict=True) if not math.isfinite(norm)]
        if not bad:
            return None
        # Backward runs in reverse: the culprit took the last tensor with a bad gradient, and made the next.
        following = points[bad[-1] + 1 :]
        return self._blame("backward", following[0]) if following else Origin("loss")

    def _blame(self, phase: str, point: _Point) -> Origin:
        if point.maker is None:
            return Origin("input")
        kind = type(point.maker).__name__
        return Origin(phase, self.inventory.module_name(point.maker) or kind, kind)

    def _after_own_hooks(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_innermost(module):
            self._leave()
            self._measure(output, module, is_output=True)

    def _is_followed(self) -> bool:
        """Not a checkpoint's recomputation, nor the work of another thread, such as a data loader's."""
        return torch_private.backward_id() == -1 and (
            not self.training or self.thread == threading.get_ident()
        )

    def _is_innermost(self, module: nn.Module) -> bool:
        return bool(self.calls) and self.calls[-1][0] is module and self._is_followed()

    def _leave(self) -> None:
        if (hook := self.calls.pop()[1]) is not None:
            hook.remove()

    def _measure(self, value: Any, maker: nn.Module | None, is_output: bool) -> None:
        for tensor in (value,) if isinstance(value, Tensor) else tensors_in(value):
            if id(tensor) in self.measured or len(self.points) >= _MOST_POINTS:
                continue
            if not (internals.is_readable(tensor) and sampling.is_arithmetic(tensor)):
                continue
            self.measured[id(tensor)] = tensor
            with internals.unseen_by_modes():
                point = _Point(maker, is_output, sampling.norm(tensor.detach()), tensor.numel())
            self.points.append(point)
            if tensor.grad_fn is not None:
                tensor.register_hook(self.guard(point.see_gradient))

    def _note_autocast(self, value: Any) -> None:
        if self.inventory.autocast is None and internals.any_autocast():
            for device in {tensor.device.type for tensor in tensors_in(value)}:
                if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                    self.inventory.autocast = torch.get_autocast_dtype(device)

    def _inspect_norm(self, module: nn.Module, args: Any, output: Any) -> None:
        """Walk the layer's own graph for a mean or a variance that was taken in 16 bits."""
        if not is_norm(module):
            self.inspected.add(module)
            return
        nodes = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]
        seen: set[Any] = {tensor.grad_fn for tensor in tensors_in(args)}
        if not nodes or not seen:
            return
        self.inspected.add(module)
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            if node.name().startswith(_STATISTICS) and internals.result_dtype(node) in sampling.HALVES:
                self.half_statistics[module] = internals.result_dtype(node)
            nodes += [source for source, _ in node.next_functions if source is not None]


def _note_batch(record: Record, args: Any, kwargs: dict[str, Any]) -> None:
    for key, value in (*enumerate(args), *kwargs.items()):
        for index, tensor in enumerate(tensors_in(value)):
            if internals.is_readable(tensor) and tensor.ndim and tensor.numel() and not tensor.is_complex():
                name, numbers = f"{key}[{index}]" if index else str(key), fingerprint(tensor)
                so_far = record.data.get(name, [0] * len(numbers))
                record.data[name] = [old + new for old, new in zip(so_far, numbers, strict=False)]
