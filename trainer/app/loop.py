"""The training loop."""

from __future__ import annotations

import logging
from typing import Any

import torch

from scheduler_service.costs import save_cost_file
from scheduler_service.errors import InputError, ServiceError

from ..loader.step import Step
from .assembly import Run, assemble
from .config import TrainerConfig
from .metrics import step_record
from .performance import garbage_collection

_log = logging.getLogger(__name__)


def train(config: TrainerConfig, device: torch.device) -> None:
    with assemble(config, device) as run, garbage_collection(config.performance_mode) as collect:
        if config.loader.calibrate:
            _profile(config, run)
        unsaved = False
        try:
            for step in run.loader:
                unsaved = False  # half-way through a step, there is no state to keep
                record = _train_step(run, step)
                unsaved = True
                _validate_and_log(config, run, step, record)
                if config.checkpoints.save and _is_due(step, config.checkpoints.interval, run):
                    unsaved = False
                    run.checkpointer.save(config.checkpoints.save)
                collect(step.iteration)
        except (InputError, ServiceError):
            # A loader raises these on all ranks between the same two steps, so the work is kept.
            if config.checkpoints.save and unsaved:
                run.checkpointer.save(config.checkpoints.save)
            raise
        _save_cost(config, run)
        if config.model.export:
            run.engine.model.export(config.model.export)


def _train_step(run: Run, step: Step) -> dict[str, Any]:
    losses = run.engine.forward_backward(step)
    update = run.optimizer.step(step.iteration)
    return step_record(step, step.finish(), losses | update)


def _validate_and_log(config: TrainerConfig, run: Run, step: Step, record: dict[str, Any]) -> None:
    try:
        if run.validation and config.validation and _is_due(step, config.validation.interval, run):
            run.validation.iteration = 0
            record["valid_loss"] = run.engine.evaluate(run.validation)
    finally:
        if run.metrics is not None:
            run.metrics.write(record)


def _profile(config: TrainerConfig, run: Run) -> None:
    if run.loader.revision.number == 0:  # a resumed job may have better constants already
        fit = run.loader.profile(run.engine.forward_backward)
        _log.info("profiled, with a median error of %.0f%%: %s", 100 * fit.error, fit.cost)
    _save_cost(config, run)


def _save_cost(config: TrainerConfig, run: Run) -> None:
    if config.save_cost_file:
        with run.agreement.together():
            if run.agreement.rank == 0:
                save_cost_file(config.save_cost_file, run.loader.revision.cost)


def _is_due(step: Step, interval: int | None, run: Run) -> bool:
    """At every interval, and at the end."""
    done = step.iteration + 1
    return done == run.loader.iterations or (interval is not None and done % interval == 0)
