"""Reading a recipe's YAML, and saying on which line a mistake is."""

from collections.abc import Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from batchloom.errors import InputError, RecipeError, suggest
from batchloom.options import OptionError
from batchloom.readers import read_text

_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """Keys are always text (a source may be called `no` or `2024`), and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read_yaml(location: str) -> tuple[Any, str]:
    """Return a file's values and its text."""
    try:
        text = read_text(location)
        return yaml.load(text, _Loader), text
    except InputError as error:
        raise RecipeError(str(error)) from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RecipeError(
            f"{location}, line {line}: {error.problem}. Correct the YAML: indent with spaces, and put single quotes "
            "around a value that starts with * or holds a colon, brackets or a backslash."
        ) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise RecipeError(f"{location} is not YAML ({error}). Check that it is the recipe.") from error


def explain(error: ValidationError, location: str, text: str | None) -> RecipeError:
    """Return a message with one line a mistake."""
    lines: dict[tuple[str, ...], str] = {}
    for problem in error.errors():
        # Where a value may have several types, pydantic names the one it tried; that is no key of the user's.
        keys = [str(key) for key in problem["loc"] if not any(mark in str(key) for mark in ("[", "constrained-"))]
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, OptionError):
            keys.append(cause.key)
        place = location if text is None else f"{location}, line {_line_of(keys, text)}"
        lines.setdefault(tuple(keys), f"{place}: {'.'.join(keys) or 'recipe'}: {cause or _describe(problem)}")
    return RecipeError("\n".join(lines.values()))


def _describe(problem: Any) -> str:
    if problem["type"] == "missing":
        return "this key is required. Add it."
    value = problem["input"]
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{value!r} is not allowed here. {suggest(str(value), choices)}"
    expected = "should be a mapping of keys to values" if problem["type"] in ("model_type", "dict_type") else ""
    return f"{value!r} is not allowed here: it {expected or problem['msg'].split(' ', 1)[1]}. Change the value."


def _line_of(keys: Sequence[str], text: str) -> int:
    node, line = yaml.compose(text, yaml.SafeLoader), 1
    for wanted in keys:
        if isinstance(node, yaml.SequenceNode) and wanted.isdigit() and int(wanted) < len(node.value):
            node = node.value[int(wanted)]
            line = node.start_mark.line + 1
            continue
        if not isinstance(node, yaml.MappingNode):
            break
        for key, value in node.value:
            if key.value == wanted:
                node, line = value, key.start_mark.line + 1
                break
    return line
