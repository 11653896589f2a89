"""From files, folders and globs, local or URLs, to a sorted list of files."""

import glob
import logging
import os
import posixpath
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from batchloom.errors import InputError
from batchloom.files import filesystem, is_url
from batchloom.readers.formats import FORMATS, suffix_of

logger = logging.getLogger(__name__)
_PAPERWORK = ("readme", "license", "licence")
_SAVED_DATASET_FILES = {"state.json", "dataset_info.json"}


@dataclass(frozen=True)
class InputFile:
    """`name` is the path below the folder that a source's files share: it stays the same when they all move."""

    location: str
    name: str
    size: int


def resolve(path: str, base: str) -> str:
    """Return `path`, written with either kind of slash, as an absolute path or URL; a relative one starts at `base`."""
    if is_url(path):
        return path
    path = os.path.expanduser(path.replace("\\", "/"))
    if is_url(base) and not os.path.isabs(path):
        scheme, rest = base.split("://", 1)
        return f"{scheme}://{posixpath.normpath(posixpath.join(rest, path))}"
    return os.path.abspath(os.path.join(base, path)).replace(os.sep, "/")


def find_files(patterns: Sequence[str], base: str, suffixes: Collection[str] = FORMATS.keys()) -> list[InputFile]:
    """Expand patterns. A folder stands for the visible files below it that have one of `suffixes`."""
    sizes: dict[str, int] = {}
    for pattern in patterns:
        location = resolve(pattern, base)
        system = _Remote(location) if is_url(location) else _Local()
        # The recipe's own folder may have brackets in its name; they are no part of the pattern.
        matches = [location] if system.exists(location) else system.glob(resolve(pattern, glob.escape(base)))
        if not matches:
            raise InputError(f"'{pattern}' matches no file (looked for {location}). Check the path and its spelling.")
        for match in matches:
            if system.is_folder(match):
                listing = system.walk(match)
                sizes |= {file: listing[file] for file in _choose_from_folder(match, listing, suffixes)}
            else:
                sizes[match] = system.size(match)
    shared = len(os.path.commonprefix([posixpath.dirname(file) + "/" for file in sizes]).rpartition("/")[0]) + 1
    return [InputFile(file, file[shared:] if shared > 1 else file, sizes[file]) for file in sorted(sizes)]


def _choose_from_folder(folder: str, listing: Iterable[str], suffixes: Collection[str]) -> list[str]:
    prefix = folder.rstrip("/") + "/"
    names = {file.removeprefix(prefix) for file in listing}
    names = {name for name in names if not any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))}
    if "dataset_dict.json" in names:
        splits = ", ".join(sorted({name.split("/")[0] for name in names if "/" in name}))
        raise InputError(f"{folder} is a dataset with several splits ({splits}). Point at the folder of one of them.")
    saved = {posixpath.dirname(name) for name in names if posixpath.basename(name) == "dataset_info.json"}
    chosen: list[str] = []
    ignored: list[str] = []
    for name in sorted(names):
        parent, leaf = posixpath.split(name)
        # `cache-*.arrow` files are what `Dataset.map` leaves in a saved dataset: copies of its rows.
        if parent in saved and (leaf in _SAVED_DATASET_FILES or leaf.startswith("cache-")):
            continue
        is_data = suffix_of(leaf) in suffixes and leaf.lower().split(".")[0] not in _PAPERWORK
        (chosen if is_data else ignored).append(name)
    if not chosen:
        raise InputError(
            f"The folder {folder} holds no file ending in {', '.join(suffixes)}. Name its files with a glob instead."
        )
    if ignored:
        logger.info("Not reading %d other file(s) in %s, such as %s.", len(ignored), folder, ignored[0])
    return [prefix + name for name in chosen]


class _Local:
    exists, is_folder, size = map(staticmethod, (os.path.exists, os.path.isdir, os.path.getsize))

    def glob(self, pattern: str) -> list[str]:
        return [match.replace(os.sep, "/") for match in glob.glob(pattern, recursive=True)]

    def walk(self, folder: str) -> dict[str, int]:
        sizes = {}
        for parent, folders, files in os.walk(folder, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for name in files:
                path = os.path.join(parent, name).replace(os.sep, "/")
                sizes[path] = os.path.getsize(path) if os.path.exists(path) else 0  # A dead link fails when it is read.
        return sizes


class _Remote:
    def __init__(self, url: str) -> None:
        self._system: Any = filesystem(url)
        self._system.invalidate_cache()
        self.exists, self.is_folder, self.size = self._system.exists, self._system.isdir, self._system.size

    def glob(self, pattern: str) -> list[str]:
        matches = map(self._system.unstrip_protocol, self._system.glob(pattern))
        return [match for match in matches if not posixpath.basename(match).startswith(".")]

    def walk(self, folder: str) -> dict[str, int]:
        found = self._system.find(folder, detail=True)
        return {self._system.unstrip_protocol(path): entry["size"] for path, entry in found.items()}
