"""Which stage of its run a launch trains, and that stage's learning-rate schedule."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.job import first_difference
from scheduler_service.stages import History

from ..agreement import Agreement
from ..loader import Loader
from .checkpoint_files import Found, saved_in
from .config import CheckpointConfig, ScheduleConfig, TrainerConfig

_log = logging.getLogger(__name__)


class StageIsPast(Exception):
    """The checkpoint is of a later stage than this command's, as when a script runs again."""


def position_loader(
    loader: Loader, config: TrainerConfig, found: Found | None, agreement: Agreement
) -> None:
    """Gives the loader the checkpoint's state, which decides its stage. Collective."""
    loader.stage_settings = settings = _stage_settings(config)
    if found is None or found.weights_only:
        return
    checkpoints = config.checkpoints
    if _overrides_schedule(loader, config, found):
        # The loader finds its stage by these settings, so it must see the saved schedule.
        saved = found.manifest["loader"]["stages"][-1]["settings"]
        loader.stage_settings = settings | {"schedule": saved.get("schedule")}
    with agreement.together():
        loader.load_state_dict(
            found.manifest["loader"],
            allow_changed_data=checkpoints.allow_changed_data,
            new_stage=checkpoints.new_stage,
        )
        if checkpoints.new_stage:
            _check_new_stage(loader, checkpoints, found)
    loader.stage_settings = settings
    agreement.require_same(
        {"the checkpoint's iteration": loader.iteration, "the checkpoint's stage": loader.stage},
        fix="--load must be a folder that all ranks share",
    )
    if loader.stage_is_past:
        if config.model.export:
            _log.warning("nothing is exported, since %s has a later stage's weights", found.path)
        raise StageIsPast
    if loader.iteration == loader.iterations:
        _log.info("stage %d is done, so there is nothing to train", loader.stage)
    elif loader.stage > 1:
        _log.info(
            "stage %d %s, and runs from iteration %d to %d",
            *(loader.stage, "begins" if begins_stage(loader) else "resumes"),
            *(loader.stage_start, (loader.iterations or 0) - 1),
        )


def begins_stage(loader: Loader) -> bool:
    """Before the first step: whether the loader's stage is a later one than its checkpoint's."""
    return loader.stage > 1 and loader.iteration == loader.stage_start


def require_saved_stage(loader: Loader, config: CheckpointConfig) -> None:
    """Fails a job that was stopped before its stage's first step, and so has saved nothing.

    After an exit status of 0, a script would start its next stage in place of this one.
    """
    if config.save and begins_stage(loader) and saved_in(config.save):
        raise InputError(
            f"stage {loader.stage} was stopped before its first iteration, so {config.save} has "
            "no record of it; run the same command again before any later stage"
        )


def schedule_of(loader: Loader, config: TrainerConfig, found: Found | None) -> ScheduleConfig:
    """A new stage restarts the schedule, unless its flags are unchanged and its decay goes on."""
    asked = config.optimizer.schedule
    if found is None or found.weights_only:
        return asked.over(0, loader.iterations)
    saved = saved_schedule(found)
    start = saved.start
    if begins_stage(loader):
        has_ended = saved.decay is not None and saved.decay.stop <= loader.iteration
        if has_ended or asked.over(start, None) != saved:
            start = loader.stage_start
    schedule = asked.over(start, loader.iterations)
    if begins_stage(loader):
        decay = schedule.decay
        span = f", and decays from iteration {decay.start} to {decay.stop}" if decay else ""
        _log.info("the learning-rate schedule counts from iteration %d%s", start, span)
    return schedule


def saved_schedule(found: Found) -> ScheduleConfig:
    schedule = ScheduleConfig(**found.manifest["schedule"])
    return replace(schedule, start=found.manifest.get("schedule_start", 0))


def _check_new_stage(loader: Loader, config: CheckpointConfig, found: Found) -> None:
    """Refuses to run past an interrupted stage, or to mix two stages up."""
    if not begins_stage(loader):
        if loader.iteration == loader.iterations and config.save and not saved_in(config.save):
            raise InputError(
                f"{found.path} has done a stage with these very flags, so {config.save} would "
                "stay empty; to repeat them as a new stage, give another --seed"
            )
        return
    if _is_same(found.path, config.load):  # the user has named the checkpoint to go on from
        return
    stages = History.from_json(loader.state_dict()).stages
    first = first_difference(stages[-2].definition(), stages[-1].definition())
    assert first is not None  # or the stage would have resumed
    difference = "It had {} = {}, and this command has {}".format(*first)
    if not _is_same(found.path.parent, config.load):
        raise InputError(
            f"--save holds {found.path}, which is not of this stage. {difference}. To resume that "
            f"stage, perhaps with a later end, give --load {config.save} without --new-stage; to "
            f"go on from it, --load {found.path}; or give --save another folder"
        )
    if _was_interrupted(found):
        raise InputError(
            f"stage {loader.stage - 1} stopped before iteration {loader.iteration} of "
            f"{found.manifest['loader']['iterations']}. {difference}. Finish it with its own "
            f"command, or cut it short with --load {found.path}"
        )


def _overrides_schedule(loader: Loader, config: TrainerConfig, found: Found) -> bool:
    """Whether this can only be an interrupted stage's own command, with another schedule."""
    checkpoints = config.checkpoints
    is_own = _is_same(found.path.parent, checkpoints.save)
    is_named = _is_same(found.path, checkpoints.load)
    if not (checkpoints.override_schedule and is_own and _was_interrupted(found)) or is_named:
        return False
    *earlier, current = History.from_json(found.manifest["loader"]).stages
    ours = loader.spec.batch, loader.stage_settings
    is_earlier = any((each.batch, each.settings) == ours for each in earlier)
    return current.train_iters == config.loader.train_iters and not is_earlier


def _was_interrupted(found: Found) -> bool:
    """Earlier releases did not record where a run ends, so theirs count as done."""
    state = found.manifest["loader"]
    return bool(state["iteration"] < (state.get("iterations") or 0))


def _is_same(path: Path, other: Path | None) -> bool:
    return other is not None and path.resolve() == other.resolve()


def _stage_settings(config: TrainerConfig) -> dict[str, Any]:
    """Unset flags are left out, so that a later release can add some."""
    flags = asdict(config.optimizer.schedule.over(0, None))
    schedule = {name: value for name, value in flags.items() if value}
    return {"schedule": schedule, "model_config": config.model.recorded_overrides}
