"""Records from CSV and TSV files. The header is the first line that names columns we can train on."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from recipes.data.config import Columns
from recipes.data.files.decoding import MAX_RECORD, TextFile
from recipes.data.records.columns import find_columns
from recipes.data.records.examples import refuse_preferences
from recipes.data.records.values import BadRecord
from recipes.errors import RecipeError

DELIMITERS = ",\t;|"
MAX_TITLE_LINES = 30

_MARKDOWN_RULE = re.compile(":?-+:?")


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter, and is no part of the cell
    quoted: bool = True

    @property
    def is_markdown(self) -> bool:
        """Its rows then start and end with a bar, and are padded to line up."""
        return self.delimiter == "|" and not self.names[0] and not self.names[-1]


def find_header(file: TextFile, columns: Columns) -> Header:
    """The header among a file's first lines, or an error about the line that looks most like one."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    path, lines = file.path, itertools.islice(file.lines(), MAX_TITLE_LINES)
    # The first delimiter wins where a header has none, as in a table of one column.
    delimiters = "\t" + DELIMITERS if re.search(r"\.(tsv|tab)(\.gz)?$", path.lower()) else DELIMITERS
    headers = [_split(number, line, delimiters) for number, line in enumerate(lines, 1) if line.strip()]
    if not headers:
        raise RecipeError(f"{path}:1: the file is empty.")
    found, refusals = [], []
    for header in headers:
        try:
            _require_columns(header.names, columns)
            found.append(header)
        except BadRecord as error:
            refusals.append((error.known, RecipeError(f"{path}:{header.line}: {error}")))
    if not found:
        raise max(refusals, key=lambda refusal: refusal[0])[1]
    if delimiters[0] == "\t":  # under a TSV's header, commas are only text
        found = [found[0], *(header for header in found[1:] if header.delimiter == "\t")]
    # A title may happen to be a column's name, such as "Text". A true header is wider.
    return next((header for header in found if sum(map(bool, header.names)) > 1), found[0])


def read_table(file: TextFile, header: Header, quoted: bool | None) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the line that it starts on."""
    if quoted is not None:
        return _rows(file, replace(header, quoted=quoted))
    # Spreadsheets quote tab-separated cells, but scripts mostly do not, and then a quote is only text.
    unquoted = replace(header, quoted=False)
    if header.delimiter == "\t" and fits(file, unquoted):
        if not fits(file, header):
            return _rows(file, unquoted)
        _check_quotes_join_no_rows(file, header)
    return _rows(file, header)


def fits(file: TextFile, header: Header) -> bool:
    """Whether there are rows under the header, and each has as many cells as it."""
    try:
        return sum(1 for _ in _rows(file, header)) > 0
    except RecipeError:
        return False


def _require_columns(names: list[str], columns: Columns) -> None:
    try:
        find_columns(tuple(names), columns)
    except BadRecord:
        refuse_preferences(dict.fromkeys(names, "a cell"))
        raise


def _check_quotes_join_no_rows(file: TextFile, header: Header) -> None:
    """In a table whose every line is a whole row, a cell of several lines may be two stray quotes."""
    line = next((line for line, row in _rows(file, header) if "\n" in "".join(row.values())), None)
    if line is not None:
        raise RecipeError(
            f"{file.path}:{line}: a quote here joins the next lines into one cell, though each could be a row. "
            "Give dataset.quoted=true if it is one cell, or dataset.quoted=false if quotes are only text."
        )


def _split(number: int, line: str, delimiters: str) -> Header:
    splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in delimiters}
    mark = max(splits, key=lambda mark: len(splits[mark]))
    spaced = mark in line and not re.search(re.escape(mark) + r"[^ \n]", line)
    return Header(number, [name.strip() for name in splits[mark]], mark, spaced)


def _rows(file: TextFile, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    path = file.path
    reader = csv.reader(
        itertools.islice(file.lines(), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_MINIMAL if header.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    width = max(index for index, name in enumerate(header.names) if name) + 1
    names = [name or f"column {index + 1}" for index, name in enumerate(header.names[:width])]
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise RecipeError(
                f"{path}:{line}: this row cannot be read: {error}. "
                'Close each quoted cell, and write a quote inside one as "".'
            ) from None
        if cells is None:
            return
        bare = [cell.strip() for cell in cells]
        if not any(bare) or bare == header.names:  # files that were joined repeat their header
            continue
        if header.is_markdown:
            if all(_MARKDOWN_RULE.fullmatch(cell) for cell in bare if cell) and line == header.line + 1:
                continue
            cells = bare
        if len(cells) < width or any(bare[width:]):
            raise RecipeError(
                f"{path}:{line}: this row has {len(cells)} cells, but the header on line {header.line} has "
                f"{width}. Put quotes around a cell that holds {header.delimiter!r} or a line break."
            )
        yield line, _record(names, cells)


def _record(names: list[str], cells: list[str]) -> dict[str, str]:
    """A column whose name is taken gets its number too, so that it hides no other."""
    record: dict[str, str] = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        record[f"{name} {number}" if name in record else name] = cell
    return record
