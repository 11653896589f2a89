"""SentencePiece models. Tokens added to one are kept beside it, in `added_tokens.json`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby

import numpy as np
import sentencepiece

from batchloom.errors import TokenizerError
from batchloom.tokenizer.backend import AddedToken, Encoded, Spans


class SentencePieceBackend:
    def __init__(self, model: bytes, added: bytes = b"[]") -> None:
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        except RuntimeError as error:
            raise TokenizerError(f"Not a SentencePiece model ({error}). Check the file.") from error
        self._model, self._size = model, self._processor.get_piece_size()
        self._extra = [AddedToken(**token) for token in json.loads(added)]
        controls = filter(self._processor.is_control, range(self._size))
        self.added_tokens = [AddedToken(piece, self._processor.id_to_piece(piece)) for piece in controls] + self._extra

    def roles(self) -> dict[str, str]:
        processor = self._processor
        ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id(), "pad_token": processor.pad_id()}
        return {role: processor.id_to_piece(piece) for role, piece in ids.items() if piece >= 0}

    def encode(self, texts: Sequence[str]) -> Encoded:
        return Encoded.of([self._processor.encode(text) for text in texts])

    def encode_spans(self, text: str, *, continued: bool) -> Spans:
        ids = self._processor.encode(text)
        # A piece ends where the decoded text stops growing; normalisation can make that text shorter than the input.
        surfaces = [self._processor.id_to_piece(piece).replace("▁", " ") for piece in ids]
        ends, place = [], 0
        for surface in surfaces:
            found = text.find(surface.strip(), place, place + len(surface) + 16)
            place = found + len(surface.strip()) if found >= 0 else place
            ends.append(place)
        bounds = np.array([0, *ends], np.int64)
        return Spans(np.array(ids, np.uint32), bounds[:-1], np.maximum(bounds[1:], bounds[:-1] + 1))

    def decode(self, ids: list[int]) -> str:
        added = {token.id: token.content for token in self.added_tokens}
        return "".join(
            "".join(added[piece] for piece in run) if is_added else self._processor.decode(list(run))
            for is_added, run in groupby(ids, added.__contains__)
        )

    def vocabulary(self) -> dict[str, int]:
        pieces = {self._processor.id_to_piece(piece): piece for piece in range(self._size)}
        return pieces | {token.content: token.id for token in self._extra}

    def markers(self) -> tuple[list[int], list[int]]:
        return [piece for piece in [self._processor.bos_id()] if piece >= 0], []

    def add_tokens(self, tokens: Sequence[str], *, special: bool) -> None:
        first = self._size + len(self._extra)
        new = [AddedToken(token_id, token, special) for token_id, token in enumerate(tokens, first)]
        self._extra += new
        self.added_tokens = self.added_tokens + new

    def files(self) -> dict[str, bytes]:
        added = json.dumps([asdict(token) for token in self._extra]).encode()
        return {"tokenizer.model": self._model, "added_tokens.json": added}
