"""Any `tokenizer.json`, through the tokenizers library."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from batchloom.errors import TokenizerError
from batchloom.tokenizer.backend import AddedToken, Encoded, Spans


class LibraryBackend:
    def __init__(self, definition: bytes) -> None:
        try:
            self._whole = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing more specific.
            raise TokenizerError(
                f"Not a tokenizer.json ({error}). Save it again with the tokenizers library."
            ) from error
        self._whole.no_truncation()
        self._whole.no_padding()
        self._refresh()

    def _refresh(self) -> None:
        self.added_tokens = [
            AddedToken(token_id, token.content, token.special, token.lstrip, token.rstrip)
            for token_id, token in sorted(self._whole.get_added_tokens_decoder().items())
        ]
        for name in ("_plain", "_continued"):
            self.__dict__.pop(name, None)

    @cached_property
    def _plain(self) -> Any:
        return _plain_tokenizer(self._whole.to_str())

    @cached_property
    def _continued(self) -> Any:
        # Llama 2's family puts a space before the first stretch of a string only.
        definition = self._whole.to_str()
        changed = definition.replace('"prepend_scheme":"first"', '"prepend_scheme":"never"')
        return self._plain if changed == definition else _plain_tokenizer(changed)

    def encode(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of([encoding.ids for encoding in self._plain.encode_batch_fast(list(texts))])

    def encode_spans(self, text: str, *, continued: bool) -> Spans:
        encoding = (self._continued if continued else self._plain).encode(text)
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
        return Spans(np.array(encoding.ids, np.uint32), offsets[:, 0], offsets[:, 1])

    def decode(self, ids: list[int]) -> str:
        return str(self._whole.decode(ids, skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._whole.get_vocab(with_added_tokens=True))

    def markers(self) -> tuple[list[int], list[int]]:
        encoding = self._whole.encode("a")
        inner = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :]) if inner else ([], [])

    def add_tokens(self, tokens: Sequence[str], *, special: bool) -> None:
        self._whole.add_tokens([tokenizers.AddedToken(token, special=special, normalized=False) for token in tokens])
        self._refresh()

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.json": self._whole.to_str().encode()}


def _plain_tokenizer(definition: str) -> Any:
    """Return a copy that adds no markers and cannot produce a control token."""
    spec = json.loads(definition)
    model = spec["model"]
    spec["post_processor"] = None
    if model.get("dropout"):
        model["dropout"] = None
    # Switching added tokens off is not enough: T5's "</s>", for one, is also a piece that the model itself can match.
    hidden = {
        token["content"]: f"\0control token {token['id']}\0" for token in spec["added_tokens"] if token["special"]
    }
    hidden = {content: name for content, name in hidden.items() if len(content) > 1}
    for token in spec["added_tokens"]:
        token["special"] = AddedToken(token["id"], token["content"], token["special"]).is_control
        token["content"] = hidden.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden.get(piece, piece): token_id for piece, token_id in model["vocab"].items()}
    else:
        model["vocab"] = [(hidden.get(piece, piece), score) for piece, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if hidden.keys().isdisjoint((*pair, "".join(pair)))]
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    plain = tokenizers.Tokenizer.from_str(json.dumps(spec))
    plain.encode_special_tokens = True
    return plain
