"""What a store says about itself. Nothing here holds a time or an absolute path."""

import json
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from batchloom.blocks import BlockType
from batchloom.errors import StoreError
from batchloom.files import digest_json

FORMAT_VERSION = 1
Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")


class NewerStoreError(StoreError):
    """The store is sound but not ours to read, and above all not ours to mend."""


class Document(BaseModel):
    """A JSON file that carries the format version and its own checksum."""

    def to_bytes(self) -> bytes:
        content = self.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        return json.dumps(content | {"checksum": digest_json(content)}, sort_keys=True, indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes, location: str) -> Self:
        try:
            content = json.loads(data)
            if content["format_version"] > FORMAT_VERSION:
                raise NewerStoreError(
                    f"{location} has format version {content['format_version']}, and this batchloom reads up to "
                    f"{FORMAT_VERSION}. Upgrade batchloom, or give the recipe another `store`."
                )
            if content.pop("checksum") == digest_json(content):
                return cls.model_validate(content)
        except (ValueError, KeyError, TypeError, ValidationError):
            pass
        raise StoreError(f"{location} is damaged. Run `batchloom build` to write it again.")


class FileEntry(BaseModel):
    name: str
    digest: str
    size: int


class ShardEntry(FileEntry):
    """`block_types` gives, for each type code in the shard, its place in the source's list."""

    samples: int
    first_record: int
    block_types: list[int]


class SplitManifest(BaseModel):
    """`content` is a digest of the samples that does not depend on file names or on how they were cut into shards."""

    samples: int
    tokens: int
    trained_tokens: int
    content: str
    inputs: list[FileEntry]
    index: FileEntry
    shards: list[ShardEntry]


class SourceManifest(Document):
    """`read` and `rejected` count records; `notes` holds whatever else the kind counted."""

    kind: str
    read: int
    rejected: dict[str, int]
    notes: dict[str, int]
    block_types: list[BlockType]
    splits: dict[Split, SplitManifest]
    receipts: list[FileEntry]

    def files(self) -> list[FileEntry]:
        return [*(file for split in self.splits.values() for file in (split.index, *split.shards)), *self.receipts]


class AssetEntry(BaseModel):
    """Something that sources are built with, such as the tokenizer. `made_from` is a digest of its inputs."""

    key: str
    made_from: str
    files: list[FileEntry]
    facts: dict[str, int | float | str] = {}


class SourceEntry(BaseModel):
    name: str
    key: str


class Manifest(Document):
    """What was last built for each description of an asset or source. Several recipes can share one store."""

    assets: dict[str, AssetEntry] = {}
    sources: dict[str, SourceEntry] = {}
