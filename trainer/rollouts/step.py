"""One pass over a batch of rollouts: this rank's microbatches, and the way back to samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.errors import InputError
from scheduler_service.planning import Plan
from scheduler_service.planning.prefixes import loans_of

from .. import host_exchange as exchange
from ..agreement import Agreement
from ..loader.microbatch import NOWHERE, PackedMicrobatch, require_rows
from ..loader.step import Step
from .batch import FlatBatch

Outputs = Iterable[Tensor] | None


class RolloutStep(Step):
    """A `Step` over a batch that every rank holds. Iterate over it any number of times.

    The `gather_` methods are collective over the world. Each takes one tensor per microbatch, in
    order, and returns the whole batch's values on every rank: on the host, detached, and in the
    submitted order. A tensor or pipeline peer that does not hold the outputs passes None.

    Attributes:
        plan: The whole plan, the same on every rank.
    """

    def __init__(
        self,
        plan: Plan,
        batch: FlatBatch,
        microbatches: Step,
        agreement: Agreement,
        *,
        rank: int,
        ranks: int,
        number: int,
    ) -> None:
        step = microbatches
        super().__init__(
            step._plan, step.microbatches, [step.supervised_tokens], ranks, step.squared_tokens
        )
        self.plan, self._batch, self._agreement = plan, batch, agreement
        self._rank, self._ranks, self._number = rank, ranks, number

    def gather_at_labels(self, outputs: Outputs) -> list[Tensor]:
        """Outputs lined up with `labels`, such as log-probabilities; undoes `at_labels`.

        Each sample gets `[its tokens, ...]`, where entry t is about token t and entry 0 is 0.
        On a shared prefix it gets the shared rows' outputs, but 0 where another sample has a label.
        """
        flat = self._gather("gather_at_labels", outputs, lambda mb: self._token_indices(mb, 1))
        self._copy_to_borrowers(flat, ahead=1)
        return self._batch.split(flat)

    def gather_at_tokens(self, outputs: Outputs) -> list[Tensor]:
        """Outputs lined up with `tokens`, such as hidden states; undoes `at_tokens`."""
        flat = self._gather("gather_at_tokens", outputs, lambda mb: self._token_indices(mb, 0))
        self._copy_to_borrowers(flat, ahead=0)
        return self._batch.split(flat)

    def gather_per_sample(self, outputs: Outputs) -> Tensor:
        """Outputs of `[owned samples, ...]`, as one `[samples, ...]`; undoes `per_sample`."""
        return self._gather(
            "gather_per_sample",
            outputs,
            lambda mb: np.array(mb.owned_samples, np.int64),
            per_sample=True,
        )

    def _token_indices(self, microbatch: PackedMicrobatch, ahead: int) -> NDArray[np.int64]:
        """For each local token, where the token `ahead` of it lies in the batch, or `NOWHERE`."""
        samples, positions = microbatch._locate(ahead)
        if microbatch.samples is None:
            return samples
        starts = self._batch.starts[microbatch.samples.rows]
        return np.where(samples == NOWHERE, NOWHERE, starts[samples] + positions)

    def _copy_to_borrowers(self, flat: Tensor, ahead: int) -> None:
        """Completes gathered outputs, in which only a shared row's owner has that row's value."""
        rows, starts = exchange.as_bytes(flat), self._batch.starts + ahead
        for mb in self.plan.microbatches:
            for *pair, tokens in loans_of(mb.prefixes) if mb.prefixes else ():
                own, before = (starts[mb.samples[sample]] for sample in pair)
                rows[own : own + tokens] = rows[before : before + tokens]
                if ahead:
                    rows[own : own + tokens][self._batch.loss_mask[before : before + tokens]] = 0

    def _gather(
        self,
        call: str,
        outputs: Outputs,
        indices_of: Callable[[PackedMicrobatch], NDArray[np.int64]],
        *,
        per_sample: bool = False,
    ) -> Tensor:
        agreement = self._agreement
        # A generator runs the model here, where a fault must end this rank: its peers may be
        # waiting inside a ring, and would never hear of it.
        tensors = None if outputs is None else list(outputs)
        with agreement.together():
            whole = None
            if tensors is not None:
                indices = [indices_of(microbatch) for microbatch in self.microbatches]
                whole = self._scatter(call, tensors, indices, per_sample)
        kinds = None if whole is None else {"the output": exchange.kind_of(whole)}
        notes = exchange.meet(agreement, f"{call} on plan {self._number}", [self._rank, kinds])

        writers: dict[int, int] = {}  # of the peers that share a DP×CP rank, the first writes
        for world_rank, (rank, theirs) in enumerate(notes):
            if theirs is not None:
                writers.setdefault(rank, world_rank)
        common = exchange.common_kinds([theirs for _, theirs in notes])
        if common is None or len(writers) < self._ranks:
            absent = min(set(range(self._ranks)) - set(writers))
            raise InputError(f"{call} got None on rank {absent}; pass that rank's outputs")
        if whole is None or writers[self._rank] != agreement.rank:
            whole = exchange.zeros(self._rows(per_sample), common["the output"])
        return exchange.merge(agreement, whole)

    def _scatter(
        self,
        call: str,
        outputs: Sequence[Tensor],
        indices: Sequence[NDArray[np.int64]],
        per_sample: bool,
    ) -> Tensor:
        """This rank's outputs at their indices in the batch, and zeros elsewhere."""
        if len(outputs) != len(self):
            raise InputError(
                f"{call} got {len(outputs)} outputs for {len(self)} microbatches; give a list "
                "with one for each, those of zero weight included"
            )
        for values, index in zip(outputs, indices, strict=True):
            require_rows(call, values, len(index), "owned sample" if per_sample else "local token")
        kinds = [exchange.kind_of(values) for values in outputs]
        if odd := [kind for kind in kinds if kind != kinds[0]]:
            raise InputError(
                f"{call} got both {kinds[0]} and {odd[0]}; "
                "give one dtype and the same trailing dimensions for every microbatch"
            )
        whole = exchange.zeros(self._rows(per_sample), kinds[0])
        for values, index in zip(outputs, indices, strict=True):
            real = index != NOWHERE
            exchange.as_bytes(whole)[index[real]] = exchange.as_bytes(values.detach().cpu())[real]
        return whole

    def _rows(self, per_sample: bool) -> int:
        return len(self._batch.lengths) if per_sample else self.tokens
