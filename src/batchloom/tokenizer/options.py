"""A recipe's `tokenizer`."""

import os
from typing import Any

from pydantic import model_validator

from batchloom.options import Options


class TokenizerOptions(Options):
    """Written as a name or path alone, or as a mapping with further keys."""

    path: str = "bytes"
    eos_token: str | None = None
    pad_token: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": os.fspath(value)} if isinstance(value, str | os.PathLike) else value
