"""One job's plans: made once, ahead of the ranks, and held in bounded memory."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from scheduler_service.planning import CostModel
from scheduler_service.schedule import IterationPlan, Schedule
from scheduler_service.server.faults import Refusal, as_refusal
from scheduler_service.server.threads import in_thread
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_HISTORY = 64  # plans kept behind the leading rank, for ranks that lag or reconnect
_MAX_BYTES = 128 * 2**20
_DATA_CHECK_SECONDS = 1.0

_Key = tuple[int, CostModel]  # within a job, these two decide the plan


class EncodedPlan:
    """An iteration's slices, ready to send.

    Protobuf reads joined messages as one, so each microbatch is encoded once and shared by all
    members of its group, and the event loop only joins bytes.
    """

    def __init__(self, plan: IterationPlan, ranks: int) -> None:
        self.summary = plan.summary
        head = pb.PlanSlice(
            iteration=plan.iteration,
            digest=plan.digest,
            rounds=plan.plan.rounds,
            summary=convert.write_summary(plan.summary),
        ).SerializeToString()
        encoded: dict[tuple[int, int], bytes] = {}
        self._parts = [[head] for _ in range(ranks)]
        for rank, parts in enumerate(self._parts):
            for assignment in plan.slice(rank).microbatches:
                place = assignment.round, assignment.first_rank
                if place not in encoded:
                    message = pb.PlanSlice(microbatches=[convert.write_assignment(assignment)])
                    encoded[place] = message.SerializeToString()
                parts.append(encoded[place])
        self.size_bytes = sum(map(len, encoded.values()))
        self.size_bytes += sum(64 + 8 * len(parts) for parts in self._parts)

    def slice(self, rank: int) -> bytes:
        """A serialized PlanSlice."""
        return b"".join(self._parts[rank])


@dataclass(frozen=True)
class _Wanted:
    schedule: Schedule
    waiters: list[asyncio.Future[EncodedPlan]]
    since: float


class PlanQueue:
    """Plans one iteration at a time: first what a rank waits for, then what lies ahead.

    No rank can hold up another. One that falls behind the history has its plans made again.
    """

    def __init__(self, run_id: str, capacity: int, check_data: Callable[[], None]) -> None:
        self.capacity = capacity
        self.planned = 0
        self.planning_seconds: deque[float] = deque(maxlen=256)
        self.failure: Refusal | None = None  # the last one that a rank was told of
        self._run_id = run_id
        self._check_data = check_data
        self._data_checked = time.monotonic()
        self._ready: dict[_Key, EncodedPlan] = {}  # least recently used first
        self._size_bytes = 0
        self._wanted: dict[_Key, _Wanted] = {}
        self._failed: _Key | None = None
        self._schedule: Schedule | None = None
        self._ahead = range(0)
        self._worker: asyncio.Task[None] | None = None

    def aim(self, schedule: Schedule, cursor: int, stop: int) -> None:
        """Plans ahead from here, where a stream has just opened."""
        self._schedule = schedule
        self._ahead = range(cursor, min(stop, cursor + self.capacity))
        self._work()

    def advance(self, schedule: Schedule, cursor: int, stop: int) -> None:
        """Follows a rank's acknowledgement, if that rank leads."""
        lead = self._schedule.spec.revision if self._schedule else -1, self._ahead.start
        if (schedule.spec.revision, cursor) > lead:
            self.aim(schedule, cursor, stop)

    def get(self, schedule: Schedule, iteration: int) -> asyncio.Future[EncodedPlan]:
        """Done at once if the plan is ready. Cancel it to stop waiting."""
        key = iteration, schedule.spec.cost
        waiter: asyncio.Future[EncodedPlan] = asyncio.get_running_loop().create_future()
        if plan := self._ready.pop(key, None):
            self._ready[key] = plan
            waiter.set_result(plan)
        else:
            wanted = self._wanted.setdefault(key, _Wanted(schedule, [], time.monotonic()))
            wanted.waiters.append(waiter)
            self._work()
        return waiter

    def release(self) -> None:
        """Frees the plans. A later stream has them made again."""
        self._schedule, self._ahead = None, range(0)
        self._ready.clear()
        self._size_bytes = 0

    @property
    def depth(self) -> int:
        return sum(key in self._ready for key in self._keys_ahead())

    def longest_wait(self) -> tuple[int, float] | None:
        """The iteration that a stream has been waiting for the longest, and for how long."""
        for (iteration, _), wanted in self._wanted.items():
            return iteration, time.monotonic() - wanted.since
        return None

    def _keys_ahead(self) -> list[_Key]:
        schedule = self._schedule
        return [(iteration, schedule.spec.cost) for iteration in self._ahead] if schedule else []

    def _work(self) -> None:
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._run())

    def _next(self) -> tuple[_Key, Schedule] | None:
        for key, wanted in list(self._wanted.items()):
            if not all(waiter.cancelled() for waiter in wanted.waiters):
                return key, wanted.schedule
            del self._wanted[key]
        if self._schedule and self._size_bytes <= _MAX_BYTES:
            for key in self._keys_ahead():
                if key == self._failed:  # tried again only for a rank that gets that far
                    break
                if key not in self._ready:
                    return key, self._schedule
        return None

    async def _run(self) -> None:
        while task := self._next():
            key, schedule = task
            started = time.monotonic()
            check = started - self._data_checked >= _DATA_CHECK_SECONDS
            try:
                plan = await in_thread(partial(self._make, schedule, key[0], check))
            except Exception as error:
                self._fail(key, as_refusal(error, f"planning iteration {key[0]} of {self._run_id}"))
                continue
            if check:
                self._data_checked = started
            self.planned += 1
            self.planning_seconds.append(time.monotonic() - started)
            self._store(key, plan)

    def _make(self, schedule: Schedule, iteration: int, check: bool) -> EncodedPlan:
        if check:
            self._check_data()
        return EncodedPlan(schedule.plan(iteration), schedule.spec.topology.ranks)

    def _waiters(self, key: _Key) -> list[asyncio.Future[EncodedPlan]]:
        wanted = self._wanted.pop(key, None)
        return [waiter for waiter in wanted.waiters if not waiter.done()] if wanted else []

    def _fail(self, key: _Key, refusal: Refusal) -> None:
        self._failed = key
        for waiter in self._waiters(key):
            self.failure = refusal
            waiter.set_exception(refusal.copy())

    def _store(self, key: _Key, plan: EncodedPlan) -> None:
        if key == self._failed:
            self._failed = self.failure = None
        for waiter in self._waiters(key):
            waiter.set_result(plan)
        self._ready[key] = plan
        self._size_bytes += plan.size_bytes
        ahead = set(self._keys_ahead())
        for old in [each for each in self._ready if each not in ahead]:
            if len(self._ready) <= self.capacity + _HISTORY and self._size_bytes <= _MAX_BYTES:
                break
            self._size_bytes -= self._ready.pop(old).size_bytes
