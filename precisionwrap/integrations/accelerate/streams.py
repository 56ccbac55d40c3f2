"""An iterable dataset over several context groups, each of which takes its turn at a batch.

By default accelerate has rank 0 deal out a stream, which it can do only by rank. Its other way gives each process
some of the stream's files, so one may run out first, and it leaves the last batch's padding in the metrics.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset


class Stream(IterableDataset[Any]):
    """Hides a dataset's files from accelerate, and counts its rows."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.rows_read = 0  # stays 0 if workers read it

    def __iter__(self) -> Iterator[Any]:
        self.rows_read = 0
        for row in self._dataset:
            self.rows_read += 1
            yield row

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)  # such as `set_epoch`


def with_stream(loader: Any) -> Any:
    """A copy of the loader that reads through a `Stream`, if its dataset is iterable."""
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, IterableDataset) or getattr(loader, "_is_accelerate_prepared", False):
        return loader
    loader = copy.copy(loader)
    vars(loader)["dataset"] = Stream(dataset)
    return loader


def take_turns_at_ready_batches(prepared: Any) -> None:
    """With `batch_size=None`, each of the stream's items is a batch."""
    if _stream_of(prepared) is not None and prepared.batch_size is None:
        prepared.dataset.batch_size = 1


def note_last_batch(prepared: Any) -> None:
    """Tell `gather_for_metrics` how many rows of the last batch are no padding."""
    stream = _stream_of(prepared)
    if stream is None or not prepared.end_of_dataloader or prepared.drop_last or prepared.batch_size is None:
        return
    prepared.remainder = stream.rows_read % (prepared.batch_size * prepared.dataset.num_processes)


def _stream_of(prepared: Any) -> Stream | None:
    """accelerate has put its own `IterableDatasetShard` around it."""
    inner = getattr(getattr(prepared, "dataset", None), "dataset", None)
    return inner if isinstance(inner, Stream) else None
