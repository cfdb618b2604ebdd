"""Reads the texts or chats to tokenize, from JSON Lines, Parquet or Arrow."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scheduler_service.data import formats
from scheduler_service.data.formats.arrow import IpcFile
from scheduler_service.data.formats.jsonl import Record, nonblank_lines, parse_records
from scheduler_service.data.formats.parquet import ParquetFile
from scheduler_service.data.storage.progress import Advance
from scheduler_service.errors import InputError

_USUAL_NAMES = ("messages", "text", "conversations", "conversation", "content")
_TEMPLATE_COLUMNS = ("tools", "documents", "chat_template_kwargs")
_BATCH_ROWS = 256

Message = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A text or a chat; an empty one stands for an empty or null row."""

    where: str
    content: str | list[Message]
    template_arguments: dict[str, Any] = field(default_factory=dict)


def read_examples(path: Path, column: str | None, advance: Advance) -> Iterator[Example]:
    format = formats.detect(path)
    with formats.explaining_damage(path, format):
        if format is formats.JSONL:
            for lines, origin in nonblank_lines(path, advance):
                for number, record in zip(origin.rows, parse_records(lines, origin), strict=True):
                    where = f"{path}, line {number}"
                    column = _choose_column(where, record, column)
                    yield _example(where, record, column)
        elif format in (formats.PARQUET, formats.ARROW):
            yield from _table_examples(path, format, column, advance)
        else:
            raise InputError(f"{path} is not JSON Lines, Parquet or Arrow; convert it to one")


def _table_examples(
    path: Path, format: formats.Format, column: str | None, advance: Advance
) -> Iterator[Example]:
    file = ParquetFile(path) if format is formats.PARQUET else IpcFile(path)
    column = _choose_column(str(path), file.schema.names, column)
    names = [name for name in file.schema.names if name == column or name in _TEMPLATE_COLUMNS]
    if isinstance(file, ParquetFile):
        batches = file.batches(names, advance, _BATCH_ROWS)
    else:
        batches = (batch.select(names) for batch in file.batches(advance))
    row = 0
    for batch in batches:
        batch.validate(full=True)
        for start in range(0, len(batch), _BATCH_ROWS):
            for record in batch.slice(start, _BATCH_ROWS).to_pylist():
                yield _example(f"{path}, row {row}", _without_nulls(record), column)
                row += 1


def _without_nulls(value: Any) -> Any:
    """A struct has every key that any row has, and templates take a null key for a present one."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _choose_column(where: str, names: Collection[str], wanted: str | None) -> str:
    found = [name for name in (_USUAL_NAMES if wanted is None else [wanted]) if name in names]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{where} has both {' and '.join(found)}; choose one with --column")
    missing = "neither 'text' nor 'messages'" if wanted is None else f"no {wanted!r}"
    raise InputError(
        f"{where} has {missing}, only {', '.join(names) or 'nothing'}; "
        "name the text or the chat with --column, and give it on every row"
    )


def _example(where: str, record: Record, column: str) -> Example:
    content = record.get(column)
    if isinstance(content, str) and column in ("messages", "conversations", "conversation"):
        content = _parsed(where, column, content)
    if content is None or isinstance(content, str):
        return Example(where, content or "")
    if not isinstance(content, list):
        raise InputError(
            f"{where}: {column!r} is {content!r:.40}; write text or a list of messages"
        )
    arguments = {
        name: _parsed(where, name, record[name])
        for name in _TEMPLATE_COLUMNS
        if record.get(name) and name != column
    }
    extra = arguments.pop("chat_template_kwargs", {})
    if not isinstance(extra, dict):
        raise InputError(f"{where}: 'chat_template_kwargs' is {extra!r:.40}; write a JSON object")
    return Example(where, [_message(where, item) for item in content], {**arguments, **extra})


def _parsed(where: str, name: str, value: Any) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"{where}: {name!r} is text, but not valid JSON ({error})") from None


def _message(where: str, item: Any) -> Message:
    message = _parsed(where, "a message", item) if str(item).startswith("{") else item
    if isinstance(message, dict):
        message = {key: value for key, value in message.items() if value is not None}
        has_body = "content" in message or "tool_calls" in message
        valid_content = isinstance(message.setdefault("content", ""), str | list)
        if isinstance(message.get("role"), str) and has_body and valid_content:
            _check_role(where, message["role"])
            return message
    raise InputError(
        f"{where}: {item!r:.80} is not a message; "
        'write each as {"role": "user", "content": "..."}'
    )


def _check_role(where: str, role: str) -> None:
    """Any role may be valid for some template, but a misspelt assistant would go untrained."""
    letters = "".join(filter(str.isalpha, unicodedata.normalize("NFKC", role))).lower()
    if role != "assistant" and letters in ("assistant", "gpt", "model", "bot", "ai"):
        raise InputError(f"{where}: the role {role!r} would not be trained on; write 'assistant'")
