"""One module a source kind: its options, and how a record becomes samples."""

from importlib import import_module
from typing import Any

from batchloom.kinds.base import Context, Inputs, Kind, Parsed, Rejected, SourceOptions

# Imported on first use: a text build has no need of audio libraries.
KINDS = {
    "text": "text:TextKind",
    "tokens": "tokens:TokensKind",
    "chat": "chat:ChatKind",
    "blocks": "blocks:BlocksKind",
    "speech": "speech:SpeechKind",
    "tts": "tts:TtsKind",
    "decision": "decision:DecisionKind",
}


def kind_named(name: str) -> type[Kind[Any]]:
    module, _, attribute = KINDS[name].partition(":")
    kind: type[Kind[Any]] = getattr(import_module(f"{__name__}.{module}"), attribute)
    return kind


__all__ = ["KINDS", "Context", "Inputs", "Kind", "Parsed", "Rejected", "SourceOptions", "kind_named"]
