"""Which reader a file needs, by its name and how it starts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from recipes.data.config import Columns, DatasetConfig, override
from recipes.data.files.arrow import read_parquet
from recipes.data.files.decoding import TextFile, open_text
from recipes.data.files.json_records import read_json
from recipes.data.files.tables import Header, find_header, fits, read_table
from recipes.data.records.columns import MAIN_PARTS, find_columns
from recipes.errors import RecipeError

Records = Iterable[tuple[int, Any]]  # each with the line that it starts on


def read_records(path: str, config: DatasetConfig) -> Records:
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return enumerate(read_parquet(path), 1)
    if suffix == ".xls" or TextFile(path, "latin_1").opening().startswith("PK\3\4"):
        raise RecipeError(f"{path}:1: this is a workbook or an archive. Save the examples as CSV.")
    file = open_text(path, config.encoding)
    if suffix in (".json", ".jsonl", ".ndjson") or "".join(file.opening().split()).startswith(('{"', '[{"')):
        return read_json(file)
    if suffix in (".csv", ".tsv", ".tab") or config.columns.named:
        return read_table(file, find_header(file, config.columns), config.quoted)
    if header := _header_in_text(file, config.columns):
        return read_table(file, header, config.quoted)
    if suffix in (".txt", ".text", ".md", ""):
        lines = enumerate(file.lines(), 1)
        return ((number, {"text": line.rstrip()}) for number, line in lines if line.strip())
    raise RecipeError(
        f"{path}:1: {suffix} is no known format. Use .jsonl, .json, .csv, .tsv, .txt or .parquet."
    )


def _header_in_text(file: TextFile, columns: Columns) -> Header | None:
    """The header of a table that was saved as .txt, as spreadsheets do. `None` for prose."""
    try:
        header = find_header(file, columns)
    except RecipeError:
        return None
    # "Text, as they say, is only text" names no columns.
    if len(header.names) == 1 or any(len(name.split()) > 2 for name in header.names):
        return None
    first_line = next(number for number, line in enumerate(file.lines(), 1) if line.strip())
    if header.line == first_line:
        return header
    if header.delimiter != "\t" and not fits(file, header):
        return None
    parts = find_columns(tuple(header.names), columns)
    part = next(part for part in MAIN_PARTS if part in parts)
    raise RecipeError(
        f"{file.path}:{header.line}: this line looks like a table's header, but the lines above it like prose. "
        f"If they are a title, give {override(f'dataset.columns.{part}', parts[part][0])} or name the file .csv. "
        'Write prose as JSON Lines: {"text": ...}.'
    )
