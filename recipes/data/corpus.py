"""Tokenised examples, in a form that can be mapped from a file.

The bytes are: every token as an int32; where each sequence ends, as int64s; the summary, as JSON; and the sizes of the
first two. A token that is no target has its bits inverted, so that it is negative.
"""

import dataclasses
import hashlib
import io
import itertools
import json
import mmap
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from precisionwrap.tools import some
from recipes.data.preview import mark_targets
from recipes.data.records.examples import Example
from recipes.data.records.values import show
from recipes.data.tokens import Encoded, Encoder, Tokens
from recipes.errors import RecipeError

USUAL_LENGTH = 1024  # tokens, of raw text's windows and of packed rows, unless max_seq_len is set

_AT_A_TIME = 256
_MOST_COLUMNS = 100  # that a summary names
_SIZES = struct.Struct("<qq")
_EMPTY = "dropped for an empty prompt or reply"


@dataclass(frozen=True)
class Limits:
    """How many tokens the user and the model allow a sequence."""

    max_seq_len: int | None
    model: int = 2**31

    @property
    def window(self) -> int:
        """The length that raw text is split at."""
        return self.max_seq_len or min(USUAL_LENGTH, self.model)


@dataclass
class Summary:
    """What was found while tokenising.

    Attributes:
        digest: A hash of what the examples say. Not of their tokens, since some chat templates write today's date.
        sizes: The number of sequences from each source.
        notes: For each thing that the report tells, how many examples it is true of, and the first of them.
        columns: Whether each column was used.
        first, longest: Where the examples stand that gave the first sequence and the longest.
    """

    names: list[str] = field(default_factory=list)
    examples: int = 0
    digest: str = ""
    sizes: list[int] = field(default_factory=list)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    columns: dict[str, bool] = field(default_factory=dict)
    stop_ids: list[int] = field(default_factory=list)
    highest_id: int = 0
    first: str = ""
    longest: str = ""


class Corpus:
    """Sequences of tokens, end to end. It copies none of the bytes that it is given."""

    def __init__(self, content: bytes | mmap.mmap) -> None:
        tokens, sequences = _SIZES.unpack(content[-_SIZES.size :])
        self._tokens = np.frombuffer(content, np.int32, tokens)
        self._ends = np.frombuffer(content, np.int64, sequences + 1, offset=self._tokens.nbytes)
        self.summary = Summary(**json.loads(content[self._tokens.nbytes + self._ends.nbytes : -_SIZES.size]))

    @classmethod
    def in_memory(cls, name: str, examples: Iterable[Example], encoder: Encoder, limits: Limits) -> "Corpus":
        writer = CorpusWriter(file := io.BytesIO(), encoder, limits)
        writer.add_source(name, examples)
        writer.finish()
        return cls(file.getvalue())

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Tokens:
        stored = self._tokens[self._ends[index] : self._ends[index + 1]]
        return Tokens(np.where(stored < 0, ~stored, stored), stored >= 0)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._ends)

    def require_within(self, model_limit: int) -> None:
        """Past its last position, a model on a GPU fails with an assertion that names nothing."""
        lengths = self.lengths
        if lengths.max() > model_limit:
            raise RecipeError(
                f"{self.summary.longest}: this gives a row of {lengths.max():,} tokens, and the model takes "
                f"{model_limit:,}. Set max_seq_len={model_limit} to truncate the {(lengths > model_limit).sum():,} "
                "that are too long, or remove them."
            )

    def report(self) -> list[str]:
        summary = self.summary
        lines = [f"{', '.join(summary.names)}: {summary.examples:,} examples, {len(self._tokens):,} tokens."]
        for note, (count, first) in summary.notes.items():
            lines.append(f"  {count:,} {note}; the first is {first}.")
        if unused := [show(name) for name, is_used in summary.columns.items() if not is_used]:
            lines.append(f"  Columns that are not used: {some(unused, 20)}.")
        return lines

    def preview(self, tokenizer: Any) -> str:
        """The first sequence, as the model sees it."""
        return mark_targets(self.summary.first, self[0], tokenizer)


class CorpusWriter:
    """Tokenises examples into a file, a few at a time."""

    def __init__(self, file: IO[bytes], encoder: Encoder, limits: Limits) -> None:
        self._file, self._encoder, self._limits = file, encoder, limits
        self._summary, self._digest = Summary(), hashlib.sha256()
        self._ends = array("q", [0])
        self._longest = 0
        self._no_target = f"dropped with no target left at max_seq_len={limits.max_seq_len or 'null'}"

    def add_source(self, name: str, examples: Iterable[Example]) -> None:
        before, count = len(self._ends), 0
        dropped: dict[str, str] = {}  # for each reason, the first example
        examples = iter(examples)
        while chunk := list(itertools.islice(examples, _AT_A_TIME)):
            count += len(chunk)
            encoded = iter(self._encoder([example for example in chunk if not example.is_empty]))
            for example in chunk:
                self._notice(example)
                if example.is_empty or not self._write(example, next(encoded)):
                    reason = _EMPTY if example.is_empty else self._no_target
                    self._count(reason, example)
                    dropped.setdefault(reason, example.where)
        if len(self._ends) == before:
            is_cut = self._no_target in dropped
            reason, way_out = (
                (self._no_target, "Raise max_seq_len") if is_cut else (_EMPTY, "Check the columns")
            )
            raise RecipeError(
                f"{dropped[reason]}: no example has a target to learn from. This one was {reason}. {way_out}."
            )
        self._summary.names.append(name)
        self._summary.examples += count
        self._summary.sizes.append(len(self._ends) - before)

    def finish(self) -> None:
        self._summary.digest = self._digest.hexdigest()
        self._summary.stop_ids = sorted(self._encoder.stop_ids)
        self._file.write(self._ends)
        self._file.write(json.dumps(dataclasses.asdict(self._summary)).encode())
        self._file.write(_SIZES.pack(self._ends[-1], len(self._ends) - 1))

    def _notice(self, example: Example) -> None:
        self._digest.update(example.fingerprint())
        for note in example.notes:
            self._count(note, example)
        columns = self._summary.columns
        if len(columns) < _MOST_COLUMNS:
            columns |= {
                name: True for names in example.parts.values() for name in names if name not in columns
            }
            columns |= dict.fromkeys(example.unused, False)

    def _write(self, example: Example, encoded: Encoded) -> bool:
        """Gives whether the example has a target within the limits, without which it is not written."""
        tokens, max_seq_len = encoded.tokens, self._limits.max_seq_len
        if example.text:
            # The windows overlap by one token, so that every token but the first is a target once.
            size = self._limits.window
            sequences = [tokens.cut(at, at + size) for at in range(0, max(len(tokens.ids) - 1, 1), size - 1)]
            fate = f"split into rows of {size:,} tokens"
        else:
            sequences = [tokens.cut(0, max_seq_len or len(tokens.ids))]
            fate = f"truncated at max_seq_len={max_seq_len}"
        if not sequences[0].is_target.any():
            return False

        length = len(sequences[0].ids)
        if length < len(tokens.ids):
            self._count(fate, example)
        for note in sorted(encoded.notes):
            self._count(note, example)
        summary = self._summary
        summary.first = summary.first or example.where
        if length > self._longest:
            self._longest, summary.longest = length, example.where
        for ids, is_target in sequences:
            summary.highest_id = max(summary.highest_id, int(ids.max()))
            self._file.write(np.where(is_target, ids, ~ids).tobytes())
            self._ends.append(self._ends[-1] + len(ids))
        return True

    def _count(self, note: str, example: Example) -> None:
        count, first = self._summary.notes.get(note, (0, example.where))
        self._summary.notes[note] = (count + 1, first)
