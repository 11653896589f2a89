"""A loader's saved state: a position, and enough about the stream to refuse it anywhere else."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batchloom.builder import Built
from batchloom.errors import StateError
from batchloom.files import digest_json
from batchloom.loader.planning import PlannedSource
from batchloom.plan import Position, Stream
from batchloom.store import Split

STATE_VERSION = 1
_DIGEST_CHARACTERS = 12
# Options that say where records are and how to read them. What they select is covered by the digest of the data.
_READING_KEYS = ("path", "validation", "group_by", "fields", "format", "shard_bytes", "on_error", "documents")
_NAMED_KEYS = ("weight", "epochs", "overflow", "limit")
_DIGESTS = {"data": "data (its samples are not the same)", "options": "options", "shards": "shard boundaries"}


def describe_stream(built: Built, sources: Sequence[PlannedSource], split: Split) -> dict[str, Any]:
    """Return all that determines the stream, briefly."""
    recipe = built.recipe
    return {
        "plan_version": recipe.plan_version,
        "split": split,
        "seed": recipe.seed,
        "tokenizer": built.assets["tokenizer"].key[:_DIGEST_CHARACTERS],
        "batch": recipe.batch.settings(),
        "sources": {source.name: _describe_source(source, recipe.batch.shuffle_shards) for source in sources},
    }


def _describe_source(source: PlannedSource, shuffle_shards: int | None) -> dict[str, Any]:
    settings = source.options.settings()
    if settings.get("epochs") == 1:
        del settings["epochs"]
    described = {key: settings[key] for key in _NAMED_KEYS if key in settings}
    others = {key: value for key, value in settings.items() if key not in (*_READING_KEYS, *_NAMED_KEYS, "kind")}
    if others:
        described["options"] = digest_json(others)[:6]
    if shuffle_shards:
        described["shards"] = digest_json(source.stored.shard_starts)[:6]
    return described | {"data": source.stored.manifest.content[:_DIGEST_CHARACTERS]}


def save_state(description: Mapping[str, Any], stream: Stream, position: Position) -> dict[str, Any]:
    cursors = stream.mix.cursors(position.epoch, position.window)
    sources = {
        name: source | {"cursor": cursor}
        for (name, source), cursor in zip(description["sources"].items(), cursors, strict=True)
    }
    batch = dict(description["batch"])
    return {"format_version": STATE_VERSION, **position._asdict(), **description, "batch": batch, "sources": sources}


def load_state(state: Mapping[str, Any], description: Mapping[str, Any], stream: Stream) -> Position:
    """Return the position in `state`, or raise `StateError` unless it is one in this very stream."""
    try:
        if state["format_version"] > STATE_VERSION:
            raise StateError(
                f"The state has format version {state['format_version']}, and this batchloom reads up to "
                f"{STATE_VERSION}. Upgrade batchloom."
            )
        differences = list(_differences(state, description))
        if differences:
            raise StateError(
                f"The state belongs to another stream: {'; '.join(differences[:8])}. "
                "Resume with the recipe and the data that it was saved from."
            )
        position = Position(*(state[key] for key in Position._fields))
        cursors = [state["sources"][name]["cursor"] for name in description["sources"]]
        if (
            all(type(number) is int and number >= 0 for number in position)
            and position.offset <= position.index
            and (stream.windows is None or position.window < stream.windows)
            and cursors == stream.mix.cursors(position.epoch, position.window)
        ):
            return position
    except (KeyError, TypeError, AttributeError):
        pass
    raise StateError("This is not a loader's state, or it is damaged. Pass what `state_dict()` returned, unchanged.")


def _differences(state: Mapping[str, Any], description: Mapping[str, Any]) -> Iterator[str]:
    for key in ("plan_version", "split", "seed"):
        if state[key] != description[key]:
            yield f"{key} was {state[key]} and is now {description[key]}"
    if state["tokenizer"] != description["tokenizer"]:
        yield "the tokenizer is another"
    yield from (f"batch.{change}" for change in _changes(state["batch"], description["batch"]))
    saved, current = state["sources"], description["sources"]
    for name in sorted(saved.keys() | current.keys()):
        if name not in saved or name not in current:
            yield f"source '{name}' was {'added' if name in current else 'removed'}"
        else:
            yield from (f"in source '{name}', {change}" for change in _changes(saved[name], current[name]))


def _changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted((saved.keys() | current.keys()) - {"cursor"}):
        if saved.get(key) != current.get(key):
            before, after = (values.get(key, "the default") for values in (saved, current))
            yield f"the {_DIGESTS[key]} changed" if key in _DIGESTS else f"{key} was {before} and is now {after}"
