"""Strings that mix added tokens with users' text, which must not turn into such tokens."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from batchloom.tokenizer.backend import AddedToken, Backend, Spans

# Goes before a spelling that is to stay text. It is half a surrogate pair, which no valid text contains.
GUARD = "\ud800"


class Markup:
    """Finds the control tokens in a string: leftmost first, then longest, as the tokenizers library does."""

    def __init__(self, added_tokens: Sequence[AddedToken]) -> None:
        self.tokens = {token.content: token for token in added_tokens if token.is_control}
        # A vocabulary with audio codes has 65,000 added tokens, too many for one regular expression.
        self._sizes = sorted({len(content) for content in self.tokens}, reverse=True)
        openings = sorted({content[:2] for content in self.tokens})
        self._opening = re.compile("|".join(map(re.escape, openings)) or "(?!)")

    def find(self, text: str, start: int = 0) -> Iterator[tuple[int, AddedToken]]:
        """Yield each place where a control token is spelt, overlapping ones too."""
        while match := self._opening.search(text, start):
            place = match.start()
            spelt = (self.tokens.get(text[place : place + size]) for size in self._sizes)
            if token := next(filter(None, spelt), None):
                yield place, token
            start = place + 1

    def protect(self, text: str, *, only_special: bool = False) -> str:
        """Mark the control tokens spelt in `text`, so that `encode` reads them as plain text."""
        places = [place for place, token in self.find(text) if token.special or not only_special]
        if not places:
            return text
        return GUARD.join(text[start:stop] for start, stop in zip([0, *places], [*places, len(text)], strict=True))

    def encode(self, text: str, backend: Backend) -> Spans:
        parts, done = [], 0
        for place, token in self.find(text):
            if place < done or text[place - 1 : place] == GUARD:
                continue
            before, end = text[done:place], place + len(token.content)
            parts.append(_encode_stretch(before.rstrip() if token.lstrip else before, done, backend))
            parts.append(Spans(np.array([token.id], np.uint32), np.array([place]), np.array([end])))
            done = len(text) - len(text[end:].lstrip()) if token.rstrip else end
        parts.append(_encode_stretch(text[done:], done, backend))
        ids, starts, ends, lost_bytes = zip(*parts, strict=True)
        return Spans(np.concatenate(ids), np.concatenate(starts), np.concatenate(ends), sum(lost_bytes))


def _encode_stretch(text: str, offset: int, backend: Backend) -> Spans:
    if not text:
        return Spans(np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.int64))
    ids, starts, ends, lost_bytes = backend.encode_spans(text.replace(GUARD, ""), continued=offset > 0)
    if GUARD in text:
        kept = np.array([place for place, character in enumerate(text + " ") if character != GUARD])
        starts, ends = kept[starts], kept[np.maximum(ends, 1) - 1] + 1
    return Spans(ids, starts + offset, ends + offset, lost_bytes)
