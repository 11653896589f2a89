"""A shard job: some chunks of input in, a shard for each split and a receipt out.

The receipt is written last. A build that finds one, with its shards intact, does not run the job again.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from batchloom.errors import BadRecord, InputError
from batchloom.jit import Array
from batchloom.kinds import Context, Kind, Rejected, SourceOptions, kind_named
from batchloom.readers import Chunk, InputFile, require_field
from batchloom.store import SPLITS, AssetEntry, ColumnFile, Split, Store, shard_columns, write_columns
from batchloom.store.shard import narrowest
from batchloom.tokenizer import Tokenizer


@dataclass(frozen=True)
class Task:
    """What all jobs of one source share. Tasks are equal if they write to the same place."""

    location: str
    key: str
    store: Store = field(compare=False)
    options: SourceOptions = field(compare=False)
    assets: dict[str, AssetEntry] = field(compare=False)
    base: str = field(compare=False)

    def path(self, name: str) -> str:
        return f"{self.store.source_folder(self.key)}/{name}"

    def open(self, name: str) -> ColumnFile:
        return ColumnFile(self.store.folder.local_path(self.path(name)))


@dataclass(frozen=True)
class Job:
    """`origin` says which of the source's file lists the chunks are from, and each chunk has its file's number in it.

    `held_out` holds the sorted content hashes of a ready-made validation split.
    """

    task: Task
    origin: Split
    number: int
    chunks: list[tuple[int, InputFile, Chunk]]
    held_out: Array | None = None

    @property
    def stem(self) -> str:
        return f"{'v' if self.origin == 'validation' else ''}{self.number:06d}"

    @property
    def receipt(self) -> str:
        return f"{self.stem}.receipt"


@dataclass
class _Kept:
    values: list[Any] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    origins: list[tuple[int, int, int]] = field(default_factory=list)


@lru_cache(maxsize=2)
def _tokenizer(files: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    return Tokenizer(dict(files))


@lru_cache(maxsize=2)
def _kind(task: Task) -> Kind[Any]:
    def asset(name: str) -> dict[str, bytes]:
        return task.store.asset(task.assets[name])

    tokenizer = _tokenizer(tuple(asset("tokenizer").items()))
    return kind_named(task.options.kind)(task.options, Context(tokenizer, task.base, asset))


def run_job(job: Job) -> None:
    task, kind = job.task, _kind(job.task)
    kind.notes.clear()
    kept = {split: _Kept() for split in SPLITS}
    rejected: Counter[str] = Counter()
    read = 0
    for number, file, line, record in _records(job):
        try:
            if isinstance(record, BadRecord):
                raise record.with_traceback(None)
            content, value = kind.parse(record, file)
            content_hash = xxh3_64_intdigest(content)
            side = kept[_split_of(record, content_hash, job)]
        except Rejected as rejection:
            rejected[str(rejection)] += 1
        except BadRecord as error:
            if task.options.on_error == "stop":
                raise InputError(
                    f"{file.location}, line {line}: {error} To skip and count such records, set `on_error: skip`."
                ) from None
            rejected[error.reason] += 1
        else:
            side.values.append(value)
            side.hashes.append(content_hash)
            side.origins.append((read, number, line))
        read += 1

    columns: dict[str, Array] = {}
    shards = {split: _write_shard(job, split, kind, side, columns) for split, side in kept.items() if side.values}
    with task.store.folder.writing(task.path(job.receipt)) as path:
        write_columns(path, columns, {"read": read, "rejected": rejected, "notes": kind.notes, "shards": shards})


def _records(job: Job) -> Iterator[tuple[int, InputFile, int, Any]]:
    for number, file, chunk in job.chunks:
        for line, record in chunk.records():
            yield number, file, line, record


def _split_of(record: dict[str, Any], content_hash: int, job: Job) -> Split:
    options = job.task.options
    if isinstance(options.validation, tuple):
        if job.held_out is not None and len(job.held_out):
            place = min(int(job.held_out.searchsorted(np.uint64(content_hash))), len(job.held_out) - 1)
            if int(job.held_out[place]) == content_hash:
                raise Rejected("also in the validation files")
        return job.origin
    if options.group_by is not None:
        group = require_field(record, options.group_by)
        # A table gives 7 as text and JSON as a number; they are one group.
        text = group if isinstance(group, str) else json.dumps(group, sort_keys=True, default=str)
        content_hash = xxh3_64_intdigest(text.encode(errors="surrogatepass"))
    return "validation" if content_hash < options.validation * 2**64 else "train"


def _write_shard(job: Job, split: Split, kind: Kind[Any], kept: _Kept, receipt: dict[str, Array]) -> dict[str, Any]:
    """Write one shard, add its lengths and hashes to the receipt's columns, and return its entry in the receipt."""
    table = kind.encode(kept.values)
    hashes = np.array(kept.hashes, np.uint64)[table.owners]
    name = f"{job.stem}.{split}.shard"
    with job.task.store.folder.writing(job.task.path(name)) as path:
        digest, size = write_columns(path, shard_columns(table, np.array(kept.origins)) | {"hashes": hashes}, {})
    receipt[f"{split}/lengths"], receipt[f"{split}/hashes"] = narrowest(table.lengths), hashes
    return {
        "file": {"name": name, "digest": digest, "size": size},
        "samples": len(hashes),
        "tokens": len(table.tokens),
        "trained_tokens": table.trained_tokens,
        "token_sum": int(table.tokens.sum(dtype=np.int64)),
        "block_types": [block_type.to_dict() for block_type in table.block_types],
    }
