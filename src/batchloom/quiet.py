"""Loading a transformers model without its progress bars, since the library never prints."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet_transformers(*, warnings: bool = True) -> Iterator[None]:
    """Switch off transformers' progress bars for the block, and its warnings too if `warnings` is false."""
    from transformers.utils import logging

    with ExitStack() as undo:
        if not warnings:
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
