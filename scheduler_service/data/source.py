"""How a user names data, and how one process tells another which data it opened."""

from __future__ import annotations

from dataclasses import dataclass

from scheduler_service.errors import InputError
from scheduler_service.text import plain


@dataclass(frozen=True)
class DataSource:
    """A file, folder, glob, Megatron prefix or URL; or, in `mock`, a JSON config in place of one.

    `mask_columns` are 1 on targets, whatever their names. `ignore_columns` count as absent.
    `renumber_positions` accepts position ids that do not count each document from 0.
    """

    path: str = ""
    column: str | None = None
    split: str | None = None
    mock: str | None = None
    mask_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    renumber_positions: bool = False

    def __post_init__(self) -> None:
        for field in ("mask_columns", "ignore_columns"):
            names = getattr(self, field)
            names = {names} if isinstance(names, str) else set(names)
            object.__setattr__(self, field, tuple(sorted(names)))
        if both := {*self.mask_columns, self.column}.intersection(self.ignore_columns):
            raise InputError(f"column {both.pop()!r} is both named and ignored; drop one flag")


@dataclass(frozen=True)
class DatasetRef:
    """Where opened data lies and what it held. `files` is (relative name, digest), in order."""

    source: DataSource
    fingerprint: str
    files: tuple[tuple[str, str], ...]


def check_same_data(expected: DatasetRef, found: DatasetRef) -> None:
    """Raises InputError, naming the first file that differs, unless both hold the same data."""
    if expected.fingerprint == found.fingerprint:
        return
    cause = file_difference(expected.files, found.files)
    if cause is None and (expected.source.mock or found.source.mock):
        cause = f"the job started with {expected.source.mock or expected.source.path}"
    if cause is None and expected.source.column != found.source.column:
        was, now = (ref.source.column or "the default" for ref in (expected, found))
        cause = f"the column was {was} and is now {now}"
    cause = cause or (
        "its files are the same, but were read with another --column, --mask-column or "
        "--ignore-column, or by a release that misread their rows"
    )
    raise other_data(found.source, cause)


def other_data(source: DataSource, cause: str) -> InputError:
    """The refusal of data that is not what a job started with."""
    return InputError(
        f"{plain(source.mock or source.path)} is not the data that this job started with: "
        f"{plain(cause)}. Restore the original data, or start a new job"
    )


def file_difference(
    expected: tuple[tuple[str, str], ...], found: tuple[tuple[str, str], ...]
) -> str | None:
    """Says how two file lists differ in content or order. Names alone do not count."""
    if [digest for _, digest in expected] == [digest for _, digest in found]:
        return None
    before, now = dict(expected), dict(found)
    for name, digest in found:
        if before.get(name, digest) != digest:
            return f"{name} has changed"
    old_digests, new_digests = set(before.values()), set(now.values())
    missing = [name for name, digest in expected if digest not in new_digests]
    added = [name for name, digest in found if digest not in old_digests]
    if not missing and not added and len(expected) != len(found):  # copies of one content
        missing = [name for name in before if name not in now]
        added = [name for name in now if name not in before]
    if missing and added:
        return f"{added[0]} differs from {missing[0]}"
    if missing:
        return f"{missing[0]} is missing"
    if added:
        return f"{added[0]} is new"
    moved = (name for (name, new), (_, old) in zip(found, expected, strict=False) if new != old)
    return f"{next(moved, 'a file')} has another place in the order of files"
