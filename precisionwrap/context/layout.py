"""The parts of a model that a split concerns, and how their arguments are named."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from precisionwrap.internals.nested import Arguments

Path = tuple[int | str, ...]  # of an argument: its position or name, then its place in any tuples


@dataclass
class Layout:
    """As the probe has found it."""

    model: Any  # the outermost of transformers' models
    decoder: Any
    # For each block, each argument's dimension of tokens.
    blocks: dict[nn.Module, dict[Path, int]] = field(default_factory=dict)
    untried: set[str] = field(default_factory=set)  # the decoder's arguments that the probe gave no value
    may_cut_logits: bool = True


def map_with_paths(
    function: Callable[[Path, Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """Only tuples are opened. Blocks write to the lists and mappings that they share."""

    def visit(path: Path, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(visit((*path, index), member) for index, member in enumerate(value))
        return function(path, value) if isinstance(value, Tensor) else value

    return visit((), args), {name: visit((name,), value) for name, value in kwargs.items()}


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
