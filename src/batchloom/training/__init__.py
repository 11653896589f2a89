"""One training loop, and one small task class for each kind of model."""

from batchloom.training.task import Setup, Task

__all__ = ["Setup", "Task"]
