"""Planned positions to tensors and masks."""

from batchloom.batches.base import BaseBatch, BatchSource, Collator, SampleRef
from batchloom.batches.batch import IGNORED, Batch
from batchloom.batches.collators import make_collator
from batchloom.batches.isolation import check_isolation

__all__ = ["IGNORED", "BaseBatch", "Batch", "BatchSource", "Collator", "SampleRef", "check_isolation", "make_collator"]
