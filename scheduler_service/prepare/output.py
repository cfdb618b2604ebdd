"""Writes prepared rows as Arrow IPC streams: one file, or a folder of shards.

They grow in a hidden folder beside the output, which also records how far the work has come. So the
output appears whole or not at all, and an interrupted run carries on to the very same bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa

from scheduler_service.errors import InputError
from scheduler_service.files import atomic_write
from scheduler_service.prepare import chat_format
from scheduler_service.prepare.chat_format import ChatFormat
from scheduler_service.prepare.columns import record_batch, schema_of

if TYPE_CHECKING:
    from scheduler_service.prepare.pipeline import Prepared

# Where batches end is part of the file's bytes, and so of its fingerprint.
_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 1 << 22
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SECONDS_BETWEEN_SAVES = 1.0
_STATE, _STATE_VERSION = "_state.json", 1


@dataclass(frozen=True)
class Destination:
    """With `shard_tokens`, a folder in which a shard ends once it has that many tokens."""

    path: Path
    tokenizer_name: str
    keep: tuple[str, ...] = ()
    shard_tokens: int | None = None

    def check(self, inputs: list[Path], overwrite: bool) -> None:
        path = self.path
        if path.suffix in (".bin", ".idx"):
            raise InputError(f"--output {path} would pass for Megatron data; end it in .arrow")
        if not path.exists():
            return
        if path.is_dir():
            held = list(path.iterdir())
            for file in held:
                if (
                    not chat_format.SHARD.fullmatch(file.name)
                    and file.name != chat_format.FOLDER_NAME
                ):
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


class Writer:
    """Attributes:
    totals: Counts of rows, tokens and what was done to them. `read` is the input rows taken.
    """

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
        totals, tokens, is_idle = self.totals, 0, False
        for ids, mask in row.sides:
            targets = len(ids) if mask is None else int(np.count_nonzero(mask))
            tokens += len(ids)
            totals["targets"] += targets
            is_idle |= not targets
        totals["read"] += 1
        totals["rows"] += 1
        totals["tokens"] += tokens
        if is_idle:
            totals["without targets" if tokens else "empty"] += 1
        for note in row.notes:
            totals[note] += 1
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
        path, parts = self._destination.path, list(map(self._part, range(self._shards)))
        if self._destination.shard_tokens:
            staged = self._work / "shards"
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            for number, part in enumerate(parts):
                part.rename(staged / f"part-{number:05}-of-{len(parts):05}.arrow")
            if chat:
                with atomic_write(staged / chat_format.FOLDER_NAME) as file:
                    file.write(chat.to_json())
            if path.exists():
                path.resolve().rename(self._work / "replaced")
            staged.rename(path.resolve())
        else:
            chat_format.beside(path).unlink(missing_ok=True)
            if chat:
                with atomic_write(chat_format.beside(path)) as file:
                    file.write(chat.to_json())
            parts[0].replace(path)
        self.discard()

    def discard(self) -> None:
        """Leaves nothing to carry on from."""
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
        destination = self._destination
        if self._schema is None:
            self._schema = schema_of(self._batch, destination.keep, destination.tokenizer_name)
        if self._file is None:
            self._file = self._part(self._shards).open("wb")
            self._file.write(self._schema.serialize())
        self._file.write(record_batch(self._batch, self._schema).serialize())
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
        with atomic_write(self._work / _STATE) as file:
            file.write(json.dumps(state).encode())
        self._saved_at = time.monotonic()

    def _resume(self) -> bool:
        """Rows that passed before pass again under flags that allow more, so those may be added."""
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
def writing(destination: Destination, job: str, allowed: Collection[str]) -> Iterator[Writer]:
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
            yield stack.enter_context(contextlib.closing(Writer(destination, work, job, allowed)))
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}; choose another --output"
        ) from None
