"""Applies the columns beside the tokens: padding, loss masks and boundaries of packed documents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scheduler_service.data.formats.columns import (
    DOCUMENT_LENGTHS,
    DOCUMENT_NUMBERS,
    DOCUMENT_STARTS,
    LOSS_MASKS,
    role_of,
)
from scheduler_service.data.formats.lists import Lists
from scheduler_service.errors import InputError

_IGNORED_LABEL = -100

Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Origin:
    """The numbers that some rows have in their file."""

    path: Path
    row_word: str
    rows: range | Indices

    def slice(self, start: int, count: int) -> Origin:
        return Origin(self.path, self.row_word, self.rows[start : start + count])

    def numbers(self) -> Indices:
        rows = self.rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, {self.row_word} {self.rows[row]}: {message}")


class TokenRows:
    """The tokens of some rows, end to end. A token is known by its index in `values`."""

    def __init__(self, name: str, lists: Lists, origin: Origin) -> None:
        self.name, self.origin = name, origin
        self.lengths = lists.lengths()
        self.ends = np.cumsum(self.lengths)
        self.starts = self.ends - self.lengths
        self.values, valid = lists.flat()
        if valid is not None:
            self.refuse(~valid, f"column {name!r} holds a null token; remove it, or drop the row")

    def row_of(self, tokens: Indices) -> Indices:
        return self.ends.searchsorted(tokens, side="right")

    def refuse(self, wrong: Flags, message: str) -> None:
        """Raises an error for the row of the first token that is flagged, if any is."""
        if wrong.any():
            raise self.origin.error(int(self.row_of(np.array([wrong.argmax()]))[0]), message)


class Documents(NamedTuple):
    rows: Indices
    lengths: Indices
    starts: Indices | None  # within the row; None if padding interrupts some document
    kept: Flags | None  # per token; None: no padding
    targets: Flags | None  # per kept token


def find_documents(tokens: TokenRows, beside: Mapping[str, Lists]) -> Documents:
    """The documents that rows hold once padding is taken out, and their targets."""
    kept, begins = _layout(tokens, beside)
    targets = _targets(tokens, beside, kept, begins)
    firsts = np.flatnonzero(begins)
    if kept is None:
        rows = tokens.row_of(firsts)
        lengths = np.diff(firsts, append=len(begins))
        return Documents(rows, lengths, firsts - tokens.starts[rows], None, targets)
    places = np.flatnonzero(kept)
    kept_before = places.searchsorted(firsts)
    lengths = np.diff(kept_before, append=len(places))
    kept_before, lengths = kept_before[lengths > 0], lengths[lengths > 0]
    firsts, lasts = places[kept_before], places[kept_before + lengths - 1]
    rows = tokens.row_of(firsts)
    starts = firsts - tokens.starts[rows] if np.array_equal(lasts - firsts + 1, lengths) else None
    return Documents(rows, lengths, starts, kept, None if targets is None else targets[kept])


def _layout(tokens: TokenRows, beside: Mapping[str, Lists]) -> tuple[Flags | None, Flags]:
    """Which tokens are not padding (None: all), and which begin a document."""
    kept = None
    begins = np.zeros(len(tokens.values), np.bool_)
    begins[tokens.starts[tokens.lengths > 0]] = True
    for name, lists in beside.items():
        role = role_of(name)
        if role == "attention_mask":
            mask = _per_token(tokens, name, lists)
            if mask.dtype.kind == "f" or mask.min(initial=0) < 0:
                wrong = (mask < 0) | (mask != np.floor(mask))
                tokens.refuse(wrong, f"{name!r} must be 1 on tokens and 0 on padding; rewrite it")
            kept = None if mask.all() else mask != 0
            if mask.max(initial=0) > 1:  # packers number the documents 1, 2, 3 in this mask
                begins[1:] |= mask[1:] != mask[:-1]
        elif role in DOCUMENT_NUMBERS:
            numbers = _per_token(tokens, name, lists)
            begins[1:] |= numbers[1:] != numbers[:-1]
        elif role == "position_ids":
            positions = _per_token(tokens, name, lists)
            restarts = positions[1:] <= positions[:-1]
            begins[1:] |= restarts if kept is None else restarts & kept[1:]
        elif role in DOCUMENT_LENGTHS + DOCUMENT_STARTS:
            begins[_listed_starts(tokens, name, lists, kept)] = True
    return kept, begins


def _listed_starts(tokens: TokenRows, name: str, lists: Lists, kept: Flags | None) -> Indices:
    """The first token of each document, from a list of lengths or of starts in each row."""
    counts = lists.lengths()
    values = _numbers(tokens, name, lists).astype(np.int64)
    rows = np.repeat(np.arange(len(counts)), counts)
    firsts = np.cumsum(counts) - counts
    wrong = (counts == 0) & (tokens.lengths > 0)
    wrong[rows[values < 0]] = True
    row_starts = tokens.starts
    if role_of(name) in DOCUMENT_LENGTHS:
        sums = np.concatenate(([0], np.cumsum(values)))
        totals, offsets = sums[firsts + counts] - sums[firsts], sums[:-1] - sums[firsts[rows]]
        covers_row = totals == tokens.lengths
        if kept is not None and len(places := np.flatnonzero(kept)):  # lengths may omit padding
            first, end = places.searchsorted(tokens.starts), places.searchsorted(tokens.ends)
            row_starts = np.where(covers_row, row_starts, places[first.clip(max=len(places) - 1)])
            covers_row |= totals == end - first
        wrong |= ~covers_row
    else:
        offsets = values
        wrong[counts > 0] |= values[firsts[counts > 0]] != 0
        wrong[rows[values > tokens.lengths[rows]]] = True
        wrong[rows[1:][(values[1:] < values[:-1]) & (rows[1:] == rows[:-1])]] = True
    if wrong.any():
        row = int(wrong.argmax())
        raise tokens.origin.error(
            row,
            f"{name!r} is {values[rows == row][:8].tolist()}, which does not divide the row's "
            f"{tokens.lengths[row]} tokens into documents; pack it again, or use unpacked data",
        )
    starts: Indices = row_starts[rows] + offsets
    return starts[starts < tokens.ends[rows]]


def _targets(
    tokens: TokenRows, beside: Mapping[str, Lists], kept: Flags | None, begins: Flags
) -> Flags | None:
    """A token is a target when every mask says so."""
    targets = None
    for name, lists in beside.items():
        role = role_of(name)
        if role == "labels":
            mask = _mask_of_labels(tokens, name, _per_token(tokens, name, lists), kept)
        elif role == "shift_labels":
            next_labels = _per_token(tokens, name, lists).astype(np.int64)
            labels = np.where(begins, _IGNORED_LABEL, np.roll(next_labels, 1))
            mask = _mask_of_labels(tokens, name, labels, kept)
        elif role in LOSS_MASKS:
            values = _per_token(tokens, name, lists)
            mask = values != 0
            tokens.refuse(
                mask & (values != 1),
                f"{name!r} holds values other than 0 and 1; weights are not applied, so cast it",
            )
            if role == "loss_mask" and any(role_of(other) == "seq_start_id" for other in beside):
                _refuse_rolled_mask(tokens, name, mask, begins)
        else:
            continue
        targets = mask if targets is None else targets & mask
    return targets


def _mask_of_labels(
    tokens: TokenRows, name: str, labels: NDArray[Any], kept: Flags | None
) -> Flags:
    mask: Flags = labels != _IGNORED_LABEL
    wrong = mask & (labels != tokens.values)
    if kept is not None:
        wrong &= kept
    if wrong.any():
        at = int(wrong.argmax())
        row = int(tokens.row_of(np.array([at]))[0])
        start, end = tokens.starts[row], tokens.ends[row] - 1
        follows = labels[start:end] == tokens.values[start + 1 : end + 1]
        shifted = follows.any() and (follows | ~mask[start:end]).all()
        raise tokens.origin.error(
            row,
            f"{name!r} has {labels[at]} at position {at - start}, where {tokens.name!r} has "
            f"{tokens.values[at]}{'; the labels look already shifted' if shifted else ''}. "
            f"A label must be its own token or {_IGNORED_LABEL}, as the shift is made in training: "
            f"rewrite {name!r} that way, or remove the column",
        )
    return mask


def _refuse_rolled_mask(tokens: TokenRows, name: str, mask: Flags, begins: Flags) -> None:
    """NeMo's packer moves the mask one token earlier, which leaves every document ending in 0."""
    if mask.any() and not mask[np.roll(begins, -1)].any():
        tokens.refuse(
            mask,
            f"every document's {name!r} ends in 0, so it looks shifted to the labels, as NeMo "
            "packs it. Use the data from before packing; or move the mask one token later, if "
            "it is shifted, and name it 'label_mask'",
        )


def _per_token(tokens: TokenRows, name: str, lists: Lists) -> NDArray[Any]:
    lengths = lists.lengths()
    wrong = (lengths != tokens.lengths) & (tokens.lengths > 0)
    if wrong.any():
        row = int(wrong.argmax())
        raise tokens.origin.error(
            row,
            f"{name!r} has {lengths[row]} entries but {tokens.name!r} has {tokens.lengths[row]} "
            "tokens; give it one entry per token, or remove the column",
        )
    values = _numbers(tokens, name, lists)
    if len(values) != len(tokens.values):  # a skipped row has entries
        return values[np.repeat(tokens.lengths > 0, lengths)]
    return values


def _numbers(tokens: TokenRows, name: str, lists: Lists) -> NDArray[Any]:
    type = lists.values.type
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null)
    if not any(is_kind(type) for is_kind in kinds):
        raise tokens.origin.error(0, f"{name!r} holds {type}; cast it to integers, or remove it")
    values, valid = lists.flat()
    if valid is not None and not valid.all():
        row = np.cumsum(lists.lengths()).searchsorted(valid.argmin(), side="right")
        raise tokens.origin.error(int(row), f"{name!r} holds a null; fill it, or remove the column")
    return values
