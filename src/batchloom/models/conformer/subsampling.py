"""From mel frames to encoder frames, by strided convolutions over time and frequency."""

import torch
from torch import Tensor, nn

from batchloom.audio.mel import valid_mask
from batchloom.models.conformer.config import ConformerConfig


class Subsampler(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        channels = config.subsampling_channels or config.width
        layers: list[nn.Module] = [nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU(inplace=True)]
        for _ in range(config.subsampling_factor.bit_length() - 2):
            if config.subsampling == "dw_striding":
                layers += [nn.Conv2d(channels, channels, 3, 2, 1, groups=channels), nn.Conv2d(channels, channels, 1)]
            else:
                layers.append(nn.Conv2d(channels, channels, 3, 2, 1))
            layers.append(nn.ReLU(inplace=True))
        self.conv = nn.ModuleList(layers)
        self.out = nn.Linear(channels * -(-config.mel.n_mels // config.subsampling_factor), config.width)

    def forward(self, features: Tensor, frames: Tensor | None) -> Tensor:
        """Take (rows, n_mels, frames) to (rows, ceil(frames / factor), width). `frames` is None without padding."""
        image = (
            features.transpose(1, 2).unsqueeze(3).contiguous().permute(0, 3, 1, 2)
        )  # Channels last, which is faster.
        for layer in self.conv:
            if frames is not None and isinstance(layer, nn.Conv2d) and layer.stride[0] == 2:
                # A clip of odd length reads one frame past its end, which alone would be the convolution's zero.
                image = torch.where(valid_mask(frames, image.shape[2])[:, None, :, None], image, 0)
                frames = (frames + 1) // 2
            image = layer(image)
        return self.out(image.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]
