"""Taking typed values from a record. Tables give everything as text, so text that spells a value counts as one."""

import json
import math
from typing import Any

from batchloom.errors import BadRecord
from batchloom.readers.streams import is_damaged

MISSING: Any = object()


def fold(name: str) -> str:
    """Return the form in which names are compared: without case, and with spaces and hyphens as underscores."""
    return "_".join(name.casefold().replace("-", " ").split())


def find_field(record: dict[str, Any], name: str) -> Any:
    """Return a field, or `MISSING` if it is absent or null. `a.b` reaches into a nested object."""
    if name in record:
        value = record[name]
    else:
        folded = fold(name)
        value = next((value for key, value in record.items() if fold(key) == folded), None)
        outer, _, inner = name.partition(".")
        if value is None and inner and isinstance(record.get(outer), dict):
            return find_field(record[outer], inner)
    return MISSING if value is None else value


def require_field(record: dict[str, Any], name: str) -> Any:
    value = find_field(record, name)
    if value is MISSING:
        present = ", ".join(key for key in list(record)[:12] if record[key] is not None) or "none"
        raise BadRecord(
            "missing field",
            f"the field '{name}' is missing or null (the record has: {present})",
            "Add it, or give its name under the source's `fields`",
        )
    return value


def wrong_type(name: str, value: Any, expected: str) -> BadRecord:
    shown = repr(value)
    return BadRecord("wrong type", f"'{name}' should be {expected}, not {shown[:40]}{'…' * (len(shown) > 40)}")


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a string")
    if is_damaged(value):
        raise BadRecord("invalid Unicode", f"'{name}' holds half of a surrogate pair, which is no character")
    return value


def as_number(value: Any, name: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise wrong_type(name, value, "a number, with a point for decimals")
    return number


def as_list(value: Any, name: str) -> list[Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, list):
        raise wrong_type(name, value, "a list")
    return parsed
