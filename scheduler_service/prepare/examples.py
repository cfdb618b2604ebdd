"""Turns a row into what is to be tokenized: a text or a chat, or two of them for a pair."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.prepare import layouts
from scheduler_service.prepare.chats.messages import (
    Message,
    looks_like_weight,
    parsed,
    read_chat,
    read_tools,
    text_of,
)
from scheduler_service.prepare.chats.skeleton import is_in
from scheduler_service.prepare.layouts import CONTEXTS, QUESTIONS, SYSTEMS, Layout, value_of
from scheduler_service.prepare.records import Record

_WORD_CHARACTER = r"[0-9A-Za-z\u00c0-\u052f]"  # of scripts that put spaces between words


@dataclass(frozen=True)
class Text:
    """The first `prompt` characters are not trained on."""

    text: str
    prompt: int = 0


@dataclass(frozen=True)
class Example:
    """One side, or the two of a pair. An empty side stands for an empty or null row."""

    sides: list[Text | list[Message]]
    template_arguments: dict[str, Any] = field(default_factory=dict)
    lost: list[tuple[str, str]] = field(default_factory=list)
    notes: tuple[str, ...] = ()


def read_example(
    layout: Layout, record: Record, settings: Collection[str], kept: Collection[str]
) -> Example:
    """`settings` are the variables of the chat template, which a column may set.

    The `kept` columns are the user's own, and say nothing about what to train on.
    """
    for name in filter(None, (layout.prompt, *layout.answers)):
        if name not in record:
            raise layouts.missing_columns(f"no {name!r}", record)
    record = layout.decoded(record)
    if not layout.is_pair and (layout.prompt or layout.is_chat(record)):
        for name in sorted(record.keys() - {layout.prompt, *layout.answers, *settings, *kept}):
            _refuse_training_marks(name, record[name], layout.answers == ("completion",))
    values = [value_of(record, name, bool(layout.prompt)) for name in layout.answers]
    prompt = _prompt(layout, record)
    if not any(values) and not prompt:
        return Example([Text("")] * len(values))
    for name, value in zip(layout.answers, values, strict=True):
        if value is None or value == []:
            raise InputError(f"{name!r} is null or empty; give the answer")
    lost = list(_unread_content(layout, record, kept)) if layout.prompt else []
    repeats = [_starts_with(value, prompt) for value in values]
    notes = ("prompt twice",) if any(repeats) else ()
    if not layout.is_chat(record):
        if layout.is_pair and all(repeats):
            size = len(os.path.commonprefix([prompt, *values]))  # noqa: RUF071  (not paths)
            return Example([Text(value, size) for value in values], {}, lost, ("prompt once",))
        if layout.is_pair and layout.prompt is None:
            return Example([Text(value, _shared_words(values)) for value in values])
        return Example([Text(prompt + value, len(prompt)) for value in values], {}, lost, notes)

    history = _history(record, lost) + _turns(prompt or [], "user", lost) if layout.prompt else []
    chats = [_turns(value, "assistant", lost) for value in values]
    if layout.prompt or layout.is_pair:
        history = _whole_prompt(history, _take_shared_turns(history, chats), lost)
    context = [{**m, "trained": False} if m["role"] == "assistant" else m for m in history]
    used = {layout.prompt, *layout.answers}
    return Example(
        [_with_system(record, context + chat) for chat in chats],
        _arguments({k: v for k, v in record.items() if k not in used}, settings),
        lost,
        notes,
    )


def _unread_content(
    layout: Layout, record: Record, kept: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Columns that belong with a prompt and its answer, but would be missing from the tokens."""
    own = (layout.prompt or "", *layout.answers)
    read = {*own, *kept, *(SYSTEMS if layout.is_chat(record) else ())}
    read.update(CONTEXTS if layout.prompt in QUESTIONS else ())
    for name, (kind, fix) in layouts.UNREAD_CONTENT.items():
        value = record.get(name)
        if name in read or not isinstance(value, str | list | dict):
            continue
        texts = value if isinstance(value, list) else [value]
        whole = " ".join(str(record[column]) for column in own)
        if not all(is_in(str(text), whole) for text in texts):
            yield kind, f"its {name!r} is not read, unless {fix}"


def _prompt(layout: Layout, record: Record) -> Any:
    prompt = value_of(record, layout.prompt) if layout.prompt else None
    names = [name for name in CONTEXTS if name in record and name not in layout.answers]
    if layout.prompt in QUESTIONS and isinstance(prompt, str | None):
        texts = [prompt, *(value_of(record, name) for name in names)]
        if not all(isinstance(text, str | None) for text in texts):
            raise InputError(f"the {layout.prompt}'s input or context is not text; write it so")
        return "\n\n".join(text for text in texts if text and text.strip())
    return prompt or ""


def _refuse_training_marks(name: str, value: Any, of_completion: bool) -> None:
    """Refuses a column that may say not to train on the row, since it would be ignored.

    A label of 0 means that only beside a completion, as in KTO data. Elsewhere it is a class.
    """
    if name == "label" and (value is False or (of_completion and value == 0)):
        raise InputError(
            "its 'label' is false, which marks an answer to avoid; remove such rows, "
            "or pass --keep label to train on them"
        )
    if not looks_like_weight(name):
        return
    untrained = int(bool(re.search("masked|ignore", name.lower())))
    if untrained in (value if isinstance(value, list) else [value]):
        raise InputError(
            f"its {name!r} may say what is not to be trained; write weight: 0 on those turns, "
            f"or pass --keep {name} to train on them all"
        )


def _turns(value: Any, role: str, lost: list[tuple[str, str]]) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else read_chat(value, lost)


def _history(record: Record, lost: list[tuple[str, str]]) -> list[Message]:
    """The earlier turns, which Alpaca-style data keeps in a column of their own."""
    history = parsed("'history'", record.get("history") or [])
    if not isinstance(history, list):
        raise InputError(f"'history' is {history!r:.40}; write a list of [question, answer]")
    messages = []
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            messages += [{"role": "user", "content": item[0]}]
            messages += [{"role": "assistant", "content": item[1]}]
        else:
            messages.append(item)
    return read_chat(messages, lost)


def _starts_with(answer: Any, prompt: Any) -> bool:
    """Whether a text begins with the whole prompt. The answer "10" does not repeat "1"."""
    if not (isinstance(answer, str) and isinstance(prompt, str) and (stem := prompt.rstrip())):
        return False
    edge = answer[len(stem) - 1 : len(stem) + 1]
    return answer.startswith(stem) and not re.fullmatch(f"{_WORD_CHARACTER}{{2}}", edge)


def _shared_words(texts: list[str]) -> int:
    """The length of a pair's implicit prompt: the common prefix, cut back to a whole word."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071  (not paths)
    partial = re.match(rf"{_WORD_CHARACTER}*\s*", shared[::-1])
    return len(shared) - (partial.end() if partial else 0)


def _take_shared_turns(prompt: list[Message], chats: list[list[Message]]) -> list[Message]:
    """Removes what precedes the answers: what two sides share, or a lone side's question."""
    first, count = chats[0], 0
    other = chats[1] if chats[1:] else prompt
    while count < min(map(len, chats)) - 1 and (
        first[count : count + 1] == other[count : count + 1]
        or (len(chats) == 1 and first[count]["role"] in ("system", "user"))
    ):
        count += 1
    shared = first[:count]
    for chat in chats:
        del chat[:count]
    return shared


def _whole_prompt(
    prompt: list[Message], shared: list[Message], lost: list[tuple[str, str]]
) -> list[Message]:
    """Joins the prompt's column and the turns before the answers, which may repeat it."""
    if shared[: len(prompt)] == prompt:
        return shared
    roles = [message["role"] for message in shared if message["role"] != "system"]
    if not prompt or prompt[-1]["role"] != "user" or roles[:1] != ["user"]:
        return prompt + shared

    def said(message: Message) -> tuple[str, str]:
        return message["role"], text_of(message["content"]).strip()

    if {*map(said, prompt)} <= {*map(said, shared)}:
        return shared
    if {*map(said, shared)} <= {*map(said, prompt)}:
        return prompt
    lost.append(("text", "the answer holds a question of its own, in place of the prompt's"))
    return shared


def _with_system(record: Record, chat: list[Message]) -> list[Message]:
    for name in SYSTEMS:
        if not (text := record.get(name)):
            continue
        if not isinstance(text, str):
            raise InputError(f"{name!r} is {text!r:.40}; write the system prompt as text")
        if not chat or chat[0]["role"] != "system":
            chat = [{"role": "system", "content": text}, *chat]
        elif chat[0]["content"] != text:
            raise InputError(
                f"it has one system prompt in {name!r} and another in the chat; keep one"
            )
    return chat


def _arguments(record: Record, settings: Collection[str]) -> dict[str, Any]:
    arguments = {
        name: record[name]
        for name in settings
        if record.get(name) is not None
        and name not in layouts.KNOWN_COLUMNS
        and not layouts.is_reasoning(record, name)
    }
    extra = parsed("'chat_template_kwargs'", record.get("chat_template_kwargs") or {})
    if not isinstance(extra, dict):
        raise InputError(f"'chat_template_kwargs' is {extra!r:.40}; write a JSON object")
    if tools := record.get("tools") or record.get("functions"):
        arguments["tools"] = tools
    if documents := record.get("documents"):
        arguments["documents"] = parsed("'documents'", documents)
    arguments.update(extra)
    if arguments.get("tools"):
        arguments["tools"] = read_tools(arguments["tools"])
    return arguments
