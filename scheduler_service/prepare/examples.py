"""What a row's columns mean: a text, a chat, a prompt with its answer, or a preference pair."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import (
    REASONING_KEYS,
    Message,
    is_null,
    looks_like_weight,
    parsed,
    read_chat,
    read_tools,
    text_of,
)
from scheduler_service.prepare.chats.skeleton import is_in
from scheduler_service.prepare.records import Record, holds_chat

_CHATS = ("messages", "conversations", "conversation")
_WHOLES = (*_CHATS, "text", "content")
_PAIR = ("chosen", "rejected")
_PAIR_PROMPTS = ("prompt", *_CHATS, "instruction", "question", "input")
# All but the first are questions, which only a chat template can set apart from their answers.
_EXCHANGES = (
    ("prompt", "completion"),
    *(("instruction", "output"), ("instruction", "response"), ("prompt", "response")),
    *(("question", "answer"), ("question", "response"), ("query", "response"), ("input", "output")),
)
_QUESTIONS = ("instruction", "question", "query")
_CONTEXTS = ("input", "context")  # which follow a question
_SYSTEMS = ("system", "system_prompt")
_BESIDE = (*_SYSTEMS, "tools", "functions", "documents", "chat_template_kwargs")
_THOUGHTS = (*REASONING_KEYS, "cot", "chain_of_thought")  # as text, these are never settings
_LOST_BESIDE = {
    **dict.fromkeys(_THOUGHTS, ("reasoning", "it is put in the answer")),
    **dict.fromkeys(_SYSTEMS, ("system", "--as-chat makes a chat of the row")),
    **dict.fromkeys(("context", "passage", "choices", "options"), ("text", "it is in the prompt")),
}

KNOWN_COLUMNS = frozenset(
    (
        *_WHOLES,
        *_PAIR,
        *_PAIR_PROMPTS,
        *itertools.chain(*_EXCHANGES),
        *_CONTEXTS,
        *_BESIDE,
        "history",
        "label",
    )
)
CHECKED_COLUMNS = KNOWN_COLUMNS.union(_LOST_BESIDE)


class NoLayout(InputError):
    """A row has none of the columns that are looked for."""


@dataclass(frozen=True)
class Text:
    """The first `prompt` characters are no targets."""

    text: str
    prompt: int = 0


@dataclass(frozen=True)
class Example:
    """One side, or the two of a pair. An empty side stands for an empty or null row."""

    sides: list[Text | list[Message]]
    template_arguments: dict[str, Any] = field(default_factory=dict)
    lost: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    """The columns that a file's rows are read from."""

    answers: tuple[str, ...]
    prompt: str | None = None
    as_chat: bool = False

    @property
    def is_pair(self) -> bool:
        return len(self.answers) == 2

    def columns(self, record: Record, settings: Collection[str]) -> set[str]:
        """Those that are read, of a row like this one."""
        own = {*self.answers, *filter(None, [self.prompt])}
        record = self._decoded(record)
        if self.prompt in _QUESTIONS:
            own.update(_CONTEXTS)
        if self.prompt and self._is_chat(record):
            own.add("history")
        if not self._is_chat(record):
            return own
        return {*own, *_BESIDE, *(name for name in settings if not _is_thought(record, name))}

    def example(self, record: Record, settings: Collection[str], kept: Collection[str]) -> Example:
        """`settings` are the variables of the chat template, which a column may set.

        The `kept` columns are the user's own, and say nothing about what to train on.
        """
        for name in filter(None, (self.prompt, *self.answers)):
            if name not in record:
                raise _missing(f"no {name!r}", record)
        record = self._decoded(record)
        if not self.is_pair and (self.prompt or self._is_chat(record)):
            for name in sorted(record.keys() - {self.prompt, *self.answers, *settings, *kept}):
                _refuse_verdict(name, record[name], self.answers == ("completion",))
        values = [_value(record, name, bool(self.prompt)) for name in self.answers]
        prompt = self._prompt(record)
        if not any(values) and not prompt:
            return Example([Text("")] * len(values))
        for name, value in zip(self.answers, values, strict=True):
            if value is None or value == []:
                raise InputError(f"{name!r} is null or empty; give the answer")
        lost = list(self._left_beside(record, kept)) if self.prompt else []
        if not self._is_chat(record):
            if self.is_pair and self.prompt is None:
                return Example([Text(value, _shared_words(values)) for value in values])
            return Example([Text(prompt + value, len(prompt)) for value in values], lost=lost)

        history = _history(record, lost) + _turns(prompt or [], "user", lost) if self.prompt else []
        chats = [_turns(value, "assistant", lost) for value in values]
        if self.prompt or self.is_pair:
            history = _whole_prompt(history, _take_shared_turns(history, chats), lost)
        context = [{**m, "trained": False} if m["role"] == "assistant" else m for m in history]
        used = {self.prompt, *self.answers}
        return Example(
            [_with_system(record, context + chat) for chat in chats],
            _arguments({k: v for k, v in record.items() if k not in used}, settings),
            lost,
        )

    def _left_beside(self, record: Record, kept: Collection[str]) -> Iterator[tuple[str, str]]:
        """Columns that belong with a prompt and its answer, and have no place in the tokens."""
        own = (self.prompt or "", *self.answers)
        read = {*own, *kept, *(_SYSTEMS if self._is_chat(record) else ())}
        read.update(_CONTEXTS if self.prompt in _QUESTIONS else ())
        for name, (kind, fix) in _LOST_BESIDE.items():
            value = record.get(name)
            if name in read or not isinstance(value, str | list | dict):
                continue
            texts = value if isinstance(value, list) else [value]
            whole = " ".join(str(record[column]) for column in own)
            if not all(is_in(str(text), whole) for text in texts):
                yield kind, f"its {name!r} is not read, unless {fix}"

    def _decoded(self, record: Record) -> Record:
        """With chats that are stored as JSON text parsed. A lone answer may be JSON by intent."""
        record = {name: None if is_null(value) else value for name, value in record.items()}
        prompt = _as_chat(record.get(self.prompt or ""))
        answers = {name: _as_chat(record.get(name)) for name in self.answers}
        is_whole = not self.prompt and self.answers[0] not in ("text", "content")
        if not prompt and not ((is_whole or self.is_pair) and all(answers.values())):
            return record
        found = {self.prompt or "": prompt, **answers}
        return record | {name: chat for name, chat in found.items() if chat}

    def _is_chat(self, record: Record) -> bool:
        names = filter(None, (self.prompt, *self.answers))
        return self.as_chat or any(
            name in _CHATS or isinstance(record.get(name), list | dict) for name in names
        )

    def _prompt(self, record: Record) -> Any:
        prompt = _value(record, self.prompt) if self.prompt else None
        names = [name for name in _CONTEXTS if name in record and name not in self.answers]
        if self.prompt in _QUESTIONS and isinstance(prompt, str | None):
            texts = [prompt, *(_value(record, name) for name in names)]
            if not all(isinstance(text, str | None) for text in texts):
                raise InputError(f"the {self.prompt}'s input or context is not text; write it so")
            return "\n\n".join(text for text in texts if text and text.strip())
        return prompt or ""


def choose_layout(record: Record, column: str | None, prompt: str | None, as_chat: bool) -> Layout:
    """The layout of a file that has this row. For a pair, `column` is two names and a comma."""
    if column is not None:
        answers = (column,) if column in record else tuple(column.split(",", 1))
        if prompt is None and len(answers) == 2:
            prompt = next((name for name in _PAIR_PROMPTS if name in record), None)
        for name in filter(None, (*answers, prompt)):
            if name not in record:
                raise _missing(f"no {name!r}", record)
        if as_chat and prompt is None and len(answers) == 1 and column not in _CHATS:
            as_chat = not isinstance(record[column], str)
        return Layout(answers, prompt, as_chat or (len(answers) == 2 and _asks(prompt)))
    if record.keys() & {"role", "from"} and record.keys() & {"content", "value"}:
        raise InputError(
            "this row is one message; put each chat's messages in a list named 'messages'"
        )
    wholes = [name for name in _WHOLES if name in record]
    if len(wholes) > 1:
        raise InputError(f"it has both {' and '.join(wholes)}; choose one with --column")
    parts = _layout_in_parts(record, prompt, as_chat)
    if not wholes or prompt is not None:
        if parts is None:
            raise _missing("no text, chat, prompt with an answer, or pair", record)
        return parts
    if parts and wholes[0] not in _CHATS:
        flags = f"--prompt-column {parts.prompt} " * bool(parts.prompt)
        flags += f"--column {','.join(parts.answers)}" + " --as-chat" * parts.as_chat
        raise InputError(
            f"it has both {wholes[0]} and {' and '.join(parts.answers)}; pass --column {wholes[0]} "
            f"to train on every token, or {flags} to train on the answers"
        )
    if parts and parts.is_pair:
        chat = read_chat(_value(record, wholes[0]) or [], [])
        if chat and chat[-1]["role"] != "assistant":
            return Layout(_PAIR, wholes[0])
    return Layout((wholes[0],))


def _layout_in_parts(record: Record, prompt: str | None, as_chat: bool) -> Layout | None:
    if all(name in record for name in _PAIR):
        prompt = prompt or next((name for name in _PAIR_PROMPTS if name in record), None)
        return Layout(_PAIR, prompt, as_chat or _asks(prompt))
    found = [
        Layout((answer,), prompt or asked, as_chat or (asked, answer) != _EXCHANGES[0])
        for asked, answer in _EXCHANGES
        if answer in record and (prompt or asked) in record
    ]
    if len(answers := dict.fromkeys(layout.answers[0] for layout in found)) > 1:
        raise InputError(
            f"it has both {' and '.join(answers)}; choose with --prompt-column and --column"
        )
    beside = _CONTEXTS if found and found[0].prompt in _QUESTIONS else ()
    asked = [name for name in ("prompt", *_QUESTIONS, "input") if record.get(name)]
    if found and not prompt and (others := sorted({*asked} - {found[0].prompt, *beside})):
        raise InputError(
            f"it has both {found[0].prompt} and {' and '.join(others)}; choose the prompt with "
            "--prompt-column, or join them in one column"
        )
    return found[0] if found else None


def _asks(prompt: str | None) -> bool:
    return prompt in ("instruction", "question")


def _missing(what: str, record: Record) -> NoLayout:
    return NoLayout(
        f"it has {what}, only {', '.join(record) or 'nothing'}; name the text, chat or answer with "
        "--column and any prompt with --prompt-column, and give them on every row"
    )


def _value(record: Record, name: str, may_be_number: bool = True) -> Any:
    value = record[name]
    if name in _CHATS and value:
        value = parsed(repr(name), value)
    elif type(value) in (int, float) and may_be_number and name not in _WHOLES:
        return str(value)  # the answer to a sum
    if not isinstance(value, str | list | dict | None) or (
        name in _CHATS and value and isinstance(value, str)
    ):
        raise InputError(f"{name!r} is {value!r:.40}; write text or a list of messages")
    return value


def _as_chat(value: Any) -> list[Any] | None:
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            return chat if holds_chat(chat := json.loads(value)) else None
    return None


def _refuse_verdict(name: str, value: Any, of_completion: bool) -> None:
    """Elsewhere than beside a completion, a label of 0 is more likely a class."""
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
    """Alpaca's earlier exchanges."""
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


def _shared_words(texts: list[str]) -> int:
    """The prompt that two texts imply: all they share, short of the word at which they part."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071  (not paths)
    partial = re.match(r"[0-9A-Za-z\u00c0-\u052f]*\s*", shared[::-1])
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
    """The prompt's column may repeat a question that the answers hold as well."""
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
    for name in _SYSTEMS:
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


def _is_thought(record: Record, name: str) -> bool:
    return name in _THOUGHTS and isinstance(record.get(name), str)


def _arguments(record: Record, settings: Collection[str]) -> dict[str, Any]:
    arguments = {
        name: record[name]
        for name in settings
        if record.get(name) is not None
        and name not in KNOWN_COLUMNS
        and not _is_thought(record, name)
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
