"""A global batch of prompts with their completions, as every rank holds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ... import host_exchange as exchange
from ...agreement import Agreement
from ...device import upload
from ...loader.packing import PackedMicrobatch
from ...rollouts.batch import FlatBatch


@dataclass(eq=False)
class Completions:
    """Samples that each end in a completion, in host memory and without padding.

    The completions' tokens are laid end to end over the whole batch, without the prompts. A
    token's "flat index" is its position in that order, which per-token fields and outputs follow.

    Attributes:
        samples: The tokens and loss masks of the whole samples, prompts included.
        lengths: `[samples]`, the number of tokens in each completion, which may be 0.
        per_token: Named fields of `[completion tokens, ...]`.
        per_sample: Named fields of `[samples, ...]`.
    """

    samples: FlatBatch
    lengths: Tensor
    per_token: dict[str, Tensor]
    per_sample: dict[str, Tensor]

    @classmethod
    def from_padded(
        cls,
        tokens: Tensor,
        is_real: Tensor,
        is_completion: Tensor,
        is_target: Tensor,
        per_token: Mapping[str, Tensor],
        per_sample: Mapping[str, Tensor],
    ) -> Completions:
        """The first four are `[samples, padded length]`, and `per_token` is flat already.

        `is_real` is false on padding. A completion must be the end of its sample.
        """
        totals, lengths = is_real.sum(1).cpu(), is_completion.sum(1).cpu()
        if (lengths >= totals).any():
            raise InputError("a prompt has no tokens, so nothing predicts its completion; drop it")
        samples = FlatBatch(totals, tokens[is_real].long().cpu(), is_target[is_real].cpu(), {}, {})
        on_host = (
            {name: values.detach().cpu() for name, values in fields.items()}
            for fields in (per_token, per_sample)
        )
        return cls(samples, lengths, *on_host)

    @classmethod
    def of_all_ranks(cls, parts: Sequence[Completions], agreement: Agreement) -> Completions:
        """Joins the parts that each rank brings, in rank order. Collective over the world."""
        each = [part._columns() for part in parts]
        own = {name: torch.cat([part[name] for part in each]) for name in each[0]} if each else {}
        columns = exchange.concatenate_columns(agreement, own)
        fields = FlatBatch.from_columns(columns)
        samples = FlatBatch(fields.lengths, fields.tokens, fields.loss_mask, {}, {})
        return cls(
            samples, columns["completion_lengths"], dict(fields.per_token), dict(fields.per_sample)
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def indices_of(self, samples: Tensor) -> Tensor:
        """The flat indices of these samples' completion tokens."""
        lengths = self.lengths[samples]
        shifts = self._ends[samples] - lengths.cumsum(0)
        return shifts.repeat_interleave(lengths) + torch.arange(int(lengths.sum()))

    def locate(self, microbatch: PackedMicrobatch) -> tuple[Tensor, Tensor]:
        """The positions in this rank's shard that have a label, and those labels' flat indices."""
        rows = microbatch._target_rows()
        if microbatch.samples is None:
            return rows, rows
        # A completion ends where its sample does, and each position's label is the next token.
        shifts = (self._ends - self.samples.lengths + 1).numpy()[microbatch.samples.rows]
        indices = upload(shifts, rows.device)[microbatch.documents[rows]]
        return rows, indices + microbatch.positions[rows]

    def pad(self, values: Tensor, samples: Tensor, width: int | None = None) -> Tensor:
        """Pads these samples' flat values with zeros, to `[samples, width, ...]`.

        By default the width is that of the longest completion. Differentiable.
        """
        lengths = self.lengths[samples]
        width = width or max([1, *lengths.tolist()])
        is_real = (torch.arange(width) < lengths[:, None]).to(values.device)
        return values.new_zeros(*is_real.shape, *values.shape[1:]).index_put((is_real,), values)

    def fields(self, samples: Tensor, device: torch.device) -> dict[str, Tensor]:
        """These samples' fields on the device, with the per-token ones padded."""
        indices = self.indices_of(samples)
        return {
            name: self.pad(values[indices].to(device), samples)
            for name, values in self.per_token.items()
        } | {name: values[samples].to(device) for name, values in self.per_sample.items()}

    @cached_property
    def _ends(self) -> Tensor:
        return self.lengths.cumsum(0)

    def _columns(self) -> dict[str, Tensor]:
        own = self.samples
        fields = FlatBatch(own.lengths, own.tokens, own.loss_mask, self.per_token, self.per_sample)
        return fields.columns() | {"completion_lengths": self.lengths}
