"""The training loop."""

from __future__ import annotations

import argparse
import logging
from typing import Any

import torch

from scheduler_service.costs import save_cost_file
from scheduler_service.errors import InputError, ServiceError
from trainer.assembly import Run, assemble
from trainer.metrics import step_record
from trainer.performance import garbage_collection
from trainer.step import Step

_log = logging.getLogger(__name__)


def train(args: argparse.Namespace, device: torch.device) -> None:
    with assemble(args, device) as run, garbage_collection(args.performance_mode) as collect:
        if args.calibrate:
            _profile(args, run)
        unsaved = False
        try:
            for step in run.loader:
                unsaved = False  # half-way through a step, there is no state to keep
                record = _train_step(run, step)
                unsaved = True
                _validate_and_log(args, run, step, record)
                if args.save and _is_due(step, args.save_interval, run):
                    unsaved = False
                    run.checkpointer.save(args.save)
                collect(step.iteration)
        except (InputError, ServiceError):
            # A loader raises these on all ranks between the same two steps, so the work is kept.
            if args.save and unsaved:
                run.checkpointer.save(args.save)
            raise
        _save_cost(args, run)
        if args.export:
            run.engine.model.export(args.export)


def _train_step(run: Run, step: Step) -> dict[str, Any]:
    losses = run.engine.forward_backward(step)
    update = run.optimizer.step(step.iteration)
    return step_record(step, step.finish(), losses | update)


def _validate_and_log(
    args: argparse.Namespace, run: Run, step: Step, record: dict[str, Any]
) -> None:
    try:
        if run.validation is not None and _is_due(step, args.eval_interval, run):
            run.validation.iteration = 0
            record["valid_loss"] = run.engine.evaluate(run.validation)
    finally:
        if run.metrics is not None:
            run.metrics.write(record)


def _profile(args: argparse.Namespace, run: Run) -> None:
    if run.loader.revision.number == 0:  # a resumed job may have better constants already
        fit = run.loader.profile(run.engine.forward_backward)
        _log.info("profiled, with a median error of %.0f%%: %s", 100 * fit.error, fit.cost)
    _save_cost(args, run)


def _save_cost(args: argparse.Namespace, run: Run) -> None:
    if args.save_cost_file:
        with run.agreement.together():
            if run.agreement.rank == 0:
                save_cost_file(args.save_cost_file, run.loader.revision.cost)


def _is_due(step: Step, interval: int | None, run: Run) -> bool:
    """At every interval, and at the end."""
    done = step.iteration + 1
    return done == run.loader.iterations or (interval is not None and done % interval == 0)
