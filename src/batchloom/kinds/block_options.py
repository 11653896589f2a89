"""The options of every kind whose samples have named fields."""

from typing import Annotated, ClassVar

from pydantic import Field

from batchloom.kinds.base import SourceOptions


class BlockFamilyOptions(SourceOptions):
    """`drop_blocks` gives, by block type, the probability that a training sample comes without those blocks."""

    load_time_keys: ClassVar = SourceOptions.load_time_keys | {"drop_blocks"}

    drop_blocks: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)

    @property
    def family(self) -> str:
        return "blocks"
