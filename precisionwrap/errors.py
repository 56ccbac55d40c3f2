"""What the package raises and warns."""

import contextlib
import difflib
import inspect
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch


class PolicyError(ValueError):
    """A policy, or a use of it, that cannot be honoured. The message names the cause and a way out."""


class CheckpointError(PolicyError):
    """A checkpoint that cannot be written, or cannot be loaded into this model."""


class StateDictError(CheckpointError, RuntimeError):
    """A state dict that does not fit. It is also what scripts expect torch to raise for one."""


class PrecisionWarning(UserWarning):
    """The run goes on, but loses precision or speed for the stated reason."""


class RankWarning(PrecisionWarning):
    """One whose cause may lie on a single rank, so that a program should show it from any."""


def warn(message: str, category: type[PrecisionWarning] = PrecisionWarning) -> None:
    """Warn from the user's own line, however deep in the package the cause was found."""

    ours = (str(Path(__file__).parent), str(Path(torch.__file__).parent), contextlib.__file__)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def closest(
    word: object, options: Iterable[str], cutoff: float = 0.6, show: Mapping[str, str] | None = None
) -> str:
    """A sentence that suggests the nearest option (as `show` spells it), or nothing when none is near."""
    by_lower = {option.lower(): option for option in sorted(options)}
    for near in difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=cutoff):
        return f' Closest: "{show[by_lower[near]] if show else by_lower[near]}".'
    return ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
