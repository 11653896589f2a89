"""One optimiser step, with the loss normalised over all of its batches on all ranks."""

from collections.abc import Sequence
from typing import Any

import torch

from batchloom.training.optimizing import Optimizer, autocast
from batchloom.training.ranks import add_counters
from batchloom.training.setting_up import reseed
from batchloom.training.task import Counters, Task
from batchloom.training.usage import Usage


def take_step(task: Task, optimizer: Optimizer, usage: Usage, batches: Sequence[Any], step: int) -> dict[str, float]:
    """Train on this rank's batches of step `step`, counted from 0, and return the step's metrics."""
    setup, seed = task.setup, task.setup.loader.recipe.seed
    prepared, counts = [], Counters()
    task.model.eval()
    for batch in batches:
        reseed(seed, "prepare", step, batch.index)
        with torch.no_grad(), autocast(setup.options.precision, setup.device):
            prepared.append(task.prepare(batch.to(setup.device, non_blocking=True), step))
            add_counters(counts, task.denominators(prepared[-1]))
    denominators = setup.ranks.sum(counts)

    means: dict[str, Any] = {}
    task.model.train()
    for batch, item in zip(batches, prepared, strict=True):
        reseed(seed, "losses", step, batch.index)
        with autocast(setup.options.precision, setup.device):
            terms = {name: total.float() / (denominators[name] or 1) for name, total in task.losses(item).items()}
        weighted = [task.term_weight(name) * term for name, term in terms.items() if task.term_weight(name)]
        if weighted:
            optimizer.backward(torch.stack(weighted).sum())
        for name, term in terms.items():
            means[name] = means.get(name, 0) + term.detach()
        usage.observe(batch, task.block_losses(item) if setup.ranks.is_first else None)
    update = optimizer.step(step)

    means = setup.ranks.sum({name: float(mean) for name, mean in means.items()})
    loss = sum(task.term_weight(name) * mean for name, mean in means.items() if task.term_weight(name))
    return {
        "loss": float(loss),
        **{f"loss/{name}": means[name] for name in sorted(means)},
        **{f"count/{name}": denominators[name] for name in sorted(denominators)},
        **update,
    }
