"""Which stage of a saved run a launch continues, and whether it may.

A launch's datasets are matched with the run's by their content, so they may have been moved,
renamed or reordered since.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from scheduler_service.data import Batches, BatchSpec, Dataset, DatasetRef
from scheduler_service.data.changes import Change, change_since, record_of
from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.data.sampling.order import Blend
from scheduler_service.data.sampling.stage import Taken
from scheduler_service.data.storage.cache import CacheDir
from scheduler_service.errors import InputError
from scheduler_service.job import first_difference
from scheduler_service.stages import History, Record, StageRecord
from scheduler_service.text import plain

_NEW_STAGE = "begin a new stage with --new-stage (new_stage=True, in your own loop)"
_ORDER = {
    True: "Every iteration keeps its rows",
    False: "The order is drawn anew, so this epoch repeats some rows and misses others",
    None: "Unless the rows line up, this epoch repeats some of them and misses others",
}
_UNKNOWN_CHANGE = Change(None, "it is not the data that the checkpoint was trained on")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """What a launch asks for. `datasets` is empty on a rank that fetches its own rows."""

    batch: BatchSpec
    weights: tuple[float, ...]
    refs: Sequence[DatasetRef]
    datasets: Sequence[Dataset]
    train_iters: int | None = None
    cache_dir: CacheDir = None

    @cached_property
    def records(self) -> list[Record]:
        contents = [record_of(dataset) for dataset in self.datasets] or [
            {"fingerprint": ref.fingerprint, "files": [list(file) for file in ref.files]}
            for ref in self.refs
        ]
        return [
            content | {"path": ref.source.path, "split": ref.source.split}
            for ref, content in zip(self.refs, contents, strict=True)
        ]

    def change(
        self, number: int, saved: Record, batch: BatchSpec, earlier: Sequence[Taken]
    ) -> Change | None:
        """How the launch's nth dataset differs from a saved one."""
        if self.datasets:
            return change_since(saved, self.datasets[number], batch, earlier)
        return None if saved["fingerprint"] == self.refs[number].fingerprint else _UNKNOWN_CHANGE

    def path(self, number: int) -> str:
        return plain(self.refs[number].source.path or "the mock data")


def begun_stage(launch: Launch, streams: Sequence[int], first_iteration: int) -> StageRecord:
    return StageRecord(
        *(launch.batch, launch.weights, tuple(streams), first_iteration),
        settings={},
        train_iters=launch.train_iters,
        first_ends=_ends(launch.batch),
        used=(DatasetUse(),) * len(streams),
    )


def stage_index_of(
    history: History, launch: Launch, settings: Mapping[str, Any], *, new_stage: bool
) -> int | None:
    """The stage that this launch has trained before, if any."""
    streams, found = tuple(streams_of(history, launch)), []
    for index, stage in enumerate(history.stages):
        # A stage of an earlier release has no settings to tell it from the one to follow.
        unknown = stage.settings is None and not (new_stage and settings)
        if (
            (stage.streams, stage.weights) == (streams, launch.weights)
            and _without_ends(stage.batch) == _without_ends(launch.batch)
            and _ends(launch.batch) in (_ends(stage.batch), stage.first_ends)
            and (unknown or stage.settings == settings)
        ):
            found.append(index)
    for index in reversed(found):
        if launch.train_iters == history.stages[index].train_iters:
            return index
    for index in found:  # a resume may have raised the stage's `train_iters` since
        if launch.train_iters is not None and launch.train_iters <= history.end_of(index):
            return index
    return found[-1] if found and found[-1] == len(history.stages) - 1 else None


def streams_of(history: History, launch: Launch) -> list[int | None]:
    """Each launched dataset's id, also if its content has changed. None for a new dataset."""
    streams: list[int | None] = [None] * len(launch.records)
    # The current stage's come first, in its order, in case some have the same content.
    free = dict.fromkeys([*history.current.streams, *range(len(history.datasets))])
    for alike in (_is_same, _is_version_of):
        for number, record in enumerate(launch.records):
            if streams[number] is None:
                stream = next((n for n in free if alike(record, history.datasets[n])), None)
                if stream is not None:
                    streams[number] = stream
                    del free[stream]
    return streams


def resumed(history: History, launch: Launch, *, allow_changed_data: bool) -> History:
    """Refuses a launch whose batches would not continue the current stage's."""
    stage, records = history.current, list(history.datasets)
    if len(stage.streams) != len(launch.refs):
        raise InputError(
            f"the saved job read {len(stage.streams)} datasets and this one reads "
            f"{len(launch.refs)}; resume on the same data, or {_NEW_STAGE}"
        )
    known = streams_of(history, launch)
    for number, stream in enumerate(stage.streams):
        if known[number] != stream and known[number] in stage.streams:
            raise InputError(
                f"{launch.path(number)} had another position in the saved job's blend; name "
                f"the datasets in the saved order, or {_NEW_STAGE}"
            )
        earlier = history.taken(stream, len(history.stages) - 1)
        if change := launch.change(number, records[stream], launch.batch, earlier):
            outcome = f"{launch.path(number)}: {change.description}. "
            outcome += _ORDER[change.keeps_order]
            if not allow_changed_data:
                raise InputError(
                    f"the data has changed. {outcome}; restore it, or accept that with "
                    f"--allow-changed-data. To go on with other data, {_NEW_STAGE}"
                )
            _log.warning("resuming on changed data. %s", outcome)
        records[stream] = launch.records[number]

    saved = replace(stage.batch, train_tokens=launch.batch.train_tokens)
    if not stage.ended_short:  # or else more epochs would skip the rest of that batch
        saved = replace(saved, epochs=launch.batch.epochs)
    ours = asdict(launch.batch) | {"weights": list(launch.weights)}
    if difference := first_difference(ours, asdict(saved) | {"weights": list(stage.weights)}):
        field, now, before = difference
        raise InputError(
            f"the saved job had {field} = {before} and this one has {now}, which would skip or "
            f"repeat samples; resume with the saved value, or {_NEW_STAGE}"
        )
    return replace(history, datasets=tuple(records)).with_current(
        history.iteration,
        batch=launch.batch,
        train_iters=launch.train_iters,
        first_ends=stage.first_ends or _ends(stage.batch),
    )


def with_new_stage(history: History, launch: Launch, *, allow_changed_data: bool) -> History:
    """Each dataset that the run knows goes on from its cursor, and any other from its start."""
    history = with_counts(history, launch)
    streams, records = [], list(history.datasets)
    for number, stream in enumerate(streams_of(history, launch)):
        record = launch.records[number]
        if stream is not None and not _is_same(record, records[stream]):
            earlier = history.taken(stream, len(history.stages))
            change = launch.change(number, records[stream], BatchSpec(1), earlier)
            if not _keeps_cursor(launch.path(number), change, allow_changed_data):
                stream = None
        if stream is None:
            _log.info("%s is new to the run, and is read from its start", launch.path(number))
            stream = len(records)
            records.append(record)
        records[stream] = record
        streams.append(stream)
    stage = begun_stage(launch, streams, history.iteration)
    return History((*history.stages, stage), tuple(records), history.iteration)


def with_counts(history: History, launch: Launch) -> History:
    """Fills in `used` for stages that did not record it, if the launch's data allows that."""
    streams = streams_of(history, launch)
    available = dict(zip(streams, launch.datasets, strict=True)) if launch.datasets else {}
    for index, stage in enumerate(history.stages):
        if stage.used is None and (used := _count(history, index, available, launch.cache_dir)):
            stages = list(history.stages)
            stages[index] = replace(stage, used=used)
            history = replace(history, stages=tuple(stages))
    return history


def _count(
    history: History, index: int, available: Mapping[int | None, Dataset], cache_dir: CacheDir
) -> tuple[DatasetUse, ...] | None:
    """Replays a stage's cursors. The tokens of its iterations stay uncounted."""
    stage, end = history.stages[index], history.end_of(index)
    batch, iterations = stage.batch, end - stage.first_iteration
    if iterations == 0:
        return (DatasetUse(),) * len(stage.streams)
    weights = stage.weights or ((1.0,) if len(stage.streams) == 1 else ())
    by_count = batch.blend_by == "samples" and batch.long_rows_above is None
    if batch.global_batch_size and weights and by_count and not stage.ended_short:
        counts = Blend(weights).counts(iterations * batch.global_batch_size)
        return tuple(DatasetUse(taken=count) for count in counts)
    if not all(stream in available for stream in stage.streams):
        return None
    datasets = [available[stream] for stream in stage.streams]
    batch = batch if stage.ended_short else _without_ends(batch)
    batches = Batches(
        datasets, stage.weights, batch, stage=history.stage(index), cache_dir=cache_dir
    )
    return tuple(replace(use, samples=0, tokens=0) for use in batches.batch(end - 1).datasets)


def _ends(batch: BatchSpec) -> tuple[int | None, ...]:
    return batch.epochs, batch.train_tokens


def _without_ends(batch: BatchSpec) -> BatchSpec:
    return replace(batch, epochs=None, train_tokens=None)


def _is_same(one: Record, other: Record) -> bool:
    return bool(one["fingerprint"] == other["fingerprint"])


def _is_version_of(one: Record, other: Record) -> bool:
    """Whether two datasets share their path, a non-empty file, or all of their rows' lengths.

    Equal names and counts of rows prove nothing: `save_to_disk` names all datasets' files alike.
    """

    def digests(record: Record) -> set[str]:
        empty = {name for name, rows, _ in record.get("outline", ()) if not rows}
        return {digest for name, digest in record["files"] if name not in empty}

    def share(key: str) -> bool:
        return bool(one.get(key) and one.get(key) == other.get(key))

    same_path = share("path") and one["split"] == other["split"]
    same_lengths = bool(one["files"]) and share("outline")
    return same_path or same_lengths or not digests(one).isdisjoint(digests(other))


def _keeps_cursor(path: str, change: Change | None, allowed: bool) -> bool:
    """Whether a new stage reads on in a changed dataset, or starts it as a new one."""
    change = change or _UNKNOWN_CHANGE
    outcome = {
        True: "It keeps its cursor",
        False: "It starts as a new dataset, so rows that were trained on can come again",
        None: "It keeps its cursor, but unless the rows line up, some repeat and others are missed",
    }[change.keeps_order]
    found = f"{path} resembles a dataset of an earlier stage, but {change.description}. {outcome}"
    if not allowed:
        raise InputError(f"{found}; restore it, or accept that with --allow-changed-data")
    _log.warning("%s", found)
    return change.keeps_order is not False
