"""Which stage of its run a launch trains, and that stage's learning-rate schedule."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace
from typing import Any

from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..loader import Loader
from .checkpoint_files import Found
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
    checkpoints, state = config.checkpoints, found.manifest["loader"]
    assert checkpoints.load is not None  # as a checkpoint was found
    load = checkpoints.load.resolve()
    is_named = found.path.resolve() == load
    # Earlier releases did not record where a run ends.
    was_interrupted = not is_named and state["iteration"] < (state.get("iterations") or 0)
    if was_interrupted and checkpoints.override_schedule:
        # That stage goes on at another rate, unless this is the command of an earlier one.
        *earlier, current = state["stages"]
        batch = loader.spec.batch.to_json()
        if not any((each["batch"], each["settings"]) == (batch, settings) for each in earlier):
            loader.stage_settings = settings | {"schedule": current["settings"].get("schedule")}
    with agreement.together():
        loader.load_state_dict(
            state,
            allow_changed_data=checkpoints.allow_changed_data,
            new_stage=checkpoints.new_stage,
        )
        if begins_stage(loader) and not is_named and found.path.parent.resolve() != load:
            raise InputError(
                f"--save holds {found.path}, which is not of this stage; give --save another "
                f"folder, or go on from there with --load {found.path}"
            )
        if begins_stage(loader) and was_interrupted:
            raise InputError(
                f"stage {loader.stage - 1} stopped before iteration {loader.iteration} of "
                f"{state['iterations']}; finish it with its own command, or cut it short with "
                f"--load {found.path}"
            )
    loader.stage_settings = settings
    agreement.require_same(
        {"the checkpoint's iteration": loader.iteration, "the checkpoint's stage": loader.stage},
        fix="--load must be a folder that all ranks share",
    )
    if loader.stage_is_past:
        if config.model.export:
            _log.warning("nothing is exported, since %s has a later stage's weights", found.path)
        raise StageIsPast
    if loader.stage > 1:
        _log.info(
            "stage %d %s, and runs from iteration %d to %d",
            *(loader.stage, "begins" if begins_stage(loader) else "resumes"),
            *(loader.stage_start, (loader.iterations or 0) - 1),
        )


def begins_stage(loader: Loader) -> bool:
    """Before the first step: whether the loader's stage is a later one than its checkpoint's."""
    return loader.stage > 1 and loader.iteration == loader.stage_start


def require_saved_stage(loader: Loader, config: CheckpointConfig) -> None:
    """After a stop. With exit status 0, a script would start its next stage in place of this."""
    shared = config.load and config.save and config.load.resolve() == config.save.resolve()
    if shared and begins_stage(loader):
        raise InputError(
            f"stage {loader.stage} was stopped before its first iteration, so {config.save} has "
            "no record of it; run the same command again before any later stage"
        )


def schedule_of(loader: Loader, config: TrainerConfig, found: Found | None) -> ScheduleConfig:
    """It starts with the stage, unless it is the previous stage's and has not ended."""
    asked = config.optimizer.schedule
    if found is None or found.weights_only:
        return asked.over(0, loader.iterations)
    saved = saved_schedule(found)
    start = saved.start
    if begins_stage(loader):
        has_ended = saved.decay is not None and saved.decay.stop <= loader.iteration
        if has_ended or asked.over(start, None) != saved:
            start = loader.stage_start
        _log.info("the learning-rate schedule counts from iteration %d", start)
    return asked.over(start, loader.iterations)


def saved_schedule(found: Found) -> ScheduleConfig:
    schedule = ScheduleConfig(**found.manifest["schedule"])
    return replace(schedule, start=found.manifest.get("schedule_start", 0))


def _stage_settings(config: TrainerConfig) -> dict[str, Any]:
    """Unset flags are left out, so that a later release can add some."""
    flags = asdict(config.optimizer.schedule.over(0, None))
    schedule = {name: value for name, value in flags.items() if value}
    return {"schedule": schedule, "model_config": config.model.recorded_overrides}
