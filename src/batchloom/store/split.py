"""One split of one source, open for reading. Its samples are numbered in file order."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

import numpy as np

from batchloom.jit import Array
from batchloom.plan import Histogram
from batchloom.store.columns import ColumnFile
from batchloom.store.manifest import FileEntry, SourceManifest, Split
from batchloom.store.samples import Sample
from batchloom.store.shard import Shard
from batchloom.store.store import Store


class StoredSplit:
    """Files are mapped when they are first needed."""

    def __init__(self, store: Store, key: str, source: SourceManifest, split: Split) -> None:
        self._store, self.key = store, key
        self.source, self.manifest = source, source.splits[split]
        self.shard_starts = [0, *accumulate(shard.samples for shard in self.manifest.shards)]
        self._shards: dict[int, Shard] = {}

    def __len__(self) -> int:
        return self.manifest.samples

    def _open(self, entry: FileEntry) -> ColumnFile:
        name = f"{self._store.source_folder(self.key)}/{entry.name}"
        return ColumnFile(self._store.folder.local_path(name, entry), entry.size)

    @cached_property
    def index(self) -> ColumnFile:
        return self._open(self.manifest.index)

    @cached_property
    def histogram(self) -> Histogram:
        return Histogram(self.index.read("histogram_lengths").copy(), self.index.read("histogram_counts").copy())

    def lengths(self, start: int = 0, stop: int | None = None) -> Array:
        """Return the room that each sample takes in a row."""
        return self.index.read("lengths", start, stop).astype(np.int64)

    def by_length(self, start: int = 0, stop: int | None = None) -> Array:
        """Return the numbers of the samples whose ranks by length are in [start, stop)."""
        return self.index.read("order", start, stop)

    def shard(self, number: int) -> Shard:
        if number not in self._shards:
            entry = self.manifest.shards[number]
            shard = Shard(self._open(entry), [self.source.block_types[code] for code in entry.block_types])
            self._shards.setdefault(number, shard)  # Of two threads, the first wins: its addresses may be in use.
        return self._shards[number]

    def _locate(self, sample: int) -> tuple[int, int]:
        shard = bisect_right(self.shard_starts, sample) - 1
        return shard, sample - self.shard_starts[shard]

    def sample(self, sample: int) -> Sample:
        shard, place = self._locate(sample)
        return self.shard(shard).sample(place)

    def origin(self, sample: int) -> tuple[str, int]:
        """Return the file and the line (for Parquet and Arrow, the row) that a sample comes from."""
        shard, place = self._locate(sample)
        row = self.shard(shard).file.read("samples", place, place + 1)[0]
        return self.manifest.inputs[row["file"]].name, int(row["line"])

    def records(self, shard: int) -> Array:
        """Return, for each sample of a shard, its record's place in the source's files."""
        places = self.shard(shard).file.read("samples", 0, -1)["record"].astype(np.int64)
        return places + self.manifest.shards[shard].first_record

    def find(self, record: int, part: int = 0) -> int | None:
        """Return the number of a record's sample, or None if this split does not hold it."""
        shard = bisect_right(self.manifest.shards, record, key=lambda entry: entry.first_record) - 1
        if shard < 0 or part < 0:
            return None
        records = self.records(shard)
        place = int(np.searchsorted(records, record)) + part
        return self.shard_starts[shard] + place if place < len(records) and records[place] == record else None

    def content_hashes(self) -> Array:
        """Return the 64-bit hash of each sample's raw content: equal content has equal hashes in any source."""
        parts = [self.shard(shard).file.read("hashes") for shard in range(len(self.manifest.shards))]
        return np.concatenate([np.empty(0, np.uint64), *parts])
