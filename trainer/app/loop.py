"""The training loop."""

from __future__ import annotations

import functools
import logging
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from scheduler_service.costs import save_cost_file
from scheduler_service.errors import InputError, ServiceError
from scheduler_service.prepare.chat_format import chat_format_of
from scheduler_service.text import dataset_names

from ..agreement import describe_fault, raise_fault
from ..divergence import DivergenceError
from ..loader import Loader, Step
from ..loader.skipping import IterationSet
from ..loader.status import StatusTracker, trained_tokens
from .after_save import AfterSave
from .assembly import Run, assemble
from .checkpoint_files import saved_in
from .config import TrainerConfig
from .job_control import REQUEST_FILE, SaveRequests, StopRequests
from .loss_breakdown import Part
from .metrics import blend_record, breakdown_record, step_record
from .optimizer import NonFiniteGradient
from .performance import garbage_collection
from .staging import StageIsPast, require_saved_stage
from .usage import peak_memory_bytes, utilisation

_POLL_SECONDS = 0.5  # how often to check for a signal while waiting for a step

_log = logging.getLogger(__name__)


def train(config: TrainerConfig, device: torch.device, stop: StopRequests | None = None) -> None:
    stop = stop or StopRequests()
    with AfterSave(config.checkpoints) as after_save:
        _train(config, device, stop, after_save)
        # The other ranks have finished, so none waits in a collective while the after-save command
        # runs.
        if after_save.is_busy:
            earlier_signals = stop.signals
            with stop.listening(signal.SIGTERM, signal.SIGUSR1):
                after_save.wait(give_up=lambda: stop.signals > earlier_signals)


def _train(
    config: TrainerConfig, device: torch.device, stop: StopRequests, after_save: AfterSave
) -> None:
    with (
        suppress(StageIsPast),
        assemble(config, device) as run,
        garbage_collection(config.performance_mode) as collect,
    ):
        finish_export = _chat_format_installer(config, run) if config.model.export else None
        if run.agreement.rank == 0:
            run.checkpointer.after_save = after_save
            after_save.resume()
        if config.loader.calibrate:
            _profile(config, run)
        # Until now there was no work to lose, so SIGTERM was left to end the process at once.
        with stop.listening(signal.SIGTERM, signal.SIGUSR1):
            finished = _Loop(config, run, stop).run_steps(collect)
            _save_cost(config, run)
        if finished and config.model.export:
            with run.agreement.together():
                run.locks.confirm(config.model.export)
            run.engine.model.export(config.model.export, finish_export)


def _chat_format_installer(config: TrainerConfig, run: Run) -> Callable[[Path], None] | None:
    """Reads the data's chat template for the export now, so that an error loses no training."""
    from ..huggingface.chat_format import install_chat_format  # needs transformers

    with run.agreement.together():
        chat = chat_format_of(run.loader.info.datasets, config.loader.path_map)
    return functools.partial(install_chat_format, chat) if chat else None


@dataclass
class _Loop:
    config: TrainerConfig
    run: Run
    stop: StopRequests
    _stopped_by: str | None = None  # the same on all ranks
    _can_save: bool = True  # half-way through a step, there is no state to keep
    _latest: Step | None = None  # the latest step that had targets
    _loss_is_finite: bool | None = None  # whether the weights give a finite loss; None if unchecked
    _lost_lock: InputError | None = None  # on rank 0
    _was_skipped: bool = False  # whether the latest step was skipped for a non-finite gradient

    def __post_init__(self) -> None:
        loader, folder = self.run.loader, self.config.checkpoints.save
        self._status = StatusTracker(loader.iterations, self.config.loader.skip_iterations)
        self._trained_tokens = trained_tokens(loader)
        self._requests = SaveRequests(folder) if folder and self.run.agreement.rank == 0 else None

    def run_steps(self, after_step: Callable[[int], None]) -> bool:
        """Train to the end, or until a rank is asked to stop. Returns whether it was the end."""
        loader, checkpointer = self.run.loader, self.run.checkpointer
        try:
            since = first = loader.iteration
            for step in () if self._should_stop(loader) else self._steps():
                if step is not None:
                    self._iterate(step, since)
                    since = loader.iteration
                    after_step(step.iteration)
                if self._should_stop(loader):
                    break
            checkpointer.wait()
        except (InputError, ServiceError):
            # All ranks raise these between the same two steps, so the work can be kept.
            if self._can_save:
                self._save()
            raise
        except NonFiniteGradient as error:
            raise self._keep_good_steps(error) from error
        self._save()
        if loader.iteration == loader.iterations:
            return True
        checkpoints = self.config.checkpoints
        require_saved_stage(loader, checkpoints)
        if not checkpoints.save:
            advice = "without --save, nothing is kept"
        elif checkpoints.finetune or checkpoints.new_stage or loader.iteration == first:
            advice = "resume with the same command"  # --save may hold nothing yet
        else:
            advice = f"resume with --load {checkpoints.save}"
        _log.warning(
            "stopped before iteration %d, as %s; %s", loader.iteration, self._stopped_by, advice
        )
        return False

    def _steps(self) -> Iterator[Step | None]:
        try:
            yield from self.run.loader._with_skipped()
        except InputError as error:
            raise InputError(
                f"{error}. If the data is at fault, repair it and resume with "
                f"--allow-changed-data, or {self._how_to_skip(self.run.loader.iteration)}"
            ) from error

    def _how_to_skip(self, iteration: int) -> str:
        skip = IterationSet.of([*self.config.loader.skip_iterations.spans, iteration])
        return f"pass over the batch with --skip-iterations {skip}"

    def _iterate(self, step: Step, since: int) -> None:
        """Trains on a step, then validates or saves if an interval has ended since `since`."""
        config, run, done = self.config, self.run, step.iteration + 1

        def is_due(interval: int | None) -> bool:
            return interval is not None and done // interval > since // interval

        self._can_save = False
        record = _train_step(run, step)
        self._can_save, self._loss_is_finite = True, None
        self._was_skipped = not math.isfinite(record["grad_norm"])
        if step.supervised_tokens and not (self._was_skipped and self._latest is not None):
            self._latest = step
        if self._trained_tokens is not None:
            self._trained_tokens += 0 if self._was_skipped else step.tokens
            record["trained_tokens"] = self._trained_tokens
        following = config.loader.skip_iterations.first_outside(done)
        is_last = run.loader.iterations is not None and following >= run.loader.iterations
        try:
            if run.validation and (is_last or is_due(config.validation.interval)):
                record |= self._validate()
        finally:
            self._write(record)
        step.status = self._status.after(record)
        if (valid_loss := record.get("valid_loss")) is not None:
            self._loss_is_finite = math.isfinite(valid_loss)
        if is_last:
            self._require_sound_result()
        elif is_due(config.checkpoints.interval) or is_due(config.checkpoints.retain_interval):
            self._save_and_go_on()

    def _save_and_go_on(self) -> None:
        self.run.checkpointer.wait()
        self._can_save = False  # if this save fails, so would another
        self._save(background=self.config.checkpoints.background)
        self._can_save = True

    def _write(self, record: dict[str, Any]) -> None:
        """Writes the metrics. A failure on rank 0 reaches the other ranks in `_should_stop`."""
        try:
            self.run.locks.confirm_now_and_then()
        except InputError as error:
            self._lost_lock = error
        if self.run.metrics is not None and self._lost_lock is None:
            self.run.metrics.write(record)

    def _save(self, *, background: bool = False) -> None:
        """Saves a checkpoint, and deletes older ones unless these weights may have diverged.

        They may have if the latest gradient was not finite. Weights can also be finite and give no
        finite loss, so that is checked if this would be the only checkpoint left.
        """
        is_only = self.config.checkpoints.keep == 1
        prune = not self._was_skipped and (not is_only or self._check_weights())
        self.run.checkpointer.save(background=background, prune=prune)

    def _check_weights(self) -> bool:
        if self._loss_is_finite is None and self._latest is not None:
            self._loss_is_finite = self.run.engine.gives_finite_loss(self._latest)
        return self._loss_is_finite is not False

    def _require_sound_result(self) -> None:
        """Checks the final weights, since no later step would reveal that they have diverged."""
        checkpointer = self.run.checkpointer
        checkpointer.require_finite_weights()
        is_kept = self.config.checkpoints.save or self.config.model.export
        if self._loss_is_finite is False or (is_kept and not self._check_weights()):
            path = checkpointer.save_as_diverged()
            raise DivergenceError(
                "after the last update the loss is not finite, so the weights are "
                f"{f'set aside as {path}' if path else 'not kept'}; {checkpointer.how_to_go_back()}"
            )

    def _keep_good_steps(self, error: NonFiniteGradient) -> DivergenceError:
        """Saves the state before the failed step, and returns the error to raise.

        Those weights may have caused the failure, so no older checkpoint is deleted.
        """
        loader, folder = self.run.loader, self.config.checkpoints.save
        loader.iteration -= 1
        try:
            self.run.checkpointer.require_finite_weights()
            self.run.checkpointer.save(prune=False)
        except (DivergenceError, InputError) as also:
            return DivergenceError(f"{error}, and {also}")
        saved = saved_in(folder) if folder else {}
        advice = "run again with a lower --lr or a longer --lr-warmup-iters"
        if path := saved.pop(loader.iteration, None):
            # From those weights, the same batch gives the same gradient at any learning rate.
            if saved:
                advice = (
                    f"resume from {saved[max(saved)].name} with a lower --lr and "
                    "--override-opt-param-scheduler"
                )
            advice = (
                f"the steps before it are saved as {path}. If the weights have diverged, move that "
                f"away and {advice}"
            )
        return DivergenceError(f"{error}; {advice}, or {self._how_to_skip(loader.iteration)}")

    def _validate(self) -> dict[str, Any]:
        """The mean loss over all sets, and over each of several. Empty if a stop cut it short.

        Where there are no targets, there is no loss.
        """
        targets = dict.fromkeys(self.run.validation, 0)

        def steps(name: str, loader: Loader) -> Iterator[Step]:
            loader.iteration = 0
            for step in loader:
                targets[name] += step.supervised_tokens
                yield step
                if self._should_stop(loader):
                    return

        losses, by_position = {}, dict[str, Part]()
        for name, loader in self.run.validation.items():
            losses[name] = self.run.engine.evaluate(steps(name, loader))
            if self._stopped_by and loader.iteration != loader.iterations:
                return {}
            for span, part in self.run.engine.breakdown.by_position.items():
                by_position[span] = by_position.get(span, Part()) + part
        record = breakdown_record("valid_", position=by_position)
        each = {name: loss if targets[name] else None for name, loss in losses.items()}
        if len(each) == 1:
            return {"valid_loss": each.popitem()[1]} | record
        total = sum(targets.values())
        mean = sum(losses[name] * targets[name] for name in losses) / total if total else None
        record |= {"valid_loss": mean}
        return record | {f"{name}/valid_loss": loss for name, loss in each.items()}

    def _should_stop(self, loader: Loader) -> bool:
        """Polls all ranks until each has its next step (False), or one asks to stop (True).

        Outside a validation, a `save-now` request is also served here.
        """
        run, wait_seconds = self.run, 0.0
        while not self._stopped_by:
            is_late = not loader.wait(wait_seconds)
            reason = self.stop.reason(self.config.exit_duration)
            fault = self._lost_lock or (run.metrics.fault if run.metrics else None)
            wants_save = loader is run.loader and bool(self._requests and self._requests.take())
            votes = torch.tensor(
                [is_late, bool(reason or fault), run.checkpointer.has_failed, wants_save]
            ).int()
            run.agreement.all_reduce(votes)
            late, asked, failed_saves, requested = votes.tolist()
            if failed_saves:
                run.checkpointer.wait()
            if asked:
                faults, reasons = zip(
                    *run.agreement.gather([describe_fault(fault), reason]), strict=True
                )
                raise_fault(faults, fault)
                self._stopped_by = next(f"rank {n} {why}" for n, why in enumerate(reasons) if why)
                break  # a stop saves too
            if requested:
                _log.info(
                    "%s asks for a checkpoint of iteration %d", REQUEST_FILE, loader.iteration
                )
                self._save_and_go_on()
            if not late:
                return False
            wait_seconds = _POLL_SECONDS
        return True


def _train_step(run: Run, step: Step) -> dict[str, Any]:
    losses = run.engine.forward_backward(step)
    update = _update(run, step)
    peak = peak_memory_bytes(run.loader.device)  # a collective, so the step's time includes it
    record = step_record(step, step.finish(), losses | update) | {"peak_memory_bytes": peak}
    record |= {"stage": run.loader.stage} | blend_record(run.loader.dataset_use)
    record |= _breakdown(run)
    record |= utilisation(run.setup, step, step.finish())
    if (skipped := run.loader.skipped).iterations:
        record |= {"skipped_iterations": len(skipped.iterations), "skipped_tokens": skipped.tokens}
    if passed_over := run.checkpointer.non_finite_iterations:
        record["non_finite_batches"] = len(passed_over)
    return record


def _update(run: Run, step: Step) -> dict[str, float]:
    """Steps the optimizer. A non-finite gradient is skipped, up to --max-non-finite-batches."""
    config, passed_over = run.optimizer.config, run.checkpointer.non_finite_iterations
    try:
        return run.optimizer.step(step.iteration)
    except NonFiniteGradient as error:
        if not config.max_non_finite:
            raise
        if len(passed_over) >= config.max_non_finite:
            raise NonFiniteGradient(
                f"{error}, and the run has used up --max-non-finite-batches "
                f"{config.max_non_finite} on iterations {IterationSet.of(passed_over)}"
            ) from None
        passed_over.append(step.iteration)
        run.loader.skipped = run.loader.skipped.including(step.iteration, step.summary)
        _log.warning(
            "%s, so its %d samples with %d tokens are passed over (%d of "
            "--max-non-finite-batches %d); `dyncp batch --iteration %d` lists them",
            *(error, step.summary.samples, step.tokens),
            *(len(passed_over), config.max_non_finite, step.iteration),
        )
        return {"grad_norm": math.nan, "lr": config.schedule.at(step.iteration)}


def _breakdown(run: Run) -> dict[str, Any]:
    loader, breakdown = run.loader, run.engine.breakdown
    kinds = {"position": breakdown.by_position}
    if len(refs := loader.info.datasets) > 1:
        names = dataset_names(loader.spec.datasets, [ref.source.path for ref in refs])
        kinds["dataset"] = {names[number]: part for number, part in breakdown.by_dataset.items()}
    return breakdown_record("", **kinds)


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
