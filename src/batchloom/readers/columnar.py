"""Parquet and Arrow files. Their "line" numbers count rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow

from batchloom.errors import InputError
from batchloom.readers.chunks import Chunk, ReadOptions, Record
from batchloom.readers.streams import NOT_UTF8, open_bytes


@dataclass(frozen=True)
class ArrowRows:
    """A record batch in Arrow's stream format, which, unlike a pickled slice, leaves the rest of its file behind."""

    data: bytes
    first_row: int

    @property
    def size(self) -> int:
        return len(self.data)

    def records(self) -> Iterator[Record]:
        batch = pyarrow.ipc.open_stream(self.data).read_next_batch()
        try:
            return enumerate(batch.to_pylist(), self.first_row)
        except UnicodeDecodeError:
            return enumerate((_row(batch, row) for row in range(len(batch))), self.first_row)


def _row(batch: Any, row: int) -> Any:
    try:
        return batch.slice(row, 1).to_pylist()[0]
    except UnicodeDecodeError:
        return NOT_UTF8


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
        yield from _cut(batches, options.chunk_bytes)


def read_arrow(location: str, options: ReadOptions) -> Iterator[Chunk]:
    with open_bytes(location) as stream, _arrow_errors(location, "Arrow"):
        if stream.peek(6).startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(_seekable(stream))
            yield from _cut(map(file.get_batch, range(file.num_record_batches)), options.chunk_bytes)
        else:
            yield from _cut(pyarrow.ipc.open_stream(stream), options.chunk_bytes)


def _seekable(stream: Any) -> Any:
    return stream if stream.seekable() else pyarrow.BufferReader(stream.read())


def _cut(batches: Iterator[Any], chunk_bytes: int) -> Iterator[ArrowRows]:
    row = 1
    for batch in batches:
        step = max(1, len(batch) * chunk_bytes // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            sink = pyarrow.BufferOutputStream()
            with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch.slice(start, step))
            yield ArrowRows(sink.getvalue().to_pybytes(), row + start)
        row += len(batch)


@contextmanager
def _arrow_errors(location: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except pyarrow.ArrowException as error:
        raise InputError(
            f"{location}: the file is truncated, damaged or not {format_name} ({error}). Fetch or write it again."
        ) from error
