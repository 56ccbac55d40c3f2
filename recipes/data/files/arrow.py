"""Records from Arrow's tables, which Parquet files and hub datasets are read into."""

import json
from collections.abc import Iterator
from typing import Any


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
