"""JSON in which a key given twice is an error, where Python would quietly keep the last value."""

from __future__ import annotations

import json
from typing import Any


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises ValueError if a key has two different values."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f'"{key}" is given twice')
        result[key] = value
    return result


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
