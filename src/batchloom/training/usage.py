"""What the model is fed: totals for each source, and rolling statistics of its blocks."""

from typing import Any

from batchloom.recipe import Recipe
from batchloom.stats import BlockUsageStatistics
from batchloom.training.ranks import Counters, Ranks, add_counters
from batchloom.training.task import BlockLoss


class Usage:
    """`totals` covers all ranks and the whole run, and is updated in place.

    The block statistics are of the first rank's latest batches.
    """

    def __init__(self, recipe: Recipe, ranks: Ranks, totals: Counters) -> None:
        self._ranks, self._totals, self._units_per_second = ranks, totals, recipe.units_per_second
        self._step = Counters()
        self.blocks = BlockUsageStatistics()

    def observe(self, batch: Any, block_losses: list[BlockLoss] | None) -> None:
        seconds = getattr(batch, "audio_seconds", None)
        for number, sample in enumerate(batch.samples):
            counted: Counters = {f"samples/{sample.source}": 1}
            if self._units_per_second:
                counted[f"audio_seconds/{sample.source}"] = sample.length / self._units_per_second
            else:
                counted[f"tokens/{sample.source}"] = sample.length
                if seconds is not None and seconds[number]:
                    counted[f"audio_seconds/{sample.source}"] = float(seconds[number])
            add_counters(self._step, counted)
        if self._ranks.is_first:
            self.blocks.update(batch, block_losses)

    def end_step(self) -> Counters:
        """Return the totals, with the step that has just ended."""
        add_counters(self._totals, self._ranks.sum(self._step))
        self._step = Counters()
        return dict(sorted(self._totals.items()))
