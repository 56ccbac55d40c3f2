"""Mistakes that a user can put right. They end a run with a short message, not a traceback."""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from precisionwrap import PolicyError


class RecipeError(ValueError):
    """The message names the cause and a way out. For a data file it starts with `FILE:LINE:`."""


class Unavailable(RecipeError):
    """The data is not to be had on this machine. A dry run goes on without it."""


class Stopped(BaseException):
    """A signal ended the run in good order. After an `Exception`, a sweep would start its next job."""

    def __init__(self, number: int, outcome: str, finished: bool = False) -> None:
        super().__init__(number, outcome, finished)
        self.number, self.outcome, self.finished = number, outcome, finished
        self.code = 128 + number  # what a shell reports for that signal

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}{self.outcome}"


MISTAKES = (RecipeError, PolicyError)


def is_failure(error: BaseException | None) -> bool:
    """Whether it ends a rank badly. After a stop signal, all ranks end together and in good order."""
    if isinstance(error, SystemExit):
        return error.code not in (0, None)
    return isinstance(error, Exception)


def brief(error: BaseException) -> str:
    """The first line of another library's error, as a sentence."""
    line = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    return line.rstrip(".: ") + "."


@contextmanager
def explained(problem: str, way_out: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn another library's errors of these kinds into a `RecipeError` that quotes them."""
    try:
        yield
    except MISTAKES:
        raise
    except kinds as error:
        raise RecipeError(f"{problem}: {brief(error)} {way_out}") from error


def writing(path: Path) -> AbstractContextManager[None]:
    return explained(f"{path} cannot be written", "Free some space, or give another output_dir.", OSError)
