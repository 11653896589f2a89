"""CSV and TSV as spreadsheets save them. Every cell stays text: "NA" and "007" mean what they say."""

import csv
import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from batchloom.errors import BadRecord, InputError
from batchloom.readers.chunks import MAX_RECORD_BYTES, Chunk, ReadOptions, Record, gather_rows
from batchloom.readers.fields import fold
from batchloom.readers.streams import NOT_UTF8, is_damaged, open_text

logger = logging.getLogger(__name__)
_HEADER_SEARCH_LINES = 20


def read_table(location: str, options: ReadOptions, *, delimiters: str = ",;\t|") -> Iterator[Chunk]:
    """Read a table whose header names one of `options.columns`. The first of `delimiters` wins a tie."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    encoding = table_encoding(location)
    with open_text(location, encoding) as text:
        head = list(islice(text, _HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return
    skipped, delimiter = _find_header(head, options.columns, delimiters, location)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    # A header written as "id, text" shows that such spaces belong to the separator and not to the cells.
    dialect["skipinitialspace"] = head[skipped].count(f"{delimiter} ") == head[skipped].count(delimiter) > 0
    if delimiter in "\t|" and not _quotes_are_balanced(location, encoding, skipped, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # Such tables are often written with no quoting at all.
    with open_text(location, encoding) as text:
        yield from gather_rows(_rows(islice(text, skipped, None), skipped, dialect, location), options.chunk_bytes)


def table_encoding(location: str) -> str:
    """Return UTF-8 unless most lines with non-ASCII text fail as that; a few damaged lines are just bad records."""
    sound = damaged = 0
    with open_text(location) as text:
        for line in text:
            if not line.isascii():
                broken = is_damaged(line)
                damaged, sound = damaged + broken, sound + (not broken)
    if damaged <= sound:
        return "utf-8-sig"
    logger.warning("%s is neither UTF-8 nor UTF-16; reading it as Windows-1252.", location)
    return "cp1252"


def _find_header(lines: list[str], columns: Iterable[str], delimiters: str, location: str) -> tuple[int, str]:
    wanted = {fold(column) for column in columns}
    for skipped, line in enumerate(lines):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter), []) for delimiter in delimiters}
        matching = [delimiter for delimiter, cells in splits.items() if wanted & set(map(fold, cells))]
        if matching:
            delimiter = max(matching, key=lambda delimiter: len(splits[delimiter]))
            widths = [
                sum(map(bool, next(csv.reader([text], delimiter=delimiter), []))) for text in lines[: skipped + 1]
            ]
            # A title is narrower than the header. Below a line that is as wide, this is a row that holds the word.
            if widths[-1] == 1 or widths[-1] > max(widths[:-1], default=0):
                return skipped, delimiter
            break
    raise InputError(
        f"{location}, line 1: no header with a column named {' or '.join(map(repr, columns))}; the file starts with "
        f"{lines[0].strip()[:80]!r}. Add a header, or name your columns under the source's `fields`."
    )


def _quotes_are_balanced(location: str, encoding: str, skipped: int, dialect: dict[str, Any]) -> bool:
    with open_text(location, encoding) as text:
        try:
            for _ in csv.reader(islice(text, skipped, None), **dialect):
                pass
        except csv.Error:
            return False
    return True


def _rows(lines: Iterable[str], skipped: int, dialect: dict[str, Any], location: str) -> Iterator[tuple[Record, int]]:
    reader = csv.reader(lines, **dialect)
    line = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        names = [name for name in header if name]
        if len(set(names)) < len(names):
            raise InputError(f"{location}, line {line}: two columns have the same name. Rename one of them.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            joined = "".join(cells)
            if dialect["delimiter"] == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                logger.warning(
                    "%s, line %d: a quoted cell spans lines and holds tabs. If those are rows of their own, quote "
                    "the cell that starts with a quotation mark.",
                    location,
                    line,
                )
            if joined.strip() or cells == [""]:
                yield (line, NOT_UTF8 if is_damaged(joined) else _name_cells(header, cells)), len(joined) + len(cells)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{location}, line {line}: malformed table ({error}). Close the quoted cell, and double quotes inside it."
        ) from error


def _name_cells(header: list[str], cells: list[str]) -> dict[str, Any] | BadRecord:
    if any(cell.strip() for cell in cells[len(header) :]):
        return BadRecord(
            "too many cells",
            f"the row has {len(cells)} cells and the header {len(header)}",
            "Put quotes around cells that contain the delimiter",
        )
    return dict(zip(header, cells, strict=False))
