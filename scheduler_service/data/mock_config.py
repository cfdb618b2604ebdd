"""The JSON that describes mock data, in the two forms that Megatron takes."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from scheduler_service.data.discovery import absolute
from scheduler_service.data.strict_json import without_repeats
from scheduler_service.errors import InputError

_FLAG = "--sft-mock-dataset-config-json"
_MAX_LENGTH = 2**31 - 1
_KEYS = {
    "file": ("path",),
    "distribution": ("type", "min_seq_len", "max_seq_len", "mean_seq_len", "lognormal_sigma"),
}


def canonical_config(text: str) -> str:
    """Checks a config, inline or in a file, and returns the one spelling of it."""
    return json.dumps(parse_config(text), sort_keys=True, separators=(",", ":"))


def parse_config(text: str) -> dict[str, Any]:
    """The checked config, with an absolute path in file mode."""
    inline = text.lstrip().startswith(("{", "["))
    where = _FLAG if inline else text
    try:
        # Given bytes, json finds the encoding and skips a byte order mark.
        content = text if inline else Path(text).expanduser().read_bytes()
        config = json.loads(content, object_pairs_hook=without_repeats)
    except OSError as error:
        raise InputError(
            f"{_FLAG} takes a JSON object or a file holding one; {text}: {error.strerror}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(config, dict) or config.get("mode") not in tuple(_KEYS):
        found = config.get("mode") if isinstance(config, dict) else config
        raise InputError(
            f'{where} needs an object whose "mode" is "file" or "distribution", '
            f"not {json.dumps(found):.40}"
        )
    if config.get("format") == "thd":  # Megatron's name for the packed layout, the only one here
        del config["format"]
    wanted = _KEYS[config["mode"]]
    unknown = [f'"{key}" is unknown' for key in config if key not in (*wanted, "mode")]
    missing = [f'"{key}" is missing' for key in wanted if key not in config]
    if unknown or missing:
        raise InputError(
            f"{where}: {', '.join(unknown + missing)}; "
            f'mode "{config["mode"]}" takes {", ".join(wanted)}'
        )
    if config["mode"] == "distribution":
        return _checked_distribution(config, where)
    if not isinstance(config["path"], str) or not config["path"]:
        raise InputError(f'{where}: "path" is {json.dumps(config["path"])}; name a file of lengths')
    return {**config, "path": absolute(config["path"])}


def _checked_distribution(config: dict[str, Any], where: str) -> dict[str, Any]:
    if config["type"] != "lognormal":
        raise InputError(f'{where}: "type" is {json.dumps(config["type"])}; use "lognormal"')

    def number(key: str, least: int, most: int, *, whole: bool = False) -> float:
        value = config[key]
        valid = type(value) in (int, float) and least <= value <= most
        if not valid or (whole and value != math.floor(value)):
            raise InputError(
                f'{where}: "{key}" is {json.dumps(value)}; '
                f"it must be a {'whole ' if whole else ''}number from {least} to {most}"
            )
        return float(value)

    shortest = int(number("min_seq_len", 1, _MAX_LENGTH, whole=True))
    return {
        **config,
        "min_seq_len": shortest,
        "max_seq_len": int(number("max_seq_len", shortest, _MAX_LENGTH, whole=True)),
        "mean_seq_len": number("mean_seq_len", 1, _MAX_LENGTH),
        "lognormal_sigma": number("lognormal_sigma", 0, 100),
    }
