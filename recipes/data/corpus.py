"""A job's data: tokenised, counted, and split into rows to train on and rows held out."""

import collections
import hashlib
import itertools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recipes.config import Config
from recipes.data.batches import Row, pack
from recipes.data.preview import mark_targets
from recipes.data.records.examples import Example
from recipes.data.sources import name_of, read_dataset, read_file
from recipes.data.tokens import Encoded, Encoder, Tokens
from recipes.errors import RecipeError

_AT_A_TIME = 256
_EMPTY = "dropped for an empty prompt or reply"


class Corpus:
    """The sequences of one source, end to end in two flat arrays: five bytes a token."""

    def __init__(self, name: str, examples: Iterable[Example], encoder: Encoder, max_len: int) -> None:
        self.name, self.max_len, self.examples = name, max_len, 0
        self._ids, self._targets, self._ends = array("i"), bytearray(), array("q", [0])
        # For each thing that the report tells: how many examples it is true of, and the first of them.
        self._counts: collections.Counter[str] = collections.Counter()
        self._first: dict[str, str] = {}
        self._no_target = f"dropped with no target left at max_seq_len={max_len}"
        self._first_kept = ""
        # Of the text, not the tokens: some chat templates write today's date.
        digest = hashlib.sha256()
        examples = iter(examples)
        while chunk := list(itertools.islice(examples, _AT_A_TIME)):
            self.examples += len(chunk)
            for example in chunk:
                digest.update(example.fingerprint())
                if example.is_empty:
                    self._count(_EMPTY, example)
            usable = [example for example in chunk if not example.is_empty]
            for example, encoded in zip(usable, encoder(usable), strict=True):
                self._add(example, encoded)
        self.digest = digest.hexdigest()
        self.lengths = np.diff(self._ends)
        self._require_targets()
        self.highest_id = int(np.frombuffer(self._ids, np.int32).max())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tokens:
        span = slice(self._ends[index], self._ends[index + 1])
        return Tokens(np.frombuffer(self._ids, np.int32)[span], np.frombuffer(self._targets, bool)[span])

    def report(self) -> list[str]:
        lines = [f"{self.name}: {self.examples:,} examples, {len(self._ids):,} tokens."]
        for reason, count in self._counts.items():
            lines.append(f"  {count:,} {reason}; the first is {self._first[reason]}.")
        return lines

    def preview(self, tokenizer: Any) -> str:
        """The first sequence, as the model sees it."""
        return mark_targets(self._first_kept, self[0], tokenizer)

    def _add(self, example: Example, encoded: Encoded) -> None:
        tokens = encoded.tokens
        # Windows of raw text overlap by one token, so that every token but the first is a target once.
        starts = range(0, max(len(tokens.ids) - 1, 1), self.max_len - 1) if example.text else [0]
        windows = [tokens.cut(start, start + self.max_len) for start in starts]
        if not windows[0].is_target.any():
            self._count(self._no_target, example)
            return
        if len(tokens.ids) > self.max_len:
            fate = "split into several rows" if example.text else "truncated"
            self._count(f"{fate} at max_seq_len={self.max_len}", example)
        for note in sorted(encoded.notes):
            self._count(note, example)
        self._first_kept = self._first_kept or example.where
        for window in windows:
            self._ids.frombytes(window.ids.tobytes())
            self._targets += window.is_target.tobytes()
            self._ends.append(len(self._ids))

    def _require_targets(self) -> None:
        if len(self):
            return
        reason, way_out = _EMPTY, "Check the columns"
        if self._no_target in self._first:
            reason, way_out = self._no_target, "Raise max_seq_len"
        raise RecipeError(
            f"{self._first[reason]}: no example has a target to learn from: "
            f"{self._counts[reason]:,} of {self.examples:,} were {reason}. {way_out}."
        )

    def _count(self, reason: str, example: Example) -> None:
        self._counts[reason] += 1
        self._first.setdefault(reason, example.where)


@dataclass(frozen=True)
class Rows:
    """Some of a corpus, as the rows of batches. Each row lists its sequences: one, or more if packed."""

    corpus: Corpus
    members: Sequence[Sequence[int]] | np.ndarray

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Row:
        return [self.corpus[member] for member in self.members[index]]


@dataclass(frozen=True)
class Data:
    """What a job trains and evaluates on.

    Attributes:
        max_width: How far a batch may be padded without passing the model's last position.
        stop_ids: The tokens with which the model learns to end a reply, or a raw text.
        identity: All that decides which rows a position in the training stream stands for.
    """

    train: Rows
    held_out: Rows
    pad_id: int
    max_width: int
    stop_ids: tuple[int, ...]
    identity: dict[str, Any]
    report: str


def prepare(config: Config, tokenizer: Any) -> Data:
    dataset, encoder = config.dataset, Encoder(tokenizer)
    corpus = Corpus(name_of(dataset), read_dataset(dataset), encoder, config.max_seq_len)
    report = corpus.report()
    if dataset.held_out_path is None:
        # Not the job's seed: runs with different seeds are measured on the same examples.
        order = np.random.RandomState(0).permutation(len(corpus))
        aside, kept = map(np.sort, np.split(order, [min(dataset.held_out, len(corpus) // 10)]))
        held_out = Rows(corpus, aside[:, None])
    else:
        examples = read_file(dataset.held_out_path, dataset.columns, dataset.encoding)
        other = Corpus(dataset.held_out_path, examples, encoder, config.max_seq_len)
        kept, held_out = np.arange(len(corpus)), Rows(other, np.arange(len(other))[:, None])
        report += other.report()
    train = Rows(corpus, pack(kept, corpus.lengths, config.max_seq_len) if config.pack else kept[:, None])
    full = corpus.lengths[kept].sum() / (len(train) * config.max_seq_len)
    packed = f" ({len(kept):,} sequences, packed {full:.0%} full)" if config.pack else ""
    report.append(f"Training on {len(train):,} rows{packed}, with {len(held_out):,} held out.")
    report.append(corpus.preview(tokenizer))
    identity = {
        "the data": corpus.digest,
        "dataset.chat_template": dataset.chat_template and _hash(tokenizer.chat_template),
        "max_seq_len": config.max_seq_len,
        "pack": config.pack,
        "seed": config.seed,
        "the number of rows to train on": len(train),
    }
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    max_width = int(max(corpus.lengths.max(), held_out.corpus.lengths.max()))
    if config.pack:
        max_width = config.max_seq_len  # positions restart with each sequence
    return Data(
        train, held_out, pad_id, max_width, tuple(sorted(encoder.stop_ids)), identity, "\n".join(report)
    )


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
