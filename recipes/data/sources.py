"""Where examples come from: a file, a hub dataset, or the demo."""

import ast
import contextlib
import importlib
import itertools
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from precisionwrap.errors import closest
from recipes.config import Columns, DatasetConfig
from recipes.data.examples import BadRecord, Example, find_columns, to_example
from recipes.data.json_files import read_json
from recipes.data.tables import MAX_TITLE_LINES, find_header, read_table
from recipes.data.text import opening, read_lines
from recipes.errors import RecipeError, explained

Records = Iterable[tuple[int, Any]]

DEMO = "Python's standard library"


def read_dataset(config: DatasetConfig) -> Iterator[Example]:
    if config.path is not None:
        return read_file(config.path, config.columns)
    if config.name is not None:
        return _examples(config.name, _hub(config), config.columns)
    return _examples(DEMO, enumerate(_docstrings(), 1), Columns())


def read_file(path: str, columns: Columns) -> Iterator[Example]:
    file = Path(path)
    if file.is_dir():
        raise RecipeError(f"{path}: this is a folder. Name one file in it, or give it as dataset.name.")
    if not file.exists():
        near = closest(file.name, (other.name for other in file.parent.glob("*")))
        raise RecipeError(f"{path}: there is no such file.{near} For a hub dataset, use dataset.name.")
    if not file.is_file():
        raise RecipeError(f"{path}: this is a pipe or a device, which can be read only once. Give a file.")
    return _examples(path, _records(path, columns), columns)


def _examples(source: str, records: Records, columns: Columns) -> Iterator[Example]:
    line = None
    parts: dict[str, tuple[str, int]] = {}
    for line, record in records:
        try:
            yield to_example(record, columns, f"{source}:{line}")
            # An Alpaca record that lacks its instruction would pass for an (input, output) pair.
            for part, name in find_columns(tuple(record), columns).items():
                if (first := parts.setdefault(name, (part, line)))[0] != part:
                    raise BadRecord(
                        f'"{name}" is the {part} here, but the {first[0]} on line {first[1]}. '
                        "Give both records the same keys."
                    )
        except BadRecord as error:
            raise RecipeError(f"{source}:{line}: {error}") from None
    if line is None:
        raise RecipeError(f"{source}:1: it holds no examples.")


def _records(path: str, columns: Columns) -> Records:
    suffix, start = Path(path.lower().removesuffix(".gz")).suffix, opening(path)
    if suffix == ".parquet":
        return enumerate(_parquet(path), 1)
    if start.startswith("PK\3\4") or suffix == ".xls":
        raise RecipeError(f"{path}:1: this is a workbook or an archive. Save the examples as CSV.")
    if suffix in (".json", ".jsonl", ".ndjson") or "".join(start.split()).startswith(('{"', '[{"')):
        return read_json(path)
    if suffix in (".csv", ".tsv", ".tab") or _has_header(path, columns):
        return read_table(path, columns)
    if suffix in (".txt", ".text", ".md", ""):
        lines = enumerate(read_lines(path, legacy=True), 1)
        return ((number, {"text": line.rstrip()}) for number, line in lines if line.strip())
    raise RecipeError(
        f"{path}:1: {suffix} is no known format. Use .jsonl, .json, .csv, .tsv, .txt or .parquet."
    )


def _has_header(path: str, columns: Columns) -> bool:
    """Spreadsheets save tab-separated tables as .txt. In prose, a comma after "text" is no header."""
    lines = list(itertools.islice(read_lines(path, legacy=True), MAX_TITLE_LINES))
    if columns != Columns():
        return True
    with contextlib.suppress(RecipeError):
        header = find_header(path, lines, columns)
        return len(header.names) > 1 and all(len(name.split()) <= 2 for name in header.names)
    return False


def _extra(module: str, source: str) -> ModuleType:
    way_out = 'Install the extra, with pip install ".[datasets]" in the checkout.'
    with explained(f"{source}: reading it needs the datasets package", way_out, ImportError):
        return importlib.import_module(module)


def _parquet(path: str) -> Iterator[Any]:
    parquet = _extra("pyarrow.parquet", path)
    with explained(f"{path}:1: it is not a whole Parquet file", "Write it again.", OSError, ValueError):
        for batch in parquet.ParquetFile(path).iter_batches(1024):
            yield from batch.to_pylist()


def _hub(config: DatasetConfig) -> Records:
    datasets = _extra("datasets", str(config.name))
    way_out = "Check dataset.name, dataset.subset, dataset.split and the network, or give dataset.path."
    with explained(f"{config.name}: the dataset cannot be loaded", way_out, Exception):
        return enumerate(datasets.load_dataset(config.name, config.subset, split=config.split), 1)


def _docstrings() -> Iterator[dict[str, str]]:
    """Real text that every machine has: public functions, and the first paragraph of their docstrings."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        scopes = [(file.stem, tree.body)]
        scopes += [
            (f"{file.stem}.{node.name}", node.body) for node in tree.body if isinstance(node, ast.ClassDef)
        ]
        for scope, body in scopes:
            for node in body:
                if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                    summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
                    signature = f"{scope}.{node.name}({ast.unparse(node.args)})"
                    if summary and len(signature) + len(summary) <= 300:
                        yield {"question": signature, "answer": summary}
