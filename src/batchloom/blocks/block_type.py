"""What a block is called, and how its tokens see each other."""

from dataclasses import asdict, dataclass
from typing import Any

from batchloom.errors import UsageError


@dataclass(frozen=True)
class BlockType:
    """A kind of block.

    A token sees all earlier blocks of its sample. Within its own block it sees earlier tokens if the block is causal
    and all tokens if not; a non-causal block with a `chunk_size` shows a token its own chunk and the earlier ones.
    """

    name: str
    is_causal: bool
    chunk_size: int | None = None
    description: str | None = None

    def __post_init__(self) -> None:
        if self.chunk_size is not None and self.chunk_size < 1:
            raise UsageError(f"Block type '{self.name}' has chunk_size={self.chunk_size}. Use 1 or more, or None.")

    def boundary(self, tokens: int) -> int:
        """Return the last place, at most `tokens` into a block of this type, at which it may be cut."""
        return tokens - tokens % (self.chunk_size or 1)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "BlockType":
        return cls(values["name"], values["is_causal"], values.get("chunk_size"), values.get("description"))
