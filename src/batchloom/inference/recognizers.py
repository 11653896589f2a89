"""One interface over CTC models: our runs, NeMo's files and transformers' models."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from batchloom.ctc import Vocabulary
from batchloom.errors import ModelError, UsageError
from batchloom.files import StrPath
from batchloom.jit import Array

if TYPE_CHECKING:
    from batchloom.models import conformer
    from batchloom.tokenizer import Tokenizer

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"


@dataclass(frozen=True)
class Recognizer:
    """A loaded CTC model. `log_probs(samples, hint)` gives float32 (frames, classes) for one short mono waveform."""

    vocabulary: Vocabulary
    sample_rate: int
    samples_per_frame: int
    log_probs: Callable[[Array, str | None], Array]
    takes_hints: bool = False

    @property
    def frame_seconds(self) -> float:
        return self.samples_per_frame / self.sample_rate


Model = StrPath | Recognizer


def load_recognizer(
    model: "Model | conformer.Recognizer" = DEFAULT_MODEL, *, tokenizer: Any = None, device: str | None = None
) -> Recognizer:
    """Load a run, a .nemo file, a checkpoint with its `tokenizer`, or a transformers hub name or folder.

    A model that is loaded already is returned ready for use. `device` is by default CUDA where there is one.
    """
    if isinstance(model, Recognizer):
        return model
    if not isinstance(model, str | os.PathLike):
        return _from_conformer(model)
    from batchloom.models import conformer
    from batchloom.runs.devices import find_device

    name, place = os.fspath(model), find_device(device or "auto")
    if conformer.is_recognizer(name):
        return _from_conformer(conformer.load_recognizer(name, tokenizer=tokenizer, device=str(place)))
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".")):
        raise ModelError(f"The model {name} does not exist. Check the path.")
    if tokenizer is not None:
        raise UsageError(f"{name} brings its own tokenizer. Name one only for a bare checkpoint.")
    from batchloom.inference.hub_recognizer import HubRecognizer

    hub = HubRecognizer(name, place)
    return Recognizer(hub.vocabulary, hub.sample_rate, hub.samples_per_frame, lambda samples, _: hub.log_probs(samples))


def _from_conformer(loaded: "conformer.Recognizer") -> Recognizer:
    if not hasattr(loaded, "samples_per_frame"):
        raise UsageError(
            f"A {type(loaded).__name__} is not a recogniser. Give a name, a path or what load_recognizer returns."
        )
    vocabulary = vocabulary_of(loaded.tokenizer, loaded.blank)
    return Recognizer(vocabulary, loaded.sample_rate, loaded.samples_per_frame, loaded.log_probs, loaded.takes_hints)


def vocabulary_of(tokenizer: "Tokenizer", blank: int) -> Vocabulary:
    """Return the vocabulary of a model whose classes are a tokenizer's ids, and whose last class is `blank`."""
    silent = {token.id for token in tokenizer.added_tokens if token.special}
    silent.add(tokenizer.vocab.get(tokenizer.roles.get("unk_token", "<unk>"), blank))
    ids = set(tokenizer.vocab.values()) & set(range(blank)) - silent
    # Tokenizers drop the space that begins a text, so each token is decoded after a letter.
    letter = next((index for index in sorted(ids) if tokenizer.decode([index]).isalnum()), None)
    anchor = [] if letter is None else [letter]
    skipped = len(tokenizer.decode(anchor))
    texts = [tokenizer.decode([*anchor, index])[skipped:] if index in ids else "" for index in range(blank + 1)]
    return Vocabulary(texts, blank, encode=tokenizer.encode, decode=tokenizer.decode)
