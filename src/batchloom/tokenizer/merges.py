"""Applying a vocabulary's merges to one word: the earliest merge first, and of equal ones the leftmost."""

from typing import NamedTuple

import numpy as np

from batchloom.jit import Array
from batchloom.tokenizer.machine import lean, lean_inline, signed
from batchloom.tokenizer.word_table import mix

MAX_TOKENS = 1 << 20
"""Ids and ranks must be below this, so that two ids and a rank fit one integer."""

_NO_MERGE = MAX_TOKENS - 1
# Up to this many symbols, looking at every pair for each merge is quicker than keeping a heap.
_SHORT = 40


class Merges(NamedTuple):
    """`byte_ids` is -1 for a byte without a token. `slots` is a hash table of left << 40 | right << 20 | rank.

    `results[rank]` is the id that a merge gives. `joinable[first, second]` is whether any merge joins a token that ends
    with the byte `first` to one that starts with `second`; where none does, a word falls into independent parts.
    """

    byte_ids: Array
    slots: Array
    results: Array
    joinable: Array


class Scratch(NamedTuple):
    """Working space for a word of up to `len(ranks)` bytes."""

    ranks: Array
    before: Array
    after: Array
    heap: Array


def index_merges(byte_ids: Array, triples: Array, joinable: Array) -> Merges:
    """`triples` has the left, right and merged id of each merge, in order."""
    slots = np.full(1 << (3 * len(triples)).bit_length(), -1, np.int64)
    _fill_slots(slots, triples[:, 0] << 20 | triples[:, 1])
    return Merges(byte_ids, slots, triples[:, 2].astype(np.int32), joinable)


def scratch_for(word_bytes: int) -> Scratch:
    ranks, before, after = np.empty((3, word_bytes), np.int32)
    return Scratch(ranks, before, after, np.empty(2 * word_bytes, np.int64))


@lean
def _fill_slots(slots: Array, pairs: Array) -> None:
    for rank in range(len(pairs)):
        slots[_slot_of(slots, pairs[rank])] = pairs[rank] << 20 | rank


@lean_inline
def _slot_of(slots: Array, pair: int) -> int:
    slot = mix(pair) >> 32 & len(slots) - 1
    while slots[slot] >= 0 and slots[slot] >> 20 != pair:
        slot = slot + 1 & len(slots) - 1
    return slot


@lean_inline
def _rank(merges: Merges, left: int, right: int) -> int:
    # The low bits of an empty slot read as _NO_MERGE.
    rank: int = merges.slots[_slot_of(merges.slots, signed(left) << 20 | signed(right))] & _NO_MERGE
    return rank


@lean
def merge_word(merges: Merges, word: Array, ids: Array, scratch: Scratch) -> int:
    """Write a word's ids and return how many, in O(n log n). Bytes without a token are left out before merging."""
    done = filled = place = 0
    while place < len(word):
        previous = 0
        while place < len(word):
            byte = word[place]
            if merges.byte_ids[byte] >= 0:
                if filled > done and not merges.joinable[previous, byte]:
                    break
                ids[filled], previous = merges.byte_ids[byte], byte
                filled += 1
            place += 1
        if filled - done > _SHORT:
            filled = done + _merge_long(merges, ids[done:filled], scratch)
        elif filled - done > 1:
            filled = done + _merge_short(merges, ids[done:filled], scratch.ranks)
        done = filled
    return done


@lean_inline
def _merge_short(merges: Merges, ids: Array, ranks: Array) -> int:
    pairs = len(ids) - 1
    for place in range(pairs):
        ranks[place] = _rank(merges, ids[place], ids[place + 1])
    while True:
        best = _NO_MERGE << 8
        for place in range(pairs):
            best = min(best, ranks[place] << 8 | place)
        rank, place = best >> 8, best & 0xFF
        if rank == _NO_MERGE:
            return pairs + 1
        ids[place] = merges.results[rank]
        for later in range(place + 1, pairs):
            ids[later], ranks[later] = ids[later + 1], ranks[later + 1]
        pairs -= 1
        if place > 0:
            ranks[place - 1] = _rank(merges, ids[place - 1], ids[place])
        if place < pairs:
            ranks[place] = _rank(merges, ids[place], ids[place + 1])


@lean
def _merge_long(merges: Merges, ids: Array, scratch: Scratch) -> int:
    """Symbols form a linked list. The heap holds rank << 32 | place; an entry is stale if `ranks` has moved on."""
    ranks, before, after, heap = scratch
    size, queued = len(ids), 0
    for place in range(size):
        before[place], after[place] = place - 1, place + 1
        queued = _enqueue(merges, ids, scratch, place, queued)
    while queued:
        rank, place = heap[0] >> 32, heap[0] & 0xFFFFFFFF
        queued = _drop_first(heap, queued)
        if ranks[place] != rank:
            continue
        gone = after[place]
        ids[place], after[place], ranks[gone] = merges.results[rank], after[gone], _NO_MERGE
        if after[place] < size:
            before[after[place]] = place
        queued = _enqueue(merges, ids, scratch, place, queued)
        if place > 0:
            queued = _enqueue(merges, ids, scratch, signed(before[place]), queued)
    count = place = 0
    while place < size:
        ids[count], place = ids[place], after[place]
        count += 1
    return count


@lean_inline
def _enqueue(merges: Merges, ids: Array, scratch: Scratch, place: int, queued: int) -> int:
    ranks, _, after, heap = scratch
    ranks[place] = _rank(merges, ids[place], ids[after[place]]) if after[place] < len(ids) else _NO_MERGE
    if ranks[place] == _NO_MERGE:
        return queued
    _sift_up(heap, queued, ranks[place] << 32 | place)
    return queued + 1


@lean_inline
def _sift_up(heap: Array, hole: int, entry: int) -> None:
    while hole and heap[hole - 1 >> 1] > entry:
        heap[hole] = heap[hole - 1 >> 1]
        hole = hole - 1 >> 1
    heap[hole] = entry


@lean_inline
def _drop_first(heap: Array, queued: int) -> int:
    queued -= 1
    hole = 0
    while 2 * hole + 1 < queued:
        child = 2 * hole + 1
        child += heap[child + 1] < heap[child]
        heap[hole], hole = heap[child], child
    _sift_up(heap, min(hole, queued), heap[queued])
    return queued
