"""Records from Arrow's tables, which Parquet files and hub datasets are read into."""

import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from recipes.errors import RecipeError, explained

ROWS_AT_A_TIME = 1024


def import_extra(module: str, source: str) -> ModuleType:
    way_out = 'Install the extra, with pip install ".[datasets]" in the checkout.'
    with explained(f"{source}: reading it needs the datasets package", way_out, ImportError):
        return importlib.import_module(module)


def is_saved_dataset(folder: str) -> bool:
    """Whether `save_to_disk` of the datasets package wrote it."""
    has_one_split = Path(folder, "state.json").is_file() and Path(folder, "dataset_info.json").is_file()
    return has_one_split or Path(folder, "dataset_dict.json").is_file()


def load_saved_dataset(folder: str, split: str) -> Any:
    """`load_dataset` would add the rows that `map` and `filter` have cached in the folder."""
    saved = import_extra("datasets", folder).load_from_disk(folder)
    splits = saved if isinstance(saved, dict) else {"train": saved}
    if split not in splits:
        raise RecipeError(
            f"{folder}: dataset.split is {split!r}, but it has only {', '.join(splits)}. Name one."
        )
    return splits[split]


def read_parquet(path: str) -> Iterator[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", path)
    with explained(f"{path}:1: it is not a whole Parquet file", "Write it again.", OSError, ValueError):
        for batch in parquet.ParquetFile(path).iter_batches(ROWS_AT_A_TIME):
            yield from arrow_records(batch)


def arrow_records(table: Any) -> Iterator[dict[str, Any]]:
    """Each row of a table or a batch, as it was before Arrow gave all rows one shape."""
    kinds = {column.name: column.type for column in table.schema}
    for row in table.to_pylist():
        yield {name: _as_written(value, kinds[name]) for name, value in row.items()}


def _as_written(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "field"):
        # A struct has every key that any row has, so each tool call would get the others' arguments as null.
        return {
            key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None
        }
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value
