"""Turns input files into tokenized rows, in order, on threads or processes."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from scheduler_service.data import Row
from scheduler_service.data.storage.progress import Advance
from scheduler_service.data.storage.trees import DataFile
from scheduler_service.data.stored_visuals import StoredVisual
from scheduler_service.errors import DyncpError, InputError
from scheduler_service.prepare.chats import media
from scheduler_service.prepare.encoding import Encoder, SetupError
from scheduler_service.prepare.examples import Example, Text, read_example
from scheduler_service.prepare.layouts import CHECKED_COLUMNS, Layout, NoLayout, choose_layout
from scheduler_service.prepare.records import RawRow, Record, read_chunks
from scheduler_service.text import plain

if TYPE_CHECKING:  # Pillow is an extra
    from scheduler_service.prepare.visuals import Measured, VisualReader


@dataclass(frozen=True)
class Reading:
    """How rows are read. The fields are the flags of the same names."""

    column: str | None = None
    prompt_column: str | None = None
    as_chat: bool = False
    text_rows: str = "file"
    keep: tuple[str, ...] = ()


class RowChunk(NamedTuple):
    file: str
    layout: Layout
    rows: list[RawRow]


class Prepared(NamedTuple):
    """One input row: its sides, or none and a `fault`. `size` is its count of characters.

    Each byte of an image that the row itself holds counts as one too.
    """

    where: str
    sides: Sequence[Row] = ()
    kept: Sequence[Any] = ()
    size: int = 0
    notes: frozenset[str] = frozenset()
    fault: str | None = None
    visuals: Sequence[StoredVisual] = ()


class Preparer:
    """Reads input files in chunks of rows, and tokenizes them.

    Attributes:
        unread: The columns that were passed over, as far as each file's first row shows.
        empty: The files that had no rows.
    """

    def __init__(
        self, encoder: Encoder, reading: Reading, visuals: VisualReader | None = None
    ) -> None:
        self.encoder, self._reading, self._visuals = encoder, reading, visuals
        self._media_columns = media.COLUMNS if visuals else ()
        self.unread: dict[str, None] = {}
        self.empty: dict[str, None] = {}
        self._rendering = threading.Lock()  # older transformers track markers in shared state

    def chunks(
        self, files: Iterable[DataFile], advance: Advance, skip: int = 0
    ) -> Iterator[RowChunk]:
        """The rows after the first `skip`."""
        reading, first = self._reading, None
        named = (*(reading.column or "").split(","), reading.column, reading.prompt_column)
        wanted = {*CHECKED_COLUMNS, *self.encoder.settings, *reading.keep, *filter(None, named)}
        wanted.update(self._media_columns)
        for file in files:
            path, layout = file.location, None
            for rows in read_chunks(file, wanted, reading.text_rows, advance):
                layout = layout or self._layout(path, rows)
                first = first or RowChunk(path, layout, [])
                if layout.is_pair != first.layout.is_pair:
                    raise InputError(
                        f"only one of {first.file} and {path} holds pairs; prepare them apart"
                    )
                if skip < len(rows):
                    yield RowChunk(path, layout, rows[skip:])
                skip = max(skip - len(rows), 0)
            if layout is None:
                self.empty[path] = None

    def prepare(self, chunk: RowChunk) -> list[Prepared]:
        encoder, passages = self.encoder, []
        results: list[Prepared] = []
        measured: dict[int, list[Measured]] = {}
        for raw in chunk.rows:
            where = f"{chunk.file}, {raw.location}"
            try:
                record = raw.record()
                example = read_example(chunk.layout, record, encoder.settings, self._reading.keep)
                example, found = self._with_media(example, record, chunk.file)
                with self._rendering:
                    own, notes = encoder.passages(example)
                if self._visuals:
                    own[0], measured[len(results)] = self._visuals.expand(own[0], found)
            except SetupError:
                raise
            except (InputError, RecursionError) as error:
                results.append(Prepared(where, fault=str(error)))
                continue
            size = sum(len(s.text if isinstance(s, Text) else str(s)) for s in example.sides)
            size += sum(len(file.content or b"") for each in found for file in each.files)
            kept = [record.get(name) for name in self._reading.keep]
            results.append(Prepared(where, (), kept, size, notes))
            passages += own
        rows = encoder.encode(passages)
        if chunk.layout.is_pair:
            encoder.share_prompts(passages, rows)
        encoded = zip(passages, rows, strict=True)
        for i, result in enumerate(results):
            if result.fault is None:
                sides = list(itertools.islice(encoded, len(chunk.layout.answers)))
                if any(encoder.has_unknown(passage, row) for passage, row in sides):
                    result = result._replace(notes=result.notes | {"unknown characters"})
                results[i] = result._replace(sides=[row for _, row in sides])
                if self._visuals and measured[i]:
                    row, visuals = self._visuals.stored(sides[0][1], measured[i])
                    results[i] = result._replace(sides=[row], visuals=visuals)
        return results

    @contextlib.contextmanager
    def workers(
        self, processes: int
    ) -> Iterator[Callable[[Iterable[RowChunk]], Iterator[Prepared]]]:
        """A function that prepares chunks in order. Enter this before starting any thread."""
        pool: Executor
        work: Callable[[RowChunk], list[Prepared]]
        if processes > 1:
            # Forked workers inherit the tokenizer, where others would import for seconds each.
            context = multiprocessing.get_context("fork")
            pool = ProcessPoolExecutor(processes, context, _start_worker, (self,))
            pool.submit(int).result()  # forks them all
            work = _prepare_in_worker
        else:
            # One thread renders chats while the other waits for the tokenizer.
            pool, work = ThreadPoolExecutor(2, "dyncp-prepare"), self.prepare

        def run(chunks: Iterable[RowChunk]) -> Iterator[Prepared]:
            pending: deque[Future[list[Prepared]]] = deque()
            for chunk in chunks:
                pending.append(pool.submit(work, chunk))
                if len(pending) > 2 * processes:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

        try:
            yield run
        except BrokenProcessPool:
            raise DyncpError(
                "a worker was killed, perhaps for want of memory; run the command again to carry "
                "on, with a lower --num-proc"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)

    def _with_media(
        self, example: Example, record: Record, file: str
    ) -> tuple[Example, list[Measured]]:
        """Leaves the example's chat as its template takes it."""
        chats = [side for side in example.sides if isinstance(side, list)]
        if self._visuals is None:
            lost = [loss for chat in chats for loss in media.drop_media(chat, record)]
            return replace(example, lost=[*example.lost, *lost]), []
        if len(example.sides) > 1:
            raise SetupError(
                "preference pairs cannot be prepared with --processor; take one side with "
                "--column, or give --tokenizer if they have no images"
            )
        if not chats and media.has_media(record):
            raise InputError("it has images and is no chat; pass --as-chat, or write messages")
        found = media.take_media(chats[0], record) if chats else []
        return example, self._visuals.measure(found, file)

    def _layout(self, path: str, rows: list[RawRow]) -> Layout:
        """The layout of the first row that has one. Earlier rows are later reported as bad."""
        reading, faults = self._reading, []
        for raw in rows:
            record = None
            try:
                record = raw.record()
                layout = choose_layout(
                    record, reading.column, reading.prompt_column, reading.as_chat
                )
            except InputError as error:
                faults.append(InputError(plain(f"{path}, {raw.location}: {error}")))
                if record is None or isinstance(error, NoLayout):
                    continue
                raise faults[-1] from None
            for name in reading.keep:
                if not any(name in _columns_of(row) for row in rows):
                    raise InputError(
                        plain(f"{path} has no {name!r} to keep, only {', '.join(record)}")
                    )
            read = layout.columns(record, self.encoder.settings).union(
                reading.keep, self._media_columns
            )
            self.unread.update(dict.fromkeys(name for name in record if name not in read))
            return layout
        raise faults[0]


def _columns_of(raw: RawRow) -> Iterable[str]:
    try:
        return raw.record()
    except InputError:
        return ()


_inherited: Preparer


def _start_worker(pipeline: Preparer) -> None:
    global _inherited
    _inherited = pipeline
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _prepare_in_worker(chunk: RowChunk) -> list[Prepared]:
    return _inherited.prepare(chunk)
