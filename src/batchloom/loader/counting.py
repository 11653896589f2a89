"""What an epoch of a source delivers, where lengths alone cannot say."""

from dataclasses import replace

import numpy as np

from batchloom.batches.variants import piece_range
from batchloom.kinds.block_fields import stored_blocks
from batchloom.loader.planning import PlannedSource
from batchloom.plan import PieceCounts


def delivered_counts(source: PlannedSource) -> PieceCounts:
    """Return the plan's counts, with the tokens that `truncate` also cuts to end on a chunk boundary.

    Only for a source that has chunks and truncates does this read anything: its samples that are longer than a row.
    """
    counts, rule, stored = source.counts, source.rule, source.stored
    if not (rule.slack and counts.truncated_samples):
        return counts
    overlong = np.flatnonzero(stored.lengths() > rule.limit)
    if source.members is not None:
        overlong = np.intersect1d(overlong, source.members)
    kept = sum(piece_range(stored_blocks(stored.sample(sample)), 0, rule)[1] for sample in overlong.tolist())
    cut = len(overlong) * rule.limit - kept
    return replace(counts, tokens=counts.tokens - cut, truncated_tokens=counts.truncated_tokens + cut)
