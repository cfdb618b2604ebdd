"""Brings the many ways of writing a chat to one form.

A message has `role` and `content`, which is text, a list of parts, or a tool's data. It may have
`reasoning_content`, `tool_calls`, and `trained`, false on a turn that is context only. A part is
text, or an image or a video, which `media` takes care of.
"""

from __future__ import annotations

import difflib
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from scheduler_service.errors import InputError

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
TEXT_KEYS = ("content", "value", "text", "parts")

_ROLE_KEYS = ("role", "from", "speaker", "author")
_ROLES = {
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("bard", "bing", "claude"), "assistant"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("tool", "toolresponse", "toolresult", "functionresponse"), "tool"),
    **dict.fromkeys(("functioncall", "toolcall"), "call"),
    **{role: role for role in ("system", "developer", "function", "observation", "ipython")},
}
_TRAINED_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "trainable", "training")
_LOOKS_LIKE_WEIGHT = re.compile(
    r"\b(loss|mask(s|ed)?|train(ed|ing|able)?|weights?|supervised?|ignored?|learn)\b"
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_KEYS = ("image", "images", "audio", "video", "videos")
_VISUAL_PARTS = {
    spelling: kind
    for kind in ("image", "video")
    for spelling in (kind, f"{kind}_url", f"input_{kind}")
}


def read_chat(items: Any, lost: list[tuple[str, str]]) -> list[Message]:
    """Adds (kind, description) to `lost` for whatever cannot become text."""
    if isinstance(items, dict):
        # `datasets` stores a Sequence of records as a record of lists.
        sizes = {len(value) if isinstance(value, list) else None for value in items.values()}
        rows = zip(*items.values(), strict=True) if len(sizes) == 1 and None not in sizes else None
        items = [items] if rows is None else [dict(zip(items, row, strict=True)) for row in rows]
    if not isinstance(items, list):
        raise InputError(f"{items!r:.40} is not a chat; write a list of messages")
    return [message for item in items for message in _messages(item, lost)]


def read_tools(tools: Any) -> list[Any]:
    """Tool definitions, with whatever was stored as JSON text parsed."""
    tools = parsed("'tools'", tools) or []
    found = [parsed("a tool", tool) for tool in (tools if isinstance(tools, list) else [tools])]
    for tool in found:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict):
            raise InputError(f"the tool {tool!r:.40} is not an object; write its JSON schema")
        if "parameters" in function:
            function["parameters"] = parsed("a tool's 'parameters'", function["parameters"])
    return found


def parsed(name: str, value: Any) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"{name} is text, but not valid JSON ({error})") from None


def is_null(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_parts(content: Any) -> bool:
    """Whether this is a list of content parts, and not data such as a tool returns."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


@functools.lru_cache(256)
def looks_like_weight(name: str) -> bool:
    """Whether a field or column by this name may say what is to be trained."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name)
    return bool(_LOOKS_LIKE_WEIGHT.search(words.lower()))


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if is_parts(content):
        return "".join(part.get("text", "") for part in content)
    return json.dumps(content, ensure_ascii=False)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type", "text"), str):
        return False
    if kind in _TEXT_PARTS:
        return part.keys() <= {"type", "text", "refusal", "annotations", "cache_control"} and bool(
            part.keys() & {"text", "refusal"}
        )
    return kind in ("thinking", "reasoning", "tool_use", "tool_result") or any(
        medium in kind for medium in _MEDIA_KEYS
    )


def _messages(item: Any, lost: list[tuple[str, str]]) -> Iterator[Message]:
    given = parsed("a message", item) if isinstance(item, str) and item.startswith("{") else item
    if not isinstance(given, dict):
        raise _not_a_message(item)
    message = {key: value for key, value in given.items() if not is_null(value)}
    role = next((message.pop(key) for key in _ROLE_KEYS if key in message), None)
    if not isinstance(role, str):
        raise _not_a_message(item)
    role = _role(role)
    content = _take(message, TEXT_KEYS)
    if role == "call":
        role, message["tool_calls"], content = "assistant", content, ""
    if not message and isinstance(content, str):
        yield {"role": role, "content": content}
        return

    refusal = message.pop("refusal", None)
    reasoning = _take(message, REASONING_KEYS)
    calls = _take(message, ("tool_calls", "function_call", "function_calls"))
    if not (content is not None or refusal or reasoning or calls or "tool_responses" in message):
        raise _not_a_message(item)
    if not isinstance(reasoning, str | None):
        raise InputError(f"the reasoning is {reasoning!r:.40}; write it as text")
    calls = parsed("'tool_calls'", calls or [])
    message = {"role": role, "content": content or refusal or "", **message}
    if content is not None and not isinstance(content, str | list):
        message["content"] = content  # also if it is 0 or false
    message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    for key in filter(message.get, _MEDIA_KEYS):
        if key == "audio":
            lost.append(("media", f"a message's {key!r} is not text"))
        else:
            advice = "write each as a content part, and give --processor MODEL"
            lost.append(("image", f"a message's {key!r} is not read; {advice}"))
    results = _read_content(message, lost)
    if not message["tool_calls"]:
        del message["tool_calls"]
    elif role != "assistant":
        raise InputError(f"a {role!r} message has tool calls; give them to the assistant")
    if role == "assistant" and not _is_trained(message):
        message["trained"] = False
    yield from results
    if message["content"] or not results:
        yield message


def _not_a_message(item: Any) -> InputError:
    return InputError(
        f'{item!r:.80} is not a message; write each as {{"role": "user", "content": "..."}}'
    )


def _take(message: Message, keys: tuple[str, ...]) -> Any:
    """Removes a field under all of its spellings `keys`, and returns its value."""
    found = [(key, message.pop(key)) for key in keys if key in message]
    filled = [(key, value) for key, value in found if value not in ("", [])] or found
    for key, value in filled[1:]:
        if value != filled[0][1]:
            raise InputError(f"a message has both {filled[0][0]!r} and {key!r}; keep one")
    return filled[0][1] if filled else None


@functools.lru_cache(256)
def _role(name: str) -> str:
    """The standard name of a role. A misspelt assistant is refused, as it would go untrained."""
    letters = "".join(filter(str.isalpha, unicodedata.normalize("NFKC", name))).lower()
    if letters in _ROLES:
        return _ROLES[letters]
    if letters.startswith(("gpt", "assistant")) or difflib.get_close_matches(
        letters, ["assistant"], cutoff=0.8
    ):
        raise InputError(f"the role {name!r} would not be trained on; write 'assistant'")
    return name


def _call(given: Any) -> dict[str, Any]:
    """Parses a tool call. Its nesting and its arguments' form are left for `Template.fit`."""
    call = parsed("a tool call", given)
    if isinstance(call, dict):
        call = {key: value for key, value in call.items() if value is not None}
        function = call
        if "function" in call:
            function = call["function"] = parsed("a tool call", call["function"])
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            if "arguments" not in function or function["arguments"] in ("", None):
                function["arguments"] = _take(function, ("parameters", "args", "input")) or {}
            return call
    raise InputError(f'{given!r:.80} is not a tool call; write {{"name": ..., "arguments": ...}}')


def _read_content(message: Message, lost: list[tuple[str, str]]) -> list[Message]:
    """Moves reasoning and tool calls out of `content`. Returns the tool results found there."""
    content = message["content"]
    if isinstance(content, str):
        return []
    if isinstance(content, dict) and "content_type" in content:  # as ChatGPT exports it
        content = content.get("parts", content)
    parts = content if isinstance(content, list) else [content]
    parts = [
        {key: value for key, value in part.items() if value is not None}
        if isinstance(part, dict)
        else part
        for part in parts
    ]
    if message["role"] in ("tool", "function", "observation", "ipython") and not (
        is_parts(parts) and all("type" in part for part in parts)
    ):
        message["content"] = content if isinstance(content, dict | list) else text_of(content)
        return []
    if not isinstance(content, list) and not is_parts(parts):
        message["content"] = text_of(content)
        return []
    texts: list[dict[str, Any]] = []
    results: list[Message] = []
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        if not isinstance(part, dict):
            raise InputError(f'{part!r:.40} is not a content part; write {{"type": "text", ...}}')
        kind = "thinking" if part.get("thought") is True else part.get("type", "text")  # Gemini's
        if message["role"] == "assistant" and not _is_trained(part):
            raise InputError(
                f"the content part {part!r:.60} is marked as not trained, and only whole turns can "
                "be; write weight: 0 on its turn, or remove the mark"
            )
        if kind in _TEXT_PARTS and (text := part.get("text", part.get("refusal"))) is not None:
            texts.append({"type": "text", "text": text_of(text)})
        elif kind in ("thinking", "reasoning") and (kind in part or "text" in part):
            text = text_of(part.get(kind, part.get("text")))
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        elif kind == "tool_use":
            call = _call({key: part.get(key) for key in ("name", "input")})
            message["tool_calls"].append(
                {"type": "function", **_only(part, "id"), "function": call}
            )
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content", "")}
            results += _messages({**result, "tool_call_id": part.get("tool_use_id")}, lost)
        elif isinstance(kind, str) and kind in _VISUAL_PARTS:
            texts.append({"type": _VISUAL_PARTS[kind], "given": part})
        elif _is_part(part):
            lost.append(("media", f"a content part of type {kind!r} is not text"))
        else:
            lost.append(("media", f"the content part {part!r:.60} is of no known kind"))
    message["content"] = texts or ""
    return results


def _only(record: dict[str, Any], key: str) -> dict[str, Any]:
    return {key: record[key]} if key in record else {}


def _is_trained(message: Message) -> bool:
    votes = {}
    for key, value in message.items():
        if key in (*_TRAINED_KEYS, "trained", "masked"):
            words = {"true": 1, "false": 0, "1": 1, "0": 0}
            flag = words.get(value.lower()) if isinstance(value, str) else value
            if flag not in (0, 1):
                raise InputError(f"a turn has {key}: {value!r:.20}; only 0 and 1 can be honoured")
            votes[key] = bool(flag) != (key == "masked")
        elif looks_like_weight(key):
            raise InputError(
                f"a turn has {key!r}, whose meaning is not certain; "
                "write weight: 0 on the turns that are not to be trained, and remove it"
            )
    if len(set(votes.values())) > 1:
        raise InputError(f"a turn's {' and '.join(map(repr, votes))} disagree; keep one")
    return all(votes.values())
