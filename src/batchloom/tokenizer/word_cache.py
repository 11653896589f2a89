"""Encoding joined texts a block of words at a time: scan, look up, merge the words not seen before, copy out."""

from typing import NamedTuple

import numpy as np

from batchloom.jit import Array
from batchloom.tokenizer.machine import PADDING, lean, signed, unsigned
from batchloom.tokenizer.merges import Merges, Scratch, merge_word, scratch_for
from batchloom.tokenizer.scanner import BLOCK_WORDS, SEPARATOR, Splitter, scan
from batchloom.tokenizer.word_table import WordTable, empty_table, has_room, number_words

_WORDS = 1 << 19
_POOL_BYTES = 8 << 20
_BLOCK_BYTES = 1 << 16
# This many ids are copied for every word, needed or not: a loop of varying length would be mispredicted.
_COPIED = 4


class _Memory(NamedTuple):
    """Word n of the table has the ids `ids[bounds[n] : bounds[n + 1]]`. Word 0 is the separator."""

    words: WordTable
    ids: Array
    bounds: Array
    block: Array
    numbers: Array


class WordCache:
    """One thread's encoder. It remembers up to half a million words, in about 60 MiB, and starts afresh when full.

    `whole_words` are words that are one token whatever the merges say.
    """

    def __init__(self, splitter: Splitter, merges: Merges, whole_words: dict[bytes, int]) -> None:
        self._splitter, self._merges = splitter, merges
        known = {SEPARATOR: 0} | whole_words
        self._known_bytes = np.frombuffer(bytearray().join([*known, bytes(PADDING)]), np.uint8)
        self._known_bounds = np.cumsum([0, *map(len, known)], dtype=np.int64)
        self._known_ids = np.array(list(known.values()), np.uint32)
        self._scratch = scratch_for(_BLOCK_BYTES)
        self._memory = self._fresh_memory(_POOL_BYTES)

    def encode(self, data: Array, texts: int) -> tuple[Array, Array]:
        """Return the ids of `scanner.joined` texts, and how many ids precede each text and the end."""
        ids, offsets = np.empty(len(data) + _COPIED, np.uint32), np.zeros(texts + 1, np.int64)
        cursor = np.zeros(3, np.int64)
        while wanted := _encode(self._splitter, self._merges, self._memory, self._scratch, data, cursor, ids, offsets):
            if wanted > len(self._scratch.heap) // 2:
                self._scratch = scratch_for(2 * wanted)
            else:
                self._memory = self._fresh_memory(max(wanted, _POOL_BYTES))
        if len(self._scratch.heap) // 2 > _POOL_BYTES:  # Give back what an enormous word took.
            self._scratch, self._memory = scratch_for(_BLOCK_BYTES), self._fresh_memory(_POOL_BYTES)
        return ids[: offsets[-1]].copy(), offsets

    def _fresh_memory(self, pool_bytes: int) -> _Memory:
        known = len(self._known_ids)
        words = empty_table(max(_WORDS, 2 * known), pool_bytes + len(self._known_bytes))
        number_words(words, self._known_bytes, self._known_bounds, np.empty(known, np.int64))
        ids, bounds = np.empty(len(words.pool) + _COPIED, np.uint32), np.empty(len(words.bounds), np.uint32)
        ids[:known], bounds[: known + 1] = self._known_ids, np.arange(known + 1)
        return _Memory(words, ids, bounds, np.empty(BLOCK_WORDS + 1, np.int64), np.empty(BLOCK_WORDS, np.int64))


@lean
def _encode(
    splitter: Splitter,
    merges: Merges,
    memory: _Memory,
    scratch: Scratch,
    data: Array,
    cursor: Array,
    ids: Array,
    offsets: Array,
) -> int:
    """Continue from `cursor`: bytes read, ids written, texts ended. Return 0, or the size of a block without room."""
    words, block = memory.words, memory.block
    while cursor[0] < len(data) - PADDING:
        count = scan(splitter, data, cursor[0], block)
        block_bytes: int = block[count] - block[0]
        if block_bytes > len(scratch.heap) // 2 or not has_room(words, count, block_bytes):
            return block_bytes
        seen = words.size[0]
        number_words(words, data, block[: count + 1], memory.numbers)
        for number in range(seen, words.size[0]):
            word, first = words.pool[words.bounds[number] : words.bounds[number + 1]], memory.bounds[number]
            memory.bounds[number + 1] = first + merge_word(merges, word, memory.ids[first:], scratch)
        cursor[0] = block[count]
        _copy_out(memory, count, cursor, ids, offsets)
    return 0


@lean
def _copy_out(memory: _Memory, count: int, cursor: Array, ids: Array, offsets: Array) -> None:
    written, ended = cursor[1], cursor[2]
    for number in memory.numbers[:count]:
        if number == 0:
            ended += 1
            offsets[ended] = written
            continue
        first = signed(memory.bounds[unsigned(number)])
        size = signed(memory.bounds[unsigned(number + 1)]) - first
        for place in range(_COPIED):
            ids[unsigned(written + place)] = memory.ids[first + place]
        for place in range(_COPIED, size):
            ids[written + place] = memory.ids[first + place]
        written += size
    cursor[1], cursor[2] = written, ended
