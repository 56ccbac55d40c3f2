"""Where examples come from: files, a hub dataset, or the demo."""

import hashlib
import sys
import sysconfig
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from recipes.data.config import Columns, DatasetConfig, listed
from recipes.data.files.arrow import (
    ROWS_AT_A_TIME,
    arrow_records,
    import_extra,
    is_saved_dataset,
    load_saved_dataset,
)
from recipes.data.files.demo import docstrings
from recipes.data.files.formats import Records, read_records
from recipes.data.files.paths import find_files
from recipes.data.records.examples import Example, to_example
from recipes.data.records.values import BadRecord
from recipes.errors import RecipeError, Unavailable, brief, explained


class Source(ABC):
    """One entry of the data, which can be read again and again. A mixture gives each a weight."""

    name: str

    @abstractmethod
    def examples(self) -> Iterator[Example]: ...

    @abstractmethod
    def checksum(self) -> str:
        """Changes whenever the records do, and takes a small part of the time that reading them takes."""


class Files(Source):
    def __init__(self, entry: str, paths: list[str], config: DatasetConfig) -> None:
        self.name = entry if paths == [entry] else f"{entry} ({len(paths):,} of its files)"
        self.paths, self._config = paths, config

    def examples(self) -> Iterator[Example]:
        for path in self.paths:
            yield from _examples(path, read_records(path, self._config), self._config)

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            with (
                explained(f"{path}: it cannot be read", "Check the file.", OSError),
                open(path, "rb") as file,
            ):
                digest.update(repr((path, hashlib.file_digest(file, "sha256").hexdigest())).encode())
        return digest.hexdigest()


class HubDataset(Source):
    def __init__(self, name: str, config: DatasetConfig) -> None:
        self.name, self._config = name, config
        datasets = import_extra("datasets", name)
        try:
            if is_saved_dataset(name):
                dataset = load_saved_dataset(name, config.split)
            else:
                dataset = datasets.load_dataset(name, config.subset, split=config.split)
            self._dataset = dataset.with_format("arrow")
        except RecipeError:
            raise
        except Exception as error:
            raise Unavailable(
                f"{name}: the dataset cannot be loaded: {brief(error)} "
                "Check dataset.name, dataset.subset, dataset.split and the network, or give dataset.path."
            ) from error

    def examples(self) -> Iterator[Example]:
        records = (record for table in self._dataset.iter(ROWS_AT_A_TIME) for record in arrow_records(table))
        return _examples(self.name, enumerate(records, 1), self._config)

    def checksum(self) -> str:
        digest = hashlib.sha256(self._dataset.data.schema.serialize())
        for table in self._dataset.iter(ROWS_AT_A_TIME):
            for batch in table.to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()


class Demo(Source):
    name = "Python's standard library"

    def __init__(self, config: DatasetConfig) -> None:
        self._config = config.model_copy(update={"columns": Columns()})

    def examples(self) -> Iterator[Example]:
        return _examples(self.name, enumerate(docstrings(), 1), self._config)

    def checksum(self) -> str:
        return f"{sys.version} {sysconfig.get_path('stdlib')}"


def training_sources(config: DatasetConfig) -> list[Source]:
    if config.name is not None:
        return [HubDataset(config.name, config)]
    if config.path is None:
        return [Demo(config)]
    held_out = [path for entry in listed(config.held_out_path) for path in find_files(entry)]
    return _files(listed(config.path), held_out, config)


def held_out_sources(config: DatasetConfig) -> list[Source]:
    return _files(listed(config.held_out_path), [], config)


def _files(entries: tuple[str, ...], held_out: list[str], config: DatasetConfig) -> list[Source]:
    sources = [Files(entry, find_files(entry, held_out), config) for entry in entries]
    seen = set()
    for source in sources:
        for path in source.paths:
            if Path(path).resolve() in seen:
                raise RecipeError(
                    f"{path}: this file is named twice. Name it once. To draw from it more often, use dataset.weights."
                )
            seen.add(Path(path).resolve())
    return list(sources)


def _examples(source: str, records: Records, config: DatasetConfig) -> Iterator[Example]:
    line = None
    first_use: dict[str, tuple[str, int]] = {}  # of each column: the part that it played, and the line
    for line, record in records:
        try:
            example = to_example(record, config, f"{source}:{line}")
            _require_same_parts(example, line, first_use)
        except BadRecord as error:
            raise RecipeError(f"{source}:{line}: {error}") from None
        yield example
    if line is None:
        raise RecipeError(f"{source}:1: it holds no examples.")


def _require_same_parts(example: Example, line: int, first_use: dict[str, tuple[str, int]]) -> None:
    """An Alpaca record that lacks its instruction would pass for a pair of input and output."""
    for part, names in example.parts.items():
        for name in names:
            first_part, first_line = first_use.setdefault(name, (part, line))
            if first_part != part:
                raise BadRecord(
                    f'"{name}" is the {part} here, but the {first_part} on line {first_line}. '
                    "Give both records the same keys."
                )
