"""One job's plans: made once, ahead of the ranks, and held in bounded memory."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from grpc import StatusCode

from scheduler_service.job import JobSpec
from scheduler_service.planning import CostModel
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.tasks import EncodedPlan, Tasks
from scheduler_service.server.workers import Worker

PATIENCE_SECONDS = 1.0  # how long unwanted work continues, in case its client is reconnecting

_HISTORY = 64  # plans kept behind the leading rank, for ranks that lag or reconnect
_JOB_BYTES = 128 * 2**20
_SHARED_BYTES = 2**30
_RESERVED_BYTES = 4 * 2**20  # a job may hold this much, whatever the others hold

_Key = tuple[int, CostModel]  # the iteration and the cost, which determine a job's plan


@dataclass
class PlanMemory:
    """What all of a replica's queues hold or are sending."""

    size_bytes: int = 0


@dataclass(frozen=True)
class _Wanted:
    spec: JobSpec
    waiters: list[asyncio.Future[EncodedPlan]]
    since: float

    @property
    def awaited(self) -> bool:
        return not all(waiter.cancelled() for waiter in self.waiters)


class PlanQueue:
    """Plans one iteration at a time: first what a rank waits for, then what lies ahead.

    A slow rank never blocks a fast one. If it falls so far behind that its plans have been dropped,
    they are made again.
    """

    def __init__(self, run_id: str, capacity: int, worker: Worker, memory: PlanMemory) -> None:
        self.capacity = capacity
        self.streams = 0  # with none, nothing is planned ahead
        self.planned = 0
        self.planning_seconds: deque[float] = deque(maxlen=256)
        self.failure: Refusal | None = None  # the last one that a rank was told of
        self._run_id, self._worker, self._memory = run_id, worker, memory
        self._ready: dict[_Key, EncodedPlan] = {}  # least recently used first
        self._size_bytes = self._sending_bytes = 0
        self._wanted: dict[_Key, _Wanted] = {}
        self._failed: _Key | None = None
        self._spec: JobSpec | None = None
        self._ahead = range(0)
        self._running: asyncio.Task[None] | None = None

    def aim(self, spec: JobSpec, cursor: int, stop: int) -> None:
        """Moves the look-ahead window to `cursor`, and plans the iterations in it."""
        self._spec = spec
        self._ahead = range(cursor, min(stop, cursor + self.capacity))
        self._work()

    def advance(self, spec: JobSpec, cursor: int, stop: int) -> None:
        """Moves the look-ahead window forward, if this rank is now the furthest ahead."""
        lead = self._spec.revision if self._spec else -1, self._ahead.start
        if (spec.revision, cursor) > lead:
            self.aim(spec, cursor, stop)

    def get(self, spec: JobSpec, iteration: int) -> asyncio.Future[EncodedPlan]:
        """Done at once if the plan is ready. Cancel it to stop waiting."""
        key = iteration, spec.cost
        waiter: asyncio.Future[EncodedPlan] = asyncio.get_running_loop().create_future()
        if plan := self._ready.pop(key, None):
            self._ready[key] = plan
            waiter.set_result(plan)
        else:
            self._wanted.setdefault(key, _Wanted(spec, [], time.monotonic())).waiters.append(waiter)
            self._work()
        return waiter

    @property
    def is_congested(self) -> bool:
        """Whether too many bytes are stuck in sends to ranks that have stopped reading."""
        return self._sending_bytes > self._allowance

    @contextmanager
    def sending(self, size_bytes: int) -> Iterator[None]:
        self._sending_bytes += size_bytes
        self._memory.size_bytes += size_bytes
        try:
            yield
        finally:
            self._sending_bytes -= size_bytes
            self._memory.size_bytes -= size_bytes

    def release(self) -> None:
        """Frees the plans and the worker, once no stream is open. A later one starts afresh."""
        self._spec, self._ahead = None, range(0)
        if self._running:
            self._running.cancel()
            self._running = None
        self._worker.stop()
        self._ready.clear()
        self._count(-self._size_bytes)

    @property
    def depth(self) -> int:
        return sum(key in self._ready for key in self._keys_ahead())

    def longest_wait(self) -> tuple[int, float] | None:
        """The iteration that a stream has been waiting for the longest, and for how long."""
        for (iteration, _), wanted in self._wanted.items():
            return iteration, time.monotonic() - wanted.since
        return None

    @property
    def _allowance(self) -> int:
        return _RESERVED_BYTES if self._memory.size_bytes > _SHARED_BYTES else _JOB_BYTES

    @property
    def _is_full(self) -> bool:
        return self._size_bytes > self._allowance

    def _count(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        self._memory.size_bytes += size_bytes

    def _keys_ahead(self) -> list[_Key]:
        return [(iteration, self._spec.cost) for iteration in self._ahead] if self._spec else []

    def _work(self) -> None:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())

    def _next(self) -> tuple[_Key, JobSpec] | None:
        for key, wanted in list(self._wanted.items()):
            if wanted.awaited:
                return key, wanted.spec
            del self._wanted[key]
        if self._spec and self.streams and not self._is_full:
            for key in self._keys_ahead():
                if key == self._failed:  # a failed plan is tried again only when a rank asks for it
                    break
                if key not in self._ready:
                    return key, self._spec
        return None

    def _is_needed(self, key: _Key) -> bool:
        if key in self._wanted and self._wanted[key].awaited:
            return True
        return bool(self.streams) and key in self._keys_ahead()

    async def _run(self) -> None:
        while task := self._next():
            key, spec = task
            what, started = f"planning iteration {key[0]} of {self._run_id}", time.monotonic()
            planning = asyncio.create_task(self._worker.call(what, Tasks.plan, spec, key[0]))
            try:
                await asyncio.wait([planning], timeout=PATIENCE_SECONDS)
                while not planning.done() and self._is_needed(key):
                    await asyncio.wait([planning], timeout=PATIENCE_SECONDS)
            finally:
                planning.cancel()
            await asyncio.wait([planning])
            if planning.cancelled():
                continue
            try:
                self._store(key, planning.result())
            except Exception as error:
                self._fail(key, as_refusal(error, what))
            else:
                self.planned += 1
                self.planning_seconds.append(time.monotonic() - started)

    def _waiters(self, key: _Key) -> list[asyncio.Future[EncodedPlan]]:
        wanted = self._wanted.pop(key, None)
        return [waiter for waiter in wanted.waiters if not waiter.done()] if wanted else []

    def _fail(self, key: _Key, refusal: Refusal) -> None:
        self._failed = key
        for waiter in self._waiters(key):
            if refusal.code != StatusCode.UNAVAILABLE:
                self.failure = refusal
            waiter.set_exception(refusal.copy())

    def _store(self, key: _Key, plan: EncodedPlan) -> None:
        if key == self._failed:
            self._failed = self.failure = None
        for waiter in self._waiters(key):
            waiter.set_result(plan)
        self._ready[key] = plan
        self._count(plan.size_bytes)
        ahead = set(self._keys_ahead())
        for old in [each for each in self._ready if each not in ahead]:
            if len(self._ready) <= self.capacity + _HISTORY and not self._is_full:
                break
            self._count(-self._ready.pop(old).size_bytes)
