"""Records from Arrow's tables, which Parquet files and hub datasets are read into."""

import importlib
import json
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from recipes.errors import explained

ROWS_AT_A_TIME = 1024


def import_extra(module: str, source: str) -> ModuleType:
    way_out = 'Install the extra, with pip install ".[datasets]" in the checkout.'
    with explained(f"{source}: reading it needs the datasets package", way_out, ImportError):
        return importlib.import_module(module)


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
