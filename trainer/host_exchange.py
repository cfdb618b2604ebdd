"""Moves host tensors between ranks bit for bit, whatever their dtype, and without pickle."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
import xxhash
from torch import Tensor

from scheduler_service.errors import InputError
from scheduler_service.job import first_difference
from scheduler_service.planning import Plan
from scheduler_service.planning.plan import plan_from_json

from .agreement import Agreement, RankError, most_common

Kind = list[Any]  # a tensor's dtype and trailing dimensions, as JSON


def kind_of(values: Tensor) -> Kind:
    return [str(values.dtype).removeprefix("torch."), *values.shape[1:]]


def zeros(rows: int, kind: Kind) -> Tensor:
    return torch.zeros(rows, *kind[1:], dtype=getattr(torch, kind[0]), device="cpu")


def digest(values: Tensor) -> str:
    content = xxhash.xxh3_64_hexdigest(as_bytes(values).flatten().numpy().data)
    return f"{kind_of(values)} with hash {content}"


def meet(agreement: Agreement, call: str, note: Any) -> list[Any]:
    """Every rank's note, once it is clear that all of them are in the same call."""
    calls, notes = zip(*agreement.gather([call, note]), strict=True)
    usual = most_common(calls)
    for rank, theirs in enumerate(calls):
        if theirs != calls[usual]:
            raise RankError(
                f"rank {rank} called {theirs} while rank {usual} called {calls[usual]}; "
                "make the same calls, in the same order, on every rank"
            )
    return list(notes)


def common_kinds(kinds: Sequence[Mapping[str, Kind] | None]) -> Mapping[str, Kind] | None:
    """The columns that ranks are about to merge. None stands for a rank that brings nothing."""
    bringing = [(rank, theirs) for rank, theirs in enumerate(kinds) if theirs is not None]
    if not bringing:
        return None
    usual, expected = bringing[most_common([theirs for _, theirs in bringing])]
    for rank, theirs in bringing:
        if difference := first_difference(theirs, expected):
            name, odd, right = difference
            raise InputError(
                f"{name} is {odd or 'missing'} on rank {rank} and {right or 'missing'} on rank "
                f"{usual}; give the same fields, dtypes and trailing dimensions on every rank"
            )
    return expected


def merge(agreement: Agreement, values: Tensor) -> Tensor:
    """Complete, in place, a tensor of zeros in which each entry was written by at most one rank.

    A sum of bytes is then exact. Unlike an all-gather it needs no padding to the largest share,
    which is the whole batch when one rank brings everything.
    """
    if values.numel():
        agreement.all_reduce(as_bytes(values))
    return values


def concatenate(
    agreement: Agreement, own: Tensor | None, rows: Sequence[int], kind: Kind
) -> Tensor:
    """All ranks' tensors in rank order, where rank r brings `rows[r]` rows."""
    whole = zeros(sum(rows), kind)
    if own is not None:
        whole.split(list(rows))[agreement.rank].copy_(own)
    return merge(agreement, whole)


def concatenate_columns(agreement: Agreement, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each named tensor of all ranks, joined in rank order. A rank may bring none."""
    kinds = {name: kind_of(values) for name, values in own.items()} or None
    rows = {name: len(values) for name, values in own.items()}
    notes = meet(agreement, "share", {"kinds": kinds, "rows": rows})
    common = common_kinds([note["kinds"] for note in notes])
    if common is None:
        raise InputError("no rank has any samples to share; submit at least one")
    return {
        name: concatenate(agreement, own.get(name), [n["rows"].get(name, 0) for n in notes], kind)
        for name, kind in common.items()
    }


def plan_once(agreement: Agreement, make: Callable[[], Plan]) -> Plan:
    """Rank 0's plan. So ranks cannot differ, and a service gets one call and not one each."""
    text = None
    with agreement.together():
        if agreement.rank == 0:
            encoded = json.dumps(asdict(make()), default=int).encode()
            text = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
    sizes = agreement.gather(0 if text is None else len(text))
    fields = json.loads(concatenate(agreement, text, sizes, ["uint8"]).numpy().tobytes())
    return plan_from_json(fields)


def as_bytes(values: Tensor) -> Tensor:
    """`[rows, bytes]`, which torch can index and add whatever the dtype; a view if contiguous."""
    width = values.shape[1:].numel() * values.element_size()
    if not values.numel():
        return torch.empty(len(values), width, dtype=torch.uint8, device="cpu")
    flat = values.contiguous().as_strided([values.numel()], [1])
    return flat.view(torch.uint8).view(-1, width)
