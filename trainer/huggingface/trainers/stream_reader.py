"""Reads a streamed dataset on all ranks in step, with a deadline for each batch."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

from scheduler_service.errors import InputError

from ...agreement import Agreement

Examples = list[list[Any]]  # a global batch's, by step of gradient accumulation
_Batch = TypeVar("_Batch")
_Calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class StreamReader(Generic[_Batch]):
    """One epoch of a stream. Every rank reads all of it, and makes the same calls.

    An exception or a stall on any rank is an `InputError` on all of them, and so is a difference
    between ranks. All reads run in one thread, since a stream may hold a connection that only the
    thread which opened it can use.
    """

    def __init__(
        self, name: str, start: Callable[[], Iterator[Examples]], lock: Any, agreement: Agreement
    ) -> None:
        """`start` opens the stream, and `lock` is held during each read."""
        self._name, self._lock, self._rows_read = name, lock, 0
        # A read must time out before the ranks do, since its error names the cause.
        self._thread, self._patience = ReadingThread(), agreement.timeout / 2
        with agreement.together():
            self._examples = self._guarded(start)

    def read(self, agreement: Agreement) -> _Batch | None:
        """The next batch, or None at the end."""
        first = self._rows_read
        with agreement.together():
            batch, digest = self._guarded(self._prepare_next)
        found = f"{self._rows_read - first} rows with hash {digest}" if digest else "no more rows"
        agreement.require_same(
            {f"{self._name} from row {first}": found},
            fix="give every rank the whole stream, not split by node, and have it draw random "
            "numbers only from a seeded generator of its own",
        )
        return batch  # type: ignore[no-any-return]

    def skip(self, batches: int, agreement: Agreement) -> None:
        for _ in range(batches):
            with agreement.together():  # so each wait for another rank is one batch long
                self._rows_read += sum(map(len, self._guarded(lambda: next(self._examples, []))))

    def _prepare(self, first_row: int, examples: Examples) -> tuple[_Batch, str]:
        """Returns what `read` gives for these examples, and a hash for the ranks to compare."""
        raise NotImplementedError

    def _prepare_next(self) -> tuple[_Batch | None, str]:
        if (examples := next(self._examples, None)) is None:
            return None, ""
        prepared = self._prepare(self._rows_read, examples)
        self._rows_read += sum(map(len, examples))
        return prepared

    def _guarded(self, read: Callable[[], Any]) -> Any:
        with self._lock:
            outcome = self._thread.run(read, self._patience)
        where = f"in the batch that begins at row {self._rows_read}"
        if not outcome.done():
            raise InputError(
                f"{self._name} has stalled for {self._patience:g} s {where}; check its source, or "
                "raise ddp_timeout if it is that slow"
            )
        try:
            return outcome.result()
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{self._name} failed {where}: {type(error).__name__}: {error}"
            ) from error


class ReadingThread:
    """Ends when it is collected. An executor's thread would keep a stalled process from exiting."""

    def __init__(self) -> None:
        self._calls: _Calls = queue.SimpleQueue()
        threading.Thread(
            target=_serve, args=[self._calls], name="dyncp-stream", daemon=True
        ).start()
        weakref.finalize(self, self._calls.put, None)

    def run(self, call: Callable[[], Any], timeout: float) -> Future[Any]:
        """The call's outcome, which is not `done` if it takes over `timeout` seconds."""
        outcome: Future[Any] = Future()
        self._calls.put((call, outcome))
        with suppress(TimeoutError):
            outcome.exception(timeout)
        return outcome


def _serve(calls: _Calls) -> None:
    while _answer_next(calls):
        pass


def _answer_next(calls: _Calls) -> bool:
    """A function of its own, so that the idle thread holds no reference to the stream."""
    if (request := calls.get()) is None:
        return False
    call, outcome = request
    try:
        outcome.set_result(call())
    except Exception as error:
        outcome.set_exception(error)
    return True
