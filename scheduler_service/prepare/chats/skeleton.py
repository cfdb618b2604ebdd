"""A chat with a numbered slot in place of everything that its owner wrote.

A rendered skeleton shows where the template puts each piece and what it adds around them, with no
search for words that another turn may quote. Chats of one shape share a skeleton, so it is studied
once; each chat's own text is then matched against it, character by character.
"""

from __future__ import annotations

import html
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from scheduler_service.prepare.chats.messages import REASONING_KEYS, Message, is_parts
from scheduler_service.prepare.chats.template import Template

# The slot for a number is itself a number, so that templates print it without quotes. Both kinds of
# slot have nine characters, which some templates require of a tool call's id.
SLOT = re.compile(r"Zq(\d{6})q|907(\d{6})")
_NUMBER_SLOTS = 907_000_000
_THOUGHT_ENDS = ("</think>", "[/THINK]", "<channel|>")


class ChatPiece(NamedTuple):
    """`kind` is text, reasoning, name or arguments (of a call), result, or label (a name or id)."""

    message: int
    kind: str


class ChatSkeleton:
    """Attributes:
        messages: The chat with slots.
        pieces, values: What each slot stands for, and its text.

    The pieces numbered in `kept` stay in place, for a template that branches on what they say.
    """

    def __init__(
        self, template: Template, messages: list[Message], kept: Collection[int] | None = None
    ) -> None:
        self._template, self._kept = template, kept
        self.pieces: list[ChatPiece] = []
        self.values: list[str] = []
        self._labels: dict[str, str] = {}
        self.messages = [self._message(i, message) for i, message in enumerate(messages)]

    def _message(self, index: int, given: Message) -> Message:
        message = {}
        thought = None
        for key, value in given.items():
            if key == "role":
                message[key] = value
            elif key == "content":
                message[key] = self._content(index, value, given["role"] == "assistant")
            elif key in REASONING_KEYS:
                thought = thought or self._slots(value, ChatPiece(index, "reasoning"))
                message[key] = thought
            elif key == "tool_calls":
                message[key] = [self._call(index, call) for call in value]
            elif key == "tool_responses":
                message[key] = self._slots(value, ChatPiece(index, "result"))
            elif key in ("name", "tool_call_id"):
                message[key] = self._label(index, value)
            elif key in self._template.words or self._kept is not None:
                message[key] = value
        return message

    def _content(self, index: int, content: Any, may_think: bool) -> Any:
        if is_parts(content):
            return [
                {**p, "text": self._content(index, p["text"], may_think)} if "text" in p else p
                for p in content
            ]
        if may_think and isinstance(content, str):
            for end in _THOUGHT_ENDS:
                thought, found, rest = content.rpartition(end)
                if found:
                    thought = self._slots(thought, ChatPiece(index, "reasoning"))
                    return thought + end + self._slots(rest, ChatPiece(index, "text"))
        return self._slots(content, ChatPiece(index, "text"))

    def _call(self, index: int, given: dict[str, Any]) -> dict[str, Any]:
        call = dict(given)
        if "function" in call:
            call["function"] = self._call(index, call["function"])
        else:
            name = call["name"]
            call["name"] = self._slot(name, ChatPiece(index, "name"))
            if self._template.renders_calls:  # or a result's copy of it would look like a call
                self._labels[name] = call["name"]
            call["arguments"] = self._slots(call["arguments"], ChatPiece(index, "arguments"))
        if "id" in call:
            call["id"] = self._label(index, call["id"])
        return call

    def _label(self, index: int, value: Any) -> Any:
        """Equal labels share a slot, since templates compare them."""
        if not isinstance(value, str) or not value:
            return value
        if value not in self._labels:
            self._labels[value] = self._slot(value, ChatPiece(index, "label"))
        return self._labels[value]

    def _slots(self, value: Any, piece: ChatPiece) -> Any:
        if isinstance(value, str):
            runs = self._template.sought.split(value)
            runs[::2] = [self._slot(run, piece) if run.strip() else run for run in runs[::2]]
            return "".join(runs)
        if isinstance(value, dict):
            return {key: self._slots(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [self._slots(item, piece) for item in value]
        if type(value) in (int, float):
            number = len(self.pieces)
            self._slot(str(value), piece)
            return value if number in (self._kept or ()) else _NUMBER_SLOTS + number
        return value

    def _slot(self, text: str, piece: ChatPiece) -> str:
        number = len(self.pieces)
        self.pieces.append(piece)
        self.values.append(text)
        return text if self._kept and number in self._kept else f"Zq{number:06}q"


class Slot(NamedTuple):
    start: int
    end: int
    number: int


def slots_in(text: str, skeleton: ChatSkeleton) -> list[Slot]:
    """The slots of a rendered skeleton, in order."""
    spelt = set(SLOT.findall(repr(skeleton.messages)))
    return [
        Slot(*match.span(), int(match[1] or match[2]))
        for match in SLOT.finditer(text)
        if match.groups("") in spelt and int(match[1] or match[2]) < len(skeleton.pieces)
    ]


def match(literals: list[str], values: list[str], text: str) -> list[int] | None:
    """Where each literal starts in `text`, which must be the literals with the values between.

    A value may have been trimmed, escaped or spaced anew. None if the text is anything else.
    """
    if not text.startswith(literals[0]):
        return None
    starts, at = [0], len(literals[0])
    for value, literal in zip(values, literals[1:], strict=True):
        if text.startswith(value, at) and text.startswith(literal, at + len(value)):
            at += len(value)
        elif (end := _end_of_changed(value, literal, text, at)) is not None:
            at = end
        else:
            return None
        starts.append(at)
        at += len(literal)
    return starts if at == len(text) else None


def is_in(value: str, text: str) -> bool:
    return any(spelling in text for spelling in _spellings(value.strip()))


def _end_of_changed(value: str, literal: str, text: str, at: int) -> int | None:
    for left in dict.fromkeys((value, value.lstrip("\n"), value.lstrip())):
        for trimmed in dict.fromkeys((left, left.rstrip("\n"), left.rstrip())):
            for spelling in _spellings(trimmed):
                if text.startswith(spelling + literal, at):
                    return at + len(spelling)
    words = re.compile(r"\s*")
    for word in value.split():
        at = words.match(text, at).end()  # type: ignore[union-attr]
        if not text.startswith(word, at):
            return None
        at += len(word)
    while not text.startswith(literal, at):
        if not text[at : at + 1].isspace():
            return None
        at += 1
    return at


def _spellings(value: str) -> Iterator[str]:
    yield value
    once = json.dumps(value, ensure_ascii=False)[1:-1]
    yield once
    yield json.dumps(value)[1:-1]
    yield repr(value)[1:-1]
    yield once.replace('\\"', '"').replace("'", "\\'")
    yield value.replace('"', '\\"')
    yield html.escape(value, quote=False)
