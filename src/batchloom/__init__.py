"""batchloom: raw text, chats, speech and questions to training batches for PyTorch.

Names are imported on first use, so that a command which needs no torch does not wait for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchloom.batches import Batch, check_isolation
    from batchloom.blocks import Block, BlockSequence, BlockType, PackedBlockSequence
    from batchloom.builder import build, clean, verify
    from batchloom.errors import BatchloomError
    from batchloom.inference.alignment import align
    from batchloom.inference.decisions import decide
    from batchloom.inference.emissions import compute_emissions
    from batchloom.inference.generation import generate
    from batchloom.inference.recognizers import load_recognizer
    from batchloom.inference.rewards import WordErrorReward
    from batchloom.inference.speaking import speak
    from batchloom.inference.transcription import transcribe
    from batchloom.loader import Loader
    from batchloom.recipe import Recipe
    from batchloom.stats import BlockUsageStatistics, write_report
    from batchloom.tokenizer import Tokenizer
    from batchloom.tokenizer.training import train_tokenizer
    from batchloom.training import evaluate, train

_HOMES = {
    "Batch": "batches",
    "BatchloomError": "errors",
    "Block": "blocks",
    "BlockSequence": "blocks",
    "BlockType": "blocks",
    "BlockUsageStatistics": "stats",
    "Loader": "loader",
    "PackedBlockSequence": "blocks",
    "Recipe": "recipe",
    "Tokenizer": "tokenizer",
    "WordErrorReward": "inference.rewards",
    "align": "inference.alignment",
    "build": "builder",
    "check_isolation": "batches",
    "clean": "builder",
    "compute_emissions": "inference.emissions",
    "decide": "inference.decisions",
    "evaluate": "training",
    "generate": "inference.generation",
    "load_recognizer": "inference.recognizers",
    "speak": "inference.speaking",
    "train": "training",
    "train_tokenizer": "tokenizer.training",
    "transcribe": "inference.transcription",
    "verify": "builder",
    "write_report": "stats",
}

__all__ = [
    "Batch",
    "BatchloomError",
    "Block",
    "BlockSequence",
    "BlockType",
    "BlockUsageStatistics",
    "Loader",
    "PackedBlockSequence",
    "Recipe",
    "Tokenizer",
    "WordErrorReward",
    "align",
    "build",
    "check_isolation",
    "clean",
    "compute_emissions",
    "decide",
    "evaluate",
    "generate",
    "load_recognizer",
    "speak",
    "train",
    "train_tokenizer",
    "transcribe",
    "verify",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'batchloom' has no attribute {name!r}")
    return getattr(import_module(f"batchloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
