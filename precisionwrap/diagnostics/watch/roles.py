"""What becomes of gathered numbers as the script computes with them.

Each tensor that is made from a gather has one of three roles:

- values: the ranks' examples, or something computed from each, such as a contrastive loss's negatives.
- statistic: a summary of them that has no gradient, such as a mean by which the loss is divided.
- term: a statistic that was added to the loss, where it trains nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precisionwrap.diagnostics.records import Role
from precisionwrap.diagnostics.watch import internals

JOINS = {"cat", "concat", "concatenate", "stack", "vstack", "__setitem__", "index_copy", "index_copy_"}
PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_QUOTIENTS = {"div", "div_", "__truediv__", "__itruediv__"}
_SUMS = {"add", "add_", "__add__", "__radd__", "__iadd__", "sub", "sub_", "__sub__", "__rsub__", "__isub__"}
# Those that take the dimension as their second argument.
_REDUCTIONS = {"mean", "sum", "std", "var", "std_mean", "var_mean", "median", "max", "min", "amax", "amin"}


@dataclass(eq=False)
class Sent:
    """What this rank gave to a gather."""

    shape: torch.Size
    detached: bool  # the script has said that it wants no gradient through the gather
    reached: bool = False  # backward came to it by another way

    def see_gradient(self, grad: Tensor | None) -> None:
        self.reached = True

    @property
    def is_flat(self) -> bool:
        """Whether it is one number, or one for each example, as losses are."""
        return len(self.shape) <= 1


@dataclass
class Call:
    """One call of a torch function, which has returned."""

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def role_after(call: Call, operand: Tensor, result: Tensor, role: Role, sent: Sent) -> Role:
    """The role that `result` takes from `operand`, which had `role`."""
    # No tensor has a gradient inside a custom function, so there its absence says nothing.
    if operand.requires_grad or internals.inside_function_forward():
        return role
    if role == "values" and _summarises(call, operand, result, sent):
        role = "statistic"
    if role == "statistic" and call.name in _SUMS | JOINS and operand.numel() == 1 and result.requires_grad:
        is_added_to_a_loss = call.name in JOINS or result.numel() == 1
        return "term" if is_added_to_a_loss else role
    return role


def _summarises(call: Call, operand: Tensor, result: Tensor, sent: Sent) -> bool:
    if call.name in JOINS:
        return False
    if operand.numel() == 1 or (result.numel() == 1 and not result.requires_grad):
        return True
    # A mask or an index could carry no gradient, however it was gathered.
    if not (result.is_floating_point() or result.is_complex()):
        return True
    if result.requires_grad:
        return _weighs_examples(call, operand, sent)
    # A batch norm by hand needs the gradient of each feature's mean, so the script must have waived it.
    waived = sent.detached or not torch.is_grad_enabled()
    return waived and _reduces_over_examples(call, result, sent)


def _weighs_examples(call: Call, operand: Tensor, sent: Sent) -> bool:
    """Whether each of this rank's losses is scaled by a number that came from all ranks' losses."""
    return call.name in PRODUCTS | _QUOTIENTS and sent.is_flat and operand.shape == sent.shape


def _reduces_over_examples(call: Call, result: Tensor, sent: Sent) -> bool:
    """Pooling each example's tokens is a reduction too, but it leaves more than one example's worth."""
    if call.name in _SUMS:  # as in `sum(parts)`
        return sent.is_flat and all(getattr(arg, "shape", None) == sent.shape for arg in call.args)
    if call.name not in _REDUCTIONS:
        return False
    dims = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim", call.kwargs.get("axis"))
    over_first = 0 in dims if isinstance(dims, tuple | list) else isinstance(dims, int) and dims == 0
    one_example = sent.shape if sent.is_flat else sent.shape[1:]
    return over_first and result.numel() <= one_example.numel()
