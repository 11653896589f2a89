"""What the model is fed: statistics during training, and a report before it."""

from batchloom.stats.usage import BlockUsageStatistics

__all__ = ["BlockUsageStatistics"]
