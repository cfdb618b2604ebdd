"""The images of a job's data, as the planner takes them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data import Batches, Dataset, Samples
from scheduler_service.planning import Topology
from scheduler_service.planning.batch import budgets_with_images, no_room_for_images
from scheduler_service.planning.images import ImageLoad, Images
from scheduler_service.planning.topology import fit_alone


class JobImages:
    @classmethod
    def of(cls, datasets: Sequence[Dataset], batches: Batches) -> JobImages | None:
        """None if the data has no images."""
        return cls(datasets, batches) if any(each.visual_index for each in datasets) else None

    def __init__(self, datasets: Sequence[Dataset], batches: Batches) -> None:
        self._datasets, self._batches = datasets, batches

    def of_samples(self, samples: Samples) -> Images:
        counts, patches = np.zeros(len(samples), np.int64), [np.zeros(0, np.int64)]
        order = np.argsort(samples.datasets, kind="stable")
        ordered = samples.take(order)
        for number in np.unique(samples.datasets).tolist():
            if index := self._datasets[number].visual_index:
                own = ordered.datasets == number
                spans = ordered.rows[own], ordered.starts[own], ordered.lengths[own]
                counts[own], sizes = index.pieces_in(*spans)
                patches.append(sizes)
        return Images(counts, np.concatenate(patches)).take(np.argsort(order))

    def fit(self, topology: Topology) -> bool:
        """Whether every sample of the job fits some group together with its images."""
        return bool(self._fitting(topology).all())

    def check_room(self, topology: Topology) -> None:
        """Names the sample that needs the largest budget, however late its turn would come."""
        if not topology.max_patches_per_rank or (fitting := self._fitting(topology)).all():
            return
        samples, load = self._largest
        budgets = np.where(fitting, 0, budgets_with_images(samples.lengths, load, topology))
        sample = samples.take(np.array([budgets.argmax()]))
        where = self._datasets[sample.datasets[0]].locate(sample.rows[0])
        advice = (
            f"raise --max-seqlen-per-dp-cp-rank to {budgets.max()} or more. If that does not fit "
            "in memory, use more ranks, recompute, a frozen tower, or a lower --max-pixels"
        )
        given = sample.lengths.tolist(), self.of_samples(sample).patches, topology, advice
        raise no_room_for_images(f"the sample at {where}", *given)

    def _fitting(self, topology: Topology) -> NDArray[np.bool_]:
        samples, load = self._largest
        return fit_alone(topology, samples.lengths, load)

    @functools.cached_property
    def _largest(self) -> tuple[Samples, ImageLoad]:
        """The longest sample with each load of images, longest first. Others need no more room."""
        columns = [np.zeros((7, 0), np.int64)]
        for samples in self._batches._with_images():
            load = self.of_samples(samples).load(np.arange(len(samples)), len(samples))
            spans = samples.datasets, samples.rows, samples.starts, samples.lengths
            table = np.stack([*spans, *load]).astype(np.int64)
            table = table[:, np.lexsort((-samples.lengths, load.patches, load.largest))]
            columns.append(table[:, np.diff(table[[4, 6]], prepend=-1).any(axis=0)])
        table = np.concatenate(columns, axis=1)
        table = table[:, np.argsort(-table[3], kind="stable")]
        return Samples(*table[:4]), ImageLoad(*table[4:].astype(np.float64))
