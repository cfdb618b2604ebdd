"""A loader's place in its job, as plain JSON that checkpoints keep."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from scheduler_service.data import BatchSpec, DatasetRef, check_same_data
from scheduler_service.errors import InputError
from scheduler_service.job import JobInfo, JobSpec, first_difference
from scheduler_service.planning import CostModel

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


def save_cursor(
    iteration: int,
    spec: JobSpec,
    info: JobInfo,
    revisions: Revisions,
    skipped: Skipped,
    *,
    last_batch_full: bool,
) -> dict[str, Any]:
    return {
        "version": CURSOR_VERSION,
        "iteration": iteration,
        "at_end_of_data": iteration == info.iterations and not last_batch_full,
        "batch": asdict(spec.batch),
        "weights": list(spec.weights),
        "datasets": [
            {"fingerprint": ref.fingerprint, "files": [list(file) for file in ref.files]}
            for ref in info.datasets
        ],
        "skipped": skipped.to_json(),
        "first_cost": asdict(spec.cost),
        "revisions": [revision.to_json() for revision in revisions.since(iteration)],
    }


def load_cursor(
    state: Mapping[str, Any], spec: JobSpec, info: JobInfo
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
    for saved, ref in zip(state["datasets"], info.datasets, strict=True):
        files = tuple((name, digest) for name, digest in saved["files"])
        check_same_data(DatasetRef(ref.source, saved["fingerprint"], files), ref)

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
