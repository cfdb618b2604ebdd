"""Renders a chat, finds its targets, and checks that nothing was lost on the way."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import Message, looks_like_weight
from scheduler_service.prepare.chats.skeleton import ChatSkeleton, is_in, match, slots_in
from scheduler_service.prepare.chats.template import (
    CALLING,
    NAME,
    QUESTION,
    Span,
    Template,
    TemplateFault,
)
from scheduler_service.prepare.chats.turns import Outline, TurnFinder, literal_offset

_REMEMBERED_SHAPES = 1024
# A position that is valid in every chat of one shape: a literal's index, and an offset into it.
_LiteralOffset = tuple[int, int]
_OWN_FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id"}
# What is lost with a field that the template never reads, by the field's name.
_FIELD_LOSSES = {
    "reasoning": re.compile(
        r"(reasoning|think|thinking|thoughts?)_?(content|text|details|trace|process)?$"
        r"|^(cot|analysis|tool_plan)$",
        re.IGNORECASE,
    ),
    "tools": re.compile(r"(tool|function)_?(calls?|uses?|results?|s)$", re.IGNORECASE),
}


@dataclass(frozen=True)
class Rendered:
    """`lost` has a kind and a description for each thing that is missing from `text`."""

    text: str
    targets: list[Span]
    lost: list[tuple[str, str]]
    notes: frozenset[str]


@dataclass(frozen=True)
class _Shape:
    """What all chats with one skeleton have in common, so that it is worked out only once.

    Attributes:
        literals: The template's own text before, between and after the slots.
        numbers: The piece of the chat that fills each slot.
        targets: The start and end of each span that is trained on.
        suffix, added: Closing tokens that the template omits, at the chat's end and before it.
        absent: The pieces that the template does not render.
    """

    literals: list[str]
    numbers: list[int]
    targets: list[tuple[_LiteralOffset, _LiteralOffset]]
    suffix: str
    added: list[tuple[_LiteralOffset, str]]
    absent: list[int]
    lost: list[tuple[str, str]]
    notes: frozenset[str]


class ChatRenderer:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._finder = TurnFinder(template)
        self._shapes: dict[str, _Shape] = {}
        self.stops = self._finder.closings.stops

    def render(self, chat: list[Message], extras: dict[str, Any]) -> Rendered:
        """`extras` may hold `tools` and `documents`."""
        template = self._template
        if extras.get("tools"):
            extras = {**extras, "tools": template.fit_tools(extras["tools"])}
        messages = template.fit(chat)
        untrained = [i for i, message in enumerate(chat) if message.get("trained") is False]
        text = template.render(messages, **extras)

        skeleton = ChatSkeleton(template, messages)
        key = repr((skeleton.messages, extras, untrained))
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) > _REMEMBERED_SHAPES:
                self._shapes.clear()
            with contextlib.suppress(TemplateFault):  # it may accept only the real text
                shape = self._shapes[key] = self._shape(skeleton, extras, untrained)
        starts = None
        if shape:
            starts = match(shape.literals, [skeleton.values[n] for n in shape.numbers], text)
        kept: set[int] = set()
        if shape is None or starts is None:
            skeleton, kept, starts = self._closest_skeleton(messages, extras, text)
            shape = self._shape(skeleton, extras, untrained)
        targets = [(starts[a] + i, starts[b] + j) for (a, i), (b, j) in shape.targets]

        lost, notes = list(shape.lost), shape.notes
        for number in shape.absent:
            value, (index, kind) = skeleton.values[number], skeleton.pieces[number]
            if number in kept and is_in(value, text):
                is_own = messages[index]["role"] == "assistant" and kind != "result"
                is_due = is_own and index not in untrained and not template.has_markers
                if is_due and not any(is_in(value, text[start:end]) for start, end in targets):
                    raise InputError(f"not all of message {index} would be a target")
            elif loss := self._loss(skeleton, number):
                lost.append(loss)
            else:
                notes |= {"reasoning dropped"}
        for index, name in self._unread_fields(chat):
            what = f"the chat template does not read the field {name!r} of message {index}"
            kinds = [kind for kind, names in _FIELD_LOSSES.items() if names.search(name)]
            kinds += ["reasoning"] * (name == "channel" and chat[index][name] == "analysis")
            lost += [(kind, what) for kind in kinds]
            notes |= {f"field {name}"}
        for (literal, offset), closing in reversed(shape.added):
            at, size = starts[literal] + offset, len(closing)
            text = text[:at] + closing + text[at:]
            targets = [(a + size * (a >= at), b + size * (b >= at)) for a, b in targets]
        return Rendered(text + shape.suffix, targets, lost, notes)

    def _unread_fields(self, chat: list[Message]) -> Iterator[tuple[int, str]]:
        for index, message in enumerate(chat):
            for name in sorted(message.keys() - _OWN_FIELDS):
                is_read = name == "tool_responses" or self._template.reads_field(name)
                if message[name] and not is_read and not looks_like_weight(name):
                    yield index, name

    def _closest_skeleton(
        self, messages: list[Message], extras: dict[str, Any], text: str
    ) -> tuple[ChatSkeleton, set[int], list[int]]:
        """For a template that branches on a piece's text, which a slot in its place would hide.

        Bisects for the fewest pieces that must keep their text for the skeleton to match.
        """

        def attempt(kept: set[int]) -> tuple[ChatSkeleton, set[int], list[int]] | None:
            skeleton = ChatSkeleton(self._template, messages, kept)
            outline = self._template.attempt(skeleton.messages, **extras)
            slots = slots_in(outline, skeleton)
            values = [skeleton.values[slot.number] for slot in slots]
            starts = match(_literals(outline, [slot[:2] for slot in slots]), values, text)
            return None if starts is None else (skeleton, kept, starts)

        everything = range(len(ChatSkeleton(self._template, messages).pieces))
        best = attempt(set(everything))
        if best is None:
            raise TemplateFault("the chat template gives another text each time; mend it")
        groups = [everything]
        while groups:
            group = groups.pop()
            if better := attempt(best[1].difference(group)):
                best = better
            elif half := len(group) // 2:
                groups += [group[:half], group[half:]]
        return best

    def _shape(
        self, skeleton: ChatSkeleton, extras: dict[str, Any], untrained: list[int]
    ) -> _Shape:
        template = self._template
        text, marks = template.render_marked(skeleton.messages, template.has_markers, **extras)
        outline = self._finder.outline(skeleton, text, extras)
        trained = [turn for turn in outline.generated if turn.message not in untrained]
        spans = [(turn.start, turn.end) for turn in trained]
        notes: set[str] = set()
        if template.has_markers:
            marks = _merged(marks)
            spans = self._marked_spans(skeleton, outline, marks, untrained)
            if _merged(spans) != marks and not untrained:
                notes.add("markers corrected")
        for start, end in spans:
            if any(start < stop and begin < end for begin, stop in outline.others):
                raise InputError("words that are not the assistant's would be targets")
        closed = any(end > len(text) for _, end in spans)
        spans = _merged(spans)
        omitted = list(self._omitted_closings(outline, spans))
        if not all(closing for _, closing in omitted):
            notes.add("not closed")
        if closed or any(closing for _, closing in omitted):
            notes.add("closing added")
        numbers = [slot.number for slot in outline.slots]
        present = set(numbers)
        return _Shape(
            literals=_literals(text, [slot[:2] for slot in outline.slots]),
            numbers=numbers,
            targets=[(literal_offset(outline, a), literal_offset(outline, b)) for a, b in spans],
            suffix=outline.suffix if closed else "",
            added=[(literal_offset(outline, at), closing) for at, closing in omitted],
            absent=[
                number
                for number, piece in enumerate(skeleton.pieces)
                if number not in present and piece.kind != "label"
            ],
            lost=list(_lost_extras(extras, text)),
            notes=frozenset(notes),
        )

    def _omitted_closings(self, outline: Outline, spans: list[Span]) -> Iterator[tuple[int, str]]:
        """Where a trained turn ends with no stop token, and the closing to add there, if known."""
        closings, text = self._finder.closings, outline.text
        for turn, following in itertools.pairwise([*outline.generated, None]):
            if turn is None or closings.closes(text, turn.words, turn.end):
                continue
            end = next((b for a, b in spans if a < turn.end <= b), None)
            if end is None or (following and following.words < end):
                continue  # the turn is not trained, or runs straight on into the next one
            if turn.ends_in_call:
                yield turn.end, closings.lacking
            else:
                opens_turn = self._template.tag.match(text[turn.end :].lstrip())
                yield turn.end, closings.after_words if opens_turn else ""

    def _marked_spans(
        self, skeleton: ChatSkeleton, outline: Outline, marks: list[Span], untrained: list[int]
    ) -> list[Span]:
        """The targets under `{% generation %}` markers. A marked turn is trained to its end."""
        spans = []
        words = [(turn.words, turn.end) for turn in outline.generated]
        for turn, own in zip(outline.generated, words, strict=True):
            if turn.message in untrained:
                continue
            foreign = [span for span in (*outline.others, *words) if span is not own]
            low = max((end for _, end in foreign if end <= turn.words), default=0)
            high = min((a for a, _ in foreign if a >= turn.end), default=len(outline.text))
            touching = [(a, b) for a, b in marks if a < turn.end and turn.words <= b]
            if touching:
                start, end = touching[0][0], touching[-1][1]
                closed = len(outline.text[: turn.end].rstrip())
                start = start if low <= start <= turn.words else turn.start
                spans.append((start, end if closed <= end <= high else turn.end))
            elif "tool_calls" in skeleton.messages[turn.message] and not self._marks_calls:
                spans.append((turn.start, turn.end))
        return spans

    @functools.cached_property
    def _marks_calls(self) -> bool:
        try:
            text, marks = self._template.render_marked(
                self._template.fit([QUESTION, CALLING]), True
            )
        except TemplateFault:
            return False
        return any(NAME in text[start:end] for start, end in marks)

    def _loss(self, skeleton: ChatSkeleton, number: int) -> tuple[str, str] | None:
        """The kind and description of a piece that the template leaves out.

        Returns None for an earlier turn's reasoning, which most templates drop on purpose.
        """
        index, kind = skeleton.pieces[number]
        message = skeleton.messages[index]
        role, is_last = message["role"], index == len(skeleton.messages) - 1
        aside = kind == "text" and "tool_calls" in message
        if not is_last and (
            kind == "reasoning" or (aside and self._template.drops_words_before_answered_call)
        ):
            return None
        if kind == "reasoning":
            loss, what = "reasoning", "the reasoning"
        elif kind in ("name", "arguments"):
            loss, what = "tools", "a tool call" if kind == "name" else "a tool call's arguments"
        elif kind == "result" or role == "tool":
            loss, what = "tools", "the tool result"
        elif role in ("system", "developer"):
            loss, what = "system", "the system prompt"
        else:
            loss, what = "text", f"the {role!r} text"
        value = skeleton.values[number].strip()
        return loss, f"the chat template leaves out {what} of message {index} ({value[:40]!r})"


def _literals(text: str, slots: list[Span]) -> list[str]:
    edges = [0, *itertools.chain.from_iterable(slots), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def _lost_extras(extras: dict[str, Any], text: str) -> Iterator[tuple[str, str]]:
    for tool in extras.get("tools") or ():
        function = tool.get("function", tool)
        name = function.get("name")
        if isinstance(name, str) and not is_in(name, text):
            yield "tools", f"the chat template leaves out the definition of the tool {name!r}"
        for key in ("parameters", "input_schema", "inputSchema"):
            schema = function.get(key)
            properties = schema.get("properties") if isinstance(schema, dict) else None
            for field in properties if isinstance(properties, dict) else ():
                if not is_in(field, text):
                    yield "tools", f"the chat template leaves out {field!r} of {name!r}'s {key}"
    for number, document in enumerate(extras.get("documents") or ()):
        texts = [value for value in document.values() if isinstance(value, str)]
        if not is_in(max(texts, key=len, default=""), text):
            yield "text", f"the chat template leaves out document {number}"
