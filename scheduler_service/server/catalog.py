"""The datasets that a service offers, by name."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from grpc import StatusCode

from scheduler_service.data import Dataset
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec
from scheduler_service.schedule import Schedule
from scheduler_service.server.faults import Refusal
from scheduler_service.wire.limits import MAX_BATCH_SAMPLES, check_limit, check_plan_size


class Catalog:
    """Never changes once made, so any thread may use it."""

    def __init__(self, datasets: Mapping[str, Dataset], cache_dir: Path | None = None) -> None:
        self.datasets = dict(datasets)
        self._cache_dir = cache_dir
        self._mean_length = {name: float(each.lengths.mean()) for name, each in datasets.items()}

    def resolve(self, names: Sequence[str]) -> tuple[str, ...]:
        """The datasets that a spec means."""
        served = ", ".join(self.datasets) or "none"
        if not names and len(self.datasets) != 1:
            raise Refusal(
                StatusCode.NOT_FOUND,
                f"the job names no dataset; name one of those served: {served}",
            )
        for name in names:
            if name not in self.datasets:
                raise Refusal(
                    StatusCode.NOT_FOUND,
                    f"no dataset is named {name[:200]!r}; name one of those served: {served}",
                )
        return tuple(names or self.datasets)

    def check_unchanged(self, names: Sequence[str]) -> None:
        """Reads the file system, so it belongs in a thread."""
        for name in dict.fromkeys(names):
            try:
                self.datasets[name].check_unchanged()
            except InputError as error:
                raise Refusal(
                    StatusCode.FAILED_PRECONDITION,
                    f"{error} (a service reads dataset {name} anew only when it restarts)",
                ) from None

    def schedule(self, spec: JobSpec) -> Schedule:
        """May index every row, so it belongs in a thread. The spec's names must be resolved."""
        self.check_unchanged(spec.datasets)
        longest = spec.batch.seq_length or math.inf
        means = [min(self._mean_length[name], longest) for name in spec.datasets]
        if tokens := spec.batch.global_batch_tokens:
            samples = int(tokens / min(means))
            what = f"the number of samples expected in a batch of {tokens:,} tokens"
            check_limit(what, samples, MAX_BATCH_SAMPLES)
            check_plan_size(samples, min(means), spec.topology)
        else:
            check_plan_size(spec.batch.global_batch_size or 0, max(means), spec.topology)
        datasets = [self.datasets[name] for name in spec.datasets]
        return Schedule(datasets, spec, cache_dir=self._cache_dir)
