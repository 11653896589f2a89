"""JSON values as the indented text that a decision model reads."""

import re
from typing import Any

from batchloom.errors import BadRecord
from batchloom.readers import as_text

_INDENT = "  "
_MARKER_SPELLING = re.compile(r"<\|([A-Za-z0-9_]+)\|>")


def render(value: Any, name: str = "state") -> str:
    """Return a value as text, indented by two spaces a level. `name` is for error messages."""
    try:
        text = _render(value, 0)
    except RecursionError:
        raise BadRecord("malformed JSON", f"'{name}' is nested too deeply") from None
    return as_text(text, name)


def defuse(text: str) -> str:
    """Return the text with every `<|name|>` as `<¦name¦>`."""
    return _MARKER_SPELLING.sub(r"<¦\1¦>", text)


def render_option(name: str, description: Any) -> str:
    text = render(name, "criteria")
    return text if description is None or description == "" else f"{text}: {render(description, 'criteria')}"


def _render(value: Any, depth: int) -> str:
    indent = _INDENT * depth
    if isinstance(value, list):
        return "\n".join(f"{indent}- {_render(item, depth + 1).lstrip()}" for item in value)
    if isinstance(value, dict):
        return "\n".join(f"{indent}{key}:{_after_key(item, depth)}" for key, item in value.items())
    return "" if value is None else str(value)


def _after_key(value: Any, depth: int) -> str:
    return ("\n" if isinstance(value, list | dict) else " ") + _render(value, depth + 1)
