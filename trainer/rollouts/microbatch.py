"""A microbatch of rollouts: its samples' fields, lined up with its tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.errors import InputError

from ..device import upload
from ..loader.owners import from_owner, keep_rows, require_rows
from ..loader.packing import IGNORED, PackedMicrobatch, locate_shard
from .batch import FlatBatch

NOWHERE = -1


@dataclass(eq=False, kw_only=True)
class RolloutMicrobatch(PackedMicrobatch):
    """A `PackedMicrobatch` that also knows its samples' fields.

    Each token is on one rank of the group, and each sample is owned by one. So a plain `.sum()`
    of per-token or per-sample losses counts everything once, in value and in gradient. A rank
    that owns no sample gets empty tensors, and must still compute and backpropagate its loss.

    Attributes:
        loss_mask: `[local tokens]`; True where `labels` holds a target.
        owned_samples: Which samples of the batch the rows of per-sample tensors stand for.
        sample_scale: As `loss_scale`, for a mean over samples in place of a mean over targets.
    """

    loss_mask: Tensor
    owned_samples: tuple[int, ...]
    sample_scale: float
    _batch: FlatBatch
    # For each local token, or NOWHERE: its sample, and its own and its label's index in the batch.
    _sample_places: NDArray[np.int64]
    _token_places: NDArray[np.int64]
    _label_places: NDArray[np.int64]

    @classmethod
    def _extend(cls, packed: PackedMicrobatch, batch: FlatBatch, ranks: int) -> Self:
        layout, group = packed.layout, packed.layout.group
        rows = [] if packed.samples is None else packed.samples.rows.tolist()
        documents, positions = locate_shard(layout.padded_lengths, group.size, group.index)
        remaining = np.array(layout.lengths)[documents] - positions
        samples = np.array([*rows, NOWHERE])[documents]  # a pack may end in a filler document
        places = batch.starts[samples] + positions
        return cls(
            **vars(packed),
            loss_mask=packed.labels != IGNORED,
            owned_samples=tuple(rows) if group.index == 0 else (),
            sample_scale=ranks / len(batch.lengths),
            _batch=batch,
            _sample_places=np.where(remaining > 0, samples, NOWHERE),
            _token_places=np.where(remaining > 0, places, NOWHERE),
            _label_places=np.where(remaining > 1, places + 1, NOWHERE),
        )

    def at_labels(self, name: str) -> Tensor:
        """A field lined up with `labels`: each row describes the token that is predicted there.

        This suits log-probabilities and advantages. The result is `[local tokens, ...]`, with 0
        where a sample has no next token. A per-sample field repeats along its sample.
        """
        return self._along(name, self._label_places)

    def at_tokens(self, name: str) -> Tensor:
        """A field lined up with `tokens`, as a model's inputs are, with 0 on padding."""
        return self._along(name, self._token_places)

    def per_sample(self, name: str) -> Tensor:
        """A per-sample field, as `[owned samples, ...]`."""
        if name not in self._batch.per_sample:
            raise InputError(
                f"there is no per-sample field {name!r}, only {list(self._batch.per_sample)}; "
                "add it to the rollouts before planning them"
            )
        return self._take(self._batch.per_sample[name], np.array(self.owned_samples, np.int64))

    def spread(self, values: Tensor) -> Tensor:
        """Repeat `[owned samples, ...]` along each sample, into `[local tokens, ...]`.

        Differentiable, and collective over the group. Padding gets 0.
        """
        require_rows("spread", values, len(self.owned_samples), "owned sample")
        if self.layout.group.size > 1:
            values = from_owner(values, self.layout.group, self._pack_samples)
        filled = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return keep_rows(filled[self.documents], ~self.padding_mask)

    def _along(self, name: str, places: NDArray[np.int64]) -> Tensor:
        batch = self._batch
        if name in batch.per_token:
            return self._take(batch.per_token[name], places)
        if name in batch.per_sample:
            samples = np.where(places == NOWHERE, NOWHERE, self._sample_places)
            return self._take(batch.per_sample[name], samples)
        raise InputError(
            f"there is no field {name!r}, only {[*batch.per_token, *batch.per_sample]}; "
            "add it to the rollouts before planning them"
        )

    def _take(self, values: Tensor, places: NDArray[np.int64]) -> Tensor:
        index = torch.from_numpy(places)
        return upload(keep_rows(values[index], index != NOWHERE), self.tokens.device)
