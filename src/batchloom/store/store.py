"""A store: assets and sources under keys that follow from their content, and the manifest that publishes them."""

from collections.abc import Mapping

from batchloom.errors import StoreError
from batchloom.files import digest_bytes, digest_json
from batchloom.store.folder import Folder
from batchloom.store.manifest import AssetEntry, Document, FileEntry, Manifest, SourceManifest

_MANIFEST = "manifest.json"


class Store:
    """A file never changes once written, so a loader is not disturbed by a build."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def manifest(self) -> Manifest | None:
        data = self.folder.read(_MANIFEST)
        return None if data is None else Manifest.from_bytes(data, f"{self.folder.location}/{_MANIFEST}")

    def publish(self, manifest: Manifest) -> None:
        if self.folder.read(_MANIFEST) != manifest.to_bytes():
            self._write(_MANIFEST, manifest)

    @staticmethod
    def source_folder(key: str) -> str:
        return f"sources/{key}"

    @staticmethod
    def asset_folder(key: str) -> str:
        return f"assets/{key}"

    def source(self, key: str) -> SourceManifest:
        name = f"{self.source_folder(key)}/source.json"
        data = self.folder.read(name)
        if data is None:
            raise StoreError(f"{self.folder.location}/{name} is missing. Run `batchloom build` to write it again.")
        return SourceManifest.from_bytes(data, f"{self.folder.location}/{name}")

    def write_source(self, key: str, source: SourceManifest) -> None:
        self._write(f"{self.source_folder(key)}/source.json", source)

    def asset(self, entry: AssetEntry) -> dict[str, bytes]:
        """Return an asset's files by name."""
        contents = {}
        for file in entry.files:
            name = f"{self.asset_folder(entry.key)}/{file.name}"
            data = self.folder.read(name)
            if data is None or digest_bytes(data) != file.digest:
                raise StoreError(
                    f"{self.folder.location}/{name} is missing or damaged. Run `batchloom build` to mend it."
                )
            contents[file.name] = data
        return contents

    def write_asset(
        self, contents: Mapping[str, bytes], *, made_from: str, facts: Mapping[str, int | float | str]
    ) -> AssetEntry:
        files = [
            FileEntry(name=name, digest=digest_bytes(data), size=len(data)) for name, data in sorted(contents.items())
        ]
        key = digest_json({file.name: file.digest for file in files})
        for name, data in contents.items():
            with self.folder.writing(f"{self.asset_folder(key)}/{name}") as path:
                path.write_bytes(data)
        return AssetEntry(key=key, made_from=made_from, files=files, facts=dict(facts))

    def _write(self, name: str, document: Document) -> None:
        with self.folder.writing(name) as path:
            path.write_bytes(document.to_bytes())
