"""What a module holds in a packed weight's place."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import map_tensors, tensors_in
from precisionwrap.packed.store import Store
from precisionwrap.plan.plan import TensorPlan

MERGE_WAY_OUT = (
    "To merge adapters on single or ddp, call copy.deepcopy(model).merge_and_unload(): the copy is a plain model "
    "that holds the dequantised weights."
)


def refuse_write(name: str) -> NoReturn:
    raise PolicyError(
        f"{name} is packed by frozen_dtype, so it cannot be changed. To leave it unpacked, name it in may_train. "
        f"{MERGE_WAY_OUT}"
    )


class PackedWeight(Tensor):
    """Stands in while the weight's unit is not running. It has the weight's shape and dtype, and no memory.

    A view of it is a placeholder too. Any other operation gets the dequantised values, if this rank holds them all.
    A write is an error.
    """

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    store: Store
    plan: TensorPlan

    @classmethod
    def of(cls, store: Store, plan: TensorPlan, form: Tensor) -> "PackedWeight":
        """`form` is a meta tensor, with the dtype and the strides of the weight or of a view of it."""
        with torch.inference_mode(False):
            weight = torch_private.tensor_without_memory(cls, form, store.sharers.device)
        weight.store, weight.plan = store, plan
        return weight

    @classmethod
    def parameter(cls, store: Store, plan: TensorPlan, dtype: torch.dtype) -> nn.Parameter:
        form = torch.empty(plan.shape, dtype=dtype, device="meta")
        return nn.Parameter(cls.of(store, plan, form), requires_grad=False)

    def show_as(self, dtype: torch.dtype) -> None:
        torch_private.DATA.__set__(self, self.parameter(self.store, self.plan, dtype))

    def dequantise(self) -> Tensor:
        if self.store.sharers.size > 1:
            raise PolicyError(
                f"{self.plan.name} was read while its block was not running, but each rank holds only a packed "
                "share of it. For its values, call state_dict() of the whole model on every rank. "
                'Or pass backend="ddp".'
            )
        return self._laid_over(self.store.read(self.plan, 0, self.plan.numel).to(self.dtype))

    def _laid_over(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:  # under inference_mode
            return result
        if operator is torch.ops.aten.copy_.default and args[0] is args[1]:
            return args[0]
        for written in tensors_in(torch_private.written_arguments(operator, args, kwargs)):
            if isinstance(written, cls):
                refuse_write(written.plan.name)
        if operator.is_view and operator is not torch.ops.aten.view.dtype:
            return args[0]._view(operator, args[1:], kwargs)
        name = operator.overloadpacket.__name__
        needs_only_the_form = name.startswith("new_") or name.endswith("_like")

        def plain(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, cls):
                return tensor
            if needs_only_the_form:
                return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
            return tensor.dequantise()

        args, kwargs = map_tensors(plain, (args, kwargs))
        return operator(*args, **kwargs)

    def _view(self, operator: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        form = self._laid_over(torch.empty(self.plan.numel, dtype=self.dtype, device="meta"))
        return map_tensors(lambda view: self.of(self.store, self.plan, view), operator(form, *args, **kwargs))

    # What torch does without an operator

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_write(self.plan.name)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantise().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.dequantise().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def _plain_copy(self) -> Tensor:
        values = self.dequantise()
        return nn.Parameter(values, requires_grad=False) if isinstance(self, nn.Parameter) else values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.plan.packed}, shape={list(self.shape)}, dtype={self.dtype})"


class WidenedWeight(nn.Parameter):
    """Stands in while the unit runs. It is a plain parameter, but that a write through `.data` is counted too."""

    weight_name: str

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.dtype != self.dtype or not value.is_set_to(self):
            refuse_write(self.weight_name)
