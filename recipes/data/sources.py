"""Where examples come from: a file, a hub dataset, or the demo."""

import importlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from precisionwrap.tools import closest
from recipes.data.config import Columns, DatasetConfig
from recipes.data.files.arrow import arrow_records
from recipes.data.files.decoding import TextFile, open_text
from recipes.data.files.demo import docstrings
from recipes.data.files.json_records import read_json
from recipes.data.files.tables import Header, find_header, fits, read_table
from recipes.data.records.columns import columns_of
from recipes.data.records.examples import Example, to_example
from recipes.data.records.values import BadRecord
from recipes.errors import RecipeError, Unavailable, brief, explained

Records = Iterable[tuple[int, Any]]

DEMO = "Python's standard library"


def name_of(config: DatasetConfig) -> str:
    return config.path or config.name or DEMO


def read_dataset(config: DatasetConfig) -> Iterator[Example]:
    if config.path is not None:
        return read_file(config.path, config.columns, config.encoding)
    if config.name is not None:
        return _examples(config.name, _hub(config), config.columns)
    return _examples(DEMO, enumerate(docstrings(), 1), Columns())


def read_file(path: str, columns: Columns, encoding: str | None = None) -> Iterator[Example]:
    file = Path(path)
    if file.is_dir():
        raise RecipeError(f"{path}: this is a folder. Name one file in it, or give it as dataset.name.")
    if not file.exists():
        near = closest(file.name, (other.name for other in file.parent.glob("*")))
        raise Unavailable(f"{path}: there is no such file.{near} For a hub dataset, use dataset.name.")
    if not file.is_file():
        raise RecipeError(f"{path}: this is a pipe or a device, which can be read only once. Give a file.")
    return _examples(path, _records(path, columns, encoding), columns)


def _examples(source: str, records: Records, columns: Columns) -> Iterator[Example]:
    line = None
    parts: dict[str, tuple[str, int]] = {}
    for line, record in records:
        try:
            yield to_example(record, columns, f"{source}:{line}")
            # An Alpaca record that lacks its instruction would pass for an (input, output) pair.
            for part, name in columns_of(record, columns).items():
                if (first := parts.setdefault(name, (part, line)))[0] != part:
                    raise BadRecord(
                        f'"{name}" is the {part} here, but the {first[0]} on line {first[1]}. '
                        "Give both records the same keys."
                    )
        except BadRecord as error:
            raise RecipeError(f"{source}:{line}: {error}") from None
    if line is None:
        raise RecipeError(f"{source}:1: it holds no examples.")


def _records(path: str, columns: Columns, encoding: str | None) -> Records:
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return enumerate(_parquet(path), 1)
    if suffix == ".xls" or TextFile(path, "latin_1").opening().startswith("PK\3\4"):
        raise RecipeError(f"{path}:1: this is a workbook or an archive. Save the examples as CSV.")
    file = open_text(path, encoding)
    if suffix in (".json", ".jsonl", ".ndjson") or "".join(file.opening().split()).startswith(('{"', '[{"')):
        # No program writes JSON in Windows-1252 by design, so there a stray byte is damage.
        return read_json(TextFile(path, "utf_8") if file.guessed and file.encoding == "cp1252" else file)
    file.warn_if_guessed()
    if suffix in (".csv", ".tsv", ".tab") or columns != Columns():
        return read_table(file, find_header(file, columns))
    if header := _header_in_text(file):
        return read_table(file, header)
    if suffix in (".txt", ".text", ".md", ""):
        return (
            (number, {"text": line.rstrip()}) for number, line in enumerate(file.lines(), 1) if line.strip()
        )
    raise RecipeError(
        f"{path}:1: {suffix} is no known format. Use .jsonl, .json, .csv, .tsv, .txt or .parquet."
    )


def _header_in_text(file: TextFile) -> Header | None:
    """The header of a table that was saved as .txt, as spreadsheets do. `None` for prose."""
    try:
        header = find_header(file, Columns())
    except RecipeError:
        return None
    # "Text, as they say, is only text" names no columns.
    if len(header.names) == 1 or any(len(name.split()) > 2 for name in header.names):
        return None
    first_line = next(number for number, line in enumerate(file.lines(), 1) if line.strip())
    if header.line == first_line or (header.delimiter == "\t" and not fits(file, header)):
        return header
    if not fits(file, header):
        return None
    doubt = f"{file.path}:{header.line}: this line looks like a table's header"
    way_out = 'Name the file .csv if it is a table, or write prose as JSON Lines: {"text": ...}.'
    if header.spaced:  # as a comma in prose is
        raise RecipeError(f"{doubt}, but the lines above it like prose. {way_out}")
    warnings.warn(f"{doubt}, so the lines above it are passed over. {way_out}", stacklevel=1)
    return header


def _extra(module: str, source: str) -> ModuleType:
    way_out = 'Install the extra, with pip install ".[datasets]" in the checkout.'
    with explained(f"{source}: reading it needs the datasets package", way_out, ImportError):
        return importlib.import_module(module)


def _parquet(path: str) -> Iterator[Any]:
    parquet = _extra("pyarrow.parquet", path)
    with explained(f"{path}:1: it is not a whole Parquet file", "Write it again.", OSError, ValueError):
        for batch in parquet.ParquetFile(path).iter_batches(1024):
            yield from arrow_records(batch)


def _hub(config: DatasetConfig) -> Records:
    datasets = _extra("datasets", str(config.name))
    try:
        dataset = datasets.load_dataset(config.name, config.subset, split=config.split)
    except Exception as error:
        raise Unavailable(
            f"{config.name}: the dataset cannot be loaded: {brief(error)} "
            "Check dataset.name, dataset.subset, dataset.split and the network, or give dataset.path."
        ) from error
    batches = dataset.with_format("arrow").iter(1024)
    return enumerate((record for batch in batches for record in arrow_records(batch)), 1)
