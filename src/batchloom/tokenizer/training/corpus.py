"""What the trainer reads."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Portion(NamedTuple):
    """About `size` bytes of input. `texts` parses them, and counts what it skips, by reason, in its argument."""

    size: int
    texts: Callable[[Counter[str]], Iterable[str]]


class Corpus(NamedTuple):
    """Corpora with equal digests have equal portions in the same order. `size` is about the sum of theirs."""

    digest: str
    size: int
    portions: Iterable[Portion]
