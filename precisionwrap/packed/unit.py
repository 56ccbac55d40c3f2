"""The packed weights of one unit, and what its modules show of them."""

import torch
from torch import Tensor

from precisionwrap.internals import torch_private
from precisionwrap.packed.autocast import AutocastWeight
from precisionwrap.packed.choice import scale_dtype
from precisionwrap.packed.formats import RUN
from precisionwrap.packed.placeholder import PackedWeight, WidenedWeight, refuse_write
from precisionwrap.packed.store import Gather, Store
from precisionwrap.plan.plan import TensorPlan, Unit
from precisionwrap.ranks.group import Group


class PackedUnit:
    """Its modules hold either placeholders, or plain weights that are views of one new tensor, `wide`."""

    def __init__(self, unit: Unit, sharers: Group) -> None:
        self.unit, self._device = unit, sharers.device
        by_dtype: dict[torch.dtype, list[TensorPlan]] = {}
        for tensor in unit.packed:
            by_dtype.setdefault(scale_dtype(tensor), []).append(tensor)
        self._stores = [Store(tensors, sharers) for tensors in by_dtype.values()]
        self.store_of = {tensor: store for store in self._stores for tensor in store.first_run}
        self._sizes = [tensor.numel for tensor in self.store_of]
        self._dtype = unit.packed[0].compute
        self._weight_class = AutocastWeight if self._dtype == torch.float32 else WidenedWeight

        # As any weight does, a placeholder shows its storage dtype outside forward, and the compute dtype inside.
        self._stored: list[Tensor] = []
        self._computed: list[Tensor] = []
        for tensor, store in self.store_of.items():
            self._stored.append(PackedWeight.parameter(store, tensor, tensor.storage))
            self._computed.append(PackedWeight.parameter(store, tensor, tensor.compute))
            tensor.put(self._stored[-1])
        self._shown = self._stored
        self.wide: Tensor | None = None

        self.outer: PackedUnit | None = None  # the nearest one around it
        # The units that ran just before and after it in the latest forward, which is what to gather ahead.
        self.previous: PackedUnit | None = None
        self.next: PackedUnit | None = None

    def is_inside(self, other: "PackedUnit") -> bool:
        """Whether it is `other`, or a part of that."""
        return self is other or (self.outer is not None and self.outer.is_inside(other))

    def gather(self) -> list[Gather]:
        return [store.gather() for store in self._stores]

    def widen(self, gathers: list[Gather]) -> None:
        wide = torch.empty(sum(self._sizes), dtype=self._dtype, device=self._device)
        parts = wide.split([store.runs * RUN for store in self._stores])
        for store, part, gather in zip(self._stores, parts, gathers, strict=True):
            store.widen_into(part, gather)
        weights: list[Tensor] = []
        for tensor, values in zip(self.store_of, wide.split(self._sizes), strict=True):
            weight = self._weight_class(values.view(tensor.shape), requires_grad=False)
            weight.weight_name = tensor.name
            weights.append(weight)
        self._show(weights)
        self.wide = wide

    def show_placeholders(self, in_forward: bool) -> None:
        """The widened weights are freed as soon as nothing else holds them."""
        self.wide = None
        self._show(self._computed if in_forward else self._stored)

    def require_in_place(self) -> None:
        """Raise if other code has put another parameter into a module, which `_show` would drop unnoticed."""
        for tensor, shown in zip(self.store_of, self._shown, strict=True):
            for module, attribute in tensor.slots.values():
                if torch_private.parameters_of(module).get(attribute) is not shown:
                    refuse_write(tensor.name)

    def changed_weights(self) -> list[str]:
        """The widened weights whose values are no longer those of this rank's runs."""
        changed = []
        for (tensor, store), shown in zip(self.store_of.items(), self._shown, strict=True):
            own = store.own(tensor)
            seen = shown.detach().reshape(-1)[own.start : own.stop]
            if not torch.equal(seen, store.dequantised(own).to(seen.dtype)):
                changed.append(tensor.name)
        return changed

    def _show(self, weights: list[Tensor]) -> None:
        if weights is self._shown:
            return
        for tensor, weight in zip(self.store_of, weights, strict=True):
            for module, attribute in tensor.slots.values():
                torch_private.parameters_of(module)[attribute] = weight
        self._shown = weights
