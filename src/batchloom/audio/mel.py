"""The log-mel front end. A clip's features are the same alone and in a padded batch."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from batchloom.audio.mel_scale import mel_filters


def valid_mask(lengths: Tensor, size: int) -> Tensor:
    """Return bool (rows, size), true in each row's first `lengths` places."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


@dataclass(frozen=True)
class MelConfig:
    """Sizes are in samples. `legacy_framing` is older NeMo's: clips are reflected at the ends, with one more frame.

    Each clip gets a mean of 0 and a deviation of 1: in every mel bin, or with `all_features` over all bins together.
    """

    sample_rate: int = 16_000
    n_mels: int = 80
    n_fft: int = 512
    window_length: int = 400
    hop_length: int = 160
    preemphasis: float = 0.97
    dither: float = 1e-5
    log_guard: float = 2**-24
    normalize: Literal["per_feature", "all_features"] = "per_feature"
    legacy_framing: bool = False


class LogMel(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, config: MelConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or MelConfig()
        self.register_buffer("window", torch.hann_window(config.window_length, periodic=False))
        self.register_buffer("filters", torch.from_numpy(mel_filters(config.sample_rate, config.n_fft, config.n_mels)))

    def frames(self, lengths: Tensor) -> Tensor:
        """Return the number of frames in clips of these numbers of samples."""
        frames = lengths // self.config.hop_length
        return frames + (lengths > 0) if self.config.legacy_framing else frames

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 (rows, n_mels, frames), zero past each clip's end, and the clips' numbers of frames."""
        config = self.config
        # Half precision cannot hold the range of a power spectrum.
        with torch.autocast(waveforms.device.type, enabled=False):
            spectrum = torch.stft(
                self._padded(waveforms.float(), lengths),
                config.n_fft,
                config.hop_length,
                config.window_length,
                self.window.float(),
                center=False,
                return_complex=True,
            )
            if not config.legacy_framing:
                spectrum = spectrum[..., : max(1, spectrum.shape[-1] - 1)]
            power = spectrum.real.square() + spectrum.imag.square()
            features = (self.filters.float() @ power + config.log_guard).log()
        frames = self.frames(lengths)
        valid = valid_mask(frames, features.shape[-1])[:, None]
        axes = (2,) if config.normalize == "per_feature" else (1, 2)
        counts = frames[:, None, None] * (1 if config.normalize == "per_feature" else config.n_mels)
        centred = (features - (features * valid).sum(axes, keepdim=True) / counts.clamp(min=1)) * valid
        deviation = (centred.square().sum(axes, keepdim=True) / (counts - 1).clamp(min=1)).sqrt()
        return centred / (deviation + 1e-5), frames

    def _padded(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """Return the signal with half an FFT added at each end of each clip."""
        config, half = self.config, self.config.n_fft // 2
        if self.training and config.dither:
            waveforms = waveforms + config.dither * torch.randn_like(waveforms)
        if config.preemphasis:
            waveforms = waveforms - config.preemphasis * functional.pad(waveforms, (1, 0))[:, :-1]
        if not config.legacy_framing or not waveforms.shape[1]:
            return functional.pad(waveforms * valid_mask(lengths, waveforms.shape[1]), (half, half))
        last = (lengths[:, None] - 1).clamp(min=0)
        places = torch.arange(-half, waveforms.shape[1] + half, device=waveforms.device) % (2 * last).clamp(min=1)
        return waveforms.gather(1, last - (places - last).abs())
