"""The chat template that data was prepared with, which a model tuned on it needs.

It is kept beside the data and not in it, where it would change the fingerprint: `NAME.chat` for a
file, `_chat.json` in a folder of shards.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from scheduler_service.data import DatasetRef
from scheduler_service.data.opening import remapped
from scheduler_service.data.storage.discovery import absolute, find_files, format_by_name
from scheduler_service.data.storage.trees import Tree
from scheduler_service.errors import InputError

FOLDER_NAME = "_chat.json"
SHARD = re.compile(r"part-\d{5,}-of-\d{5,}\.arrow")
SUFFIX = ".chat"
_VERSION = 1


@dataclass(frozen=True)
class ChatFormat:
    """`template` is one Jinja template, or several by name.

    `stops` are the tokens that end an assistant's turn. The first ends a turn with no tool call.
    """

    template: str | dict[str, str]
    stops: tuple[str, ...]

    def to_json(self) -> bytes:
        record = {"version": _VERSION, "chat_template": self.template, "stops": self.stops}
        return json.dumps(record, indent=2).encode() + b"\n"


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
    return found[0][1] if found else None


def _read(tree: Tree, path: Path) -> ChatFormat:
    location = tree.spelt(str(path))
    try:
        record = json.loads(tree.read(path))
        if record["version"] <= _VERSION:
            return ChatFormat(record["chat_template"], tuple(record["stops"]))
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise InputError(
            f"cannot read the chat template in {location} ({error!r}); prepare the data again"
        ) from None
    raise InputError(f"{location} was written by a newer `dyncp prepare`; upgrade dyncp")
