"""A job's data: tokenised, counted, and split into rows to train on and rows held out."""

import collections
import hashlib
import itertools
import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recipes.config import Config
from recipes.data.batches import Row, pack
from recipes.data.examples import Example
from recipes.data.sources import DEMO, read_dataset, read_file
from recipes.data.tokens import Encoder, Tokens
from recipes.errors import RecipeError

_AT_A_TIME = 256
_EMPTY = "dropped for an empty prompt or reply"
_NO_TARGET = "dropped with no target left"
_TRUNCATED = "truncated"
_SPLIT = "split into several rows"


class Corpus:
    """The sequences of one source, end to end in two flat arrays: five bytes a token."""

    def __init__(self, name: str, examples: Iterable[Example], encoder: Encoder, max_len: int) -> None:
        self.name, self.max_len, self.examples = name, max_len, 0
        self._ids, self._targets, self._ends = array("i"), bytearray(), array("q", [0])
        self._counts: collections.Counter[str] = collections.Counter()
        self._first: dict[str, str] = {}
        # Of the text, not the tokens: some chat templates write today's date.
        digest = hashlib.sha256()
        examples = iter(examples)
        while chunk := list(itertools.islice(examples, _AT_A_TIME)):
            self.examples += len(chunk)
            usable = [example for example in chunk if example.messages or example.text]
            for example in chunk:
                digest.update(
                    json.dumps([example.messages, example.tools, example.text], default=str).encode()
                )
                if not (example.messages or example.text):
                    self._count(_EMPTY, example)
            for example, tokens in zip(usable, encoder(usable), strict=True):
                self._add(example, tokens)
        self.digest = digest.hexdigest()
        self.lengths = np.diff(self._ends)
        if not len(self):
            reason = _NO_TARGET if _NO_TARGET in self._first else _EMPTY
            way_out = f"Raise max_seq_len from {max_len}" if reason == _NO_TARGET else "Check the columns"
            raise RecipeError(
                f"{self._first[reason]}: no example has a target to learn from: "
                f"{self._counts[reason]:,} of {self.examples:,} were {reason}. {way_out}."
            )
        self.highest_id = int(np.frombuffer(self._ids, np.int32).max())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tokens:
        span = slice(self._ends[index], self._ends[index + 1])
        return Tokens(np.frombuffer(self._ids, np.int32)[span], np.frombuffer(self._targets, bool)[span])

    def report(self) -> list[str]:
        return [
            f"{self.name}: {self.examples:,} examples, {len(self._ids):,} tokens.",
            *(
                f"  {count:,} {reason}{f' at max_seq_len={self.max_len}' * (reason != _EMPTY)}; "
                f"the first is {self._first[reason]}."
                for reason, count in self._counts.items()
            ),
        ]

    def _add(self, example: Example, tokens: Tokens) -> None:
        # Windows of raw text overlap by one token, so that every token but the first is a target once.
        starts = range(0, max(len(tokens.ids) - 1, 1), self.max_len - 1) if example.text else [0]
        pieces = [tokens.cut(start, start + self.max_len) for start in starts]
        if not pieces[0].is_target.any():
            self._count(_NO_TARGET, example)
            return
        if len(tokens.ids) > self.max_len:
            self._count(_SPLIT if example.text else _TRUNCATED, example)
        for piece in pieces:
            self._ids.frombytes(piece.ids.tobytes())
            self._targets += piece.is_target.tobytes()
            self._ends.append(len(self._ids))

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
        stop_ids: The tokens with which the model learns to end a reply, or a raw text.
        identity: All that decides which rows a position in the training stream stands for.
    """

    train: Rows
    held_out: Rows
    pad_id: int
    stop_ids: tuple[int, ...]
    identity: dict[str, Any]
    report: str


def prepare(config: Config, tokenizer: Any) -> Data:
    dataset, encoder = config.dataset, Encoder(tokenizer)
    corpus = Corpus(dataset.path or dataset.name or DEMO, read_dataset(dataset), encoder, config.max_seq_len)
    report = corpus.report()
    if dataset.held_out_path is None:
        # Not the job's seed: runs with different seeds are measured on the same examples.
        order = np.random.RandomState(0).permutation(len(corpus))
        aside, kept = map(np.sort, np.split(order, [min(dataset.held_out, len(corpus) // 10)]))
        held_out = Rows(corpus, aside[:, None])
    else:
        examples = read_file(dataset.held_out_path, dataset.columns)
        other = Corpus(dataset.held_out_path, examples, encoder, config.max_seq_len)
        kept, held_out = np.arange(len(corpus)), Rows(other, np.arange(len(other))[:, None])
        report += other.report()
    train = Rows(corpus, pack(kept, corpus.lengths, config.max_seq_len) if config.pack else kept[:, None])
    full = corpus.lengths[kept].sum() / (len(train) * config.max_seq_len)
    packed = f" ({len(kept):,} sequences, packed {full:.0%} full)" if config.pack else ""
    report.append(f"Training on {len(train):,} rows{packed}, with {len(held_out):,} held out.")
    identity = {
        "the data": corpus.digest,
        "max_seq_len": config.max_seq_len,
        "pack": config.pack,
        "seed": config.seed,
        "the number of rows to train on": len(train),
    }
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return Data(train, held_out, pad_id, tuple(sorted(encoder.stop_ids)), identity, "\n".join(report))
