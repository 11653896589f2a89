"""Stored samples and batches as `Block` objects: the view for people."""

from collections.abc import Iterable

from batchloom.blocks import ArrayBlock, Block, BlockSequence
from batchloom.kinds.block_fields import stored_blocks
from batchloom.store import Sample


def sample_blocks(sample: Sample) -> BlockSequence:
    """Return a stored sample of any kind, whole, with tensors of its own."""
    return as_sequence(stored_blocks(sample))


def as_sequence(blocks: Iterable[ArrayBlock]) -> BlockSequence:
    return BlockSequence(map(Block.from_arrays, blocks))
