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

    The completions' tokens are numbered end to end over the whole batch, and such a number is
    called a slot. A model's outputs are kept by slot too.

    Attributes:
        samples: Their tokens and targets. Its fields are empty.
        widths: `[samples]`, the number of tokens in each completion, which may be 0.
        per_token: Named fields of `[slots, ...]`.
        per_sample: Named fields of `[samples, ...]`.
    """

    samples: FlatBatch
    widths: Tensor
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
        """The first four are `[samples, padded length]`. A completion ends its sample."""
        lengths, widths = is_real.sum(1).cpu(), is_completion.sum(1).cpu()
        if (widths >= lengths).any():
            raise InputError("a prompt has no tokens, so nothing predicts its completion; drop it")
        samples = FlatBatch(lengths, tokens[is_real].long().cpu(), is_target[is_real].cpu(), {}, {})
        on_host = (
            {name: values.detach().cpu() for name, values in fields.items()}
            for fields in (per_token, per_sample)
        )
        return cls(samples, widths, *on_host)

    @classmethod
    def of_all_ranks(cls, parts: Sequence[Completions], agreement: Agreement) -> Completions:
        """Joins the parts that each rank brings, in rank order. Collective over the world."""
        each = [part._columns() for part in parts]
        own = {name: torch.cat([part[name] for part in each]) for name in each[0]} if each else {}
        columns = exchange.concatenate_columns(agreement, own)
        fields = FlatBatch.from_columns(columns)
        samples = FlatBatch(fields.lengths, fields.tokens, fields.loss_mask, {}, {})
        return cls(samples, columns["widths"], dict(fields.per_token), dict(fields.per_sample))

    def __len__(self) -> int:
        return len(self.widths)

    @property
    def slots(self) -> int:
        return int(self.widths.sum())

    def slots_of(self, samples: Tensor) -> Tensor:
        """The slots of these samples' completions, end to end."""
        widths = self.widths[samples]
        shifts = self._ends[samples] - widths.cumsum(0)
        return shifts.repeat_interleave(widths) + torch.arange(int(widths.sum()))

    def locate(self, microbatch: PackedMicrobatch) -> tuple[Tensor, Tensor]:
        """This rank's rows that have a label, and the slots of those labels, on the device."""
        rows = microbatch._target_rows()
        if microbatch.samples is None:
            return rows, rows
        # A completion's slots end where its sample does, and a row predicts the next token.
        shifts = (self._ends - self.samples.lengths + 1).numpy()[microbatch.samples.rows]
        slots = upload(shifts, rows.device)[microbatch.documents[rows]]
        return rows, slots + microbatch.positions[rows]

    def pad(self, values: Tensor, samples: Tensor, width: int | None = None) -> Tensor:
        """From one entry for each of `slots_of(samples)` to `[samples, width, ...]`, with zeros.

        By default the width is that of the longest completion. Differentiable.
        """
        widths = self.widths[samples]
        width = width or max([1, *widths.tolist()])
        is_real = (torch.arange(width) < widths[:, None]).to(values.device)
        return values.new_zeros(*is_real.shape, *values.shape[1:]).index_put((is_real,), values)

    def fields(self, samples: Tensor, device: torch.device) -> dict[str, Tensor]:
        """These samples' fields on the device, with the per-token ones padded."""
        slots = self.slots_of(samples)
        return {
            name: self.pad(values[slots].to(device), samples)
            for name, values in self.per_token.items()
        } | {name: values[samples].to(device) for name, values in self.per_sample.items()}

    @cached_property
    def _ends(self) -> Tensor:
        return self.widths.cumsum(0)

    def _columns(self) -> dict[str, Tensor]:
        own = self.samples
        fields = FlatBatch(own.lengths, own.tokens, own.loss_mask, self.per_token, self.per_sample)
        return fields.columns() | {"widths": self.widths}
