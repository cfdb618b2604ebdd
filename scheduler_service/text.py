"""Text from outside: JSON that hides no value, and names that are safe to show."""

from __future__ import annotations

import json
from typing import Any


def plain(text: str) -> str:
    """Spells out line breaks, terminal escapes and other characters that do not print."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises ValueError if a key has two different values."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f'"{key}" is given twice')
        result[key] = value
    return result


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
