"""The chat template that data was prepared with, which a model tuned on it needs.

It is kept beside the data and not in it, where it would change the fingerprint: `NAME.chat` for a
file, `_chat.json` in a folder of shards.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from scheduler_service.data import DatasetRef
from scheduler_service.data.opening import remapped
from scheduler_service.data.storage.discovery import absolute, find_files, format_by_name
from scheduler_service.data.storage.trees import Tree
from scheduler_service.errors import InputError
from scheduler_service.flags import flag_of

FOLDER_NAME = "_chat.json"
SHARD = re.compile(r"part-\d{5,}-of-\d{5,}\.arrow")
SUFFIX = ".chat"
_VERSION = 1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProcessorFlags:
    """The flags of `dyncp prepare` that change what a processor makes of images and video."""

    max_pixels: int | None = None
    video_fps: float | None = None

    @classmethod
    def in_record(cls, record: Mapping[str, Any]) -> ProcessorFlags | None:
        flags = record.get("processor")
        return None if flags is None else cls(flags["max_pixels"], flags["video_fps"])


@dataclass(frozen=True)
class ChatFormat:
    """`template` is one Jinja template, or several by name.

    `stops` are the tokens that end an assistant's turn. The first ends a turn with no tool call.
    `processor` is None unless the data was prepared with one.
    """

    template: str | dict[str, str]
    stops: tuple[str, ...]
    processor: ProcessorFlags | None = None

    def to_json(self) -> bytes:
        record = {"version": _VERSION, "chat_template": self.template, "stops": self.stops}
        flags = {"processor": asdict(self.processor)} if self.processor else {}
        return json.dumps(record | flags, indent=2).encode() + b"\n"


def chat_format_of(
    datasets: Iterable[DatasetRef], path_map: Sequence[tuple[str, str]] = ()
) -> ChatFormat | None:
    """The format of a job's data, wherever its plans come from; None if it has no chats."""
    records: dict[Path, Tree] = {}
    for source in (ref.source for ref in datasets if ref.source.path):
        data = find_files(absolute(remapped(source.path, path_map)), source.split)
        for path in data.paths:
            if SHARD.fullmatch(path.name):
                records[path.with_name(FOLDER_NAME)] = data.tree
            elif format_by_name(path) in ("arrow", None):
                records[Path(f"{path}{SUFFIX}")] = data.tree
    found = [
        (tree.spelt(str(path)), _read(tree, path))
        for path, tree in records.items()
        if tree.exists(path)
    ]
    for location, format in found:
        if format.template != found[0][1].template:
            raise InputError(
                f"{found[0][0]} and {location} record different chat templates, and an export has "
                "room for one; prepare all chats with one, or delete the record that is not wanted"
            )
    if not found:
        return None
    return replace(found[0][1], processor=_common([format.processor for _, format in found]))


def _common(flags: Iterable[ProcessorFlags | None]) -> ProcessorFlags | None:
    """Datasets may well differ in these, so that is no error."""
    given, common = [asdict(each) for each in flags if each], {}
    for name in given[0] if given else ():
        if len(values := {each[name] for each in given}) == 1:
            common[name] = values.pop()
        else:
            _log.warning(
                "the datasets were prepared with different %s, so an export keeps the model's own",
                flag_of(name),
            )
    return ProcessorFlags(**common) if given else None


def _read(tree: Tree, path: Path) -> ChatFormat:
    location = tree.spelt(str(path))
    try:
        record = json.loads(tree.read(path))
        if record["version"] <= _VERSION:
            flags = ProcessorFlags.in_record(record)
            return ChatFormat(record["chat_template"], tuple(record["stops"]), flags)
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise InputError(
            f"cannot read the chat template in {location} ({error!r}); prepare the data again"
        ) from None
    raise InputError(f"{location} was written by a newer `dyncp prepare`; upgrade dyncp")
