"""The command line: parsing and printing. A command imports what it needs when it runs, so that help is quick."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from cyclopts import App

from batchloom.cli.output import printable
from batchloom.errors import BatchloomError

_COMMANDS = {
    "build": "build:build",
    "verify": "build:verify",
    "show": "show:show",
    "report": "report:report",
    "clean": "build:clean",
    "tokenizer": "tokenizer:app",
    "train": "train:train",
    "evaluate": "train:evaluate",
    "generate": "generate:generate",
    "speak": "speak:speak",
    "decide": "decide:decide",
    "transcribe": "transcribe:transcribe",
    "align": "transcribe:align",
}


def make_app() -> App:
    app = App(
        name="batchloom",
        help="Raw text, chats, speech and questions to training batches for PyTorch.",
        suppress_keyboard_interrupt=False,
    )
    for name, place in _COMMANDS.items():
        module, _, attribute = place.partition(":")
        app.command(getattr(import_module(f"{__name__}.{module}"), attribute), name=name)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if arguments is None:  # The process is ours. Collecting among Numba's and torch's many objects takes a second.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack the data's characters.
    handler = logging.StreamHandler()
    logger = logging.getLogger("batchloom")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        make_app()(arguments, result_action="return_value")
    except BatchloomError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # Whoever reads our output, `head` for instance, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"Error: {printable(str(error))}. Check the path, its rights and the free space.", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
    return 0
