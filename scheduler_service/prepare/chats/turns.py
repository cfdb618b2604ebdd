"""Finds what the model would have to generate in a rendered skeleton.

A turn runs from the end of the generation prompt through the token at which generation stops. If
the template puts a tool's result inside a turn, the turn consists of several generated spans.
"""

from __future__ import annotations

import bisect
import functools
from dataclasses import dataclass
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import Message
from scheduler_service.prepare.chats.skeleton import SLOT, ChatSkeleton, Slot, slots_in
from scheduler_service.prepare.chats.template import (
    ANSWER,
    ASKED,
    CALLING,
    NAME,
    QUESTION,
    SAID,
    TOOL_RESULT,
    VALUE,
    Span,
    Template,
)

_REMEMBERED_STARTS = 4096


class Closings:
    """How a template ends the assistant's turns.

    Attributes:
        stops: The tokens at which generation stops: after a text answer, and after a tool call.
        earlier: The token that replaces a stop in all turns but the last, if there is one.
        by_marker: Turns have no closing token, and end where the next role's marker begins.
        after_words: All that the template writes after a text answer.
        lacking: The closing that the template writes after several calls, but omits after one.
    """

    def __init__(self, template: Template) -> None:
        self._template = template
        asked, answered = template.probe(QUESTION), template.probe(QUESTION, ANSWER)
        after_question = _after(asked, ASKED)
        # Some templates end every chat with the same text, even after a user's message. That text
        # is not the closing of an assistant's turn, so `tail` strips it.
        self._ending = after_question[template.shared(after_question, _after(answered, ASKED)) :]
        going_on = template.probe(QUESTION, ANSWER, QUESTION)
        last, followed = self.tail(answered, SAID), _after(going_on, SAID).partition(ASKED)[0]
        closing = self._closing(last, followed) if going_on else last
        self.earlier = None
        if not closing.strip() and (own := template.tag.search(last)):
            closing = own[0]
            self.earlier = (tag := template.tag.search(followed)) and tag[0]
        marker = self.marker(followed)
        self.by_marker = (
            not closing.strip()
            and bool(marker)
            and (not closing or bool(template.tag.search(marker)))
        )
        self.stops = [marker.strip() if self.by_marker else self._stop(closing)]
        self._whole = "" if template.special.search(closing) else closing
        self.after_words, self.lacking = closing, ""
        self.after_call = self._after_call(closing)
        self.stops = [stop for stop in dict.fromkeys([*self.stops, self.after_call]) if stop]

    def tail(self, text: str, word: str) -> str:
        """What follows the last turn's last word."""
        tail = _after(text, word)
        return tail.removesuffix(self._ending) if tail != self._ending else tail

    def marker(self, gap: str) -> str:
        """The start of `gap`, through the marker of the next role."""
        tag = self._template.tag.match(gap, len(gap) - len(gap.lstrip()))
        return gap[: tag.end()] if tag else gap.rstrip()

    def find(self, gap: str) -> int | None:
        """Where the closing ends in `gap`, the text after a turn's words; None if it has none."""
        if self.by_marker:
            return None
        for stops in (self.stops, [self.earlier] if self.earlier else []):
            if ends := [gap.index(stop) + len(stop) for stop in stops if stop in gap]:
                whole = gap.find(self._whole)
                inside = 0 <= whole < min(ends) <= whole + len(self._whole)
                return whole + len(self._whole) if inside else min(ends)
        return None

    def closes(self, text: str, words: int, end: int) -> bool:
        return self.by_marker or not self.stops or self.find(text[words:end]) is not None

    def _closing(self, last: str, followed: str) -> str:
        size = self._template.shared(last, followed)
        if last[size : size + 1].isalpha() and followed[size : size + 1].isalpha():
            # The two differ first in a role's name, so the template opens a new turn even at the
            # end of a chat. That opening is not part of the closing.
            tags = list(self._template.tag.finditer(last, 0, size))
            size = tags[-1].start() if len(tags) > 1 else size
        return last[:size]

    def _stop(self, closing: str) -> str:
        template = self._template
        if template.eos and template.eos in closing:
            return template.eos
        tags = template.special.findall(closing) or template.tag.findall(closing)
        return str(tags[-1]) if tags else closing.strip()

    def _after_call(self, closing: str) -> str:
        template = self._template
        # Some templates take one call only, and some close a turn only if it has several.
        twice = {**CALLING, "tool_calls": CALLING["tool_calls"] * 2}
        called = "" if self.by_marker else template.probe(QUESTION, twice)
        called = called or template.probe(QUESTION, CALLING)
        if NAME not in called:
            return ""
        word = max(NAME, VALUE, key=called.rfind)
        last = self.tail(called, word)
        if self.by_marker:
            answered = template.probe(QUESTION, CALLING, TOOL_RESULT)
            rest = answered[template.shared(called.rstrip(), answered) :]
            return self.marker(rest).strip() if template.tag.match(rest.lstrip()) else ""
        if not closing.strip():
            return ""
        if (stop := self.stops[0]) in last:
            single = self.tail(template.probe(QUESTION, CALLING), word)
            if single and stop not in single:
                self.lacking = last[template.shared(single, last) : last.index(stop) + len(stop)]
            return ""
        tags = template.tag.findall(last)
        return str(tags[-1]) if tags else ""


@dataclass(frozen=True)
class GeneratedSpan:
    """Characters that the model generates in one go. The message's text begins at `words`."""

    message: int
    start: int
    words: int
    end: int
    ends_in_call: bool = False


@dataclass(frozen=True)
class Outline:
    """A rendered skeleton. `suffix` is the closing that the template omits at the chat's end."""

    text: str
    slots: list[Slot]
    generated: list[GeneratedSpan]
    others: list[Span]  # the pieces that are not the assistant's
    suffix: str


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.closings = Closings(template)
        # Finding a turn's start renders all the turns before it, which is quadratic in a long chat.
        # Most turns open alike, so the results are remembered.
        self.known_starts: dict[tuple[Any, ...], int] = {}

    @functools.cached_property
    def has_prompt(self) -> bool:
        return self.template.probe(QUESTION, prompt=True) != self.template.probe(QUESTION)

    def outline(self, skeleton: ChatSkeleton, text: str, extras: dict[str, Any]) -> Outline:
        if len(self.known_starts) > _REMEMBERED_STARTS:
            self.known_starts.clear()
        return _TurnSearch(self, skeleton, text, extras).outline()


class _TurnSearch:
    def __init__(
        self, finder: TurnFinder, skeleton: ChatSkeleton, text: str, extras: dict[str, Any]
    ) -> None:
        self._finder, self._template, self._closings = finder, finder.template, finder.closings
        self._messages, self._pieces = skeleton.messages, skeleton.pieces
        self._text, self._extras = text, extras
        self._all = slots_in(text, skeleton)
        self._slots: list[Slot] = []  # leaves out labels, and repeats of a call's name
        self._owners: list[int | None] = []  # each slot's message, if the assistant wrote it
        seen = set()
        for slot in self._all:
            message, kind = self._pieces[slot.number]
            own = self._messages[message]["role"] == "assistant" and kind != "result"
            if own and kind == "text" and slot.number in seen:
                raise InputError(
                    f"the template prints message {message} twice, so the limits of message "
                    f"{message} are unclear; mend the template"
                )
            if kind != "label" and not (kind == "name" and slot.number in seen):
                self._slots.append(slot)
                self._owners.append(message if own else None)
            seen.add(slot.number)
        users = [i for i, message in enumerate(self._messages) if message["role"] == "user"]
        self._last_user = max(users, default=-1)
        self._spoken = {self._pieces[slot.number].message for slot in self._slots}
        self._suffix = ""

    def outline(self) -> Outline:
        slots_of: dict[int | None, list[int]] = {}  # indices into `_slots`, by their owner
        for index, owner in enumerate(self._owners):
            slots_of.setdefault(owner, []).append(index)
        generated: list[GeneratedSpan] = []
        for turn, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            own = slots_of.get(turn, [])
            if not own and (span := self._wordless(turn, generated)):
                generated.append(span)
            firsts = [index for index in own if index - 1 not in own]
            lasts = [index for index in own if index + 1 not in own]
            for first, last in zip(firsts, lasts, strict=True):
                words = start = self._slots[first].start
                if first == own[0]:
                    start = self._start(turn, first, words)
                if generated and generated[-1].end <= words:
                    start = max(start, generated[-1].end)
                end = self._end(turn, self._slots[last].end, last + 1)
                in_call = self._pieces[self._slots[last].number].kind in ("name", "arguments")
                generated.append(GeneratedSpan(turn, start, words, end, in_call))
        others = [self._slots[index][:2] for index in slots_of.get(None, [])]
        return Outline(self._text, self._all, generated, others, self._suffix)

    def _wordless(self, turn: int, earlier: list[GeneratedSpan]) -> GeneratedSpan | None:
        """The span of an assistant's turn with no text, which still teaches the model to stop."""
        before = [i for i, s in enumerate(self._slots) if self._pieces[s.number].message < turn]
        next_slot = max(before, default=-1) + 1
        start = self._start(turn, next_slot, self._offset_of(next_slot), empty=True)
        if start < max((span.end for span in earlier), default=0):
            return None
        end = self._end(turn, start, next_slot)
        return GeneratedSpan(turn, start, start, end) if start < end else None

    def _offset_of(self, index: int) -> int:
        """Where a slot begins in the text. An index past the last slot gives the text's end."""
        return self._slots[index].start if index < len(self._slots) else len(self._text)

    def _start(self, turn: int, next_slot: int, words: int, empty: bool = False) -> int:
        """Where the turn starts: after the slot before `next_slot`, and by the offset `words`."""
        anchor = self._slots[next_slot - 1] if next_slot else Slot(0, 0, -1)
        gap = self._text[anchor.end : words]
        key = None
        if next_slot and turn and self._pieces[anchor.number].message == turn - 1:
            context = (self._messages[turn - 1]["role"], turn > self._last_user, empty)
            key = (SLOT.sub("Zq000000q", gap), *context, *self._extras)
        size = self._finder.known_starts.get(key) if key else None
        if size is None:
            size = self._prompt_size(turn, anchor, gap)
            if key:
                self._finder.known_starts[key] = size
        return anchor.end + size

    def _prompt_size(self, turn: int, anchor: Slot, gap: str) -> int:
        template, history = self._template, self._messages[:turn]
        prompted = self._render(history, prompt=True) if history else ""
        prompt = self._beyond(anchor, prompted)
        after_user = turn and history[-1]["role"] == "user"
        is_prompt = self._finder.has_prompt if after_user else prompted != self._render(history)
        if prompt is not None and is_prompt and gap.startswith(prompt):
            return len(prompt)
        # With no prompt, or one that the chat does not continue, see how a plain answer begins.
        answer = template.fit([ANSWER])
        for later in (self._messages[turn + 1 :], []):
            before, found, _ = self._render([*history, *answer, *later]).partition(SAID)
            if found and (opening := self._beyond(anchor, before)) is not None:
                return max(template.shared(gap, opening), template.shared(gap, prompt or ""))
        return len(gap) if prompt is None else template.shared(gap, prompt)

    def _end(self, turn: int, words_end: int, next_slot: int) -> int:
        """Where a generated span ends: after its last word, and before the slot `next_slot`."""
        template, closings = self._template, self._closings
        gap = self._text[words_end : self._offset_of(next_slot)]
        if closings.earlier and turn + 1 < len(self._messages) and turn + 1 not in self._spoken:
            gap = "".join(gap.partition(closings.earlier)[:2])  # what follows is an empty turn
        size = closings.find(gap)
        if size is not None:
            return words_end + size
        is_last = turn == len(self._messages) - 1
        if closings.by_marker and not is_last and "tool_calls" not in self._messages[turn]:
            return words_end + len(closings.marker(gap))
        own, in_call = "", False
        if next_slot and (last := self._slots[next_slot - 1]).end <= words_end:
            in_call = self._pieces[last.number].kind in ("name", "arguments")
            so_far = self._text if is_last else self._render(self._messages[: turn + 1])
            own = closings.tail(so_far, self._text[last.start : words_end])
        size = template.shared(gap, own)
        if not closings.by_marker:
            # If the tool's result follows inside the turn, the tag that opens it ends the span.
            tag = in_call and template.tag.match(own, size) and template.tag.match(gap, size)
            return words_end + (tag.end() if tag else size)
        if not is_last:
            size = len(gap[:size].rstrip())
            return words_end + size + len(closings.marker(gap[size:]))
        called = "tool_calls" in self._messages[turn]
        self._suffix = (called and closings.after_call) or closings.stops[0]
        return len(self._text) + len(self._suffix)

    def _beyond(self, anchor: Slot, other: str) -> str | None:
        """The text after the slot `anchor` in `other`, which is another rendering of the chat."""
        if anchor.number < 0:
            return other or None
        _, found, rest = other.rpartition(self._text[anchor.start : anchor.end])
        if found and self._pieces[anchor.number].kind == "name":  # which may be repeated
            rest = other.partition(found)[2]
        return rest if found else None

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return self._template.attempt(messages, prompt, **self._extras)


def literal_offset(outline: Outline, position: int) -> tuple[int, int]:
    """Which literal (the template's text between two slots) holds a position, and how far in."""
    literal = bisect.bisect_right(outline.slots, position, key=lambda slot: slot.end)
    return literal, position - (outline.slots[literal - 1].end if literal else 0)


def _after(text: str, word: str) -> str:
    _, found, rest = text.rpartition(word)
    return rest if found else ""
