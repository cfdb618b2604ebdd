"""Rank 0's record of a run: the progress line, the metrics file, TensorBoard and W&B."""

from __future__ import annotations

import json
import logging
import math
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.errors import InputError

from ..loader.step import Step
from ..losses.terms import LOSS, mtp_loss
from .config import MetricsConfig, WandbConfig
from .loss_breakdown import Part

_WANDB_ID = "wandb-run-id"

_log = logging.getLogger(__name__)


def step_record(step: Step, seconds: float, values: Mapping[str, float]) -> dict[str, Any]:
    """A loss term that had no targets is None."""
    summary = step.summary
    undefined = [] if step.supervised_tokens else [LOSS]
    for depth, targets in enumerate(step.future_targets, 1):
        if targets == 1 and values[mtp_loss(depth)] == 0:  # these counts are raised to 1
            undefined.append(mtp_loss(depth))
    return {
        "iteration": step.iteration,
        **values,
        **dict.fromkeys(undefined),
        "samples": summary.samples,
        "tokens": summary.tokens,
        "targets": step.supervised_tokens,
        "padding_tokens": summary.padding_tokens,
        "truncated_tokens": summary.truncated_tokens,
        "dropped_tokens": summary.dropped_tokens,
        "tokens_by_cp_size": {str(size): tokens for size, tokens in summary.tokens_by_cp_size},
        "step_seconds": seconds,
        "predicted_seconds": summary.predicted_seconds,
        "wait_seconds": step.wait_seconds,
        "cost_revision": step.cost_revision,
    }


def blend_record(uses: Mapping[str, DatasetUse]) -> dict[str, float]:
    """Each dataset's share of the stage's tokens so far, and its epochs in the whole run."""
    record: dict[str, float] = {}
    total = sum(use.tokens for use in uses.values())
    for name, use in uses.items():
        record |= {f"{name}/token_share": use.tokens / total, f"{name}/epochs": use.epochs}
        if use.long_epochs is not None:
            record[f"{name}/long_epochs"] = use.long_epochs
    return record


def breakdown_record(prefix: str, **kinds: Mapping[str, Part]) -> dict[str, Any]:
    """For each kind of part, such as `position`: the parts' mean losses and numbers of targets."""
    record: dict[str, Any] = {}
    for kind, parts in kinds.items():
        record[f"{prefix}loss_by_{kind}"] = {
            name: part.total / part.targets if math.isfinite(part.total) else None
            for name, part in parts.items()
        }
        record[f"{prefix}targets_by_{kind}"] = {name: part.targets for name, part in parts.items()}
    return record


class Metrics:
    """Writes each record to the console, the metrics file, TensorBoard and W&B.

    Attributes:
        fault: Why a record could not be written. It is not raised, since only rank 0 knows of it.
    """

    def __init__(self, config: MetricsConfig, first_iteration: int, iterations: int | None) -> None:
        self._iterations, self._config = iterations, config
        self._file = self._board = self._wandb = None
        self.fault: InputError | None = None
        with ExitStack() as resources:
            try:
                if config.tensorboard_dir is not None:
                    resources.enter_context(_no_traceback_from_tensorboard())
                    self._board = _summary_writer(config.tensorboard_dir, first_iteration)
                    resources.callback(self._board.close)
                if config.file is not None:
                    self._file = resources.enter_context(
                        _continue_file(config.file, first_iteration)
                    )
            except OSError as error:
                raise InputError(f"cannot write the metrics: {error}") from error
            if config.wandb is not None:
                self._wandb = _wandb_run(config.wandb)
                resources.callback(self._finish_wandb)
            self._resources = resources.pop_all()

    def write(self, record: Mapping[str, Any]) -> None:
        iteration = record["iteration"]
        numbers = {
            name: value
            for name, value in record.items()
            if name != "iteration" and isinstance(value, int | float)
        }
        if self._file is not None:
            # JSON has no NaN or infinity.
            nulls = {name: None for name, value in numbers.items() if not math.isfinite(value)}
            with self._writing(self._config.file):
                print(json.dumps({**record, **nulls}), file=self._file, flush=True)
        for group in (name for name in record if name.startswith(("loss_by_", "valid_loss_by_"))):
            losses = record[group].items()
            numbers |= {f"{group}/{part}": loss for part, loss in losses if loss is not None}
        if self._board is not None:
            with self._writing(self._config.tensorboard_dir):
                for name, value in numbers.items():
                    self._board.add_scalar(name, value, iteration)
        if self._wandb is not None:
            with self._outliving_wandb():
                self._wandb.log({"iteration": iteration, **numbers})
        is_last = iteration + 1 == self._iterations
        if iteration % self._config.log_interval == 0 or is_last or "valid_loss" in record:
            with self._writing("the standard output"):
                print(self._progress_line(record), flush=True)

    def close(self) -> None:
        with suppress(OSError) if self.fault else nullcontext():
            self._resources.close()

    def _finish_wandb(self) -> None:
        if self._wandb is not None:
            with self._outliving_wandb():
                self._wandb.finish()

    @contextmanager
    def _outliving_wandb(self) -> Iterator[None]:
        """Survives the death of W&B's process, which Slurm signals before the ranks have saved."""
        try:
            yield
        except Exception as error:  # it has no one type for that
            import wandb

            _log.warning(
                "Weights & Biases has stopped (%r), so this launch goes on without it", error
            )
            self._wandb = None
            with suppress(Exception):  # or it would fail at exit, with a traceback
                wandb.teardown()

    @contextmanager
    def _writing(self, destination: object) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.fault = InputError(
                f"cannot write the metrics to {destination} ({error.strerror}); make room there or "
                "choose another place, and resume"
            )

    def _progress_line(self, record: Mapping[str, Any]) -> str:
        tokens = record["tokens"]
        mix = (f"{size}:{n / tokens:.0%}" for size, n in record["tokens_by_cp_size"].items())
        parts = [
            f"iteration {record['iteration']:>{len(str(self._iterations))}}/{self._iterations}"
        ]
        parts += [
            f"{name} none (no targets)" if value is None else f"{name} {value:.4f}"
            for name, value in record.items()
            if name.endswith("loss")
        ]
        parts += [
            f"grad_norm {record['grad_norm']:.3f}",
            f"{tokens / record['step_seconds']:,.0f} tokens/s",
            f"cp {' '.join(mix)}",
        ]
        if lost := record["truncated_tokens"] + record["dropped_tokens"]:
            parts.append(f"{lost:,} tokens cut or dropped")
        return " | ".join(parts)


def _continue_file(path: Path, first_iteration: int) -> TextIO:
    """Open for appending, without the iterations that a resumed run is about to repeat."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file():
        with path.open("r+b") as file:
            kept = 0
            for line in file:
                try:
                    if json.loads(line)["iteration"] >= first_iteration:
                        break
                except (ValueError, KeyError, TypeError):
                    if line.startswith(b'{"iteration"'[: len(line)]) and not line.endswith(b"\n"):
                        break  # cut short by a kill
                    if line.strip():
                        raise InputError(
                            f"{path} holds something other than metrics; choose another file"
                        ) from None
                kept += len(line)
            file.truncate(kept)
    return path.open("a", encoding="utf-8")


def _summary_writer(folder: Path, first_iteration: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard-dir needs `pip install tensorboard`") from error
    return SummaryWriter(str(folder), purge_step=first_iteration)


@contextmanager
def _no_traceback_from_tensorboard() -> Iterator[None]:
    """Silences TensorBoard's thread on a full disk, since the next write raises the same error."""
    usual = threading.excepthook

    def report(fault: threading.ExceptHookArgs) -> None:
        theirs = type(fault.thread).__module__.startswith("tensorboard.")
        if not (theirs and isinstance(fault.exc_value, OSError)):
            usual(fault)

    threading.excepthook = report
    try:
        yield
    finally:
        threading.excepthook = usual


def _wandb_run(config: WandbConfig) -> Any:
    """Charts go by our iteration. W&B's own step cannot go back, as a resume after a kill does."""
    try:
        import wandb
    except ImportError as error:
        raise InputError("--wandb-project needs `pip install 'dyncp[wandb]'`") from error
    id_file = config.save / _WANDB_ID if config.save and "WANDB_RUN_ID" not in os.environ else None
    try:
        run = wandb.init(
            id=_lasting_id(id_file) if id_file else None,
            resume="allow" if config.save and "WANDB_RESUME" not in os.environ else None,
            allow_val_change=True,
            project=config.project,
            entity=config.entity,
            name=config.name,
            group=config.name,
            dir=config.folder,
            config={flag.lstrip("-"): value for flag, value in config.settings.items()},
        )
        run.define_metric("*", step_metric="iteration")
        return run
    except (wandb.Error, OSError) as error:
        anew = f". If the run was deleted there, delete {id_file} too" if id_file else ""
        raise InputError(
            f"cannot start Weights & Biases ({str(error).splitlines()[0]}); run `wandb login`, "
            f"or set WANDB_MODE=offline{anew}"
        ) from error


def _lasting_id(file: Path) -> str:
    """The W&B run id, from a file in --save.

    A checkpoint could not hold it: a job may die before its first one, and runs that branch from
    one checkpoint need different ids.
    """
    if not (run_id := file.read_text("utf-8-sig", "replace").strip() if file.exists() else ""):
        file.write_text(f"{(run_id := uuid.uuid4().hex[:12])}\n")
    return run_id
