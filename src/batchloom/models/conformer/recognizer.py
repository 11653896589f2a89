"""A Conformer together with its tokenizer."""

import math

import torch

from batchloom.errors import ModelError, UsageError
from batchloom.jit import Array
from batchloom.models.conformer.model import ConformerCTC
from batchloom.tokenizer import Tokenizer


class Recognizer:
    """Puts the model in eval mode. Classes between the tokenizer's last id and `blank` are never predicted."""

    def __init__(self, model: ConformerCTC, tokenizer: Tokenizer) -> None:
        config = model.config
        if tokenizer.vocab_size > config.classes:
            raise ModelError(
                f"The tokenizer has {tokenizer.vocab_size} tokens and the model only {config.classes} classes. "
                "Give the tokenizer that the model was trained with."
            )
        self.model, self.tokenizer, self.blank = model.eval(), tokenizer, model.blank
        self.sample_rate = config.mel.sample_rate
        self.samples_per_frame = config.mel.hop_length * config.subsampling_factor
        self.frame_seconds = self.samples_per_frame / self.sample_rate
        self.takes_hints = config.head == "hint"

    @torch.inference_mode()
    def log_probs(self, samples: Array, hint: str | None = None) -> Array:
        """Return float32 (frames, blank + 1) for one clip in one pass. `batchloom.transcribe` chunks long audio."""
        device = self.model.featurizer.window.device
        waveform = torch.tensor(samples, dtype=torch.float32, device=device)
        if waveform.ndim != 1:
            raise UsageError(
                f"A clip has one axis, and this has the shape {tuple(waveform.shape)}. Average its channels."
            )
        hints = torch.tensor([self.tokenizer.encode(" ".join((hint or "").split()))], dtype=torch.int64, device=device)
        log_probs, frames, _ = self.model(waveform[None], hints=hints)
        log_probs[:, :, self.tokenizer.vocab_size : self.blank] = -math.inf
        return log_probs[0, : int(frames)].cpu().numpy()  # type: ignore[no-any-return]
