"""Where a store's files live."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from batchloom.errors import StoreError
from batchloom.files import TEMPORARY_SUFFIX, atomic_path, digest_files, is_url
from batchloom.store.manifest import FileEntry

logger = logging.getLogger(__name__)


class Folder(Protocol):
    """Names are paths below the store, with forward slashes. A folder can be pickled."""

    location: str

    def read(self, name: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""

    def local_path(self, name: str, entry: FileEntry | None = None) -> str:
        """Return a path on this machine at which the file can be mapped."""

    def writing(self, name: str) -> AbstractContextManager[Path]:
        """Yield a local path to write, and publish it whole under `name` if the block succeeds."""

    def damaged(self, prefix: str, entries: Sequence[FileEntry], *, reread: bool = False) -> list[str]:
        """Return those of the files below `prefix` that are missing or differ from their entries."""

    def locked(self) -> AbstractContextManager[None]:
        """Keep other builds out."""


def open_folder(location: str) -> Folder:
    if is_url(location):
        raise StoreError(f"The store {location} is a URL, and only folders are supported. Give a folder.")
    return LocalFolder(location)


class LocalFolder:
    def __init__(self, location: str) -> None:
        self.location = location

    def read(self, name: str) -> bytes | None:
        try:
            return Path(self.location, name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def local_path(self, name: str, entry: FileEntry | None = None) -> str:
        return os.path.join(self.location, name)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with self._write_errors(), atomic_path(Path(self.location, name)) as temporary:
            yield temporary

    def damaged(self, prefix: str, entries: Sequence[FileEntry], *, reread: bool = False) -> list[str]:
        paths = {f"{prefix}/{entry.name}": self.local_path(f"{prefix}/{entry.name}") for entry in entries}
        present = [name for name, path in paths.items() if os.path.isfile(path)]
        digests = dict(zip(present, digest_files([paths[name] for name in present], reread=reread), strict=True))
        return [name for name, entry in zip(paths, entries, strict=True) if digests.get(name) != entry.digest]

    @contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        lock = FileLock(os.path.join(self.location, "build.lock"))
        with self._write_errors():
            os.makedirs(self.location, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                logger.warning("Another build is writing to %s; waiting for it to finish.", self.location)
                lock.acquire()
        try:
            # Left by a build that was killed. The store's folder may hold other things, so look only at our own places.
            for place in ("", "sources/*/", "assets/*/"):
                for leftover in Path(self.location).glob(f"{place}.*{TEMPORARY_SUFFIX}"):
                    leftover.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write to the store {self.location}: {error.strerror or error}. Free some space or choose "
                "another `store`, then run the build again; it continues from its finished shards."
            ) from error
