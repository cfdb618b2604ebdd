"""The columns of a dataset that go with its samples into a pack, for a `TokenLoss` to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError

from ...agreement import Agreement
from ...loader.fields import as_host_tensor


@dataclass(frozen=True)
class FieldColumns:
    """They bypass the collator. The text of an error completes a sentence about the row."""

    per_sample: Sequence[str] = ()
    per_token: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.per_sample, *self.per_token]

    def removed_from(self, example: Any) -> Any:
        if not (names := self.names):
            return example
        for name in names:
            if not isinstance(example, Mapping) or name not in example:
                raise InputError(
                    f"has no column {name!r} for token_loss; add it, and turn off packing, which "
                    "keeps only tokens and labels"
                )
        return {name: value for name, value in example.items() if name not in names}

    def added_to(self, samples: dict[int, Row], example: Any) -> dict[int, Row]:
        """`samples` are the example's, by where each starts. All get its per-sample values."""
        if not self.names:
            return samples
        length = sum(len(sample.tokens) for sample in samples.values())
        per_sample = {name: _numbers(example, name) for name in self.per_sample}
        per_token = {name: _along_tokens(example, name, length) for name in self.per_token}
        return {
            start: sample._replace(
                per_sample=per_sample,
                per_token={n: v[start : start + len(sample.tokens)] for n, v in per_token.items()},
            )
            for start, sample in samples.items()
        }


class FieldTypes:
    """One dtype for each field. Only Arrow data has a schema, and other rows may mix 1 with 0.5."""

    def __init__(self) -> None:
        self._types: dict[str, torch.dtype] = {}

    def promoted(self, row: dict[int, Row]) -> dict[int, Row]:
        """Casts a row's fields to the dtypes that hold its values and those of all earlier rows."""

        def cast(fields: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: each.to(self._promote(name, each.dtype)) for name, each in fields.items()}

        return {
            start: each._replace(per_sample=cast(each.per_sample), per_token=cast(each.per_token))
            for start, each in row.items()
        }

    def agree(self, agreement: Agreement) -> None:
        """Collective. Takes in the dtypes of the rows that other ranks have read."""
        for theirs in agreement.gather(self._types):
            for name, dtype in theirs.items():
                self._promote(name, getattr(torch, dtype.removeprefix("torch.")))

    def _promote(self, name: str, dtype: torch.dtype) -> torch.dtype:
        self._types[name] = torch.promote_types(self._types.get(name, dtype), dtype)
        return self._types[name]


def with_common_types(rows: list[dict[int, Row]]) -> list[dict[int, Row]]:
    """Gives each field one dtype in these rows."""
    types = FieldTypes()
    for row in rows:
        types.promoted(row)
    return [types.promoted(row) for row in rows]


def _numbers(example: Mapping[str, Any], name: str) -> Tensor:
    try:
        values = as_host_tensor(example[name])
    except (TypeError, ValueError, RuntimeError):
        values = torch.tensor(torch.nan)
    if values.isnan().any():
        raise InputError(f"has {example[name]!r:.40} in {name!r}; give numbers, and no NaN or None")
    return values


def _along_tokens(example: Mapping[str, Any], name: str, length: int) -> Tensor:
    values = _numbers(example, name)
    is_real = np.asarray(example.get("attention_mask", ())) != 0
    if values.shape[:1] == is_real.shape:  # the row may be stored with padding
        values = values[is_real]
    if values.shape[:1] != (length,):
        raise InputError(
            f"has {length} tokens, and {name!r} of shape {list(values.shape)}; give one value for "
            "each token, and cut it wherever max_length or data_collator cuts the tokens"
        )
    return values
