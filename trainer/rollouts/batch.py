"""Samples in memory: as a user submits them, and checked and laid end to end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError

from ..loader.fields import as_host_tensor

Column = Sequence[Any] | Tensor | NDArray[Any]  # one entry per sample: a tensor, array or list


@dataclass(eq=False)
class Rollouts:
    """A batch of samples. Every attribute has one entry per sample, and may be changed freely.

    Nothing here is shifted: entry t of a mask or a field describes token t of its sample. So a
    token's log-probability stands at that token's index, and entry 0 is never a label's.

    Attributes:
        tokens: Each sample's ids, prompt and completion together, without padding.
        loss_masks: True on the tokens to train on; None trains on all.
        per_token: Named fields, each `[sample's tokens, ...]` per sample, of any dtype.
        per_sample: Named fields, each `[samples, ...]`, of any dtype.
        ties: An integer label for each sample. Samples with equal labels share a microbatch, so
            one rank owns them all. A label means the same on every rank that shares samples.
    """

    tokens: Column
    loss_masks: Column | None = None
    per_token: dict[str, Column] = field(default_factory=dict)
    per_sample: dict[str, Column] = field(default_factory=dict)
    ties: Column | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def select(self, indices: Iterable[int]) -> Rollouts:
        """These samples in this order, such as one minibatch. Booleans are a mask."""
        chosen = _positions(indices, len(self))
        for index in chosen:
            if not 0 <= index < len(self):
                raise InputError(f"there is no sample {index} among {len(self)}; count from 0")

        def take(column: Column) -> Column:
            return [column[index] for index in chosen]

        return Rollouts(
            take(self.tokens),
            None if self.loss_masks is None else take(self.loss_masks),
            {name: take(column) for name, column in self.per_token.items()},
            {
                name: column[torch.tensor(chosen, dtype=torch.int64)]
                if isinstance(column, Tensor)
                else take(column)
                for name, column in self.per_sample.items()
            },
            None if self.ties is None else take(self.ties),
        )


def _positions(indices: Iterable[Any], samples: int) -> list[int]:
    values = [each.tolist() if hasattr(each, "tolist") else each for each in indices]
    kinds = set(map(type, values))
    if kinds == {bool}:
        if len(values) != samples:
            raise InputError(f"the mask has {len(values)} entries for {samples} samples")
        return [index for index, kept in enumerate(values) if kept]
    if not all(issubclass(kind, int) and kind is not bool for kind in kinds):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise InputError(f"cannot select by {names}; give only indices, or a boolean per sample")
    return values


@dataclass(frozen=True, eq=False)
class FlatBatch:
    """A checked copy of some `Rollouts` on the host, with the samples' tokens end to end."""

    lengths: Tensor
    tokens: Tensor
    loss_mask: Tensor
    per_token: Mapping[str, Tensor]
    per_sample: Mapping[str, Tensor]
    ties: Tensor | None = None

    @classmethod
    def of(cls, rollouts: Rollouts) -> FlatBatch:
        if not isinstance(rollouts, Rollouts):
            raise InputError(f"expected Rollouts(tokens, ...), got {type(rollouts).__name__}")
        samples = _tensors("tokens", rollouts.tokens, len(rollouts))
        if not samples:
            raise InputError("the batch has no samples; submit at least one")
        for index, ids in enumerate(samples):
            if ids.ndim != 1 or not len(ids) or not _is_integer(ids):
                raise InputError(
                    f"the tokens of sample {index} are {ids.dtype} of shape {list(ids.shape)}; "
                    "give one or more integer ids, in one dimension"
                )
        lengths = [len(ids) for ids in samples]
        tokens = torch.cat([ids.long() for ids in samples])
        for name in (*rollouts.per_token, *rollouts.per_sample):
            if not isinstance(name, str):
                raise InputError(f"a field is named {name!r}; use a string")
            if name in rollouts.per_token and name in rollouts.per_sample:
                raise InputError(f"{name!r} is both a per-token and a per-sample field; rename one")
        return cls(
            torch.tensor(lengths),
            tokens,
            _loss_mask(rollouts.loss_masks, lengths),
            {
                name: _per_token(f"per_token[{name!r}]", column, lengths)
                for name, column in sorted(rollouts.per_token.items())
            },
            {
                name: _per_sample(f"per_sample[{name!r}]", column, len(lengths))
                for name, column in sorted(rollouts.per_sample.items())
            },
            None if rollouts.ties is None else _ties(rollouts.ties, len(lengths)),
        )

    @classmethod
    def from_columns(cls, columns: Mapping[str, Tensor]) -> FlatBatch:
        """The inverse of `columns`."""
        per_token, per_sample = (
            {key.removeprefix(kind): each for key, each in columns.items() if key.startswith(kind)}
            for kind in ("per_token.", "per_sample.")
        )
        lengths, tokens, mask = columns["lengths"], columns["tokens"], columns["loss_masks"]
        return cls(lengths, tokens, mask, per_token, per_sample, columns.get("ties"))

    def columns(self) -> dict[str, Tensor]:
        """Every tensor, under the name that messages give it."""
        return (
            {"lengths": self.lengths, "tokens": self.tokens, "loss_masks": self.loss_mask}
            | {f"per_token.{name}": values for name, values in self.per_token.items()}
            | {f"per_sample.{name}": values for name, values in self.per_sample.items()}
            | ({} if self.ties is None else {"ties": self.ties})
        )

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        starts: NDArray[np.int64] = (self.lengths.cumsum(0) - self.lengths).numpy()
        return starts

    def read_row(self, dataset: int, row: int, start: int, length: int) -> Row:
        span = slice(self.starts[row] + start, self.starts[row] + start + length)
        return Row(
            self.tokens.numpy()[span],
            self.loss_mask.numpy()[span],
            per_token={name: values[span] for name, values in self.per_token.items()},
            per_sample={name: values[row] for name, values in self.per_sample.items()},
        )

    def rows(self) -> list[Row]:
        """Every sample's tokens and mask, without its fields."""
        columns = (
            np.split(each.numpy(), self.starts[1:]) for each in (self.tokens, self.loss_mask)
        )
        return list(map(Row, *columns))

    def split(self, values: Tensor) -> list[Tensor]:
        """Values laid out like `tokens`, as one tensor per sample."""
        return list(values.split(self.lengths.tolist()))

    def rollouts(self) -> Rollouts:
        return Rollouts(
            self.split(self.tokens),
            self.split(self.loss_mask),
            {name: self.split(values) for name, values in self.per_token.items()},
            dict(self.per_sample),
            self.ties,
        )


def _is_integer(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool)


def _tensors(name: str, column: Column, samples: int) -> list[Tensor]:
    try:
        tensors = [as_host_tensor(entry) for entry in column]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must hold numbers, one entry per sample: {error}") from None
    if len(tensors) != samples:
        raise InputError(f"{name} has {len(tensors)} entries for {samples} samples; give one each")
    return tensors


def _join(name: str, parts: Sequence[Tensor]) -> Tensor:
    """Mixed dtypes are promoted, as `[1, 0.5]` must be."""
    for index, part in enumerate(parts):
        if part.shape[1:] != parts[0].shape[1:]:
            raise InputError(
                f"{name} has entries of shape {list(part.shape[1:])} in sample {index} and "
                f"{list(parts[0].shape[1:])} in sample 0; make them equal"
            )
    return torch.cat(list(parts))


def _per_sample(name: str, column: Column, samples: int) -> Tensor:
    return _join(name, [entry[None] for entry in _tensors(name, column, samples)])


def _per_token(name: str, column: Column, lengths: Sequence[int]) -> Tensor:
    parts = _tensors(name, column, len(lengths))
    for index, (part, length) in enumerate(zip(parts, lengths, strict=True)):
        if part.shape[:1] != (length,):
            raise InputError(
                f"{name} has shape {list(part.shape)} in sample {index}, which has {length} "
                "tokens; give one entry per token, unshifted and unpadded, with zeros in front "
                "for the prompt or the first token"
            )
    return _join(name, parts)


def _ties(column: Column, samples: int) -> Tensor:
    labels = _per_sample("ties", column, samples)
    if labels.ndim != 1 or not _is_integer(labels):
        raise InputError(
            f"ties are {labels.dtype} of shape {list(labels.shape)}; give one integer for each "
            "sample, and equal ones to samples that must share a microbatch"
        )
    return labels.long()


def _loss_mask(masks: Column | None, lengths: Sequence[int]) -> Tensor:
    if masks is None:
        return torch.ones(sum(lengths), dtype=torch.bool)
    mask = _per_token("loss_masks", masks, lengths)
    if mask.ndim != 1 or not ((mask == 0) | (mask == 1)).all():
        raise InputError(
            "loss_masks must hold one 0 or 1 per token; put weights in a per-token field"
        )
    return mask.bool()
