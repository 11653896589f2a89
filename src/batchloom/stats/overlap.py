"""Validation records whose content is also trained on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchloom.jit import Array
from batchloom.loader import Loader
from batchloom.loader.planning import PlannedSource

_EXAMPLES = 3


@dataclass(frozen=True)
class Overlap:
    """`records` of `source`'s validation split occur in the training data of `trained_in`.

    `examples` gives the file and line of the first few.
    """

    source: str
    trained_in: str
    records: int
    examples: list[tuple[str, int]]


def find_overlaps(loader: Loader) -> list[Overlap]:
    """Compare the hashes of raw content, for every pair of sources. Only the validation hashes are held in memory."""
    held_out = {name: loader.built.split(name, "validation") for name in loader.sources}
    hashes = {name: split.content_hashes() for name, split in held_out.items()}
    wanted = np.unique(np.concatenate(list(hashes.values())))
    if not len(wanted):
        return []
    places = {name: np.searchsorted(wanted, values) for name, values in hashes.items()}
    records = {
        name: np.concatenate([np.empty(0, np.int64), *map(split.records, range(len(split.manifest.shards)))])
        for name, split in held_out.items()
    }
    overlaps = []
    for trained_in, source in loader.sources.items():
        is_trained = np.zeros(len(wanted), bool)
        for part in _training_hashes(source):
            nearest = np.minimum(np.searchsorted(wanted, part), len(wanted) - 1)
            is_trained[nearest[wanted[nearest] == part]] = True
        for name, split in held_out.items():
            samples = np.flatnonzero(is_trained[places[name]])
            firsts = samples[np.unique(records[name][samples], return_index=True)[1]]
            if len(firsts):
                examples = [split.origin(sample) for sample in firsts[:_EXAMPLES].tolist()]
                overlaps.append(Overlap(name, trained_in, len(firsts), examples))
    return sorted(overlaps, key=lambda overlap: (overlap.source, overlap.trained_in))


def _training_hashes(source: PlannedSource) -> Iterator[Array]:
    stored, members = source.stored, source.members
    for shard in range(len(stored.manifest.shards)):
        hashes, (start, stop) = stored.shard(shard).file.read("hashes"), stored.shard_starts[shard : shard + 2]
        yield hashes if members is None else hashes[members[slice(*members.searchsorted([start, stop]))] - start]
