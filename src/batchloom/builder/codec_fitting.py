"""Fitting the built-in codec on an even sample of the training clips, in bounded time and memory."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from batchloom.audio.codec_options import CodecOptions
from batchloom.audio.codecs.mel import FRAME_RATE, MelCodec
from batchloom.builder.assets import Workshop
from batchloom.builder.identity import SourceInputs
from batchloom.builder.jobs import split_of
from batchloom.errors import BadRecord, InputError
from batchloom.jit import Array
from batchloom.kinds import Context, Parsed, Rejected
from batchloom.kinds.tts_options import TtsOptions
from batchloom.kinds.tts_utterances import UtteranceKind
from batchloom.readers import InputFile
from batchloom.store import Split
from batchloom.tokenizer import Tokenizer

# Half a second from each of many clips covers more voices than all of a few.
_LEAST_FRAMES_A_CLIP = 25
_CHUNK_BYTES = 32 << 20


class _Listener(UtteranceKind):
    """Reads one source as its build will, but stops at the waveforms. `left_out` counts the reasons for the rest."""

    def __init__(self, options: TtsOptions, inputs: SourceInputs, base: str, sample_rate: int) -> None:
        super().__init__(options, Context(Tokenizer.load("bytes"), base, lambda name: {}))
        self.sample_rate, self._inputs = sample_rate, inputs
        self.left_out: Counter[str] = Counter()

    def parse(self, record: dict[str, Any], file: InputFile) -> Parsed:
        return self.read_audio_record(record, file)

    def candidates(self, split: Split = "train") -> Iterator[tuple[InputFile, int, dict[str, Any]]]:
        """Yield the records that are worth decoding."""
        for file in self._inputs.files.get(split, []):
            for chunk in self.chunks(self.options, file, _CHUNK_BYTES):
                for line, record in chunk.records():
                    try:
                        if isinstance(record, BadRecord):
                            raise record.with_traceback(None)
                        self.options.check_language(self.options.language(record))
                    except (BadRecord, Rejected) as error:
                        self._leave_out(error, file, line)
                    else:
                        yield file, line, record

    @cached_property
    def _held_out(self) -> Array | None:
        hashes = []
        for file, _, record in self.candidates("validation"):
            with suppress(BadRecord, Rejected):
                hashes.append(xxh3_64_intdigest(self.parse(record, file).content))
        return np.unique(np.array(hashes, np.uint64)) if hashes else None

    def training_clip(self, file: InputFile, line: int, record: dict[str, Any]) -> Array:
        """Return a record's waveform; an empty one if the build will not train on it."""
        try:
            content, utterance = self.parse(record, file)
            if split_of(record, xxh3_64_intdigest(content), self.options, "train", self._held_out) == "train":
                return np.asarray(utterance.sound)
            self.left_out["held out for validation"] += 1
        except (BadRecord, Rejected) as error:
            self._leave_out(error, file, line)
        return np.empty(0, np.float32)

    def _leave_out(self, error: BadRecord | Rejected, file: InputFile, line: int) -> None:
        if isinstance(error, BadRecord) and self.options.on_error == "stop":
            raise InputError(
                f"{file.location}, line {line}: {error} To skip and count such records, set `on_error: skip`."
            ) from None
        self.left_out[error.reason if isinstance(error, BadRecord) else str(error)] += 1


def fit_codec(options: CodecOptions, sources: Mapping[str, TtsOptions], base: str, workshop: Workshop) -> MelCodec:
    """Fit on at most `fit_seconds` of the sources' training splits. No validation clip is ever among them."""
    sample_rate = options.sample_rate or 16_000
    listeners = [_Listener(source, workshop.inputs[name], base, sample_rate) for name, source in sources.items()]
    total = sum(1 for listener in listeners for _ in listener.candidates())
    frames = math.ceil(options.fit_seconds * FRAME_RATE)
    wanted = max(1, min(total, frames // _LEAST_FRAMES_A_CLIP))

    def clips() -> Iterator[Array]:
        seen = taken = 0
        for listener in listeners:
            listener.left_out.clear()
            for candidate in listener.candidates():
                # Where a clip is left out, the next ones make up for it, so strict filters still leave enough.
                if taken * total <= seen * wanted and len(clip := listener.training_clip(*candidate)):
                    taken += 1
                    yield clip
                seen += 1
                workshop.progress("codec: reading audio", seen, total)

    reading = clips()
    if (first := next(reading, None)) is None:
        left_out = sum((listener.left_out for listener in listeners), Counter[str]())
        reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.most_common()) or "no record has audio"
        raise InputError(
            f"The tts sources ({', '.join(sources) or 'none with audio'}) are empty: they give no training audio to "
            f"fit the codec on ({reasons}). Check their paths, fields and filters, or set `codec` to a fitted one."
        )
    return MelCodec.fit(
        chain([first], reading),
        sample_rate=sample_rate,
        codebooks=options.codebooks or 4,
        codebook_size=options.codebook_size or 256,
        frames_per_clip=max(1, frames // wanted),
        progress=partial(workshop.progress, "codec: fitting"),
    )
