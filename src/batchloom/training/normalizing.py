"""The loss of a whole step, for people with their own loop."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist


def loss_denominator(batches: Iterable[Any], *, group: Any = None, gradients_are_averaged: bool = True) -> float:
    """Return what to divide each batch's summed loss by, so that every target of a step weighs the same.

    `batches` are this rank's batches for one optimiser step, fillers included; every rank of `group` must call this.
    DistributedDataParallel and FSDP average gradients over the ranks, which the result makes up for; if you sum them
    yourself, pass `gradients_are_averaged=False`. transformers models take the result as `num_items_in_batch`.
    """
    targets, ranks = sum(batch.num_targets for batch in batches), 1
    if dist.is_available() and dist.is_initialized():
        total = torch.tensor(targets, device="cuda" if dist.get_backend(group) == "nccl" else "cpu")
        dist.all_reduce(total, group=group)
        targets, ranks = int(total), dist.get_world_size(group)
    return max(targets, 1) / (ranks if gradients_are_averaged else 1)
