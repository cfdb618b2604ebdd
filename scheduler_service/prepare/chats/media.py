"""Finds a chat's images and videos, in its content parts and in its row's columns.

`read_chat` leaves each such part as `{"type": "image" or "video", "given": the part as written}`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from scheduler_service.errors import InputError
from scheduler_service.prepare.chats.messages import Message, is_null, is_parts

_COLUMNS = {"image": ("images", "image"), "video": ("videos", "video")}
COLUMNS = (*_COLUMNS["image"], *_COLUMNS["video"], "fps")
_SOURCE_KEYS = ("image", "video", "image_url", "video_url", "url", "path")
_OTHER_KEYS = ("type", "index", "fps", "detail", "cache_control")
# As LLaVA's data has them: on a line of their own, before or after the words.
_MARKER = re.compile(r"<(image|video)>\n?|\n<(image|video)>\Z")
_ADVICE = "give --processor MODEL in place of --tokenizer to train on it"


class Medium(NamedTuple):
    """An image or a video as a row gives it.

    Attributes:
        source: A path, a data: URL, or a value of the Image or Video feature of `datasets`. A video
            may also be a list of frames.
        fps: How many of a video's frames the model sees for each second.
    """

    kind: str
    source: Any
    fps: Any = None


def drop_media(chat: list[Message], record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """For a model that sees no images: removes their parts, and yields what is lost."""
    for message in chat:
        if given := _media_parts(message):
            message["content"] = [part for part in message["content"] if part not in given] or ""
            yield "image", f"it has {_one(given[0]['type'])}; {_ADVICE}"
    for kind, names in _COLUMNS.items():
        if record.keys() & names and _is_marked(chat, kind):
            yield "image", f"its <{kind}> stands for {_one(kind)}; {_ADVICE}"


def take_media(chat: list[Message], record: Mapping[str, Any]) -> list[Medium]:
    """The chat's media in order. Each gets a part with only its type, as templates take them.

    Those of a column go where parts have no source, or else where the text has markers, or else at
    the start of the first user's turn.
    """
    waiting = {kind: _in_columns(record, kind) for kind in _COLUMNS}
    for kind, sources in waiting.items():
        if sources and not any(p["type"] == kind for m in chat for p in _media_parts(m)):
            _make_parts(chat, kind, len(sources))
    media, used = [], dict.fromkeys(_COLUMNS, 0)
    for message in chat:
        for part in _media_parts(message):
            kind, given = part["type"], part.pop("given")
            if message["role"] == "assistant":
                raise InputError(f"the assistant's turn has {_one(kind)}; move it to the user's")
            if (source := _source_in(given)) is None:
                if given.get("index", used[kind]) != used[kind]:
                    raise InputError(f"its {kind}s are out of order by 'index'; sort the column")
                source = next(iter(waiting[kind][used[kind] :]), None)
                used[kind] += 1
            # Beside a video file, a column `fps` usually holds that file's own rate.
            of_row = record.get("fps") if isinstance(source, list) else None
            media.append(Medium(kind, source, given.get("fps", of_row)))
    for kind, sources in waiting.items():
        if len(sources) != used[kind]:
            raise InputError(
                f"its chat takes {used[kind]} {kind}s from the column {kind}s or {kind}, which "
                f"has {len(sources)}; make them equal"
            )
        if not sources and record.keys() & _COLUMNS[kind] and _is_marked(chat, kind):
            raise InputError(f"its text has <{kind}>, and its row no {kind}; add or remove it")
    return media


def has_media(record: Mapping[str, Any]) -> bool:
    return any(_in_columns(record, kind) for kind in _COLUMNS)


def _one(kind: str) -> str:
    return "an image" if kind == "image" else "a video"


def _media_parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [part for part in content if "given" in part] if is_parts(content) else []


def _is_marked(chat: list[Message], kind: str) -> bool:
    return any(f"<{kind}>" in text for text in _texts(chat))


def _texts(chat: list[Message]) -> Iterator[str]:
    for content in (message["content"] for message in chat if message["role"] != "assistant"):
        if isinstance(content, str):
            yield content
        elif is_parts(content):
            yield from (part.get("text", "") for part in content)


def _in_columns(record: Mapping[str, Any], kind: str) -> list[Any]:
    filled = [name for name in _COLUMNS[kind] if not is_null(record.get(name)) and record[name]]
    if len(filled) > 1:
        raise InputError(f"it has both {' and '.join(filled)}; keep one")
    if not filled:
        return []
    value = record[filled[0]]
    is_one = not isinstance(value, list) or (filled == ["video"] and not isinstance(value[0], list))
    return [value] if is_one else value


def _source_in(part: Mapping[str, Any]) -> Any:
    for key, value in part.items():
        if key not in (*_SOURCE_KEYS, *_OTHER_KEYS) and value != "":
            raise InputError(
                f"a part of type {part['type']!r} has {key!r}, which is not read; give its file as "
                "'image', 'video' or 'path', and its size with --max-pixels"
            )
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key)), None)
    return source.get("url", source) if isinstance(source, dict) else source


def _make_parts(chat: list[Message], kind: str, count: int) -> None:
    is_marked = _is_marked(chat, kind)
    for message in chat:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message["role"] == "assistant" or not is_parts(parts):
            continue
        if is_marked:
            if (split := [new for part in parts for new in _split(part, kind)]) != parts:
                message["content"] = split
        elif message["role"] == "user":
            media = [{"type": kind, "given": {}} for _ in range(count)]
            message["content"] = [*media, *(part for part in parts if part.get("text") != "")]
            return


def _split(part: dict[str, Any], kind: str) -> Iterator[dict[str, Any]]:
    """A text part, with each marker of this kind as a part of its own."""
    text, at = part.get("text", ""), 0
    for marker in _MARKER.finditer(text):
        if kind in marker.groups():
            if text[at : marker.start()]:
                yield {"type": "text", "text": text[at : marker.start()]}
            yield {"type": kind, "given": {}}
            at = marker.end()
    if at == 0:
        yield part
    elif text[at:]:
        yield {"type": "text", "text": text[at:]}
