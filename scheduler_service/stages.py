"""The stages of a run, as a loader's state records them.

A *stage* is a phase of training with its own sequence length, blend or batch size. Datasets are
identified by their content. Each gets an id, its *stream*, when the run first uses it, and keeps
that id and its cursor even if later stages move it, rename it or leave it out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from scheduler_service.data import BatchSpec
from scheduler_service.data.sampling.batches import DatasetUse, taken_under
from scheduler_service.data.sampling.stage import DatasetCursor, Stage, Taken
from scheduler_service.errors import InputError

STATE_VERSION = 2  # version 1 has one stage, and is still written for runs that need no more

Record = Mapping[str, Any]  # from `Launch.records`

_LATER_SETTINGS = ("train_tokens", "blend_by", "long_rows_above", "long_rows_weight")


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

    def with_current(self, iteration: int, **changes: Any) -> History:
        stages = (*self.stages[:-1], replace(self.current, **changes))
        return History(stages, self.datasets, iteration)


def _batch_to_json(batch: BatchSpec) -> dict[str, Any]:
    """Leaves out later settings that have their defaults, so that any release can read it."""
    defaults = [(name, getattr(BatchSpec, name)) for name in _LATER_SETTINGS]
    return dict(item for item in asdict(batch).items() if item not in defaults)
