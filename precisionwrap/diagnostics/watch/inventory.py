"""Finds the models that a script trains, and gives each tensor the name that it has without wrappers."""

import gc
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.backends import observe
from precisionwrap.backends.observe import LocalRange
from precisionwrap.diagnostics.records import SAMPLES, Spec
from precisionwrap.diagnostics.watch import sampling
from precisionwrap.plan.exclusions import is_norm
from precisionwrap.policy import Policy
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.runtime import Runtime, is_wrapped, runtime_of
from precisionwrap.shards.shard import Shard


def on_the_heap(classes: type | tuple[type, ...]) -> list[Any]:
    """Every live instance. `isinstance` would ask each object for its class, which wakes lazy proxies."""
    return [instance for instance in gc.get_objects() if issubclass(type(instance), classes)]


class Weight:
    """A trainable tensor, and how to sample this rank's piece of it."""

    def __init__(
        self,
        piece: LocalRange,
        module: nn.Module | None,
        shard: Shard | None = None,
        policy: Policy | None = None,
    ) -> None:
        self.piece, self.param, self.module = piece, piece.param, module
        self.shard, self.policy = shard, policy  # if `wrap_model` manages it
        self.slots, self._index = sampling.locate(piece)

    @property
    def local(self) -> Tensor | None:
        return self.piece.local(self.param)

    @property
    def hidden(self) -> Tensor | None:
        return None if self.shard is None else self.shard.hidden

    @property
    def grad(self) -> Tensor | None:
        return self.piece.local(self.param.grad)

    def take(self, local: Tensor | None) -> Tensor | None:
        """The samples of this rank's piece of the weight, its gradient or its optimizer state."""
        if local is None:
            return None
        if self._index.device != local.device:
            self._index = self._index.to(local.device)
        return local.take(self._index)

    def values(self) -> Tensor | None:
        return self.take(self.local)

    def spec(self, autocast: torch.dtype | None) -> Spec:
        piece, numel = self.piece, math.prod(self.piece.shape)
        compute = piece.compute or self.param.dtype
        # Autocast narrows the weights of matmuls and convolutions, and not those of look-ups or norms.
        if autocast is not None and len(piece.shape) > 1 and not isinstance(self.module, nn.Embedding):
            compute = compute if self.shard and self.shard.plan.kept else autocast
        return Spec(
            shape=list(piece.shape),
            offset=list(piece.offset),
            slots=self.slots,
            count=min(numel, SAMPLES),
            stored=dtype_name(self.param.dtype),
            compute=dtype_name(compute),
            reduce=dtype_name(piece.reduce) if piece.reduce else None,
            sharded=math.prod(piece.size) < numel,
            per_rank=piece.per_rank,
            in_model=self.module is not None,
            norm_layer=self.module is not None and is_norm(self.module),
        )


@dataclass
class Model:
    root: nn.Module
    runtime: Runtime | None


class Inventory:
    def __init__(self) -> None:
        self.weights: dict[str, Weight] = {}
        self.models: list[Model] = []
        # The outermost modules that have run with gradients.
        self.called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.autocast: torch.dtype | None = None
        self._names: dict[nn.Module | None, str] = {}
        self._params: set[int] = set()

    def module_name(self, module: nn.Module | None) -> str | None:
        return self._names.get(module)

    def search(self, held: set[int]) -> None:
        """Take in each model that has run, has gradients or has a parameter in `held`.

        The heap is searched because no hook sees a model that is compiled, or is called by its `forward`.
        """
        gc.collect()
        modules = [module for module in on_the_heap(nn.Module) if "_modules" in vars(module)]
        # `gc.freeze` hides objects from the search.
        modules += [module for outermost in self.called for module in outermost.modules()]
        modules = list(dict.fromkeys(modules))
        children = {id(child) for module in modules for child in module.children()}
        # A trainer keeps only the object that was passed to `wrap_model`, which a backend may hold as a child.
        roots = [m for m in modules if id(m) not in children or is_wrapped(m)]
        roots = [root for root in roots if self._is_trained(root, held)]
        # An order that every rank and backend agrees on, since the first model's names get no prefix.
        roots.sort(key=lambda root: (not is_wrapped(root), -_size(root), type(root).__name__))
        for root in roots:
            self._adopt(root)

    def admit(self, optimizer: torch.optim.Optimizer, label: str) -> int:
        """Take in all that an optimizer holds. Returns how many are in no model and get no gradient."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if any(param.requires_grad and id(param) not in self._params for param in params):
            self.search({id(param) for param in params})
        orphans = 0
        for index, param in enumerate(params):
            if id(param) in self._params:
                continue
            if param.grad is None:
                orphans += param.requires_grad
            elif sampling.is_arithmetic(param):  # such as a master copy that the script keeps by hand
                self._add(f"{label}.params.{index}", Weight(observe.piece_of(param), None))
        return orphans

    def half_buffers(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for module, path in self._names.items():
            for name, buffer in module.named_buffers(recurse=False) if module is not None else ():
                if buffer.dtype in sampling.HALVES and not _is_mask(buffer):
                    found[observe.join(path, name)] = dtype_name(buffer.dtype)
        return found

    def _is_trained(self, root: nn.Module, held: set[int]) -> bool:
        in_use = any(
            id(param) in held or (param.is_leaf and param.grad is not None) for param in root.parameters()
        )
        return in_use or any(module in self.called for module in root.modules())

    def _adopt(self, root: nn.Module) -> None:
        runtime = runtime_of(root) if is_wrapped(root) else None
        if runtime is None:
            found = [
                (m, name, Weight(piece, m)) for m, name, piece in observe.weights(root) if self._is_new(piece)
            ]
        else:
            found = [(*s.plan.slots[s.name], managed(s, runtime)) for s in runtime.shards()]
            found = [entry for entry in found if self._is_new(entry[2].piece)]
        if not found:
            return
        prefix = f"{_class_name(root)}#{len(self.models) + 1}" if self.models else ""
        self.models.append(Model(root, runtime))
        for name, module in observe.named_modules(runtime.model if runtime else root, prefix):
            self._names.setdefault(module, name)
        for module, attribute, weight in found:
            self._add(observe.join(self._names[module], attribute), weight)

    def _is_new(self, piece: LocalRange) -> bool:
        param = piece.param
        usable = param.requires_grad and sampling.is_arithmetic(param) and not param.is_meta
        return usable and math.prod(piece.shape) > 0 and id(param) not in self._params

    def _add(self, name: str, weight: Weight) -> None:
        self.weights[name] = weight
        self._params.add(id(weight.param))


def managed(shard: Shard, runtime: Runtime) -> Weight:
    piece = LocalRange(shard.param, tuple(shard.shape), (shard.start,), (shard.stop - shard.start,))
    piece.compute, piece.reduce = shard.plan.compute, runtime.policy.reduce_dtype
    return Weight(piece, shard.plan.slots[shard.name][0], shard, runtime.policy)


def _size(root: nn.Module) -> int:
    if is_wrapped(root):
        return sum(shard.plan.numel for shard in runtime_of(root).shards())
    return sum(math.prod(piece.shape) for _, _, piece in observe.weights(root))


def _class_name(root: nn.Module) -> str:
    inner = runtime_of(root).model if is_wrapped(root) else root
    return [type(module).__name__ for name, module in observe.named_modules(inner) if not name][-1]


def _is_mask(buffer: Tensor) -> bool:
    """Zero and one other value lose nothing in 16 bits."""
    local = observe.local_of(buffer)
    if local.is_meta or not local.numel():
        return True
    values = local.take(torch.from_numpy(sampling.positions(local.numel())).to(local.device)).float().unique()
    return len(values) == 2 and bool((values == 0).any())
