"""Which columns of a file hold its text, its chat, its prompt and answer, or its pair."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import REASONING_KEYS, is_null, parsed, read_chat
from scheduler_service.prepare.records import Record, holds_chat

_CHATS = ("messages", "conversations", "conversation")
_WHOLES = (*_CHATS, "text", "content")
_PAIR = ("chosen", "rejected")
_PAIR_PROMPTS = ("prompt", *_CHATS, "instruction", "question", "input")
# Prompt and answer columns. The first two are joined as text; the others need a chat template.
_EXCHANGES = (
    ("prompt", "completion"),
    *(("instruction", "output"), ("instruction", "response"), ("prompt", "response")),
    *(("question", "answer"), ("question", "response"), ("query", "response"), ("input", "output")),
)
QUESTIONS = ("instruction", "question", "query")
CONTEXTS = ("input", "context")  # appended to a question
SYSTEMS = ("system", "system_prompt")
_CHAT_EXTRAS = (*SYSTEMS, "tools", "functions", "documents", "chat_template_kwargs")
_THOUGHTS = (*REASONING_KEYS, "cot", "chain_of_thought")
# Columns whose content would be lost if left unread: the kind of loss, and what avoids it.
UNREAD_CONTENT = {
    **dict.fromkeys(_THOUGHTS, ("reasoning", "it is put in the answer")),
    **dict.fromkeys(SYSTEMS, ("system", "--as-chat makes a chat of the row")),
    **dict.fromkeys(("context", "passage", "choices", "options"), ("text", "it is in the prompt")),
}

KNOWN_COLUMNS = frozenset(["history", "label"]).union(
    _WHOLES, _PAIR, _PAIR_PROMPTS, *_EXCHANGES, CONTEXTS, _CHAT_EXTRAS
)
CHECKED_COLUMNS = KNOWN_COLUMNS.union(UNREAD_CONTENT)


class NoLayout(InputError):
    """A row has none of the columns that are looked for."""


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
        """The columns that are read from a row like this one."""
        own = {*self.answers, *filter(None, [self.prompt])}
        record = self.decoded(record)
        if self.prompt in QUESTIONS:
            own.update(CONTEXTS)
        if not self.is_chat(record):
            return own
        if self.prompt:
            own.add("history")
        return {*own, *_CHAT_EXTRAS, *(name for name in settings if not is_reasoning(record, name))}

    def decoded(self, record: Record) -> Record:
        """Parses chats stored as JSON text. An answer to a text prompt stays text, even if JSON."""
        record = {name: None if is_null(value) else value for name, value in record.items()}
        prompt = _as_chat(record.get(self.prompt or ""))
        answers = {name: _as_chat(record.get(name)) for name in self.answers}
        is_whole = not self.prompt and self.answers[0] not in ("text", "content")
        if not prompt and not ((is_whole or self.is_pair) and all(answers.values())):
            return record
        found = {self.prompt or "": prompt, **answers}
        return record | {name: chat for name, chat in found.items() if chat}

    def is_chat(self, record: Record) -> bool:
        names = filter(None, (self.prompt, *self.answers))
        return self.as_chat or any(
            name in _CHATS or isinstance(record.get(name), list | dict) for name in names
        )


def choose_layout(record: Record, column: str | None, prompt: str | None, as_chat: bool) -> Layout:
    """The layout of a file that has this row. For a pair, `column` is two names and a comma."""
    if column is not None:
        answers = (column,) if column in record else tuple(column.split(",", 1))
        if prompt is None and len(answers) == 2:
            prompt = next((name for name in _PAIR_PROMPTS if name in record), None)
        for name in filter(None, (*answers, prompt)):
            if name not in record:
                raise missing_columns(f"no {name!r}", record)
        if as_chat and prompt is None and len(answers) == 1 and column not in _CHATS:
            as_chat = not isinstance(record[column], str)
        return Layout(answers, prompt, as_chat or (len(answers) == 2 and _is_question(prompt)))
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
            raise missing_columns("no text, chat, prompt with an answer, or pair", record)
        return parts
    if parts and wholes[0] not in _CHATS:
        flags = f"--prompt-column {parts.prompt} " * bool(parts.prompt)
        flags += f"--column {','.join(parts.answers)}" + " --as-chat" * parts.as_chat
        raise InputError(
            f"it has both {wholes[0]} and {' and '.join(parts.answers)}; pass --column {wholes[0]} "
            f"to train on every token, or {flags} to train on the answers"
        )
    if parts and parts.is_pair:
        chat = read_chat(value_of(record, wholes[0]) or [], [])
        if chat and chat[-1]["role"] != "assistant":
            return Layout(_PAIR, wholes[0])
    return Layout((wholes[0],))


def _layout_in_parts(record: Record, prompt: str | None, as_chat: bool) -> Layout | None:
    if all(name in record for name in _PAIR):
        prompt = prompt or next((name for name in _PAIR_PROMPTS if name in record), None)
        return Layout(_PAIR, prompt, as_chat or _is_question(prompt))
    found = [
        Layout((answer,), prompt or asked, as_chat or (asked, answer) != _EXCHANGES[0])
        for asked, answer in _EXCHANGES
        if answer in record and (prompt or asked) in record
    ]
    if len(answers := dict.fromkeys(layout.answers[0] for layout in found)) > 1:
        raise InputError(
            f"it has both {' and '.join(answers)}; choose with --prompt-column and --column"
        )
    beside = CONTEXTS if found and found[0].prompt in QUESTIONS else ()
    asked = [name for name in ("prompt", *QUESTIONS, "input") if record.get(name)]
    if found and not prompt and (others := sorted({*asked} - {found[0].prompt, *beside})):
        raise InputError(
            f"it has both {found[0].prompt} and {' and '.join(others)}; choose the prompt with "
            "--prompt-column, or join them in one column"
        )
    return found[0] if found else None


def _is_question(prompt: str | None) -> bool:
    return prompt in ("instruction", "question")


def missing_columns(what: str, record: Record) -> NoLayout:
    return NoLayout(
        f"it has {what}, only {', '.join(record) or 'nothing'}; name the text, chat or answer with "
        "--column and any prompt with --prompt-column, and give them on every row"
    )


def value_of(record: Record, name: str, may_be_number: bool = True) -> Any:
    value = record[name]
    if name in _CHATS and value:
        value = parsed(repr(name), value)
    elif type(value) in (int, float) and may_be_number and name not in _WHOLES:
        return str(value)  # maths data stores answers as numbers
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


def is_reasoning(record: Record, name: str) -> bool:
    """A column such as `thinking` is reasoning if it holds text, and else a template setting."""
    return name in _THOUGHTS and isinstance(record.get(name), str)
