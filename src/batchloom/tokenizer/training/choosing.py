"""Which pair to merge next: the most frequent, and of those the one with the smallest (left, right)."""

import heapq
from collections.abc import Iterator

from batchloom.tokenizer.training.pairs import Pairs


def merge_in_order(pairs: Pairs, min_frequency: int) -> Iterator[tuple[int, int]]:
    """Merge the best pair and yield its two symbols, for as long as some pair occurs `min_frequency` times."""
    while (highest := int(pairs.counts.max(initial=0))) >= min_frequency:
        # Most pairs are too rare ever to be merged. Only those near the top are queued, until none of them is left.
        floor = max(min_frequency, highest - highest // 3)
        queue = pairs.at_least(floor)
        heapq.heapify(queue)
        while queue:
            negated, left, right, pair = heapq.heappop(queue)
            count = pairs.count(pair)
            if count == -negated:
                for entry in pairs.merge(pair, floor):
                    heapq.heappush(queue, entry)
                yield left, right
            elif count >= floor:  # Counts only fall, so a stale entry comes up early, never late.
                heapq.heappush(queue, [-count, left, right, pair])
