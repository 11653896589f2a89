"""Parquet and Arrow files. Their "line" numbers count rows."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow

from batchloom.errors import BadRecord, InputError
from batchloom.readers.chunks import Chunk, ReadOptions, Record
from batchloom.readers.streams import NOT_UTF8, open_bytes


@dataclass(frozen=True)
class ArrowRows:
    """A record batch in Arrow's stream format, which, unlike a pickled slice, leaves the rest of its file behind."""

    data: bytes
    first_row: int
    drop_null_keys: bool

    @property
    def size(self) -> int:
        return len(self.data)

    def records(self) -> Iterator[Record]:
        batch = pyarrow.ipc.open_stream(self.data).read_next_batch()
        columns = [_values(column, self.drop_null_keys) for column in batch.columns]
        names = batch.schema.names
        for row, cells in enumerate(zip(*columns, strict=True), self.first_row):
            problem = next((cell for cell in cells if isinstance(cell, BadRecord)), None)
            yield row, problem or dict(zip(names, cells, strict=True))


def _values(column: Any, drop_null_keys: bool) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError):
        values = list(map(_awkward_value, column))
    convert = _converter(column.type, drop_null_keys)
    return values if convert is None else [_converted(value, convert) for value in values]


def _awkward_value(cell: Any) -> Any:
    try:
        return cell.as_py()
    except UnicodeDecodeError:
        return NOT_UTF8
    except (ValueError, OverflowError):  # A time that Python cannot hold, such as one with nanoseconds.
        return cell.value if pyarrow.types.is_temporal(cell.type) else None


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    try:
        return value if value is None or isinstance(value, BadRecord) else convert(value)
    except (ValueError, RecursionError):
        return BadRecord("malformed JSON", "a cell of the JSON type holds malformed JSON")


def _converter(kind: Any, drop_null_keys: bool) -> Callable[[Any], Any] | None:
    """Return what turns a value of an Arrow type into the JSON value that was saved, or None if it is that already."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        inner = _converter(kind.value_type, drop_null_keys)
        return inner and (lambda items: [None if item is None else inner(item) for item in items])
    if pyarrow.types.is_struct(kind):
        inners = {field.name: found for field in kind if (found := _converter(field.type, drop_null_keys))}
        if inners or drop_null_keys:
            return lambda fields: {
                key: inners[key](value) if key in inners and value is not None else value
                for key, value in fields.items()
                if value is not None or not drop_null_keys
            }
    return None


def read_parquet(location: str, options: ReadOptions) -> Iterator[Chunk]:
    from pyarrow import parquet

    with open_bytes(location) as stream, _arrow_errors(location, "Parquet"):
        file = parquet.ParquetFile(_seekable(stream), buffer_size=1 << 20)
        # One row group at a time: given them all, the reader holds on to what it has read.
        batches = (
            batch
            for group in range(file.num_row_groups)
            for batch in file.iter_batches(batch_size=512, row_groups=[group], use_threads=False)
        )
        yield from _cut(batches, options)


def read_arrow(location: str, options: ReadOptions) -> Iterator[Chunk]:
    with open_bytes(location) as stream, _arrow_errors(location, "Arrow"):
        if stream.peek(6).startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(_seekable(stream))
            yield from _cut(map(file.get_batch, range(file.num_record_batches)), options)
        else:
            yield from _cut(pyarrow.ipc.open_stream(stream), options)


def _seekable(stream: Any) -> Any:
    return stream if stream.seekable() else pyarrow.BufferReader(stream.read())


def _cut(batches: Iterator[Any], options: ReadOptions) -> Iterator[ArrowRows]:
    row = 1
    for batch in batches:
        step = max(1, len(batch) * options.chunk_bytes // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            sink = pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch.slice(start, step))
            yield ArrowRows(sink.getvalue().to_pybytes(), row + start, options.drop_null_keys)
        row += len(batch)


@contextmanager
def _arrow_errors(location: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except pyarrow.ArrowException as error:
        raise InputError(
            f"{location}: the file is truncated, damaged or not {format_name} ({error}). Fetch or write it again."
        ) from error
