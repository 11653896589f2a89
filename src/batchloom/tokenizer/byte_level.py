"""The byte-level alphabet, and the `bytes` tokenizer: a byte-level BPE with no merges."""

import json

from batchloom.tokenizer.chat_template import CHATML

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def byte_characters() -> list[str]:
    """Return the character that stands for each byte in a vocabulary: itself if printable, else one from U+0100 on."""
    spare = iter(range(256, 512))
    return [chr(byte if 33 <= byte <= 126 or (byte >= 161 and byte != 173) else next(spare)) for byte in range(256)]


def bytes_tokenizer_files() -> dict[str, bytes]:
    import tokenizers

    vocabulary = {character: byte for byte, character in enumerate(byte_characters())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    config = {"eos_token": SPECIAL_TOKENS[0], "chat_template": CHATML}
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
