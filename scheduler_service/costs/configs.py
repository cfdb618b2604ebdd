"""The contents of a Hugging Face config.json, read without transformers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

_OTHER_NAME = {"rope_parameters": "rope_scaling", "rope_scaling": "rope_parameters"}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a multimodal config, or else the whole."""
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) else config


def apply_overrides(
    config: Mapping[str, Any], overrides: Iterable[tuple[str, Any]]
) -> dict[str, Any]:
    """A changed copy. Dots lead into objects, and a plain key means the language model's."""
    changed = copy.deepcopy(dict(config))
    for key, value in overrides:
        *path, last = key.split(".")
        first = key.partition(".")[0]
        target: Any = text_config(changed)
        if first in changed and first not in target:
            target = changed
        if first in _OTHER_NAME and (stored := target.pop(_OTHER_NAME[first], None)):
            target[first] = stored
        for name in path:
            if not isinstance(target.get(name), dict):
                target[name] = {}
            target = target[name]
        target[last] = value
    return changed
