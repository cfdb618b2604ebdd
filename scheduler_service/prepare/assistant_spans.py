"""Finds the assistant's turns in a chat rendered by a template that does not mark them.

A turn is what the model would have to generate: all after the generation prompt, up to and
including the token that ends the turn. It is found by rendering the chat with a stand-in for the
turn and comparing, never by searching for the assistant's words, which a user may have quoted.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jinja2 import TemplateError

from scheduler_service.prepare.examples import Message

_STAND_IN = "\ue000stand-in\ue001"  # private-use characters, which no template treats specially


@dataclass(frozen=True)
class RenderedChat:
    messages: list[Message]
    text: str
    render: Callable[[list[Message], bool], str]  # the flag adds the generation prompt
    special_token: re.Pattern[str]

    def assistant_spans(self) -> Iterator[tuple[int, int]]:
        """The characters of `text` that each assistant turn takes up.

        Raises ValueError for a turn whose limits are not certain.
        """
        for turn, message in enumerate(self.messages):
            if message["role"] == "assistant":
                yield self._span(turn)

    def _span(self, turn: int) -> tuple[int, int]:
        prompt_end = self._prompt_end(turn)
        bare = {"role": "assistant", "content": _STAND_IN}
        for stand_in in (bare, {**self.messages[turn], **bare}):
            before, after = self._around(turn, stand_in, self.messages[turn + 1 :])
            if before is None or not self.text.endswith(after):
                continue
            start = prompt_end
            if start is None and self.text.startswith(before):
                start = len(before)
            end = len(self.text) - len(after)
            if start is not None and start <= end:
                return start, end + self._closing(turn, stand_in, after)
        # Some templates close a turn of tool calls in another way than a turn of text.
        so_far = self.render(self.messages[: turn + 1], False)
        if prompt_end is not None and self.text.startswith(so_far):
            return prompt_end, len(so_far.rstrip())
        raise ValueError(
            f"the limits of message {turn} cannot be told in what the template renders; pass "
            "--chat-template with {% generation %} and {% endgeneration %} around assistant turns"
        )

    def _prompt_end(self, turn: int) -> int | None:
        """Where the generation prompt ends; None if it has none, or `text` goes another way."""
        history = self.messages[:turn]
        with contextlib.suppress(TemplateError):
            if history and (prompt := self.render(history, True)) != self.render(history, False):
                return len(prompt) if self.text.startswith(prompt) else None
        return None

    def _around(self, turn: int, stand_in: Message, later: list[Message]) -> tuple[str | None, str]:
        """The text before and after the stand-in; None if it does not come out exactly once."""
        try:
            parts = self.render([*self.messages[:turn], stand_in, *later], False).split(_STAND_IN)
        except TemplateError:  # such as a tool's answer with no call before it
            return None, ""
        return (parts[0], parts[1]) if len(parts) == 2 else (None, "")

    def _closing(self, turn: int, stand_in: Message, after: str) -> int:
        """How many characters after the turn's content close it.

        What follows a turn even at the end of a chat is its closing, and the model stops at the
        first special token in that.
        """
        _, at_the_end = self._around(turn, stand_in, [])
        shared = os.path.commonprefix([after, at_the_end])  # noqa: RUF071  (not paths)
        stop, last_stop = self.special_token.search(after), self.special_token.search(at_the_end)
        if stop and last_stop and stop.start() == last_stop.start() <= len(shared):
            return stop.end()
        return len(shared)
