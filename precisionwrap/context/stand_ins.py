"""Running a model's code without its weights, which may be large, sharded later or not loaded yet.

The numbers that come out mean nothing. What counts is that they repeat, and that each token's depend on exactly
the inputs that they would depend on with real weights.
"""

import functools
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.internals import torch_private
from precisionwrap.plan.quantised import is_quantised

# Names of operations. A product's weight is its second operand.
_PRODUCTS = frozenset({"mm", "bmm", "_grouped_mm", "grouped_mm_fallback"})
_NOISE = frozenset(
    {"bernoulli_", "uniform_", "normal_", "exponential_", "rand", "randn", "rand_like", "randn_like"}
)


class StandIns(torch_private.DispatchMode):
    """Inside `in_place`, every weight is a view of one short vector, and products with it are cheap.

    Attributes:
        counted: The length of each `arange` so far.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        longest = max(sum(tensor.shape) for tensor in (*model.parameters(), *model.buffers()))
        widths = [getattr(module, "out_features", 0) for module in model.modules()]
        values = torch.rand(
            max(longest, *widths) + 1, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        self._model, self._values = model, (values.float() * 2 - 0.75).to(device)
        self.counted: list[int] = []

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """In training mode, without gradients or noise. Afterwards the model is as it was."""
        device = self._values.device
        with ExitStack() as stack:
            for module in self._model.modules():
                _restore_afterwards(module, stack)
            for module in self._model.modules():
                module.training = True
                self._replace_tensors(module)
            stack.enter_context(
                torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
            )
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch_private.running_eagerly())
            stack.enter_context(torch.no_grad())
            with self:
                yield

    def _replace_tensors(self, module: Any) -> None:
        device, params = self._values.device, torch_private.parameters_of(module)
        if hasattr(module, "out_features") and any(
            p is not None and is_quantised(p) for p in params.values()
        ):
            # A quantised layer's kernel needs the real codes.
            vars(module)["forward"] = functools.partial(self._product, width=module.out_features)
        for members in (params, torch_private.buffers_of(module)):
            for name, tensor in members.items():
                if tensor is None or (members is params and is_quantised(tensor) and not tensor.is_meta):
                    continue
                if tensor.is_floating_point() and (members is params or tensor.is_meta):
                    members[name] = self._values.as_strided(tensor.shape, [1] * tensor.ndim)
                elif tensor.is_meta:
                    members[name] = torch.zeros_like(tensor, device=device)
                else:  # a copy, since forward may write to it
                    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                    members[name] = tensor.to(device, dtype, copy=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _PRODUCTS and self._is_weight(args[1]):
            return self._product(args[0], args[1].shape[-1])
        if name == "addmm" and self._is_weight(args[2]):
            return self._product(args[1], args[2].shape[-1]) + args[0]
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **kwargs or {})
        if name in _NOISE:
            result.fill_(1)
        elif name == "topk" and (len(args) < 3 or args[2] in (-1, args[0].ndim - 1)):
            # A router always takes the first experts, so that no rounding can change its choice.
            first = torch.arange(args[1], device=args[0].device)
            return args[0][..., : args[1]].clone(), first.expand_as(result[1]).clone()
        elif name == "arange":
            self.counted.append(len(result))
        return result

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self._values.data_ptr()

    def _product(self, inputs: Tensor, width: int) -> Tensor:
        """Like a linear layer, it mixes all of a token's features, and nothing of other tokens'."""
        sources = torch.arange(width, device=inputs.device) % inputs.shape[-1]
        return (inputs[..., sources] + inputs.mean(-1, keepdim=True)) * self._values[:width].to(inputs.dtype)


def _restore_afterwards(module: nn.Module, undo: ExitStack) -> None:
    """Its attributes, tensors and hooks. Forward may keep things there that it has computed from the stand-ins."""
    for members in (vars(module), *vars(module).values()):
        if type(members) in (dict, OrderedDict, set):
            undo.callback(_restore, members, members.copy())


def _restore(members: Any, before: Any) -> None:
    members.clear()
    members.update(before)
