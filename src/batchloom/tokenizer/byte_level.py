"""The byte-level alphabet, and the `bytes` tokenizer: a byte-level BPE with no merges."""

import codecs
import json
from collections.abc import Container, Sequence

from batchloom.tokenizer.chat_template import CHATML

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def byte_characters() -> list[str]:
    """Return the character that stands for each byte in a vocabulary: itself if printable, else one from U+0100 on."""
    spare = iter(range(256, 512))
    return [chr(byte if 33 <= byte <= 126 or (byte >= 161 and byte != 173) else next(spare)) for byte in range(256)]


BYTE_CHARACTERS = "".join(byte_characters())
_BYTE_OF = {ord(character): byte for byte, character in enumerate(BYTE_CHARACTERS)}


def piece_bytes(piece: str) -> bytes | None:
    """Return the bytes that a piece stands for, or None if it is not written in the alphabet."""
    try:
        return codecs.charmap_encode(piece, "strict", _BYTE_OF)[0]
    except UnicodeEncodeError:
        return None


def missing_bytes(pieces: Container[str]) -> bytes:
    """Return the bytes that UTF-8 uses and that have no piece."""
    used = (*range(0xC0), *range(0xC2, 0xF5))
    return bytes(byte for byte in used if BYTE_CHARACTERS[byte] not in pieces)


def count_lost(texts: Sequence[bytes], missing: bytes) -> int:
    if not missing:
        return 0
    # Searching for each byte is several times quicker than one pass that looks every byte up.
    data = b"".join(texts)
    return sum(data.count(byte) for byte in missing if byte in data)


def bytes_tokenizer_files() -> dict[str, bytes]:
    import tokenizers

    vocabulary = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    config = {"eos_token": SPECIAL_TOKENS[0], "chat_template": CHATML}
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
