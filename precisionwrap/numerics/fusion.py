"""Running an elementwise function as one kernel, or eagerly where nothing can compile it."""

import functools
import platform
from collections.abc import Callable
from typing import Any

import torch

from precisionwrap.base import torch_private
from precisionwrap.errors import warn

_failed = False


def is_eager() -> bool:
    return _failed or torch_private.compile_is_disabled()


def chunk_limit() -> int:
    """How many elements to pass at once. Eager operations each make a temporary of that size."""
    return 1 << 20 if is_eager() else 1 << 28


def run_fused(function: Callable[..., Any], device: torch.device, *args: Any) -> Any:
    global _failed
    if not is_eager():
        try:
            return _compiled(function, device.type)(*args)
        except torch_private.compile_error() as error:  # raised before anything has been written
            _failed = True
            cause = str(error).strip().partition("\n")[0]
            warn(
                f"torch.compile is not working here ({cause}), so updates run eagerly: the same rule, several "
                "times slower. A CPU needs a C++ compiler, and a GPU needs Triton."
            )
    return function(*args)


@functools.cache
def _compiled(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    options: dict[str, Any] = {}
    if device_type == "cpu":
        options["cpp.dynamic_threads"] = True  # or the first tensor's size decides for all
        if platform.machine() == "x86_64" and torch_private.inductor_uses_plain_gcc():
            # Inductor writes a bit cast as a scalar loop, and then turns gcc's loop vectoriser off.
            # Turning it on again makes the update four times as fast.
            options["cpp.march"] = "native -ftree-loop-vectorize"
    # Each mix of dtypes is one graph. Their number is bounded, but above dynamo's default limit.
    return torch.compile(function, dynamic=True, fullgraph=True, options=options, recompile_limit=64)  # type: ignore[call-overload]
