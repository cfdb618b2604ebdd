"""Shares, plans and packs batches of rollouts, on groups that are built once."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Self

import torch

from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST, forward_only
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Topology, plan_batch
from scheduler_service.schedule import slice_in_memory

from ..agreement import Agreement, collective_timeout
from ..attention import Backend
from ..groups import WAIT_SECONDS, CpGroups, current_device, require_process_group
from ..loader.packing import Packer
from ..loader.rows import RowReader
from ..loader.step import StepBuilder
from . import exchange
from .batch import FlatBatch, Rollouts
from .microbatch import RolloutMicrobatch
from .step import RolloutStep


class RolloutLoader:
    """Turns batches in memory into steps. It keeps no cursor, so it needs no checkpoint.

    Every rank creates it, makes the same calls in the same order, and closes it. A fault on any
    rank is raised on all of them, and after an `InputError` or a `ServiceError` they may go on.

    Attributes:
        groups: This rank's CP groups, all built and warmed.
        attention_backend: What `attention` runs on; set it before planning. None is our ring.
    """

    def __init__(
        self,
        topology: Topology,
        cost: CostModel = DEFAULT_COST,
        *,
        client: SchedulerClient | None = None,
        forward_tokens_per_rank: int | None = None,
        device: torch.device | str | None = None,
        vocab_size: int | None = None,
        timeout: float = WAIT_SECONDS,
        groups: CpGroups | None = None,
    ) -> None:
        """Builds the groups.

        Args:
            topology: For a pass with backward. Under FSDP, its `sync` must be "lockstep".
            cost: Also for a pass with backward.
            client: Ask this service for plans, in place of making the same ones in this process.
                Only rank 0's is used, and it stays the caller's to close.
            forward_tokens_per_rank: The budget of a forward-only pass; by default twice the
                topology's.
            device: Where tensors go; by default the current GPU under NCCL, or else the CPU.
            vocab_size: Refuse token ids from this one up.
            timeout: Seconds to wait for another rank, which may still be generating.
            groups: Groups to use in place of new ones over the whole world. Plans are priced for
                their ring, whatever the topology's.
        """
        require_process_group()
        topology = groups.priced(topology) if groups else topology
        self.device = groups.device if groups else current_device(device)
        self.attention_backend: Backend | None = None
        self._client, self._vocab_size = client, vocab_size
        self._plans = 0
        self._agreement: Agreement | None = Agreement(timeout)
        agreement = self._agreement
        agreement.require_same(
            {
                "topology": asdict(topology),
                "cost": asdict(cost),
                "forward_tokens_per_rank": forward_tokens_per_rank,
            },
            fix="give every rank the same arguments",
        )
        if groups is None and topology.ranks != agreement.size:
            raise InputError(
                f"the topology has {topology.ranks} ranks and the world {agreement.size}"
            )
        self._passes = {
            False: (topology, cost),
            True: (_forward_topology(topology, forward_tokens_per_rank), forward_only(cost)),
        }
        self._owns_groups = groups is None
        self.groups = groups or CpGroups(
            topology.cp_sizes, self.device, timeout=collective_timeout(timeout), topology=topology
        )
        for size in topology.cp_sizes:
            self.groups[size]  # the caller's groups may lack one; say so now, on every rank

    def share(self, rollouts: Rollouts | None) -> Rollouts:
        """All ranks' samples in rank order, on every rank. A rank that made none passes None."""
        agreement = self._open_agreement()
        with agreement.together():
            empty = rollouts is None or (isinstance(rollouts, Rollouts) and not rollouts)
            own = {} if rollouts is None or empty else FlatBatch.of(rollouts).columns()
        notes = exchange.meet(
            agreement,
            "share",
            {
                "kinds": {name: exchange.kind_of(values) for name, values in own.items()} or None,
                "rows": {name: len(values) for name, values in own.items()},
            },
        )
        kinds = exchange.common_kinds([note["kinds"] for note in notes])
        if kinds is None:
            raise InputError("no rank has any samples to share; submit at least one")
        columns = {
            name: exchange.concatenate(
                agreement, own.get(name), [note["rows"].get(name, 0) for note in notes], kind
            )
            for name, kind in kinds.items()
        }
        return FlatBatch.from_columns(columns).rollouts()

    def plan(self, rollouts: Rollouts, *, forward_only: bool = False) -> RolloutStep:
        """Plan and pack a batch that every rank holds, as it is now.

        A `forward_only` pass has its own cost and the larger budget, so run no backward on it.
        """
        agreement = self._open_agreement()
        topology, cost = self._passes[bool(forward_only)]
        with agreement.together():
            batch = FlatBatch.of(rollouts)
        exchange.meet(agreement, f"plan(forward_only={bool(forward_only)})", None)
        agreement.require_same(
            {"samples": len(batch.lengths)}
            | {name: exchange.digest(values) for name, values in batch.columns().items()},
            fix="give every rank the same batch, as `share` returns it",
        )
        lengths = batch.lengths.numpy()
        if (longest := lengths.max()) > topology.max_sample_length:
            budget = "forward_tokens_per_rank" if forward_only else "max_tokens_per_rank"
            raise InputError(
                f"sample {lengths.argmax()} has {longest} tokens, and the largest group holds "
                f"{topology.max_sample_length}; raise {budget}, or generate fewer tokens"
            )
        planner = self._client.plan_lengths if self._client else plan_batch
        ties = None if batch.ties is None else batch.ties.numpy()
        plan = exchange.plan_once(agreement, lambda: planner(lengths, topology, cost, ties))

        builder = StepBuilder(
            RowReader((), self._vocab_size, batch.read_row),
            Packer(topology, self.device, self.attention_backend),
            self.groups,
            pad_for_ddp=not forward_only,
        )
        with agreement.together():
            share = builder.build(slice_in_memory(plan, lengths, topology.ranks, self.groups.rank))
            microbatches = [
                RolloutMicrobatch._extend(mb, batch, topology.ranks) for mb in share.microbatches
            ]
        self._plans += 1
        return RolloutStep(
            plan,
            batch,
            microbatches,
            agreement,
            rank=self.groups.rank,
            ranks=topology.ranks,
            number=self._plans - 1,
        )

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
            self._agreement = None
            if self._owns_groups:
                self.groups.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # after a fault, destroying a group would wait for its stuck collectives
            self.close()

    def _open_agreement(self) -> Agreement:
        if self._agreement is None:
            raise InputError("the loader is closed; make a new one")
        return self._agreement


def _forward_topology(topology: Topology, tokens: int | None) -> Topology:
    least = topology.max_tokens_per_rank
    if tokens is not None and tokens < least:
        raise InputError(
            f"forward_tokens_per_rank is {tokens}, below the {least} that fit with backward; "
            "raise it"
        )
    budget = tokens or min(2 * least, 2**31 - 1)
    return replace(topology, max_tokens_per_rank=budget, allowed_cp_sizes=topology.cp_sizes)
