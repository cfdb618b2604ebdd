"""Fetches, packs and agrees on steps in a thread, ahead of training."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Container, Generator
from typing import Any

import torch

from scheduler_service.job import Job, PlanSlice

from ..agreement import Agreement, RankError, describe_fault, most_common, raise_fault
from .revisions import Adoption, Revision, Revisions
from .step import Step, StepBuilder


class Prefetcher:
    """The steps of `iterations`, at most `depth` ahead.

    Ranks meet once per iteration. There they sum their targets, compare the plan's digest and
    pass on any fault, so a step reaches all ranks or none, and an error is raised on all ranks
    at the same iteration. With an `adoption`, rank 0 also announces new cost constants there,
    which hold from the next iteration: no rank has packed that one yet.
    """

    def __init__(
        self,
        iterations: range,
        job: Job,
        revisions: Revisions,
        agreement: Agreement,
        builder: StepBuilder,
        *,
        depth: int,
        adoption: Adoption | None,
        skip: Container[int],
    ) -> None:
        """The step of an iteration in `skip` has its plan, but no microbatches."""
        self._job, self._revisions, self._agreement = job, revisions, agreement
        self._builder, self._skip = builder, skip
        self._adoption = adoption
        self._iterations = iterations
        self._stream: Generator[PlanSlice, None, None] | None = None
        self._streamed_revision: Revision | None = None
        self._ready: queue.SimpleQueue[Step | Exception] = queue.SimpleQueue()
        self._next: Step | Exception | None = None
        self._asked = 0.0  # when the training thread began to wait for `_next`
        self._room = threading.Semaphore(depth)
        self._stopping = threading.Event()
        self._activity = "starting"
        self._thread = threading.Thread(target=self._run, name="dyncp-prefetch", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Whether `get` would answer at once, after waiting up to `seconds` for that."""
        self._asked = self._asked or time.perf_counter()
        if self._next is None:
            left = self._asked + self._agreement.timeout - time.perf_counter()
            try:
                self._next = self._ready.get(timeout=max(min(seconds, left), 0))
            except queue.Empty:
                if left <= seconds:
                    self._next = RankError(
                        f"no step for {self._agreement.timeout:g} s: this rank is {self._activity}"
                    )
        return self._next is not None

    def get(self) -> Step:
        """The next step, with its clock running since it was first waited for."""
        self.wait(self._agreement.timeout)
        step, waited = self._next, time.perf_counter() - self._asked
        if not isinstance(step, Step):
            raise step or RankError("no step arrived")
        self._next, self._asked = None, 0.0
        self._room.release()
        step.start(waited)
        return step

    def stop(self) -> None:
        """The threads of all ranks end at their next meeting."""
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
            if self._builder.packer.device.type == "cuda":
                torch.cuda.set_device(self._builder.packer.device)
            for iteration in self._iterations:
                self._room.acquire()
                self._ready.put(self._step(iteration))
        except Exception as error:
            self._ready.put(error)
        finally:
            if self._stream is not None:
                self._stream.close()

    def _step(self, iteration: int) -> Step:
        plan, error = None, None
        share, topology = self._builder.empty(), self._builder.packer.topology
        try:
            if self._stopping.is_set():
                raise RankError(f"the loop ended before iteration {iteration}")
            self._activity = f"waiting for the plan of iteration {iteration}"
            plan = self._plan(iteration)
            self._activity = f"reading the rows of iteration {iteration}; check the data's disk"
            if iteration not in self._skip:
                share = self._builder.build(plan)
        except Exception as caught:
            error = caught

        self._activity = (
            f"ready for iteration {iteration}, but another is not; "
            "`dyncp stats` names the rank that is behind"
        )
        digest = plan.digest if plan else ""
        costs = self._adoption.outgoing(self._revisions.latest.cost) if self._adoption else {}
        has_news = error is not None or bool(costs)
        (news, *totals), same = self._agreement.all_reduce_counts([has_news, *share.counts], digest)
        if news or not same or plan is None:
            note = {"fault": describe_fault(error), "digest": digest, "costs": costs}
            self._settle(iteration, self._agreement.gather(note, wait_forever=True), error)
        if plan is None:
            raise RankError(f"no plan for iteration {iteration}")
        ranks = topology.ranks
        copies = self._agreement.size // ranks  # tensor and pipeline peers count the same targets
        squares, *counts = (total // copies for total in totals)
        step = Step(plan, share.microbatches, counts, ranks, squares)
        revision = self._revisions.since(iteration)[0]
        step.cost_revision, step.cost_window = revision.number, revision.cost.window
        return step

    def _plan(self, iteration: int) -> PlanSlice:
        revision = self._revisions.since(iteration)[0]
        if self._stream is None or revision != self._streamed_revision:
            if self._stream is not None:
                self._stream.close()
            self._job.revise(revision.cost, revision.number)
            self._streamed_revision = revision
            self._stream = self._job.plans(iteration, self._iterations.stop)
        plan = next(self._stream, None)
        if plan is None or plan.iteration != iteration:
            raise RankError(f"the stream of plans ended before iteration {iteration}")
        return plan

    def _settle(self, iteration: int, notes: list[dict[str, Any]], own: Exception | None) -> None:
        raise_fault([note["fault"] for note in notes], own)
        digests = [note["digest"] for note in notes]
        usual = most_common(digests)
        for rank, digest in enumerate(digests):
            if digest != digests[usual]:
                raise RankError(
                    f"ranks {rank} and {usual} hold different plans for iteration {iteration}; "
                    "run one version of dyncp, on the same data, on every replica and rank"
                )
        if self._adoption and (cost := self._adoption.receive([note["costs"] for note in notes])):
            self._revisions.add(iteration + 1, cost)
