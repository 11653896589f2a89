"""Planned positions to tensors and masks."""

from batchloom.batches.base import BaseBatch, BatchSource, Collator, SampleRef
from batchloom.batches.batch import IGNORED, Batch
from batchloom.batches.collators import make_collator
from batchloom.batches.isolation import check_isolation
from batchloom.batches.schema import FieldSpec, Schema, read_schema

__all__ = [
    "IGNORED",
    "BaseBatch",
    "Batch",
    "BatchSource",
    "Collator",
    "FieldSpec",
    "SampleRef",
    "Schema",
    "check_isolation",
    "make_collator",
    "read_schema",
]
