"""Shares, plans and packs batches of rollouts, on groups that are built once."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from typing import Any, Self

import torch

from scheduler_service.client import SchedulerClient
from scheduler_service.costs.settings import (
    RecomputePolicy,
    settings_for_sync,
    with_policy,
)
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Prefixes, Topology, plan_batch
from scheduler_service.prefix_finding import find_prefixes, first_label

from .. import host_exchange as exchange
from .. import sizing
from ..agreement import Agreement
from ..attention import Backend
from ..groups import WAIT_SECONDS, CpGroups
from ..loader.core import LoaderCore
from ..loader.empty_steps import EmptySteps
from ..loader.packing import Packer
from ..loader.revisions import Revision, Revisions
from ..runtime import Runtime, require_agreeing_rounds, set_up
from .batch import FlatBatch, Rollouts
from .planning import plan_step
from .step import RolloutStep

_log = logging.getLogger(__name__)


class RolloutLoader:
    """Turns batches in memory into steps. It keeps no cursor, so it needs no checkpoint.

    Every rank creates it, makes the same calls in the same order, and closes it. A fault on any
    rank is raised on all of them, and after an `InputError` or a `ServiceError` they may go on.

    Attributes:
        runtime: The groups, the kernel and the estimates that the steps run with.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        cost: CostModel | None = None,
        *,
        client: SchedulerClient | None = None,
        forward_tokens_per_rank: int | None = None,
        device: torch.device | str | None = None,
        vocab_size: int | None = None,
        timeout: float = WAIT_SECONDS,
        groups: CpGroups | None = None,
        runtime: Runtime | None = None,
        model: Any = None,
        recompute_policy: RecomputePolicy | None = None,
    ) -> None:
        """Takes a `runtime` from `set_up`, or else makes one for `topology`.

        Args:
            topology: For a pass with backward. Under FSDP, its `sync` must be "lockstep".
                By default the runtime's.
            cost: Also for a pass with backward, and by default the runtime's.
            client: Ask this service for plans, in place of making the same ones in this process.
                Only rank 0's is used, and it stays the caller's to close.
            forward_tokens_per_rank: The budget of a forward-only pass; by default twice the
                topology's.
            device: Where tensors go; by default the current GPU under NCCL, or else the CPU.
            vocab_size: Refuse token ids from this one up.
            timeout: Seconds to wait for another rank, which may still be generating.
            groups: Groups to use in place of new ones over the whole world. Plans are priced for
                their ring, whatever the topology's.
            runtime: In place of `groups`, `device` and `timeout`. It stays the caller's to close.
            model, recompute_policy: For the `set_up` that is made without a `runtime`.
        """
        self._owns_runtime = runtime is None
        if runtime is not None and (model is not None or recompute_policy):
            raise InputError(
                "a runtime has its own model and recompute policy; give them to set_up"
            )
        if runtime is None:
            if topology is None:
                raise InputError("RolloutLoader needs a topology, or a runtime from `set_up`")
            settings = with_policy(settings_for_sync(topology.sync), recompute_policy)
            shared: dict[str, Any] = {"device": device, "timeout": timeout, "groups": groups}
            runtime = set_up(model, settings, cost=cost, **shared, **asdict(topology))
            topology, cost = runtime.topology, runtime.cost
        self.runtime, self.groups, self.device = runtime, runtime.groups, runtime.device
        topology, cost = self.groups.priced(topology or runtime.topology), cost or runtime.cost
        require_agreeing_rounds(topology)
        self._client, self._vocab_size = client, vocab_size
        self._plans, self._has_warned = 0, False
        self._has_checked_room = False
        self._empty_steps = EmptySteps(is_speaker=runtime._agreement.rank == 0)
        self._agreement: Agreement | None = runtime._agreement
        runtime._agreement.require_same(
            {
                "topology": asdict(topology),
                "cost": asdict(cost),
                "forward_tokens_per_rank": forward_tokens_per_rank,
            },
            fix="give every rank the same arguments",
        )
        for size in topology.cp_sizes:
            self.groups[size]  # the caller's groups may lack one; say so now, on every rank

        def core(topology: Topology, cost: CostModel, pad_for_ddp: bool) -> LoaderCore:
            packer, revisions = Packer(topology, self.device), Revisions(Revision(0, 0, cost))
            return LoaderCore(runtime, runtime._agreement, packer, revisions, pad_for_ddp)

        self._training = core(topology, cost, pad_for_ddp=True)
        self._scoring = core(
            _forward_topology(topology, forward_tokens_per_rank),
            replace(runtime, cost=cost).forward_cost,
            pad_for_ddp=False,
        )

    @property
    def attention_backend(self) -> Backend | None:
        """What `attention` runs on; set it before planning. None is our ring."""
        return self.runtime.backend

    @attention_backend.setter
    def attention_backend(self, backend: Backend | None) -> None:
        self.runtime.backend = backend

    def share(self, rollouts: Rollouts | None) -> Rollouts:
        """All ranks' samples in rank order, on every rank. A rank that made none passes None."""
        agreement = self._open_agreement()
        with agreement.together():
            empty = rollouts is None or (isinstance(rollouts, Rollouts) and not rollouts)
            own = {} if rollouts is None or empty else FlatBatch.of(rollouts).columns()
        return FlatBatch.from_columns(exchange.concatenate_columns(agreement, own)).rollouts()

    def plan(
        self, rollouts: Rollouts, *, forward_only: bool = False, share_prefixes: bool = False
    ) -> RolloutStep:
        """Plan and pack a batch that every rank holds, as it is now.

        A `forward_only` pass has its own cost and the larger budget, so run no backward on it.
        With `share_prefixes`, samples that begin alike compute their common tokens once in a
        microbatch. A sample borrows no token from its first target on, so give it `loss_masks`.
        """
        agreement = self._open_agreement()
        core = self._scoring if forward_only else self._training
        core = replace(core, share_prefixes=share_prefixes)
        topology = core.packer.topology
        with agreement.together():
            batch = FlatBatch.of(rollouts)
        sharing = ", share_prefixes=True" if share_prefixes else ""
        exchange.meet(agreement, f"plan(forward_only={bool(forward_only)}{sharing})", None)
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
        if share_prefixes and not forward_only:
            self._check_room_to_share(topology)
        planner = self._client.plan_lengths if self._client else plan_batch
        rank, ranks, number = self.groups.rank, topology.ranks, self._plans

        def prefixes() -> Prefixes | None:
            return self._find_prefixes(batch) if share_prefixes else None

        plan, step = plan_step(core, batch, number, planner, prefixes, self._vocab_size)
        self._plans += 1
        if not forward_only:
            self._empty_steps.count(step)
        return RolloutStep(plan, batch, step, agreement, rank=rank, ranks=ranks, number=number)

    def close(self) -> None:
        self._empty_steps.conclude()
        if self._agreement is not None and self._owns_runtime:
            self.runtime.close()
        self._agreement = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # after a fault, destroying a group would wait for its stuck collectives
            self.close()

    def _check_room_to_share(self, topology: Topology) -> None:
        """Only a call of `plan` tells that the job shares, so the set-up may not have known."""
        setup, is_first = self.runtime._setup, not self._has_checked_room
        self._has_checked_room = True
        if setup and is_first and self.runtime._agreement.rank == 0:
            sizing.warn_if_too_large_to_share(replace(setup, topology=topology))

    def _find_prefixes(self, batch: FlatBatch) -> Prefixes | None:
        rows = batch.rows()
        prefixes = find_prefixes(rows)
        if prefixes is None and not self._has_warned and not any(map(first_label, rows)):
            self._has_warned = True
            _log.warning(
                "share_prefixes=True shares nothing, since every sample trains from its first "
                "token on; give loss_masks that are 0 on the prompts, also for scoring rewards"
            )
        return prefixes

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
    return replace(topology.with_budget(budget), allowed_cp_sizes=topology.cp_sizes)
