"""Cutting the global stream into steps that are the same on any number of ranks."""

import logging
import math
from collections.abc import Generator
from itertools import islice
from typing import Any

from batchloom.loader import Loader
from batchloom.recipe import Recipe
from batchloom.training.ranks import Ranks

logger = logging.getLogger(__name__)


class Steps:
    """A step is the next `size` global batches; the last step of a pass takes what is left of it.

    `loader.state_dict()` between two steps is the same on every rank.
    """

    def __init__(self, recipe: Recipe, size: int, ranks: Ranks, **loader_options: Any) -> None:
        # A loader deals to its ranks in turn, so their number must divide the step. Where the real number does not,
        # several ranks read the same share, and each keeps a part of it.
        shares = math.gcd(size, ranks.size)
        self.loader = Loader(recipe, rank=ranks.rank % shares, world_size=shares, **loader_options)
        self._read, self._kept = size // shares, slice(ranks.rank // shares, None, ranks.size // shares)
        if shares < ranks.size and ranks.is_first:
            logger.warning(
                "A step of %d batch(es) leaves some of %d ranks idle. Make train.batches_per_step a multiple of %d.",
                *(size, ranks.size, ranks.size),
            )

    def in_a_pass(self) -> int:
        return -(-len(self.loader) // self._read)

    def __iter__(self) -> Generator[list[Any], None, None]:
        """Yield this rank's batches of each step, pass after pass. There are no fillers, so a list may be empty."""
        while True:
            batches = iter(self.loader)
            while step := list(islice(batches, self._read)):
                yield [batch for batch in step[self._kept] if batch.index is not None]
