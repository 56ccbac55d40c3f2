"""A job's data: tokenised, split into rows to train on and rows held out, and put in order."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from precisionwrap.tools import Group
from recipes.config import Config
from recipes.data.batches import Row
from recipes.data.cache import CachedCorpus, load_on_all_ranks
from recipes.data.chat.rendered import OWN_MARKUP
from recipes.data.config import DatasetConfig, override
from recipes.data.corpus import USUAL_LENGTH, Corpus, Limits
from recipes.data.order import Order
from recipes.data.records.examples import PASSED_OVER
from recipes.data.records.unused import ignoring
from recipes.data.rows import Rows
from recipes.data.sources import held_out_sources, training_sources
from recipes.errors import RecipeError

_MARKUP_KEY = "the reading of start and end tokens"  # only the identities of 0.3 and later have it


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
    order: Order
    pad_id: int
    max_width: int
    stop_ids: tuple[int, ...]
    identity: dict[str, Any]
    report: str

    @property
    def highest_id(self) -> int:
        return max(self.pad_id, self.train.corpus.summary.highest_id, self.held_out.corpus.summary.highest_id)

    def rows(self, start: int, stop: int) -> list[Row]:
        """The rows at these positions of the training stream."""
        return [self.train[index] for index in self.order.rows(start, stop)]

    def require_same(self, saved: dict[str, Any], checkpoint: Path, config: DatasetConfig) -> None:
        """Refuse to resume a run whose `saved` identity differs."""
        changed = [key for key, value in self.identity.items() if saved.get(key) != value]
        if not changed:
            return
        way_out = "Put that back"
        if changed[0] in ("the data", _MARKUP_KEY) and (keys := self._earlier_reading(saved, config)):
            way_out = (
                f"An earlier version saved it, and read the same files otherwise. To read them so, add {keys}"
            )
        raise RecipeError(
            f"Since {checkpoint} was saved, {changed[0]} has changed, so its place in the data means nothing. "
            f"{way_out}, or finish the run and start a new one with its model as model.name."
        )

    def _earlier_reading(self, saved: dict[str, Any], config: DatasetConfig) -> str:
        """The settings under which the data is read as by the version that saved this identity."""
        summary, keys = self.train.corpus.summary, []
        if _MARKUP_KEY not in saved:
            allowances = {PASSED_OVER: "unread_marks", OWN_MARKUP: "doubled_markup"}
            lacking = [
                name
                for note, name in allowances.items()
                if note in summary.notes and name not in config.allow
            ]
            if lacking:
                keys.append(override("dataset.allow", [*config.allow, *lacking]))
        new_in_0_2 = [name for name in ("functions", "chat_template_kwargs") if summary.columns.get(name)]
        if new_in_0_2 and "dataset.chat_template" not in saved:  # only version 0.1 did not save that key
            keys.append(ignoring(new_in_0_2, config.columns))
        return " ".join(keys)


def prepare(config: Config, tokenizer: Any, model_limit: int, world: Group) -> Data:
    """`model_limit` is the most tokens that the model takes in one sequence. Collective."""
    dataset, limits = config.dataset, Limits(config.max_seq_len, model_limit)
    with world.together():
        wanted = [training_sources(dataset), held_out_sources(dataset)]
        caches = [CachedCorpus(sources, dataset, tokenizer, limits) for sources in wanted if sources]
    corpora = load_on_all_ranks(caches, world)
    with world.together():
        report = []
        for corpus in corpora:
            corpus.require_within(model_limit)
            report += corpus.report()
        state = "were reused from" if all(cache.was_reused for cache in caches) else "are now cached in"
        report.append(f"The tokens {state} {caches[0].folder}.")
        return _arrange(config, tokenizer, corpora, report)


def _arrange(config: Config, tokenizer: Any, corpora: Sequence[Corpus], report: list[str]) -> Data:
    """`corpora` are the one to train on, and any that is held out as a whole."""
    dataset, corpus = config.dataset, corpora[0]
    # Without weights, all sources are one part.
    sizes = corpus.summary.sizes if dataset.weights else [len(corpus)]
    weights = [Fraction(str(weight)) for weight in dataset.weights or [1]]
    aside, kept = _set_aside(sizes, weights, 0 if dataset.held_out_path else dataset.held_out)
    held_out = Rows.of(corpora[-1], np.arange(len(corpora[-1])) if dataset.held_out_path else aside)

    capacity = (config.max_seq_len or max(USUAL_LENGTH, int(corpus.lengths.max()))) if config.pack else None
    parts = [Rows.of(corpus, members, capacity) for members in kept]
    train = Rows.joined(parts)
    # The weights are of examples. Where a part's rows hold more of those, it needs fewer rows.
    row_weights = [
        weight * len(part) / len(part.members) for weight, part in zip(weights, parts, strict=True)
    ]
    order = Order([len(part) for part in parts], row_weights, config.seed)

    report.append(
        f"Training on {len(train):,} rows{_packing(train, capacity)}, with {len(held_out):,} held out."
    )
    if dataset.weights:
        for name, weight, share, part in zip(corpus.summary.names, weights, order.shares, parts, strict=True):
            passes = float(share * len(train) / len(part))
            report.append(
                f"  {float(weight / sum(weights)):.1%} from {name}, read {passes:.2f} times an epoch."
            )
    report.append(corpus.preview(tokenizer))

    identity = {
        "the data": corpus.summary.digest,
        _MARKUP_KEY: OWN_MARKUP in corpus.summary.notes or None,
        "dataset.chat_template": dataset.chat_template and _hash(tokenizer.chat_template),
        "max_seq_len": config.max_seq_len,
        "pack": config.pack,
        "seed": config.seed,
        "dataset.weights": [str(weight / sum(weights)) for weight in weights] if len(weights) > 1 else None,
        "the number of rows to train on": len(train),
        "the number of rows from each entry": [len(part) for part in parts] if len(parts) > 1 else None,
    }
    return Data(
        train=train,
        held_out=held_out,
        order=order,
        pad_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        # In a packed row, positions restart with each sequence.
        max_width=capacity or max(int(each.lengths.max()) for each in corpora),
        stop_ids=tuple(sorted({token for each in corpora for token in each.summary.stop_ids})),
        identity=identity,
        report="\n".join(report),
    )


def _set_aside(
    sizes: Sequence[int], weights: Sequence[Fraction], count: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sequences to hold out, by the parts' weights, and those that each part keeps."""
    aside, kept = [], []
    for start, size, weight in zip(itertools.accumulate(sizes, initial=0), sizes, weights, strict=False):
        # Not the job's seed: runs with different seeds are measured on the same examples.
        shuffled = start + np.random.RandomState(0).permutation(size)
        taken = min(round(count * weight / sum(weights)), size // 10)
        aside.append(np.sort(shuffled[:taken]))
        kept.append(np.sort(shuffled[taken:]))
    return np.concatenate(aside), kept


def _packing(rows: Rows, capacity: int | None) -> str:
    if capacity is None:
        return ""
    full = rows.corpus.lengths[rows.members].sum() / (len(rows) * capacity)
    return f" ({len(rows.members):,} sequences, packed {full:.0%} full)"


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
