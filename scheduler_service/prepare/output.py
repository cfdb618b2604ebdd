"""Writes prepared rows as Arrow IPC streams: one file, or a folder of shards.

They grow in a hidden folder beside the output, which also records how far the work has come. So the
output appears whole or not at all, and an interrupted run carries on to the very same bytes.

Version 1 has `input_ids` (large_list<int32>) and `loss_mask` (large_list<bool>, true on targets).
A pair has them twice, prefixed `chosen_` and `rejected_`. Columns kept from the input follow.
Version 2, for a processor of images, has the column of `data.formats.visuals` before those.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import pyarrow as pa

from scheduler_service.data.formats import visuals
from scheduler_service.data.formats.arrow import PREPARED_KEY
from scheduler_service.data.stored_visuals import COLUMN
from scheduler_service.errors import InputError
from scheduler_service.files import atomic_write
from scheduler_service.output_locks import LOCK_FILE, OutputLocks
from scheduler_service.prepare.chat_format import (
    FOLDER_NAME,
    SHARD,
    SUFFIX,
    ChatFormat,
    ProcessorFlags,
)

if TYPE_CHECKING:
    from scheduler_service.prepare.pipeline import Prepared

_SIDES = {1: ("",), 2: ("chosen_", "rejected_")}
_TYPES = {"input_ids": pa.large_list(pa.int32()), "loss_mask": pa.large_list(pa.bool_())}
OWN_NAMES = [side + name for sides in _SIDES.values() for side in sides for name in _TYPES]
OWN_NAMES.append(COLUMN)

# Where batches end is part of the file's bytes, and so of its fingerprint.
_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 1 << 22
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SECONDS_BETWEEN_SAVES = 1.0
_STATE, _STATE_VERSION = "_state.json", 1


@dataclass(frozen=True)
class Destination:
    """With `shard_tokens`, a folder in which a shard ends once it has that many tokens.

    `processor_record` is JSON of the settings that images are measured with, if there are any.
    `processor_flags` then go into the chat format.
    """

    path: Path
    tokenizer_name: str
    keep: tuple[str, ...] = ()
    shard_tokens: int | None = None
    processor_record: str | None = None
    processor_flags: ProcessorFlags | None = None

    def check(self, inputs: list[Path], overwrite: bool) -> None:
        path = self.path
        if path.suffix in (".bin", ".idx"):
            raise InputError(f"--output {path} would pass for Megatron data; end it in .arrow")
        if not path.exists():
            return
        if path.is_dir():
            held = list(path.iterdir())
            for file in held:
                if not SHARD.fullmatch(file.name) and file.name != FOLDER_NAME:
                    raise InputError(
                        f"--output {path} is a folder that holds {file.name}; name a new folder, "
                        f"or a file such as {path}/train.arrow"
                    )
        elif self.shard_tokens:
            raise InputError(f"--output {path} is a file, and shards need a folder; name another")
        else:
            held = [path]
        if any(file.samefile(source) for file in held for source in inputs):
            raise InputError(f"--output {path} is one of the inputs; choose another")
        if held and not overwrite:
            raise InputError(f"--output {path} exists; pass --overwrite to replace it")


class ArrowWriter:
    """`totals` counts rows, tokens and what was done to them. Its "read" counts input rows."""

    def __init__(self, destination: Destination, work: Path, job: str, allowed: Collection[str]):
        self._destination, self._work, self._job = destination, work, job
        self._allowed = sorted(allowed)
        self.totals: Counter[str] = Counter()
        self._batch: list[Prepared] = []
        self._characters = self._shard_tokens = self._shards = 0
        self._file: BinaryIO | None = None
        self._schema: pa.Schema | None = None
        self._saved_at = time.monotonic()
        if not self._resume():
            for stale in work.iterdir():
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink()

    def skip(self) -> None:
        self.totals.update(read=1, skipped=1)

    def add(self, row: Prepared) -> None:
        totals, tokens = self.totals, sum(len(side.tokens) for side in row.sides)
        targets = [int(np.count_nonzero(np.asarray(side.loss_mask))) for side in row.sides]
        totals["targets"] += sum(targets)
        totals["read"] += 1
        totals["rows"] += 1
        totals["tokens"] += tokens
        if not all(targets):
            totals["without targets" if tokens else "empty"] += 1
        totals.update([*row.notes, *(f"{each.kind}s" for each in row.visuals)])
        self._batch.append(row)
        self._characters += row.size
        self._shard_tokens += tokens
        is_full = self._shard_tokens >= (self._destination.shard_tokens or float("inf"))
        if is_full or len(self._batch) == _BATCH_ROWS or self._characters >= _BATCH_CHARACTERS:
            self._write_batch()
            if is_full:
                self._close_shard()
            if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
                self._save()

    def publish(self, chat: ChatFormat | None) -> None:
        if self._batch:
            self._write_batch()
        self._close_shard()
        chat = chat and replace(chat, processor=self._destination.processor_flags)
        path, parts = self._destination.path, list(map(self._part, range(self._shards)))
        if self._destination.shard_tokens:
            staged = self._work / "shards"
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            for number, part in enumerate(parts):
                part.rename(staged / f"part-{number:05}-of-{len(parts):05}.arrow")
            if chat:
                _write(staged / FOLDER_NAME, chat.to_json())
            if path.exists():
                path.resolve().rename(self._work / "replaced")
            staged.rename(path.resolve())
        else:
            Path(f"{path}{SUFFIX}").unlink(missing_ok=True)
            if chat:
                _write(Path(f"{path}{SUFFIX}"), chat.to_json())
            parts[0].replace(path)
        self.discard()

    def discard(self) -> None:
        """Forgets the saved progress, so that `close` removes the work folder."""
        (self._work / _STATE).unlink(missing_ok=True)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        if not (self._work / _STATE).exists():
            shutil.rmtree(self._work, ignore_errors=True)

    def _part(self, number: int) -> Path:
        return self._work / f"{number}.part"

    def _write_batch(self) -> None:
        if self._schema is None:
            self._schema = _schema_of(self._batch, self._destination)
        if self._file is None:
            self._file = self._part(self._shards).open("wb")
            self._file.write(self._schema.serialize())
        self._file.write(_record_batch(self._batch, self._schema).serialize())
        self._batch, self._characters = [], 0

    def _close_shard(self) -> None:
        if self._file:
            self._file.write(_END_OF_STREAM)
            self._sync()
            self._file.close()
            self._file, self._shard_tokens, self._shards = None, 0, self._shards + 1

    def _sync(self) -> int:
        if self._file is None:
            return 0
        self._file.flush()
        os.fsync(self._file.fileno())
        return self._file.tell()

    def _save(self) -> None:
        state = {
            "version": _STATE_VERSION,
            "job": self._job,
            "allowed": self._allowed,
            "shards": self._shards,
            "bytes": self._sync(),
            "tokens": self._shard_tokens,
            "totals": self.totals,
        }
        _write(self._work / _STATE, json.dumps(state).encode())
        self._saved_at = time.monotonic()

    def _resume(self) -> bool:
        """Picks up an earlier run's saved progress, if that run would have written the same rows.

        Flags that allow more may be added between runs: the rows that passed before still pass.
        """
        try:
            state = json.loads((self._work / _STATE).read_bytes())
            shards, size = state["shards"], state["bytes"]
            if (state["version"], state["job"]) != (_STATE_VERSION, self._job):
                return False
            # A row that was skipped may be one that a new flag accepts.
            exact = state["totals"].get("skipped") and state["allowed"] != self._allowed
            if exact or not set(state["allowed"]) <= set(self._allowed):
                return False
            if not all(self._part(number).exists() for number in range(shards)):
                return False
            if size and self._part(shards).stat().st_size < size:
                return False
            with pa.OSFile(str(self._part(0))) as first:
                self._schema = pa.ipc.open_stream(first).schema
        except (OSError, ValueError, KeyError, TypeError):
            return False
        if size:
            os.truncate(self._part(shards), size)
            self._file = self._part(shards).open("ab")
        self._shards, self._shard_tokens = shards, state["tokens"]
        self.totals.update(state["totals"])
        return True


@contextlib.contextmanager
def writing(destination: Destination, job: str, allowed: Collection[str]) -> Iterator[ArrowWriter]:
    """Carries on from an earlier run of the same `job`, if that `allowed` no more than this one."""
    path = destination.path.resolve() if destination.shard_tokens else destination.path
    work = path.with_name(f".{path.name}.partial")
    try:
        work.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            lock = os.open(work, os.O_RDONLY)
            stack.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing {path}; wait for it") from None
            except OSError:
                pass  # some network file systems have no locks
            # Others keep them local to a node, so a lease keeps out the runs of other hosts.
            lease = stack.enter_context(OutputLocks())
            lease.add(f"--output {path}", path.with_name(f".{path.name}{LOCK_FILE}"))
            lease.acquire()
            yield stack.enter_context(
                contextlib.closing(ArrowWriter(destination, work, job, allowed))
            )
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}; choose another --output"
        ) from None


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _schema_of(rows: Sequence[Prepared], destination: Destination) -> pa.Schema:
    """A kept column has the type of its first values; if they share none, it is text."""
    types = {s + name: type for s in _SIDES[len(rows[0].sides)] for name, type in _TYPES.items()}
    metadata = {PREPARED_KEY: "1", b"dyncp.prepared.tokenizer": destination.tokenizer_name}
    if destination.processor_record:
        types[COLUMN] = visuals.TYPE
        metadata |= {PREPARED_KEY: "2", visuals.PROCESSOR_KEY: destination.processor_record}
    for i, name in enumerate(destination.keep):
        values = [row.kept[i] for row in rows]
        array = _array(values, None)
        # A struct or an empty list has a type that later rows would outgrow.
        is_open = array is None or "struct" in str(array.type) or "null" in str(array.type)
        types[name] = pa.string() if array is None or is_open else array.type
    return pa.schema(types, metadata)


def _record_batch(rows: Sequence[Prepared], schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for side in zip(*(row.sides for row in rows), strict=True):
        offsets = np.cumsum([0, *(len(row.tokens) for row in side)])
        tokens = np.concatenate([row.tokens for row in side], dtype=np.int32)
        masks = np.concatenate([row.loss_mask for row in side])
        columns += [pa.LargeListArray.from_arrays(offsets, flat) for flat in (tokens, masks)]
    if COLUMN in schema.names:
        columns.append(visuals.column_of([row.visuals for row in rows]))
    for i, field in enumerate(list(schema)[len(columns) :]):
        values = [row.kept[i] for row in rows]
        if field.type == pa.string():
            values = list(map(_as_text, values))
        if (array := _array(values, field.type)) is None:
            at = next(j for j, value in enumerate(values) if _array([value], field.type) is None)
            raise InputError(
                f"{rows[at].where}: {field.name!r} is {values[at]!r:.40}, which does not go into a "
                f"column of {field.type}; give it one type, or do not keep it"
            )
        columns.append(array)
    return pa.record_batch(columns, schema)


def _as_text(value: Any) -> str | None:
    if isinstance(value, str | None):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _array(values: list[Any], type: pa.DataType | None) -> Any:
    """None unless the values fit the type as they are."""
    try:
        array = pa.array(values)
        if type is None or array.type == type:
            return array
        is_number = pa.types.is_integer(array.type) and pa.types.is_floating(type)
        return array.cast(type) if is_number or "null" in str(array.type) else None
    except (pa.ArrowException, ValueError, OverflowError):
        return None
