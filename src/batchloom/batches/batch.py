"""A batch of token rows."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from batchloom.batches import masks
from batchloom.batches.base import BaseBatch
from batchloom.batches.gather import COLUMN, LENGTH, ROW
from batchloom.batches.isolation import model_arguments
from batchloom.blocks import BlockType
from batchloom.errors import ModelError
from batchloom.jit import Array

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

IGNORED = -100


@dataclass(eq=False, kw_only=True)
class Batch(BaseBatch):
    """Tensors are (rows, length) and int64, except `segment_ids`, which is int32.

    `labels` are unshifted, and -100 on padding, on untrained tokens and on each sample's first token; `num_targets`
    counts the others. `attention_mask` is None in the packed layout. `spans` has a line for each block in the batch:
    its place in `samples`, row, column, length, place in `block_types`, and how many of its tokens a cut left out
    before it.
    """

    input_ids: torch.Tensor
    labels: torch.Tensor
    position_ids: torch.Tensor
    segment_ids: torch.Tensor
    attention_mask: torch.Tensor | None
    num_targets: int
    spans: Array = field(repr=False)
    block_types: tuple[BlockType, ...] = field(repr=False)
    vocab_size: int = field(repr=False)

    def for_model(self, model: Any) -> dict[str, Any]:
        """Return the keyword arguments with which a transformers model computes for each sample what it would alone.

        The tensors are on the model's device. Raises `ModelError` for a model that would give wrong results.
        """
        self._require_causal("A transformers model")
        return model_arguments(self, model)

    def visible_ranges(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the first and the last column that each token sees, both int32 (rows, length)."""
        rows, length = self.input_ids.shape
        first, last = masks.visible_ranges(self.spans, self.block_types, rows, length)
        return self._on_device(first), self._on_device(last)

    def dense_mask(self) -> torch.Tensor:
        """Return the bool (rows, 1, length, length) mask for SDPA: true where attention is allowed."""
        return masks.dense_mask(*self.visible_ranges())

    def flex_mask(self) -> "BlockMask":
        """Return the same mask for FlexAttention."""
        return masks.flex_mask(*self.visible_ranges())

    @property
    def cu_seqlens(self) -> torch.Tensor:
        """Boundaries in the flattened rows for causal variable-length kernels: int32, from 0 to rows * length.

        Each run of padding is a sequence of its own.
        """
        self._require_causal("A variable-length kernel")
        return self._on_device(self._boundaries().astype(np.int32))

    @property
    def max_seqlen(self) -> int:
        """The longest step in `cu_seqlens`."""
        return int(np.diff(self._boundaries()).max())

    def _boundaries(self) -> Array:
        rows, length = self.input_ids.shape
        starts = self.pieces[:, ROW] * length + self.pieces[:, COLUMN]
        return np.unique(np.concatenate([np.arange(rows + 1) * length, starts, starts + self.pieces[:, LENGTH]]))

    def _on_device(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self.input_ids.device)

    def _require_causal(self, user: str) -> None:
        for type_id, block_type in enumerate(self.block_types):
            if not block_type.is_causal and type_id in self.spans[:, 4]:
                raise ModelError(
                    f"{user} attends causally, and this batch has the non-causal block '{block_type.name}'. "
                    "Use dense_mask() or flex_mask() with a model that takes them, such as the block transformer."
                )
