"""Whether a job can go on with data that was changed, and keep its order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scheduler_service.data.dataset import Dataset
from scheduler_service.data.sampling.batches import BatchSpec, taken_under
from scheduler_service.data.sampling.stage import Taken
from scheduler_service.data.source import file_difference
from scheduler_service.text import plain


@dataclass(frozen=True)
class Change:
    keeps_order: bool | None  # every iteration has the rows it had; None if that cannot be told
    description: str  # printable


def record_of(dataset: Dataset) -> dict[str, Any]:
    """The JSON that a checkpoint keeps about its data. It reads no rows."""
    return {
        "fingerprint": dataset.ref.fingerprint,
        "files": [list(file) for file in dataset.ref.files],
        "outline": [list(file) for file in dataset.outline()],
    }


def change_since(
    record: Mapping[str, Any], dataset: Dataset, spec: BatchSpec, earlier: Sequence[Taken] = ()
) -> Change | None:
    """How `dataset` differs from the recorded data; None if it is the same.

    The order follows from the count of rows. It also follows from their lengths if batches or
    shares are sized in tokens, or if this stage or an `earlier` one splits, drops or weights long
    rows.
    """
    if record["fingerprint"] == dataset.ref.fingerprint:
        return None
    files = tuple((name, digest) for name, digest in record["files"])
    what = file_difference(files, dataset.ref.files) or "the same files are read in another way"
    keeps_order, consequence = _consequence(record, dataset, spec, earlier)
    return Change(keeps_order, plain(f"{what}; {consequence}"))


def _consequence(
    record: Mapping[str, Any], dataset: Dataset, spec: BatchSpec, earlier: Sequence[Taken]
) -> tuple[bool | None, str]:
    if "outline" not in record:
        return None, "the checkpoint does not say how many rows there were"
    before, now = (
        [file for file in files if file[1]] for files in (record["outline"], dataset.outline())
    )
    if len(before) != len(now):
        rows = sum(file[1] for file in before)
        return False, f"{rows:,} rows in {len(before)} files are now {len(dataset):,} in {len(now)}"
    for (_, rows, _), (name, new_rows, _) in zip(before, now, strict=True):
        if rows != new_rows:
            return False, f"{name} had {rows:,} usable rows and has {new_rows:,}"
    old_digests = [digest for _, digest in record["files"]]
    for (name, digest), old in zip(dataset.ref.files, old_digests, strict=False):
        if digest != old and digest in old_digests:
            return False, f"the rows of {name} stood elsewhere"
    resized = [new[0] for old, new in zip(before, now, strict=True) if old[2] != new[2]]
    if not resized:
        return True, "every row has the length that it had"
    if spec.global_batch_tokens is not None:
        return False, f"lengths in {resized[0]} differ, which moves the ends of batches in tokens"
    if spec.blend_by == "tokens":
        return False, f"lengths in {resized[0]} differ, which moves a blend by tokens"
    for stage in (taken_under(spec), *earlier):
        if stage.overlong in ("split", "drop") or stage.long_rows_above:
            flag = "--weight-long-rows" if stage.long_rows_above else f"--overlong {stage.overlong}"
            return None, f"lengths in {resized[0]} differ, so {flag} may differ too"
    return True, f"lengths in {resized[0]} differ, but the rows line up"
