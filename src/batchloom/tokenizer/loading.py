"""From a name or path to a tokenizer's files."""

import os
from pathlib import Path

from batchloom.errors import TokenizerError
from batchloom.tokenizer.byte_level import bytes_tokenizer_files
from batchloom.tokenizer.pretrained import pretrained_files

_COMPANIONS = ("tokenizer_config.json", "chat_template.jinja")
_FOLDER_FILES = (
    *_COMPANIONS,
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "config.json"),
)


def local_files(name_or_path: str) -> list[str]:
    """Return the files on this machine that define a tokenizer; none for `bytes` and hub names."""
    path = Path(name_or_path)
    if name_or_path == "bytes" or not path.exists():
        return []
    if path.is_dir():
        candidates = [path / name for name in _FOLDER_FILES]
    else:
        # Settings in a folder belong to its `tokenizer.json`, not to every tokenizer that lies there.
        candidates = [path, *(path.with_name(name) for name in _COMPANIONS if path.name == "tokenizer.json")]
    return [str(candidate) for candidate in candidates if candidate.is_file()]


def load_files(name_or_path: str) -> dict[str, bytes]:
    if name_or_path == "bytes":
        return bytes_tokenizer_files()
    path = Path(name_or_path)
    if path.is_file():
        companions = {os.path.basename(file): Path(file).read_bytes() for file in local_files(name_or_path)[1:]}
        return {
            "tokenizer.model" if path.suffix.lower() == ".model" else "tokenizer.json": path.read_bytes()
        } | companions
    if path.is_dir():
        files = {os.path.basename(file): Path(file).read_bytes() for file in local_files(name_or_path)}
        if "tokenizer.model" in files and files.get("added_tokens.json", b"").startswith(b"["):
            return files  # A SentencePiece model as `Tokenizer.save` writes it.
    elif path.suffix.lower() in (".json", ".model") or path.is_absolute() or name_or_path.startswith("."):
        raise TokenizerError(f"The tokenizer {name_or_path} does not exist. Check the path.")
    return pretrained_files(name_or_path)
