"""A model's weights as safetensors wants them: each tensor once."""

from collections.abc import Mapping

import torch
from torch import nn

from batchloom.errors import ModelError


def named_weights(model: nn.Module, *, trainable_only: bool = False) -> dict[str, torch.Tensor]:
    """Return parameters and persistent buffers by name, tied ones under their first name alone.

    With `trainable_only`, frozen parameters are left out. The tensors are the model's own, not copies.
    """
    weights, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if id(tensor) not in seen and not (trainable_only and is_frozen):
            weights[name] = tensor
            seen.add(id(tensor))
    return weights


def load_weights(model: nn.Module, weights: Mapping[str, torch.Tensor], *, trainable_only: bool = False) -> None:
    """Copy `weights` into the model, or raise `ModelError` unless they fit it and cover all its `named_weights`."""
    known = model.state_dict(keep_vars=True)
    missing = named_weights(model, trainable_only=trainable_only).keys() - weights.keys()
    problems = [f"{name} is missing" for name in sorted(missing)]
    for name, tensor in weights.items():
        if name not in known:
            problems.append(f"the model has no {name}")
        elif tensor.shape != known[name].shape:
            problems.append(f"{name} is {tuple(tensor.shape)} and the model's is {tuple(known[name].shape)}")
    if problems:
        raise ModelError(
            f"The saved weights do not fit the model: {'; '.join(problems[:4])}. "
            "Use the model options and the tokenizer that they were trained with."
        )
    with torch.no_grad():
        for name, tensor in weights.items():
            known[name].copy_(tensor)
