"""A loader's place in its job, as plain JSON that checkpoints keep."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from scheduler_service.data import BatchSpec, Dataset, DatasetRef, check_same_data
from scheduler_service.data.changes import Change, change_since, record_of
from scheduler_service.errors import InputError
from scheduler_service.job import JobInfo, JobSpec, first_difference
from scheduler_service.planning import CostModel
from scheduler_service.text import plain

from .revisions import Revision, Revisions
from .skipping import Skipped

CURSOR_VERSION = 1
CURSOR_KEYS = frozenset(
    (
        "version",
        "iteration",
        "at_end_of_data",
        "batch",
        "weights",
        "datasets",
        "first_cost",
        "revisions",
    )
)
_ORDER = {
    True: "Every iteration keeps its rows",
    False: "The order is drawn anew, so this epoch repeats some rows and misses others",
    None: "Unless the rows line up, this epoch repeats some of them and misses others",
}

_log = logging.getLogger(__name__)


def save_cursor(
    iteration: int,
    spec: JobSpec,
    info: JobInfo,
    datasets: Sequence[Dataset],
    revisions: Revisions,
    skipped: Skipped,
    *,
    last_batch_full: bool,
) -> dict[str, Any]:
    return {
        "version": CURSOR_VERSION,
        "iteration": iteration,
        "at_end_of_data": iteration == info.iterations and not last_batch_full,
        "batch": spec.batch.to_json(),
        "weights": list(spec.weights),
        "datasets": [record_of(dataset) for dataset in datasets]
        or [  # a rank that fetches its own rows knows only what the service told it
            {"fingerprint": ref.fingerprint, "files": [list(file) for file in ref.files]}
            for ref in info.datasets
        ],
        "skipped": skipped.to_json(),
        "first_cost": asdict(spec.cost),
        "revisions": [revision.to_json() for revision in revisions.since(iteration)],
    }


def load_cursor(
    state: Mapping[str, Any],
    spec: JobSpec,
    info: JobInfo,
    datasets: Sequence[Dataset],
    *,
    allow_changed_data: bool,
) -> tuple[int, Revisions | None]:
    """The next iteration, and the revisions to go on with if they still apply.

    Refuses a job whose batches would not continue the saved one's. Its topology is free.
    """
    if state.get("version") != CURSOR_VERSION:
        raise InputError(
            f"the loader's state has version {state.get('version')}, and this release reads "
            f"version {CURSOR_VERSION}; upgrade dyncp"
        )
    if missing := CURSOR_KEYS - set(state):
        raise InputError(f"the loader's state has no {min(missing)!r}; pass a whole state_dict()")
    if len(state["datasets"]) != len(info.datasets):
        raise InputError(
            f"the saved job read {len(state['datasets'])} datasets and this one reads "
            f"{len(info.datasets)}; resume on the same data"
        )
    for number, (saved, ref) in enumerate(zip(state["datasets"], info.datasets, strict=True)):
        dataset = datasets[number] if datasets else None
        _check_data(saved, ref, dataset, spec.batch, allow_changed_data)

    batch = BatchSpec(**state["batch"])
    if not state["at_end_of_data"]:  # otherwise the last batch was short, and more would skip rows
        batch = replace(batch, epochs=spec.batch.epochs)
    ours = asdict(spec.batch) | {"weights": list(spec.weights)}
    if difference := first_difference(ours, asdict(batch) | {"weights": state["weights"]}):
        field, now, before = difference
        raise InputError(
            f"the saved job had {field} = {before} and this one has {now}, which would skip or "
            "repeat samples; resume with the saved value, or start a new job from the saved "
            "weights (--finetune, in the trainer)"
        )

    # Constants that were fitted for another model or hardware would only mislead.
    if CostModel(**state["first_cost"]) != spec.cost:
        return state["iteration"], None
    return state["iteration"], Revisions(*map(Revision.from_json, state["revisions"]))


def _check_data(
    saved: Mapping[str, Any],
    ref: DatasetRef,
    dataset: Dataset | None,
    batch: BatchSpec,
    allow_change: bool,
) -> None:
    files = tuple((name, digest) for name, digest in saved["files"])
    try:
        check_same_data(DatasetRef(ref.source, saved["fingerprint"], files), ref)
    except InputError as error:
        change = change_since(saved, dataset, batch) if dataset is not None else None
        change = change or Change(None, "it is not the data that the checkpoint was trained on")
        outcome = f"{plain(ref.source.path)}: {change.description}. {_ORDER[change.keeps_order]}"
        if not allow_change:
            raise InputError(
                f"the data has changed. {outcome}; restore it, or accept that with "
                "--allow-changed-data"
            ) from error
        _log.warning("resuming on changed data. %s", outcome)
