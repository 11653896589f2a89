"""The sample model: every sample is a sequence of typed blocks."""

from batchloom.blocks.block_type import BlockType

__all__ = ["BlockType"]
