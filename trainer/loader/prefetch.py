"""Fetches, packs and agrees on steps in a thread, ahead of training."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scheduler_service.job import Job, PlanSlice

from ..agreement import Agreement, RankError, describe_fault, most_common, raise_fault
from .adoption import Adoption
from .packing import PackedMicrobatch, Packer
from .revisions import Revision, Revisions
from .step import Step

PackSlice = Callable[[PlanSlice], tuple[list[PackedMicrobatch], NDArray[np.int64]]]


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
        packer: Packer,
        pack: PackSlice,
        *,
        depth: int,
        adoption: Adoption | None,
    ) -> None:
        self._job, self._revisions, self._agreement = job, revisions, agreement
        self._packer, self._pack = packer, pack
        self._adoption = adoption
        self._iterations = iterations
        self._stream: Generator[PlanSlice, None, None] | None = None
        self._streamed_revision: Revision | None = None
        self._ready: queue.SimpleQueue[Step | Exception] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._stopping = threading.Event()
        self._activity = "starting"
        self._thread = threading.Thread(target=self._run, name="dyncp-prefetch", daemon=True)
        self._thread.start()

    def get(self) -> Step:
        try:
            item = self._ready.get(timeout=self._agreement.timeout)
        except queue.Empty:
            raise RankError(
                f"no step for {self._agreement.timeout:g} s: this rank is {self._activity}"
            ) from None
        if isinstance(item, Exception):
            raise item
        self._room.release()
        return item

    def stop(self) -> None:
        """The threads of all ranks end at their next meeting."""
        self._stopping.set()
        self._room.release()

    def join(self, timeout: float) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            if self._packer.device.type == "cuda":
                torch.cuda.set_device(self._packer.device)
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
        microbatches: list[PackedMicrobatch] = []
        targets = np.zeros(self._packer.mtp_depths + 1, np.int64)
        try:
            if self._stopping.is_set():
                raise RankError(f"the loop ended before iteration {iteration}")
            self._activity = f"waiting for the plan of iteration {iteration}"
            plan = self._plan(iteration)
            self._activity = f"reading the rows of iteration {iteration}; check the data's disk"
            microbatches, targets = self._pack(plan)
        except Exception as caught:
            error = caught

        self._activity = (
            f"ready for iteration {iteration}, but another is not; "
            "`dyncp stats` names the rank that is behind"
        )
        digest = plan.digest if plan else ""
        costs = self._adoption.note(self._revisions.latest.cost) if self._adoption else {}
        has_news = error is not None or bool(costs)
        led = (mb.layout for mb in microbatches if mb.layout.group.index == 0)
        squares = sum(length**2 for layout in led for length in layout.lengths)
        (news, *totals), same = self._agreement.total(
            [has_news, squares, *targets.tolist()], digest
        )
        if news or not same or plan is None:
            note = {"fault": describe_fault(error), "digest": digest, "costs": costs}
            self._settle(iteration, self._agreement.gather(note, patient=True), error)
        if plan is None:
            raise RankError(f"no plan for iteration {iteration}")
        ranks = self._packer.topology.ranks
        copies = self._agreement.size // ranks  # tensor and pipeline peers count the same targets
        squares, *counts = (total // copies for total in totals)
        step = Step(plan, microbatches, counts, ranks, squares)
        step.cost_revision = self._revisions.since(iteration)[0].number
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
        if self._adoption and (cost := self._adoption.hear([note["costs"] for note in notes])):
            self._revisions.add(iteration + 1, cost)
