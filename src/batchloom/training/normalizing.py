"""The loss of a whole step, for people with their own loop."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from batchloom.batches import Batch
from batchloom.blocks import TOKENS


def loss_denominator(batches: Iterable[Any], *, group: Any = None, gradients_are_averaged: bool = True) -> float:
    """Return what to divide each batch's summed loss by, so that every target of a step weighs the same.

    `batches` are this rank's batches for one optimiser step, fillers included; every rank of `group` must call this.
    DistributedDataParallel and FSDP average gradients over the ranks, which the result makes up for; if you sum them
    yourself, pass `gradients_are_averaged=False`. transformers models take the result as `num_items_in_batch`.
    A recipe's targets are its `labels`; where they cannot hold them all, the `targets` of every field count.
    """
    counts = [sum(map(_target_count, batches))]
    if dist.is_available() and dist.is_initialized():
        own, counts = counts[0], counts * dist.get_world_size(group)
        dist.all_gather_object(counts, own, group=group)  # It finds the device that the group's backend needs.
    return max(sum(counts), 1) / (len(counts) if gradients_are_averaged else 1)


def _target_count(batch: Any) -> int:
    # Fields and block types are the same in all batches of a recipe, so all of them count in the same way.
    if isinstance(batch, Batch) and (
        batch.target_counts.keys() != {TOKENS} or not all(block_type.is_causal for block_type in batch.block_types)
    ):
        return sum(batch.target_counts.values())
    return int(batch.num_targets)
