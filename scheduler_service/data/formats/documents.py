"""Applies the columns beside the tokens: padding, loss masks and boundaries of packed documents."""

from __future__ import annotations

from collections.abc import Collection, Mapping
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
_NAMED_MASK = "named"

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
    unmarked_padding: bool  # some padding looked like documents, as no attention mask marked it


def find_documents(
    tokens: TokenRows, beside: Mapping[str, Lists], named_masks: Collection[str], renumber: bool
) -> Documents:
    """The documents that rows hold once padding is taken out, and their targets."""
    roles = {name: _NAMED_MASK if name in named_masks else role_of(name) for name in beside}
    kept, begins = _layout(tokens, beside, roles)
    targets = _targets(tokens, beside, roles, kept, begins)
    padding = _unmarked_padding(tokens, beside, roles, kept, begins, targets)
    if padding is not None:
        kept = ~padding if kept is None else kept & ~padding
    for name, role in roles.items():
        if role == "position_ids" and not renumber:
            _check_positions(tokens, name, _per_token(tokens, name, beside[name]), kept, begins)
    firsts = np.flatnonzero(begins)
    if kept is None:
        rows = tokens.row_of(firsts)
        lengths = np.diff(firsts, append=len(begins))
        return Documents(rows, lengths, firsts - tokens.starts[rows], None, targets, False)
    indices = np.flatnonzero(kept)
    kept_before = indices.searchsorted(firsts)
    lengths = np.diff(kept_before, append=len(indices))
    kept_before, lengths = kept_before[lengths > 0], lengths[lengths > 0]
    firsts, lasts = indices[kept_before], indices[kept_before + lengths - 1]
    rows = tokens.row_of(firsts)
    starts = firsts - tokens.starts[rows] if np.array_equal(lasts - firsts + 1, lengths) else None
    targets = None if targets is None else targets[kept]
    return Documents(rows, lengths, starts, kept, targets, padding is not None)


def _layout(
    tokens: TokenRows, beside: Mapping[str, Lists], roles: Mapping[str, str]
) -> tuple[Flags | None, Flags]:
    """Which tokens are not padding (None: all), and which begin a document."""
    kept = None
    begins = np.zeros(len(tokens.values), np.bool_)
    begins[tokens.starts[tokens.lengths > 0]] = True
    for name, lists in beside.items():
        role = roles[name]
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


def _unmarked_padding(
    tokens: TokenRows,
    beside: Mapping[str, Lists],
    roles: Mapping[str, str],
    kept: Flags | None,
    begins: Flags,
    targets: Flags | None,
) -> Flags | None:
    """The padding of packed rows that no attention mask marks, if there is any.

    Such padding looks like "idle" documents, which repeat one token id and have no target. Two or
    more such tokens at either end of a packed row reveal which id is the pad id.
    """
    firsts = np.flatnonzero(begins)
    if len(firsts) == np.count_nonzero(tokens.lengths):
        return None
    rows, lengths = tokens.row_of(firsts), np.diff(firsts, append=len(begins))
    ids, row_changes = tokens.values[firsts], np.diff(rows) > 0
    opens, closes = np.append(True, row_changes), np.append(row_changes, True)
    idle = np.zeros(len(firsts), np.bool_)
    if targets is not None:
        idle = ~np.logical_or.reduceat(targets, firsts)
    for name, role in roles.items():
        if role == "position_ids":  # a document's first token is never predicted
            idle |= lengths == 1
        elif role in DOCUMENT_NUMBERS:  # packers that count from 1 keep 0 for padding
            idle |= closes & (_per_token(tokens, name, beside[name])[firsts] == 0)
        elif role == "cu_seqlens":  # its last entry is where the last document ends
            entries = beside[name].lengths()
            last = _numbers(tokens, name, beside[name])[np.cumsum(entries)[rows] - 1]
            idle |= closes & (last == firsts - tokens.starts[rows])
    idle &= ~(opens & closes)
    idle &= np.minimum.reduceat(tokens.values, firsts) == np.maximum.reduceat(tokens.values, firsts)
    if kept is not None:
        idle &= np.logical_and.reduceat(kept, firsts)
    repeats = idle[1:] & idle[:-1] & (ids[1:] == ids[:-1]) & ~row_changes
    stretches = (lengths > 1) | np.append(repeats, False) | np.append(False, repeats)
    pads = idle & np.isin(ids, ids[idle & stretches & (opens | closes)])
    return np.repeat(pads, lengths) if pads.any() else None


def _check_positions(
    tokens: TokenRows, name: str, positions: NDArray[Any], kept: Flags | None, begins: Flags
) -> None:
    """Training counts each document from 0, so the data must too, or else count whole rows."""
    indices = np.arange(len(positions))
    counted = indices if kept is None else np.cumsum(kept) - kept
    expected = counted - np.maximum.accumulate(np.where(begins, counted, 0))
    wrong = positions != expected if kept is None else (positions != expected) & kept
    if not wrong.any():
        return
    rows = tokens.row_of(indices)
    wrong &= np.isin(rows, rows[positions != indices - tokens.starts[rows]])
    at = wrong.argmax()
    tokens.refuse(
        wrong,
        f"{name!r} has {positions[at]} where {expected[at]} is due, as each document's positions "
        "count 0, 1, 2 in training; pass --renumber-positions to accept that",
    )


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
        if kept is not None and len(indices := np.flatnonzero(kept)):  # lengths may omit padding
            first, end = indices.searchsorted(tokens.starts), indices.searchsorted(tokens.ends)
            row_starts = np.where(covers_row, row_starts, indices[first.clip(max=len(indices) - 1)])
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
    tokens: TokenRows,
    beside: Mapping[str, Lists],
    roles: Mapping[str, str],
    kept: Flags | None,
    begins: Flags,
) -> Flags | None:
    """A token is a target when every mask says so."""
    targets = None
    for name, lists in beside.items():
        role = roles[name]
        if role == _NAMED_MASK:
            values = _per_token(tokens, name, lists)
            is_labels = values.min(initial=0) < 0 or np.array_equal(values, tokens.values)
            role = "labels" if is_labels else LOSS_MASKS[-1]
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
            if role == "loss_mask" and "seq_start_id" in roles.values():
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
