"""Standing between a script and one of torch's functions."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

Handler = Callable[..., Any]  # takes the original function, and then the call's arguments


def intercept(function: Any, handler: Handler) -> None:
    """Lead every call of a Python function, which must have no closure, to `handler`.

    The function object itself is changed, and not the name in its module. So this also holds where a script
    has imported the function by name or stored it, as in `self.criterion = F.mse_loss`.
    """
    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]

    function.__code__, function.__defaults__ = _detour.__code__, None
    function.__kwdefaults__ = {"_handler": handler, "_original": original}
    function.__wrapped__ = original  # for `inspect`, and for TorchScript, which compiles the source


def _detour(*args: Any, _handler: Handler, _original: Any, **kwargs: Any) -> Any:
    return _handler(_original, *args, **kwargs)
