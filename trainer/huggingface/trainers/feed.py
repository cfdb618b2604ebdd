"""Plans, reads and packs a trainer's batches in a thread, ahead of the model."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from scheduler_service.client import SchedulerClient
from scheduler_service.client.flags import DEFAULT_TIMEOUT_SECONDS
from scheduler_service.costs import forward_only
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Topology, plan_batch
from scheduler_service.schedule import slice_in_memory

from ...agreement import Agreement
from ...attention import Backend
from ...groups import CpGroups, ranks_per_node, wait_seconds
from ...loader.packing import Packer
from ...loader.rows import RowReader
from ...loader.step import Step, StepBuilder
from ...rollouts import exchange
from .rows import Lengths, Rows


class Feed:
    """Every rank makes the same calls. One thread runs them in order, so its collectives match.

    Attributes:
        backend: What attention runs on; set it before asking for steps.
    """

    def __init__(
        self, args: Any, *, scheduler_addr: str | None, timeout: timedelta, **limits: Any
    ) -> None:
        """`args` are the trainer's, and `limits` are fields of the `Topology`."""
        self._is_alone = not dist.is_initialized()
        if self._is_alone:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        topology = Topology(dist.get_world_size(), ranks_per_node(), ring="two_level", **limits)
        self._agreement = Agreement(wait_seconds(timeout))
        self._agreement.require_same(asdict(topology), fix="give every rank the same arguments")
        self.groups = CpGroups(topology.cp_sizes, args.device, timeout=timeout, topology=topology)
        self.topology = self.groups.priced(topology)
        self.backend: Backend | None = None
        self._client = None
        if scheduler_addr:  # it must give up first, since it can name the cause
            patience = min(DEFAULT_TIMEOUT_SECONDS, self._agreement.timeout / 2)
            self._client = SchedulerClient(scheduler_addr, timeout_seconds=patience)
        self._depth: int = args.dataloader_prefetch_factor or 2
        self._readers = ThreadPoolExecutor(args.dataloader_num_workers or 1, "dyncp-read")
        self._thread = ThreadPoolExecutor(1, "dyncp-prefetch", self._use_device)

    def measure(self, rows: Rows) -> Lengths:
        """Refuses now a sample that would not fit, however late its turn would come."""
        lengths = self._thread.submit(rows.measure, self._agreement).result()
        (longest, row), topology = lengths.longest(), self.topology
        if longest > topology.max_sample_length:
            raise InputError(
                f"row {row} of {rows.name} has a sample of {longest} tokens, and the largest group "
                f"holds {topology.max_sample_length} ({topology.cp_sizes[-1]} ranks × "
                f"{topology.max_tokens_per_rank}); raise max_tokens_per_rank, use more ranks, or "
                "truncate the data"
            )
        return lengths

    def steps(
        self,
        rows: Rows,
        lengths: Lengths,
        batches: Iterable[list[int]],
        cost: CostModel,
        *,
        training: bool,
    ) -> Iterator[Step]:
        """A fault in a batch is raised on all ranks, when its turn comes."""
        build = functools.partial(
            self._step, rows, lengths, cost if training else forward_only(cost), training
        )
        ahead: deque[Future[Step]] = deque()
        for batch in batches:
            ahead.append(self._thread.submit(build, batch))
            if len(ahead) > self._depth:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def close(self, *, after_fault: bool) -> None:
        """After a fault, other ranks may be stuck in a collective until this one exits."""
        orderly = self._is_alone or not after_fault
        if self._client and not orderly:
            self._client.close()
        self._thread.shutdown(wait=orderly)
        if orderly:
            self._readers.shutdown()
            if self._client:
                self._client.close()
            self.groups.close()
            self._agreement.close()
        if self._is_alone:
            dist.destroy_process_group()

    def _use_device(self) -> None:
        if self.groups.device.type == "cuda":
            torch.cuda.set_device(self.groups.device)

    def _step(
        self, rows: Rows, lengths: Lengths, cost: CostModel, training: bool, batch: list[int]
    ) -> Step:
        agreement, topology = self._agreement, self.topology
        places = [(row, number) for row in batch for number in range(len(lengths.of(row)))]
        sizes = [size for row in batch for size in lengths.of(row)]
        planner = self._client.plan_lengths if self._client else plan_batch
        plan = exchange.plan_once(agreement, lambda: planner(sizes, topology, cost))
        with agreement.together():
            own = slice_in_memory(plan, sizes, topology.ranks, self.groups.rank)
            wanted = {places[sample][0] for mb in own.microbatches for sample in mb.samples.rows}
            found = self._readers.map(lambda row: (row, rows.read(row, lengths.of(row))), wanted)
            read = dict(found)
            reader = RowReader((), None, lambda _, n, *__: read[places[n][0]][places[n][1]])
            packer = Packer(topology, self.groups.device, self.backend)
            share = StepBuilder(reader, packer, self.groups, pad_for_ddp=training).build(own)
        (squares, *targets), same = agreement.all_reduce_counts(share.counts, str(batch))
        if not same:
            raise InputError(
                f"the ranks drew different rows of {rows.name}; give all of them the same seed, "
                "data_seed and batch size"
            )
        return Step(own, share.microbatches, targets, topology.ranks, squares)
