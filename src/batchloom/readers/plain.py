"""Plain text: a file, each paragraph or each line is a record."""

from collections.abc import Iterator
from typing import TextIO

from batchloom.errors import BadRecord
from batchloom.readers.chunks import MAX_RECORD_BYTES, Chunk, ReadOptions, Record, gather_rows, refuse_huge_record
from batchloom.readers.streams import NOT_UTF8, is_damaged, open_text

_BINARY = BadRecord("not text", "the file holds NUL bytes, so it is not UTF-8 text", "Unpack or convert it")


def read_plain(location: str, options: ReadOptions) -> Iterator[Chunk]:
    with open_text(location) as stream:
        records = (
            (_record(line, text, options.text_field), len(text))
            for line, text in _documents(stream, options.documents, location)
        )
        yield from gather_rows(records, options.chunk_bytes)


def _record(line: int, text: str, field: str) -> Record:
    if "\0" in text:
        return line + text.count("\n", 0, text.index("\0")), _BINARY
    if is_damaged(text):
        return next(number for number, part in enumerate(text.split("\n"), line) if is_damaged(part)), NOT_UTF8
    return line, {field: text}


def _documents(stream: TextIO, unit: str, location: str) -> Iterator[tuple[int, str]]:
    remedy = "Set the source's `documents` to paragraph or line, or split the file"
    if unit == "file":
        text = stream.read(MAX_RECORD_BYTES + 1)
        refuse_huge_record(len(text), location, 1, remedy)
        yield 1, text
        return
    held: list[str] = []
    first = size = 0
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if not line.isspace():
            first, size = (first, size + len(line)) if held else (number, len(line))
            refuse_huge_record(size, location, first, remedy)
            held.append(line)
        if held and (unit == "line" or line.isspace()):
            yield first, "".join(held).removesuffix("\n")
            held = []
    if held:
        yield first, "".join(held).removesuffix("\n")
