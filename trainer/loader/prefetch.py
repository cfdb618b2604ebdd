"""Makes steps in a thread, ahead of training."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Generator

from ..agreement import RankError
from .step import Step


class Prefetcher:
    """Once started, runs through `steps`, at most `depth` ahead of `get`.

    Attributes:
        activity: What the thread is doing, for the error if no step comes in time.
    """

    def __init__(self, steps: Generator[Step, None, None], depth: int) -> None:
        self.activity = "starting"
        self._steps = steps
        self._ready: queue.SimpleQueue[Step | Exception] = queue.SimpleQueue()
        self._next: Step | Exception | None = None
        self._waited = 0.0  # seconds blocked on `_next` so far, over all calls of `wait`
        self._room = threading.Semaphore(depth)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dyncp-prefetch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self, seconds: float, timeout: float) -> bool:
        """Whether `get` would answer at once, after waiting up to `seconds` for that.

        When the waits for one step add up to `timeout`, the answer is an error.
        """
        if self._next is None:
            began, left = time.perf_counter(), timeout - self._waited
            try:
                self._next = self._ready.get(timeout=max(min(seconds, left), 0))
            except queue.Empty:
                if left <= seconds:
                    problem = f"no step for {timeout:g} s: this rank is {self.activity}"
                    self._next = RankError(problem)
            self._waited += time.perf_counter() - began
        return self._next is not None

    def get(self, timeout: float) -> Step:
        """The next step. Its clock is running, and includes the time spent waiting for it."""
        self.wait(timeout, timeout)
        step = self._next
        if not isinstance(step, Step):
            raise step or RankError("no step arrived")
        step.start(self._waited)
        self._next, self._waited = None, 0.0
        self._room.release()
        return step

    def stop(self) -> None:
        """Asks the thread to end. It begins one more step, whose all-reduce tells its peers."""
        self._stopping.set()
        self._room.release()

    @property
    def stopped(self) -> bool:
        return self._stopping.is_set()

    def join(self, timeout: float) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self._room.acquire()
            for step in self._steps:
                self._ready.put(step)
                self._room.acquire()
        except Exception as error:
            self._ready.put(error)
