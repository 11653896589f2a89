"""Kind `tokens`: ids that were made elsewhere, taken as they are."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from batchloom.errors import BadRecord
from batchloom.jit import Array
from batchloom.kinds.base import Kind, Parsed, Rejected, SourceOptions
from batchloom.kinds.text import TEXT
from batchloom.plan import Overflow
from batchloom.readers import InputFile, as_list, require_field, wrong_type
from batchloom.store import SampleTable


class TokensOptions(SourceOptions):
    field_names: ClassVar = ("input_ids",)

    overflow: Overflow = "split"


class TokensKind(Kind[TokensOptions]):
    options_type = TokensOptions

    def parse(self, record: dict[str, Any], file: InputFile) -> Parsed:
        name = self.options.field("input_ids")
        ids = as_token_ids(require_field(record, name), name, self.tokenizer.vocab_size)
        if not len(ids):
            raise Rejected("empty")
        return Parsed(ids.tobytes(), ids)

    def encode(self, values: Sequence[Array]) -> SampleTable:
        return SampleTable.of_documents(np.concatenate(values), np.array([len(ids) for ids in values]), TEXT)


def as_token_ids(value: Any, name: str, vocab_size: int) -> Array:
    """Return a list or array of ids as uint32, refusing anything else."""
    if not isinstance(value, np.ndarray):
        value = as_list(value, name)
        if set(map(type, value)) - {int}:
            raise wrong_type(name, next(item for item in value if type(item) is not int), "a list of whole numbers")
    ids = np.asarray(value)
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        raise BadRecord(
            "id outside the vocabulary",
            f"the id {ids[(ids < 0) | (ids >= vocab_size)][0]} is outside the tokenizer's vocabulary of {vocab_size}",
            "Set the recipe's `tokenizer` to the one that made these ids",
        )
    return ids.astype("<u4")
