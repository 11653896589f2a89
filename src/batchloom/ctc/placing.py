"""Deciding which frames each word of a text takes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from batchloom.ctc.boundaries import without_strays
from batchloom.ctc.emissions import Emissions
from batchloom.ctc.search import ANYTHING, Found, Search
from batchloom.ctc.spelling import Speller, case_in_use
from batchloom.ctc.unspelt import share_speech, try_readings
from batchloom.ctc.words import ends_sentence
from batchloom.errors import UsageError


class Placement:
    """Where the words of a text lie. `found` and `spoken` are keyed by a word's place in the text.

    Words that are silent, or for which the audio has no room, are not in `found`.
    """

    def __init__(
        self, recordings: Sequence[Emissions], words: Sequence[str], lines: Sequence[int], language: str | None
    ) -> None:
        vocabulary = recordings[0].vocabulary
        heard = np.unique(np.concatenate([recording.log_probs.argmax(axis=1) for recording in recordings]))
        speller = Speller(vocabulary, case_in_use(vocabulary, heard.tolist()), language)
        spelt = (speller.spell(word, first=not index) for index, word in enumerate(words))
        self.spellings = {index: labels or ANYTHING for index, labels in enumerate(spelt) if labels != ()}
        unspelt = {words[index] for index, labels in self.spellings.items() if labels is ANYTHING}
        self._readings = {word: speller.readings(word) for word in unspelt}
        other_spellings = (labels for readings in self._readings.values() for _, labels in readings)
        self.search = Search(recordings, {*self.spellings.values(), *other_spellings})
        self._words, self._lines, self._said = words, lines, list(self.spellings)
        self.found: dict[int, Found] = {}
        self.spoken: dict[int, str] = {}
        self._check_length(recordings)
        if self._said:
            self._place_all()
            self._place_unspelt()
            self._place_skipped()
        for index, found in self.found.items():
            self.found[index] = found._replace(frames=without_strays(found.frames, self.search.frame_seconds))

    def _check_length(self, recordings: Sequence[Emissions]) -> None:
        needed = max(1, self.search.lattice(list(self.spellings.values())).frames_needed)
        if needed > sum(len(recording.log_probs) for recording in recordings):
            raise UsageError(
                f"The text is too long for the audio: its {len(self._words):,} words need at least "
                f"{needed * self.search.frame_seconds:,.2f} s with this model, and the audio lasts "
                f"{sum(recording.duration for recording in recordings):,.2f} s. "
                "Give all the audio files that the text covers, or shorten the text."
            )

    def _place_all(self) -> None:
        following = [*self._said[1:], len(self._words)]
        sentence_ends = [
            after == len(self._words)
            or self._lines[after] != self._lines[index]
            or ends_sentence(self._words[after - 1])
            for index, after in zip(self._said, following, strict=True)
        ]
        spellings = list(self.spellings.values())
        self._keep(self._said, self.search.find(spellings, 0, len(self.search.costs), sentence_ends))

    def _place_unspelt(self) -> None:
        for run, before, after in self._runs(lambda index: index in self.found and self.spellings[index] is ANYTHING):
            frames = np.concatenate([self.found.pop(index).frames for index in run])
            start, stop = self._room(before, after)
            words = [self._words[index] for index in run]
            if heard := try_readings(self.search, [self._readings[word] for word in words], start, stop):
                self._keep(run, [found for _, found in heard])
                self.spoken |= {index: text for index, (text, _) in zip(run, heard, strict=True)}
            else:
                from_end = after is not None and (before is None or self._opens_passage(run[0], before, after))
                self._keep(run, share_speech(self.search, words, frames, from_end=from_end))

    def _opens_passage(self, index: int, before: int, after: int) -> bool:
        if self._lines[before] != self._lines[index]:
            return self._lines[after] == self._lines[index]
        return ends_sentence(self._words[before])

    def _place_skipped(self) -> None:
        """Force words that were jumped over into the audio between their neighbours, if they could have been said.

        The search also jumps over words that the model merely cannot make out, as it often cannot in singing.
        """
        for run, before, after in self._runs(lambda index: index not in self.found):
            start, stop = self._room(before, after)
            spellings = [self.spellings[index] for index in run]
            if 2 * sum(map(len, spellings)) <= stop - start or not self.found:
                places = self.search.find(spellings, start, stop)
                for place, labels in enumerate(spellings):
                    if labels is ANYTHING and (found := places[place]):
                        places[place] = found._replace(frames=found.frames[:1], score=0.0)
                self._keep(run, places)

    def _keep(self, indices: Sequence[int], places: Sequence[Found | None]) -> None:
        self.found |= {index: found for index, found in zip(indices, places, strict=True) if found}

    def _runs(self, wanted: Callable[[int], bool]) -> Iterator[tuple[list[int], int | None, int | None]]:
        """Yield each run of wanted words, with the nearest words on either side that have been found."""
        order = [index for index in self._said if index in self.found or wanted(index)]
        groups = [(key, list(group)) for key, group in groupby(order, wanted)]
        for place, (key, run) in enumerate(groups):
            if key:
                before = groups[place - 1][1][-1] if place else None
                yield run, before, groups[place + 1][1][0] if place + 1 < len(groups) else None

    def _room(self, before: int | None, after: int | None) -> tuple[int, int]:
        start = 0 if before is None else int(self.found[before].frames[-1]) + 1
        return start, len(self.search.costs) if after is None else int(self.found[after].frames[0])
