"""Opening a file as bytes or text, whatever its compression and byte-order mark."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from batchloom.errors import BadRecord, InputError
from batchloom.files import open_binary

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
NOT_UTF8 = BadRecord("not UTF-8", "the record holds bytes that are not UTF-8", "Save the file as UTF-8")


@contextmanager
def open_bytes(location: str) -> Iterator[io.BufferedReader]:
    """Yield a file's decompressed bytes. Failures to read, also later ones, become an `InputError`."""
    try:
        with open_binary(location) as raw:
            magic = raw.read(10)
            raw.seek(0)
            yield io.BufferedReader(_decompress(raw, magic), 1 << 16)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(
            f"{location}: {error.strerror or 'cannot be opened'}. Check the path and its rights."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{location}: the file is truncated or damaged ({error}). Fetch or write it again.") from error


def _decompress(raw: Any, magic: bytes) -> Any:
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":  # A frame, or a skippable one.
        import pyarrow

        return pyarrow.CompressedInputStream(raw, "zstd")
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return bz2.BZ2File(raw)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(raw)
    return raw


def is_utf16(stream: io.BufferedReader) -> bool:
    return stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@contextmanager
def open_text(location: str, encoding: str = "utf-8-sig") -> Iterator[TextIO]:
    """Yield a file's text, with every line ending as a newline.

    A UTF-16 byte-order mark overrides `encoding`. Other undecodable bytes come as lone surrogates, so that they spoil
    one record and not the file; `is_damaged` finds them.
    """
    with open_bytes(location) as stream:
        try:
            yield io.TextIOWrapper(stream, "utf-16" if is_utf16(stream) else encoding, "surrogateescape")
        except UnicodeDecodeError as error:
            raise InputError(f"{location}: the file is not valid UTF-16 ({error.reason}). Save it as UTF-8.") from error


def is_damaged(text: str) -> bool:
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def read_text(location: str) -> str:
    """Return the whole of a UTF-8 or UTF-16 file."""
    with open_text(location) as stream:
        text = stream.read()
    if is_damaged(text):
        line = next(number for number, line in enumerate(text.split("\n"), 1) if is_damaged(line))
        raise InputError(f"{location}, line {line}: the text is not UTF-8. Save the file as UTF-8.")
    return text
