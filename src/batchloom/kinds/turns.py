"""Finding the assistant's turns in a rendered conversation, with no help from the template.

The conversation is rendered again with a stand-in for a turn's content: the turn is what changed. Unlike rendering
growing prefixes, this also works with templates that rewrite earlier turns, and no user's text can mislead it.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from batchloom.errors import BadRecord
from batchloom.kinds.conversations import Message
from batchloom.tokenizer import ChatTemplate
from batchloom.tokenizer.markup import Markup

_STAND_IN = "\ud801"  # Half a surrogate pair: no valid text contains it.
_TURN_KEYS = ("tool_calls", "reasoning_content", "thinking", "reasoning")


class TurnFinder:
    def __init__(self, template: ChatTemplate, markup: Markup) -> None:
        self._template, self._markup = template, markup
        question = [{"role": "user", "content": "?"}]
        try:
            plain, prompted = template.render(question), template.render(question, add_generation_prompt=True)
            answered = template.render([*question, {"role": "assistant", "content": _STAND_IN}])
        except BadRecord:  # The template wants a system turn, say. Turns are still found, from their content on.
            plain = prompted = answered = ""
        self._header = prompted[len(commonprefix([plain, prompted])) :]
        self._closing = answered.partition(_STAND_IN)[2]

    def find(self, messages: Sequence[Message], variables: dict[str, Any]) -> tuple[str, list[tuple[int, int]]]:
        """Return the rendered text, and each assistant turn in it: from after its header through its end marker."""
        text = self._template.render(messages, **variables)
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        spans = self._all_at_once(text, messages, turns, variables)
        if spans is None:
            spans = [self._one(text, messages, turn, variables) for turn in turns]
        # What the template puts between the generation prompt and the content is also the model's to produce.
        found, previous_end = [], 0
        for start, end in spans:
            header = text.rfind(self._header, previous_end, start) if self._header else -1
            if header >= 0 and not self._has_other_turn(text[header + len(self._header) : start]):
                start = header + len(self._header)
            found.append((max(start, previous_end), end))
            previous_end = end
        return text, found

    def _has_other_turn(self, between: str) -> bool:
        return bool(self._closing.strip()) and self._closing.strip() in between

    def _with_stand_ins(
        self, messages: Sequence[Message], turns: Sequence[int], variables: dict[str, Any]
    ) -> list[str]:
        changed = list(messages)
        for turn in turns:
            changed[turn] = {key: value for key, value in messages[turn].items() if key not in _TURN_KEYS}
            changed[turn]["content"] = _STAND_IN
        try:
            return self._template.render(changed, **variables).split(_STAND_IN)
        except BadRecord:
            return []

    def _all_at_once(
        self, text: str, messages: Sequence[Message], turns: Sequence[int], variables: dict[str, Any]
    ) -> list[tuple[int, int]] | None:
        """The usual case, in one rendering: every turn appears as it was written, or trimmed."""
        frames = self._with_stand_ins(messages, turns, variables)
        if len(frames) != len(turns) + 1 or not text.startswith(frames[0]):
            return None
        spans, place = [], len(frames[0])
        for turn, frame in zip(turns, frames[1:], strict=True):
            forms = (messages[turn]["content"], messages[turn]["content"].strip())
            content = next((form for form in forms if text.startswith(form + frame, place)), None)
            if content is None:
                return None
            spans.append((place, place + len(content) + self._end_marker(frame)))
            place += len(content) + len(frame)
        return spans if place == len(text) else None

    def _one(self, text: str, messages: Sequence[Message], turn: int, variables: dict[str, Any]) -> tuple[int, int]:
        frames = self._with_stand_ins(messages, [turn], variables)
        if len(frames) == 2:
            before, after = frames[0], frames[1][self._end_marker(frames[1]) :]
            start = len(commonprefix([before, text]))
            if text.endswith(after) and start > before.rfind(self._header):
                return start, len(text) - len(after)
        # The turn changes what follows it, as a tool call can; what precedes it may still be stable.
        before = self._template.render(messages[:turn], add_generation_prompt=True, **variables)
        through = self._template.render(messages[: turn + 1], **variables).rstrip()
        if text.startswith(before) and text.startswith(through):
            return len(before), len(through)
        raise BadRecord(
            "refused by the chat template",
            f"message {turn + 1} cannot be found in what the chat template renders",
            "Set another `chat_template`, or `train_on: all`",
        )

    def _end_marker(self, after: str) -> int:
        """Return how much of the text after a turn's content closes the turn."""
        shared = len(commonprefix([after, self._closing]))
        place, token = next(self._markup.find(after), (0, None))
        if token is not None and (place + len(token.content) <= shared or not after[:place].strip()):
            return place + len(token.content)
        return shared
