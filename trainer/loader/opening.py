"""Opens a job on one rank: its plans, from a service or from this process, and its data."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from scheduler_service.client import SchedulerClient
from scheduler_service.data import Dataset, DataSource, open_dataset
from scheduler_service.errors import InputError, OutdatedServiceError
from scheduler_service.job import Job, JobSpec, Member
from scheduler_service.schedule import LocalJob, Schedule

PlanSource = SchedulerClient | Sequence[DataSource]

_log = logging.getLogger(__name__)


def check_pairs(held: bool, wanted: bool) -> None:
    if held and not wanted:
        raise InputError(
            "the data holds preference pairs, and this loop would learn the rejected answers too; "
            "open it with --column chosen_input_ids, or give a preference loop's Loader pairs=True"
        )
    if wanted and not held:
        raise InputError(
            "this loop takes preference pairs, and the data holds none; give it chosen_input_ids "
            "and rejected_input_ids, as `dyncp prepare` writes them, and no --column"
        )


def open_job(
    source: PlanSource, spec: JobSpec, member: Member, cache_dir: Path | None, stack: ExitStack
) -> tuple[Job, JobSpec, list[Dataset]]:
    """This rank's plans, the spec that they follow, and the datasets if it had to open them."""
    if isinstance(source, SchedulerClient):
        try:
            job = source.open_job(spec, member)
        except OutdatedServiceError as error:
            spec = _for_old_service(spec, error)
            if member.world_rank == 0:
                _log.warning(
                    "the service is too old to plan with %s, so this job runs a flat ring on "
                    "simpler costs, and may be slower; upgrade the service",
                    ", ".join(error.settings),
                )
            job = source.open_job(spec, member)
        stack.callback(job.close)
        return job, spec, []
    datasets = [open_dataset(each, cache_dir=cache_dir) for each in source]
    return LocalJob(Schedule(datasets, spec, cache_dir=cache_dir), member.rank), spec, datasets


def _for_old_service(spec: JobSpec, error: OutdatedServiceError) -> JobSpec:
    """Drops the settings that an old service lacks, if they affect only speed. Otherwise raises."""
    terms = [name.removeprefix("cost.") for name in error.settings if name != "topology.ring"]
    if not set(terms) <= set(asdict(spec.cost)):
        raise error
    cost = replace(spec.cost, **dict.fromkeys(terms, 0))
    return replace(spec, topology=replace(spec.topology, ring="flat"), cost=cost)
