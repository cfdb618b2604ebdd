"""What a row's columns mean: a text, a chat, a prompt with its answer, or a preference pair."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import Message, parsed, read_chat, read_tools
from scheduler_service.prepare.records import Record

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
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_BESIDE = (*_SYSTEMS, "tools", "functions", "documents", "chat_template_kwargs")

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
        if self.prompt == "instruction":
            own.update(_CONTEXTS)
        if self.prompt and self._is_chat(record):
            own.add("history")
        return {*own, *_BESIDE, *settings} if self._is_chat(record) else own

    def example(self, record: Record, settings: Collection[str]) -> Example:
        """`settings` are the variables of the chat template, which a column may set."""
        for name in filter(None, (self.prompt, *self.answers)):
            if name not in record:
                raise _missing(f"no {name!r}", record)
        if self.prompt and not self.is_pair and record.get("label") is False:
            raise InputError(
                "its 'label' is false, which marks an answer to avoid; remove such rows"
            )
        values = [_value(record, name, bool(self.prompt)) for name in self.answers]
        prompt = self._prompt(record)
        if not any(values) and not prompt:
            return Example([Text("")] * len(values))
        for name, value in zip(self.answers, values, strict=True):
            if value is None or value == []:
                raise InputError(f"{name!r} is null or empty; give the answer")
        if not self._is_chat(record):
            if self.is_pair and self.prompt is None:
                return Example([Text(value, _shared_words(values)) for value in values])
            return Example([Text(prompt + value, len(prompt)) for value in values])

        lost: list[tuple[str, str]] = []
        history = _history(record) + _turns(prompt or [], "user", lost) if self.prompt else []
        chats = [_turns(value, "assistant", lost) for value in values]
        if self.is_pair:
            history = _split_shared_turns(history, chats)
        context = [{**m, "trained": False} if m["role"] == "assistant" else m for m in history]
        used = {self.prompt, *self.answers}
        return Example(
            [_with_system(record, context + chat) for chat in chats],
            _arguments({k: v for k, v in record.items() if k not in used}, settings),
            lost,
        )

    def _is_chat(self, record: Record) -> bool:
        names = filter(None, (self.prompt, *self.answers))
        return self.as_chat or any(
            name in _CHATS or isinstance(record.get(name), list | dict) for name in names
        )

    def _prompt(self, record: Record) -> Any:
        prompt = _value(record, self.prompt) if self.prompt else None
        if self.prompt == "instruction" and isinstance(prompt, str | None):
            texts = [prompt, *(_value(record, name) for name in _CONTEXTS if name in record)]
            if not all(isinstance(text, str | None) for text in texts):
                raise InputError("the instruction's input is not text; write it as text")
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


def _turns(value: Any, role: str, lost: list[tuple[str, str]]) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else read_chat(value, lost)


def _history(record: Record) -> list[Message]:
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
    return read_chat(messages, [])


def _shared_words(texts: list[str]) -> int:
    """The prompt that two texts imply: all they share, short of the word at which they part."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071  (not paths)
    partial = re.match(r"[0-9A-Za-z\u00c0-\u052f]*\s*", shared[::-1])
    return len(shared) - (partial.end() if partial else 0)


def _split_shared_turns(prompt: list[Message], chats: list[list[Message]]) -> list[Message]:
    """Takes the turns that both sides begin with out of them, and returns the whole prompt."""
    count = 0
    while count < min(map(len, chats)) - 1 and chats[0][count] == chats[1][count]:
        count += 1
    shared = chats[0][:count]
    for chat in chats:
        del chat[:count]
    if any(message["role"] == "user" for message in shared) and all(
        message in shared for message in prompt
    ):
        return shared  # the prompt's column repeats what the sides hold
    return prompt + shared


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


def _arguments(record: Record, settings: Collection[str]) -> dict[str, Any]:
    arguments = {
        name: record[name]
        for name in settings
        if record.get(name) is not None
        and name not in KNOWN_COLUMNS
        and not (name in ("thinking", "reasoning") and isinstance(record[name], str))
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
