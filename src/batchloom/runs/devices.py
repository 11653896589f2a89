"""Choosing the device on which a model runs."""

import os

import torch

from batchloom.errors import UsageError


def find_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device. `auto` is CUDA where there is one, and a bare `cuda` is this process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"'{name}' is not a device. Use auto, cpu, cuda or cuda:N.") from error
    if device.type != "cuda":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise UsageError(
            f"There is no cuda:{index}: torch sees {torch.cuda.device_count()} GPU(s). "
            "Use the device `cpu`, or at most one process a GPU."
        )
    return torch.device("cuda", index)
