"""From a name or path to a tokenizer's files."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from batchloom.errors import TokenizerError
from batchloom.tokenizer.byte_level import bytes_tokenizer_files

logger = logging.getLogger(__name__)
_PROBES = ("In 2024,  12345 cats' owners\n\n\tpaid $9.50.", " Ünïcödé 漢字 ＡＢ é ①  1 22", "I'LL say: x_y=-1\r\n")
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
    return _through_transformers(name_or_path)


def _through_transformers(name: str) -> dict[str, bytes]:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Anything from a missing file to a network failure.
        cause = str(error).strip().split("\n")[0]
        raise TokenizerError(
            f"The tokenizer '{name}' cannot be loaded: {cause} "
            "Give a hub name, a folder, a tokenizer.json, a SentencePiece .model or `bytes`."
        ) from error
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise TokenizerError(f"'{name}' has no tokenizer.json form. If it has a SentencePiece .model, give that file.")
    _warn_if_its_file_differs(name, backend)
    config = {**loaded.special_tokens_map, "chat_template": loaded.chat_template}
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


def _warn_if_its_file_differs(name: str, backend: Any) -> None:
    import tokenizers
    from transformers.utils import cached_file

    try:
        original = tokenizers.Tokenizer.from_file(cached_file(name, "tokenizer.json", local_files_only=True))
    except Exception:  # There is no such file to compare with.
        return
    original.no_padding()
    for text in _PROBES:
        if original.encode(text, add_special_tokens=False).ids != backend.encode(text, add_special_tokens=False).ids:
            logger.warning(
                "transformers encodes some text differently from the tokenizer.json of %s (for instance %r). "
                "batchloom follows transformers; to follow the file, give the path of the file itself.",
                name,
                text,
            )
            return
