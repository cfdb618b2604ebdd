"""The named fields of a pack's rows, such as advantages or old log-probabilities."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.job import first_difference

from ..host_exchange import Kind, kind_of, zeros

Kinds = dict[str, dict[str, Kind]]  # by "per_token" or "per_sample", then by name; empty if none


class Fields:
    """A pack's fields in host memory, concatenated to `[real tokens, ...]` and `[samples, ...]`.

    It is no dataclass, or FSDP would cast the tensors of a microbatch that is passed to a model.
    """

    def __init__(
        self,
        per_token: Mapping[str, Tensor] | None = None,
        per_sample: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.per_token, self.per_sample = per_token or {}, per_sample or {}

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Fields:
        if not any(row.per_token or row.per_sample for row in rows):
            return cls()
        each = [
            cls(
                {name: as_host_tensor(values) for name, values in row.per_token.items()},
                {name: as_host_tensor(value)[None] for name, value in row.per_sample.items()},
            )
            for row in rows
        ]
        require_same_fields([fields.kinds() for fields in each])
        return cls(
            {name: torch.cat([f.per_token[name] for f in each]) for name in each[0].per_token},
            {name: torch.cat([f.per_sample[name] for f in each]) for name in each[0].per_sample},
        )

    @classmethod
    def blank(cls, kinds: Kinds) -> Fields:
        """One entry of zeros in each field."""
        return cls(**{to: {n: zeros(1, kind) for n, kind in kinds[to].items()} for to in kinds})

    def kinds(self) -> Kinds:
        if not (self.per_token or self.per_sample):
            return {}
        return {to: {n: kind_of(v) for n, v in held.items()} for to, held in vars(self).items()}


def require_same_fields(kinds: Sequence[Kinds]) -> None:
    for other in kinds[1:]:
        if difference := first_difference(kinds[0], other):
            name, one, another = difference
            raise InputError(
                f"{name} is {one or 'missing'} in one row and {another or 'missing'} in another; "
                "give every row the same fields, dtypes and trailing dimensions"
            )


def as_host_tensor(values: Any) -> Tensor:
    # torch warns of read-only arrays and refuses reversed ones, so take a copy of an array.
    own = values.copy() if isinstance(values, np.ndarray) else values
    return torch.as_tensor(own).detach().cpu()
