"""Opening, hashing and safely writing files."""

import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import platformdirs
import xxhash

from batchloom.errors import import_extra

StrPath = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".partial"
# A file changed this recently could change again without its timestamps moving, so its digest is not remembered.
_SETTLED_NANOSECONDS = 2 * 10**9


def is_url(location: StrPath) -> bool:
    return "://" in os.fspath(location)


def filesystem(url: str) -> Any:
    """Return the fsspec file system that serves `url`."""
    import fsspec

    if url.startswith("s3://"):
        import_extra("s3fs", extra="s3", purpose=f"Reading {url}")
    return fsspec.core.url_to_fs(url)[0]


def open_binary(location: str) -> BinaryIO:
    """Open a local path or a URL for reading."""
    if is_url(location):
        return cast(BinaryIO, filesystem(location).open(location, "rb"))
    return open(location, "rb")


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path to write; on success it is synced and renamed to `path`, on failure removed."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}{TEMPORARY_SUFFIX}")
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # The rename itself survives a power cut only once the folder is synced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomic(path: StrPath, data: bytes | str) -> None:
    """Write `data` so that `path` holds either its old content or all of the new, whatever happens."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(data.encode() if isinstance(data, str) else data)


def cache_folder() -> Path:
    """Return the user's cache folder for batchloom. Anything in it can be deleted at any time."""
    return platformdirs.user_cache_path("batchloom")


def digest_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_json(value: Any) -> str:
    """Return a digest of a JSON value that does not depend on the order of its keys."""
    return digest_bytes(json.dumps(value, sort_keys=True).encode())


def digest_files(locations: Sequence[str], *, reread: bool = False) -> list[str]:
    """Return the digest of each file's content.

    Digests are remembered in the user's cache, so a file whose size and timestamps have not moved is read only once.
    """
    memo = cache_folder() / "digests" / f"{digest_json(list(locations))}.json"
    known: dict[str, str] = {}
    if not reread:
        with suppress(OSError, ValueError):
            known = json.loads(memo.read_bytes())
    digests, settled = [], {}
    for location in locations:
        stamp = _stamp(location)
        digests.append(known.get(stamp or "") or _digest_file(location))
        if stamp is not None:
            settled[stamp] = digests[-1]
    if settled != known:
        with suppress(OSError):  # Without a writable cache, files are simply read again.
            write_atomic(memo, json.dumps(settled))
    return digests


def _stamp(location: str) -> str | None:
    if is_url(location):
        system = filesystem(location)
        system.invalidate_cache(location)
        return f"{location}|{system.ukey(location)}"
    status = os.stat(location)
    if time.time_ns() - status.st_ctime_ns < _SETTLED_NANOSECONDS:
        return None
    return f"{location}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}|{status.st_ino}"


def _digest_file(location: str) -> str:
    digest = xxhash.xxh3_128()
    with open_binary(location) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
