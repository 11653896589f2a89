"""`batchloom build` and `verify`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from batchloom.cli.output import JsonFlag, console, print_json, printable, progress_bars

if TYPE_CHECKING:
    from batchloom.builder import BuildSummary


def build(recipe: str, /, *, workers: int | None = None, json: JsonFlag = False) -> None:
    """Build a recipe's store, or whatever is missing, changed or damaged in it.

    Parameters
    ----------
    recipe
        The recipe's YAML file.
    workers
        The number of processes; by default all cores.
    """
    from batchloom import builder

    with progress_bars() as progress:
        summary = builder.build(recipe, workers=workers, progress=progress)
    if json:
        print_json(asdict(summary))
    else:
        _print_summary(summary)


def _print_summary(summary: "BuildSummary") -> None:
    from rich.table import Table

    table = Table("source", "kind", box=None, pad_edge=False)
    for heading in ("read", "kept", "rejected", "held out", "tokens", "trained"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("")
    remarks = []
    for name, source in summary.sources.items():
        counts = source.read, source.kept, source.read - source.kept, source.validation_samples
        figures = (f"{count:,}" for count in (*counts, source.tokens, source.trained_tokens))
        table.add_row(printable(name), source.kind, *figures, "built" if source.rebuilt else "unchanged")
        remarks += [f"{name}: rejected {count:,}: {reason}" for reason, count in source.rejected.items()]
        remarks += [f"{name}: {note}: {count:,}" for note, count in source.notes.items()]
    out = console()
    out.print(table)
    for line in (*remarks, f"{summary.store} is up to date ({summary.seconds:.1f} s)."):
        out.print(printable(line), soft_wrap=True)


def verify(recipe: str, /, *, json: JsonFlag = False) -> None:
    """Check every stored file of a recipe against its checksum.

    Parameters
    ----------
    recipe
        The recipe's YAML file.
    """
    from batchloom import builder

    files = builder.verify(recipe)
    if json:
        print_json({"intact": True, "files": files})
    else:
        print(f"All {files} files are intact.")
