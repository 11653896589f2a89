"""A transformers CTC model, with its feature extractor and its labels."""

import os
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer

from batchloom.ctc import Vocabulary
from batchloom.errors import ModelError
from batchloom.jit import Array
from batchloom.quiet import quiet_transformers

_SHORTEST_SECONDS = 0.1  # The first convolutions fail on a clip shorter than their kernels.
_PROBE_SECONDS = 1.28  # A whole number of frames at every usual frame rate.
_TRAINING_ONLY = "masked_spec_embed"


class HubRecognizer:
    def __init__(self, name: str, device: torch.device) -> None:
        self._model, self._extractor, tokenizer = _load(name)
        self._model.to(device).eval()
        config = self._model.config
        self.sample_rate = int(self._extractor.sampling_rate)
        self.vocabulary = _vocabulary(tokenizer, config.vocab_size, config.pad_token_id)
        if self._model.main_input_name == "input_values" and not getattr(config, "add_adapter", False):
            self.samples_per_frame = int(getattr(config, "inputs_to_logits_ratio", 0)) or self._measure_frame()
        else:
            self.samples_per_frame = self._measure_frame()

    def _measure_frame(self) -> int:
        size = round(_PROBE_SECONDS * self.sample_rate)
        short, long = (len(self.log_probs(np.zeros(size * times, np.float32))) for times in (1, 2))
        return round(size / (long - short))

    def log_probs(self, samples: Array) -> Array:
        """Return (frames, classes) for one clip. Clips are not batched: padding changes what wav2vec2 hears."""
        samples = np.pad(samples, (0, max(0, round(_SHORTEST_SECONDS * self.sample_rate) - len(samples))))
        inputs = self._extractor(samples, sampling_rate=self.sample_rate, return_tensors="pt").to(self._model.device)
        with torch.inference_mode():
            return np.asarray(self._model(**inputs).logits[0].float().log_softmax(-1).cpu())


def _load(name: str) -> tuple[Any, Any, Any]:
    remedy = "Give a speech run, a .nemo file, or the hub name or folder of a transformers CTC model."
    try:
        # Its report on missing weights alarms users about one that only training needs.
        with quiet_transformers(warnings=False):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            model, report = AutoModelForCTC.from_pretrained(
                name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Anything from a missing file to a network failure.
        cause = str(error).strip().split("\n")[0]
        problem = "cannot be loaded" if os.path.isdir(name) else "is not a folder, and cannot be loaded from the hub"
        raise ModelError(f"The model '{name}' {problem}: {cause} {remedy}") from error
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_TRAINING_ONLY)):
        raise ModelError(f"The model '{name}' has no weights for {missing[0]}, so it was not trained for CTC. {remedy}")
    return model, extractor, tokenizer


def _vocabulary(tokenizer: Any, classes: int, blank: int) -> Vocabulary:
    """transformers' CTC models use the padding token as the blank."""
    space, silent = getattr(tokenizer, "word_delimiter_token", None), set(tokenizer.all_special_tokens)
    texts = [""] * classes
    for token, index in tokenizer.get_vocab().items():
        if index < classes:
            texts[index] = " " if token == space else "" if token in silent else token.replace("▁", " ")
    if getattr(tokenizer, "do_lower_case", False):
        texts = [text.lower() for text in texts]
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return Vocabulary(texts, blank)
    return Vocabulary(texts, blank, encode=lambda text: backend.encode(text, add_special_tokens=False).ids)
