"""Rendering chat templates as transformers does, without importing it and with a fixed date."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from batchloom.errors import BadRecord, TokenizerError

CHATML = """\
{%- if tools %}{{ '<|im_start|>system\\n# Tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# Some templates print today's date, and a store must not depend on the day it was built.
TEMPLATE_DATE = datetime(2025, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """A Jinja chat template, run in a sandbox. `roles` supplies variables such as `bos_token`."""

    def __init__(self, source: str | Mapping[str, str], roles: Mapping[str, str]) -> None:
        import jinja2.sandbox

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": TEMPLATE_DATE.strftime, **roles}
        sources = {"default": source} if isinstance(source, str) else source
        if "default" not in sources:
            raise TokenizerError("The tokenizer has no default chat template. Set the source's `chat_template`.")
        try:
            self._templates = {
                name: environment.from_string(_GENERATION_TAG.sub(_as_plain_block, text))
                for name, text in sources.items()
            }
        except jinja2.TemplateSyntaxError as error:
            raise TokenizerError(f"The chat template, line {error.lineno}: {error.message} Correct it.") from error

    def render(self, messages: Sequence[Any], *, add_generation_prompt: bool = False, **variables: Any) -> str:
        """Return the conversation as text, or raise `BadRecord` if the template refuses it."""
        variables = {"tools": None, "documents": None} | variables
        name = "tool_use" if variables["tools"] is not None and "tool_use" in self._templates else "default"
        try:
            return self._templates[name].render(
                messages=messages, add_generation_prompt=add_generation_prompt, **variables
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRecord(
                "refused by the chat template",
                f"the chat template cannot render this conversation ({error})",
                "Correct the conversation, or set another `chat_template`",
            ) from error


def _as_plain_block(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
    # Escaping must leave the guard of `markup` as it is; followed by a low surrogate, it is a real character.
    return re.sub(r"(?<!\\)\\ud800(?!\\ud[c-f])", "\ud800", text) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
