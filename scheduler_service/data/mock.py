"""Mock data: real or drawn lengths, filled with made-up tokens, described as Megatron does."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.sampling.order import mix
from scheduler_service.data.shard import Row
from scheduler_service.data.source import DatasetRef
from scheduler_service.data.storage.discovery import absolute
from scheduler_service.data.storage.index import MAX_LENGTH
from scheduler_service.errors import InputError
from scheduler_service.text import without_repeats

_DRAWN_ROWS = 1_000_000
_FLAG = "--sft-mock-dataset-config-json"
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

    shortest = int(number("min_seq_len", 1, MAX_LENGTH, whole=True))
    return {
        **config,
        "min_seq_len": shortest,
        "max_seq_len": int(number("max_seq_len", shortest, MAX_LENGTH, whole=True)),
        "mean_seq_len": number("mean_seq_len", 1, MAX_LENGTH),
        "lognormal_sigma": number("lognormal_sigma", 0, 100),
    }


def draw_lengths(config: Mapping[str, Any]) -> NDArray[np.int32]:
    """Lognormal lengths whose mean, before clipping, is the config's."""
    sigma = config["lognormal_sigma"]
    mu = math.log(config["mean_seq_len"]) - sigma**2 / 2
    # NumPy promises that the legacy generator's stream never changes; the newer ones may.
    drawn = np.random.RandomState(0).lognormal(mu, sigma, _DRAWN_ROWS)
    lengths = np.asarray(drawn.clip(config["min_seq_len"], config["max_seq_len"]).round(), np.int32)
    lengths.flags.writeable = False
    return lengths


class MockDataset(Dataset):
    """Each row counts upwards modulo 256 from a start of its own, so a model can learn it."""

    has_tokens = True
    format = "mock"
    columns = ()

    def __init__(
        self, ref: DatasetRef, lengths: NDArray[np.int32], origin: Dataset | None = None
    ) -> None:
        self.ref = ref
        self.skipped_rows = 0 if origin is None else origin.skipped_rows
        self.passed_over = Dataset.passed_over if origin is None else origin.passed_over
        self._lengths, self._origin = lengths, origin

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self._lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def locate(self, row: int) -> str:
        return f"mock data, row {row}" if self._origin is None else self._origin.locate(row)

    def read(self, row: int, start: int = 0, length: int | None = None) -> Row:
        row = self._checked_row(row)
        length = self._checked_length(row, int(self._lengths[row]), start, length)
        first = int(mix(np.array([row + 1], np.uint64))[0]) % 256 + int(start)
        return Row(np.arange(first, first + length) % 256, None)

    def check_unchanged(self) -> None:
        if self._origin is not None:
            self._origin.check_unchanged()
