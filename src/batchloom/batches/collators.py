"""Choosing the collator for a recipe's sources."""

from collections.abc import Sequence
from importlib import import_module

from batchloom.batches.base import BatchSource, Collator
from batchloom.builder import Built
from batchloom.store import Split

_COLLATORS = {
    "tokens": "tokens:TokenCollator",
    "blocks": "blocks:BlockCollator",
    "speech": "speech:SpeechCollator",
    "prompts": "prompts:PromptCollator",
    "decision": "decision:DecisionCollator",
}


def make_collator(built: Built, sources: Sequence[BatchSource], split: Split) -> Collator:
    families = {options.family for options in built.recipe.sources.values()}
    module, _, name = _COLLATORS["blocks" if "blocks" in families else families.pop()].partition(":")
    collator: Collator = getattr(import_module(f"batchloom.batches.{module}"), name)(built, sources, split)
    return collator
