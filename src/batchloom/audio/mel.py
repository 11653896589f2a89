"""The log-mel front end. A clip's features are the same alone and in a padded batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from batchloom.jit import Array

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and then rises by 27 mels for each factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


def mel_filters(sample_rate: int, n_fft: int, n_mels: int) -> Array:
    """Return float32 (n_mels, n_fft // 2 + 1) triangles of equal area on Slaney's scale, from 0 to half the rate."""
    nyquist = sample_rate / 2
    top = _KNEE_MELS + np.log(nyquist / _KNEE_HERTZ) / _LOG_STEP
    mels = np.linspace(0, top if nyquist > _KNEE_HERTZ else nyquist / _KNEE_HERTZ * _KNEE_MELS, n_mels + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(min=0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


def valid_mask(lengths: Tensor, size: int) -> Tensor:
    """Return bool (rows, size), true in each row's first `lengths` places."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


@dataclass(frozen=True)
class MelConfig:
    """Sizes are in samples. `legacy_framing` is older NeMo's: clips are reflected at the ends, with one more frame."""

    sample_rate: int = 16_000
    n_mels: int = 80
    n_fft: int = 512
    window_length: int = 400
    hop_length: int = 160
    preemphasis: float = 0.97
    dither: float = 1e-5
    log_guard: float = 2**-24
    normalize: bool = True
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
        features = features * valid
        if config.normalize:
            counts = frames[:, None, None]
            features = (features - features.sum(-1, keepdim=True) / counts.clamp(min=1)) * valid
            deviation = (features.square().sum(-1, keepdim=True) / (counts - 1).clamp(min=1)).sqrt()
            features = features / (deviation + 1e-5)
        return features, frames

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
