"""The sample model: every sample is a sequence of typed blocks.

The classes that hold tensors are imported on first use, so that a build needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from batchloom.blocks.arrays import IGNORED, TOKENS, ArrayBlock
from batchloom.blocks.block_type import BlockType

if TYPE_CHECKING:
    from batchloom.blocks.block import Block
    from batchloom.blocks.sequences import BlockSequence, PackedBlockSequence

_HOMES = {"Block": "block", "BlockSequence": "sequences", "PackedBlockSequence": "sequences"}

__all__ = ["IGNORED", "TOKENS", "ArrayBlock", "Block", "BlockSequence", "BlockType", "PackedBlockSequence"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
