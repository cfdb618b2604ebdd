"""One pass over a batch of rollouts: this rank's microbatches, and the way back to samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.errors import InputError
from scheduler_service.planning import Plan

from ..agreement import Agreement
from ..loader.owners import require_rows
from . import exchange
from .batch import FlatBatch
from .microbatch import NOWHERE, RolloutMicrobatch

Outputs = Iterable[Tensor] | None


class RolloutStep:
    """Iterate over it, any number of times, for this rank's microbatches: always at least one.

    The `gather_` methods are collective over the world. Each takes one tensor per microbatch, in
    order, and returns the whole batch's values on every rank: on the host, detached, and in the
    submitted order. A tensor or pipeline peer that does not hold the outputs passes None.

    Attributes:
        plan: The whole plan, the same on every rank.
        tokens: Real tokens in the batch.
        targets: Supervised tokens in the batch, or 1 if there are none.
    """

    def __init__(
        self,
        plan: Plan,
        batch: FlatBatch,
        microbatches: Sequence[RolloutMicrobatch],
        agreement: Agreement,
        *,
        rank: int,
        ranks: int,
        number: int,
    ) -> None:
        self.plan = plan
        self.tokens = len(batch.tokens)
        self.targets = max(batch.targets(), 1)
        self.microbatches = tuple(
            replace(microbatch, loss_scale=ranks / self.targets) for microbatch in microbatches
        )
        self._batch, self._agreement = batch, agreement
        self._rank, self._ranks, self._number = rank, ranks, number

    def __len__(self) -> int:
        return len(self.microbatches)

    def __iter__(self) -> Iterator[RolloutMicrobatch]:
        return iter(self.microbatches)

    def gather_at_labels(self, outputs: Outputs) -> list[Tensor]:
        """Outputs lined up with `labels`, such as log-probabilities; undoes `at_labels`.

        Each sample gets `[its tokens, ...]`, where entry t is about token t and entry 0 is 0.
        """
        flat = self._gather("gather_at_labels", outputs, lambda mb: mb._label_places)
        return self._batch.split(flat)

    def gather_at_tokens(self, outputs: Outputs) -> list[Tensor]:
        """Outputs lined up with `tokens`, such as hidden states; undoes `at_tokens`."""
        flat = self._gather("gather_at_tokens", outputs, lambda mb: mb._token_places)
        return self._batch.split(flat)

    def gather_per_sample(self, outputs: Outputs) -> Tensor:
        """Outputs of `[owned samples, ...]`, as one `[samples, ...]`; undoes `per_sample`."""
        return self._gather(
            "gather_per_sample",
            outputs,
            lambda mb: np.array(mb.owned_samples, np.int64),
            per_sample=True,
        )

    def _gather(
        self,
        call: str,
        outputs: Outputs,
        places_of: Callable[[RolloutMicrobatch], NDArray[np.int64]],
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
                whole = self._scatter(call, tensors, [places_of(mb) for mb in self], per_sample)
        kinds = None if whole is None else {"the output": exchange.kind_of(whole)}
        notes = exchange.meet(agreement, f"{call} on plan {self._number}", [self._rank, kinds])

        writers: dict[int, int] = {}  # peers share a place, and only the first of them writes
        for world_rank, (place, theirs) in enumerate(notes):
            if theirs is not None:
                writers.setdefault(place, world_rank)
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
        places: Sequence[NDArray[np.int64]],
        per_sample: bool,
    ) -> Tensor:
        """This rank's outputs at their places in the batch, and zeros elsewhere."""
        if len(outputs) != len(self):
            raise InputError(
                f"{call} got {len(outputs)} outputs for {len(self)} microbatches; give a list "
                "with one for each, those of zero weight included"
            )
        for values, index in zip(outputs, places, strict=True):
            require_rows(call, values, len(index), "owned sample" if per_sample else "local token")
        kinds = [exchange.kind_of(values) for values in outputs]
        if odd := [kind for kind in kinds if kind != kinds[0]]:
            raise InputError(
                f"{call} got both {kinds[0]} and {odd[0]}; "
                "give one dtype and the same trailing dimensions for every microbatch"
            )
        whole = exchange.zeros(self._rows(per_sample), kinds[0])
        for values, index in zip(outputs, places, strict=True):
            real = index != NOWHERE
            exchange.as_bytes(whole)[index[real]] = exchange.as_bytes(values.detach().cpu())[real]
        return whole

    def _rows(self, per_sample: bool) -> int:
        return len(self._batch.lengths) if per_sample else self.tokens
