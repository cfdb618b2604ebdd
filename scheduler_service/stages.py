"""The stages of a run as a loader's state records them, and which one a launch continues.

A *stage* is a phase of training with its own sequence length, blend or batch size. Datasets are
identified by their content. Each gets an id, its *stream*, when the run first uses it, and keeps
that id and its cursor even if later stages move it, rename it or leave it out.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

from scheduler_service.data import Batches, BatchSpec, Dataset, DatasetRef
from scheduler_service.data.changes import Change, change_since, record_of
from scheduler_service.data.sampling.batches import DatasetUse, taken_under
from scheduler_service.data.sampling.order import Blend
from scheduler_service.data.sampling.stage import DatasetCursor, Stage, Taken
from scheduler_service.data.storage.cache import CacheDir
from scheduler_service.errors import InputError
from scheduler_service.job import first_difference
from scheduler_service.text import plain

STATE_VERSION = 2  # version 1 has one stage, and is still written for runs that need no more

Record = Mapping[str, Any]  # from `Launch.records`

_LATER_SETTINGS = ("train_tokens", "blend_by", "long_rows_above", "long_rows_weight")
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


@dataclass(frozen=True)
class StageRecord:
    """One stage, as its latest launch left it.

    Attributes:
        streams: The id of each of its datasets.
        settings: The training loop's own settings that define the stage, such as its schedule. None
            for a stage that an earlier release saved.
        first_ends: The `epochs` and `train_tokens` that it began with. A resume may raise them.
        used: What it took from each dataset. None if an earlier release did not count that.
        ended_short: `epochs` cut its last batch short.
    """

    batch: BatchSpec
    weights: tuple[float, ...]
    streams: tuple[int, ...]
    first_iteration: int = 0
    settings: Mapping[str, Any] | None = None
    train_iters: int | None = None
    first_ends: tuple[int | None, ...] = ()
    used: tuple[DatasetUse, ...] | None = None
    ended_short: bool = False

    @classmethod
    def begun(cls, launch: Launch, streams: Sequence[int], first_iteration: int) -> Self:
        return cls(
            *(launch.batch, launch.weights, tuple(streams), first_iteration),
            settings={},
            train_iters=launch.train_iters,
            first_ends=_ends(launch.batch),
            used=(DatasetUse(),) * len(streams),
        )

    def to_json(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("weights", "streams", "first_ends")}
        used = self.used and [asdict(use) for use in self.used]
        return vars(self) | lists | {"batch": _batch_to_json(self.batch), "used": used}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        tuples = {name: tuple(fields[name]) for name in ("weights", "streams", "first_ends")}
        used = fields["used"] and tuple(DatasetUse(**use) for use in fields["used"])
        return cls(**{**fields, **tuples, "batch": BatchSpec(**fields["batch"]), "used": used})

    def definition(self) -> dict[str, Any]:
        """The fields that distinguish it from other stages, for messages."""
        blend = {"datasets": list(self.streams), "weights": list(self.weights)}
        return asdict(self.batch) | blend | dict(self.settings or {})


@dataclass(frozen=True)
class History:
    """A run up to `iteration`, the next to train. Stages are indexed from 0 here."""

    stages: tuple[StageRecord, ...]
    datasets: tuple[Record, ...]  # by stream
    iteration: int

    @classmethod
    def first(cls, launch: Launch) -> Self:
        stage = StageRecord.begun(launch, range(len(launch.refs)), 0)
        return cls((stage,), tuple(launch.records), 0)

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Self:
        if state.get("version") not in range(1, STATE_VERSION + 1):
            raise InputError(
                f"the loader's state has version {state.get('version')}, and this release reads "
                f"up to version {STATE_VERSION}; upgrade dyncp"
            )
        try:
            current = state["datasets"]
            stage = StageRecord(
                *(BatchSpec(**state["batch"]), tuple(state["weights"]), tuple(range(len(current)))),
                ended_short=state["at_end_of_data"],
            )
            if state["version"] == 1 and "stages" not in state:
                return cls((stage,), tuple(current), state["iteration"])
            stages = tuple(map(StageRecord.from_json, state["stages"]))
            records = dict(zip(stages[-1].streams, current, strict=True))
            records |= {int(stream): each for stream, each in state["other_datasets"].items()}
            return cls(stages, tuple(records[n] for n in range(len(records))), state["iteration"])
        except KeyError as error:
            raise InputError(
                f"the loader's state has no {error}; pass a whole state_dict()"
            ) from None

    def to_json(self) -> dict[str, Any]:
        current = self.current
        batch = _batch_to_json(current.batch)
        as_released = len(self.stages) == 1 and batch.keys().isdisjoint(_LATER_SETTINGS)
        others = sorted(set(range(len(self.datasets))) - set(current.streams))
        return {
            "version": 1 if as_released else STATE_VERSION,
            "iteration": self.iteration,
            "at_end_of_data": current.ended_short,
            "batch": batch,
            "weights": list(current.weights),
            "datasets": [self.datasets[stream] for stream in current.streams],
            "stages": [stage.to_json() for stage in self.stages],
            "other_datasets": {str(stream): self.datasets[stream] for stream in others},
        }

    @property
    def current(self) -> StageRecord:
        return self.stages[-1]

    @property
    def tokens(self) -> int | None:
        """The tokens of all batches so far. None if an earlier release left some uncounted."""
        if any(stage.used is None for stage in self.stages):
            return None
        uses = [use for stage in self.stages for use in stage.used or ()]
        counted = all(use.samples == use.taken + use.long_taken for use in uses)
        return sum(use.tokens for use in uses) if counted else None

    def end_of(self, index: int) -> int:
        """One more than the last iteration that a stage has trained."""
        later = self.stages[index + 1 :]
        return later[0].first_iteration if later else self.iteration

    def index_at(self, iteration: int) -> int:
        """The stage that trained an iteration, or would."""
        return sum(stage.first_iteration <= iteration for stage in self.stages[1:])

    def stage(self, index: int | None = None) -> Stage | None:
        """The `JobSpec.stage` of a stage, by default of the current one."""
        index = len(self.stages) - 1 if index is None else index
        if index == 0:
            return None
        record = self.stages[index]
        cursors = tuple(DatasetCursor(n, self.taken(n, index)) for n in record.streams)
        return Stage(index + 1, record.first_iteration, cursors)

    def taken(self, stream: int, before: int) -> tuple[Taken, ...]:
        """What each stage with an index below `before` took from a dataset."""
        found = []
        for index, stage in enumerate(self.stages[:before]):
            if stream not in stage.streams:
                continue
            if stage.used is None:
                raise InputError(
                    f"an earlier release trained stage {index + 1} and did not record how far it "
                    "read each dataset; finding that takes all of that stage's datasets. Keep them "
                    "all in this stage (a weight such as 1e-6 all but leaves one out), or first "
                    "train one more iteration of that stage with this release"
                )
            use = stage.used[stage.streams.index(stream)]
            if use.taken or use.long_taken:
                found.append(taken_under(stage.batch, use.taken, use.long_taken))
        return tuple(found)

    def after(self, iteration: int, uses: Sequence[DatasetUse], *, short: bool) -> History:
        """With one more iteration trained. `uses` is empty if the service is too old to say."""
        before = self.current.used if iteration == self.iteration else None
        used = tuple(map(DatasetUse.then, before, uses)) if before else tuple(uses)
        return self.with_current(iteration + 1, used=used or None, ended_short=short)

    def moved_to(self, iteration: int) -> History:
        """For a loop that has set its loader's iteration itself."""
        if iteration == self.iteration:
            return self
        return self.with_current(iteration, used=None, ended_short=False)

    def index_of(
        self, launch: Launch, settings: Mapping[str, Any], *, new_stage: bool
    ) -> int | None:
        """The stage that this launch has trained before, if any."""
        streams, found = tuple(self.streams_of(launch)), []
        for index, stage in enumerate(self.stages):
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
            if launch.train_iters == self.stages[index].train_iters:
                return index
        for index in found:  # a resume may have raised the stage's `train_iters` since
            if launch.train_iters is not None and launch.train_iters <= self.end_of(index):
                return index
        return found[-1] if found and found[-1] == len(self.stages) - 1 else None

    def streams_of(self, launch: Launch) -> list[int | None]:
        """Each launched dataset's id, also if its content has changed. None for a new dataset."""
        streams: list[int | None] = [None] * len(launch.records)
        # The current stage's come first, in its order, in case some have the same content.
        free = dict.fromkeys([*self.current.streams, *range(len(self.datasets))])
        for alike in (_is_same, _is_version_of):
            for number, record in enumerate(launch.records):
                if streams[number] is None:
                    stream = next((n for n in free if alike(record, self.datasets[n])), None)
                    if stream is not None:
                        streams[number] = stream
                        del free[stream]
        return streams

    def resumed(self, launch: Launch, *, allow_changed_data: bool) -> History:
        """Refuses a launch whose batches would not continue the current stage's."""
        stage, records = self.current, list(self.datasets)
        if len(stage.streams) != len(launch.refs):
            raise InputError(
                f"the saved job read {len(stage.streams)} datasets and this one reads "
                f"{len(launch.refs)}; resume on the same data, or {_NEW_STAGE}"
            )
        known = self.streams_of(launch)
        for number, stream in enumerate(stage.streams):
            if known[number] != stream and known[number] in stage.streams:
                raise InputError(
                    f"{launch.path(number)} had another position in the saved job's blend; name "
                    f"the datasets in the saved order, or {_NEW_STAGE}"
                )
            earlier = self.taken(stream, len(self.stages) - 1)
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
        return replace(self, datasets=tuple(records)).with_current(
            self.iteration,
            batch=launch.batch,
            train_iters=launch.train_iters,
            first_ends=stage.first_ends or _ends(stage.batch),
        )

    def with_new_stage(self, launch: Launch, *, allow_changed_data: bool) -> History:
        """Each dataset that the run knows goes on from its cursor, and any other from its start."""
        history, streams, records = self.counted(launch), [], list(self.datasets)
        for number, stream in enumerate(self.streams_of(launch)):
            record = launch.records[number]
            if stream is not None and not _is_same(record, records[stream]):
                earlier = history.taken(stream, len(self.stages))
                change = launch.change(number, records[stream], BatchSpec(1), earlier)
                if not _keeps_cursor(launch.path(number), change, allow_changed_data):
                    stream = None
            if stream is None:
                _log.info("%s is new to the run, and is read from its start", launch.path(number))
                stream = len(records)
                records.append(record)
            records[stream] = record
            streams.append(stream)
        stage = StageRecord.begun(launch, streams, self.iteration)
        return History((*history.stages, stage), tuple(records), self.iteration)

    def counted(self, launch: Launch) -> History:
        """Fills in `used` for stages that did not record it, if the launch's data allows that."""
        streams = self.streams_of(launch)
        available = dict(zip(streams, launch.datasets, strict=True)) if launch.datasets else {}
        history = self
        for index, stage in enumerate(self.stages):
            if stage.used is None and (used := history._count(index, available, launch.cache_dir)):
                stages = list(history.stages)
                stages[index] = replace(stage, used=used)
                history = replace(history, stages=tuple(stages))
        return history

    def _count(
        self, index: int, available: Mapping[int | None, Dataset], cache_dir: CacheDir
    ) -> tuple[DatasetUse, ...] | None:
        """Replays a stage's cursors. The tokens of its iterations stay uncounted."""
        stage, end = self.stages[index], self.end_of(index)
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
            datasets, stage.weights, batch, stage=self.stage(index), cache_dir=cache_dir
        )
        return tuple(replace(use, samples=0, tokens=0) for use in batches.batch(end - 1).datasets)

    def with_current(self, iteration: int, **changes: Any) -> History:
        stages = (*self.stages[:-1], replace(self.current, **changes))
        return History(stages, self.datasets, iteration)


def _batch_to_json(batch: BatchSpec) -> dict[str, Any]:
    """Leaves out later settings that have their defaults, so that any release can read it."""
    defaults = [(name, getattr(BatchSpec, name)) for name in _LATER_SETTINGS]
    return dict(item for item in asdict(batch).items() if item not in defaults)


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
