"""Text from outside: JSON that hides no value, and names that are safe to show."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any


def plain(text: str) -> str:
    """Spells out line breaks, terminal escapes and other characters that do not print."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str], most: int, count: int = 0) -> str:
    """As in "a, b and 7 more". `count` is the total, if `names` are only the first ones."""
    more = (count or len(names)) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {more:,} more" if more else "")


def distinct(names: Sequence[str]) -> list[str]:
    """As plain text, and numbered from a name's second use on: "web", "web#2"."""
    seen: Counter[str] = Counter()
    found = []
    for name in map(plain, names):
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return found


def dataset_names(served: Sequence[str], paths: Sequence[str]) -> list[str]:
    """The service's names, or else the last parts of the paths if those tell them apart."""
    last = [PurePath(path).name or path or "mock" for path in paths]
    return distinct(served or (last if len(set(last)) == len(set(paths)) else paths))


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises ValueError if a key has two different values."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f'"{key}" is given twice')
        result[key] = value
    return result


def json_fault(error: Exception) -> str:
    """Why a row could not be decoded. The caller names the row's line in its file."""
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error})"
    line = f"line {error.lineno} of the row, " if error.lineno > 1 else ""
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {line}column {error.colno})"


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
