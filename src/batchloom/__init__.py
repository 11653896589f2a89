"""batchloom: raw text, chats, speech and questions to training batches for PyTorch.

Names are imported on first use, so that a command which needs no torch does not wait for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchloom.batches import Batch, check_isolation
    from batchloom.blocks import BlockType
    from batchloom.builder import build, verify
    from batchloom.errors import BatchloomError
    from batchloom.loader import Loader
    from batchloom.recipe import Recipe
    from batchloom.tokenizer import Tokenizer

_HOMES = {
    "Batch": "batches",
    "BatchloomError": "errors",
    "BlockType": "blocks",
    "Loader": "loader",
    "Recipe": "recipe",
    "Tokenizer": "tokenizer",
    "build": "builder",
    "check_isolation": "batches",
    "verify": "builder",
}

__all__ = [
    "Batch",
    "BatchloomError",
    "BlockType",
    "Loader",
    "Recipe",
    "Tokenizer",
    "build",
    "check_isolation",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'batchloom' has no attribute {name!r}")
    return getattr(import_module(f"batchloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
