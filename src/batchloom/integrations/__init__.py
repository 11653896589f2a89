"""Adapters for other trainers. `Trainer` is imported on first use, because transformers is slow to load."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from batchloom.errors import import_extra
from batchloom.integrations.checkpointing import LoaderState
from batchloom.training import loss_denominator

if TYPE_CHECKING:
    from batchloom.integrations.transformers_trainer import Trainer

__all__ = ["LoaderState", "Trainer", "loss_denominator"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_extra("accelerate", extra="trainer", purpose="batchloom.integrations.Trainer")
    return import_module(f"{__name__}.transformers_trainer").Trainer
