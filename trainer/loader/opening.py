"""Opens a job on every rank, or on none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scheduler_service.client import SchedulerClient
from scheduler_service.data import Dataset, DataSource, open_dataset, reopen_dataset
from scheduler_service.job import Job, JobSpec, Member
from scheduler_service.schedule import LocalJob, Schedule

from ..agreement import Agreement
from .rows import ReadRow, RowReader

PlanSource = SchedulerClient | Sequence[DataSource]


@contextmanager
def opened_job(
    source: PlanSource,
    spec: JobSpec,
    member: Member,
    agreement: Agreement,
    *,
    vocab_size: int | None,
    read_row: ReadRow | None,
    path_map: Sequence[tuple[str, str]],
    cache_dir: Path | None,
) -> Iterator[tuple[Job, RowReader]]:
    """This rank's plans and rows, once all ranks have the same data and planner."""
    with ExitStack() as stack:
        job: Job
        datasets: Sequence[Dataset] = ()
        with agreement.together():
            if isinstance(source, SchedulerClient):
                job = source.open_job(spec, member)
                stack.callback(job.close)
                if read_row is None:
                    datasets = [
                        reopen_dataset(ref, path_map=path_map, cache_dir=cache_dir)
                        for ref in job.info.datasets
                    ]
            else:
                datasets = [open_dataset(each, cache_dir=cache_dir) for each in source]
                job = LocalJob(Schedule(datasets, spec, cache_dir=cache_dir), member.rank)
            reader = RowReader(datasets, vocab_size, read_row)
        agreement.require_same(
            {
                "planner version": job.info.planner_version,
                "group sizes": job.info.cp_sizes,
                "data fingerprints": [ref.fingerprint for ref in job.info.datasets],
            },
            fix="use one version of dyncp, on the same data, on every replica and rank",
        )
        yield job, reader
