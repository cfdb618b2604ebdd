"""Keeps a trainer's work safe from a second job, a divergence and a resume on another model."""

from __future__ import annotations

import functools
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from torch import nn
from torch.distributed.tensor import DTensor

from scheduler_service.errors import InputError, ServiceError
from scheduler_service.output_locks import OutputLocks

from ...agreement import Agreement, describe_fault, raise_fault
from ...divergence import DivergenceError, gradients_are_finite, weights_are_finite
from ...patching import replaced
from ..source import find_weight_files
from ..weights import load_converted
from . import fsdp, records

_STATE = "trainer_state.json"  # the last file of a checkpoint to be written
_LOCK_FILE = "_dyncp.lock"  # the original pushes all of output_dir to the hub, except "_*"
# A resume would take the checkpoint's learning rate, and so repeat the divergence.
_AFTER_DIVERGENCE = (
    "if the weights have diverged, train with a lower learning_rate or more warmup_steps, from the "
    "start or from an earlier checkpoint's weights"
)
_Original: Any = transformers.Trainer

_log = logging.getLogger(__name__)


class SafeCheckpoints(_Original):  # type: ignore[misc]
    """The part of our `Trainer` that guards its checkpoints. Every rank runs each method."""

    control: Any
    current_flos: float
    _trial: Any = None  # of a hyperparameter search
    _checkpoint: Path | None = None  # the one that this call of `train` resumes from
    _total_train_tokens = 0  # TRL's name for what it logs as `num_tokens`
    _locks: OutputLocks | None = None
    _saved_record: dict[str, Any] | None = None  # of that checkpoint's run
    _run_record: dict[str, Any] | None = None
    _known_steps: set[int] | None = None  # of the folder's checkpoints, once it is locked

    @property
    def _agreement(self) -> Agreement:
        raise NotImplementedError

    def _gives_finite_loss(self) -> bool:
        """Whether the present weights give a finite loss on the latest batch."""
        raise NotImplementedError

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._trial, handler = trial, self.callback_handler
        before_update = functools.partial(self._before_update, handler.on_pre_optimizer_step)
        with OutputLocks() as locks, replaced(handler, "on_pre_optimizer_step", before_update):
            self._locks = locks
            try:
                if self._saves:
                    self._hold_folder(locks)
                checkpoint = resume_from_checkpoint
                with _together():
                    if checkpoint is True:
                        checkpoint = _last_whole_checkpoint(Path(self.args.output_dir))
                    path = Path(checkpoint) if checkpoint else None
                    self._saved_record = records.read_run(path) if path else None
                self._latest_checkpoint = self._checkpoint = path
                return super().train(str(path) if path else None, trial, *args, **kwargs)
            finally:
                self._locks = self._known_steps = self._checkpoint = None
                self._saved_record = self._run_record = None

    @property
    def _saves(self) -> bool:
        return bool(self.args.save_strategy != "no")

    def _hold_folder(self, locks: OutputLocks) -> set[int]:
        """Takes the lock, or confirms it. Returns the steps of the checkpoints that we know of."""
        folder = Path(self._get_output_dir(self._trial))
        with _together():
            if self._known_steps is not None:
                locks.confirm()
            elif self.is_world_process_zero():
                locks.add(f"output_dir {folder}", folder / _LOCK_FILE)
                locks.acquire()
        if self._known_steps is None:
            self._known_steps = known = set(_checkpoints_in(folder))
            locks.is_overtaken = lambda: not known.issuperset(_checkpoints_in(folder))
        return self._known_steps

    def _describe_run(self) -> dict[str, Any]:
        if self._run_record is None:
            self._run_record = records.describe_run(self.model, self.args, self._agreement)
        return self._run_record

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._saved_step = self._tried_step = self.state.global_step
        checkpoint, saved = self._checkpoint, self._saved_record
        if self._saves:
            self._describe_run()  # as a resume will find it, before callbacks change anything
        if checkpoint and saved:
            records.require_same_frozen_weights(checkpoint, saved, self._describe_run())
            if self.is_world_process_zero():
                records.report_arguments(checkpoint, saved, self._describe_run())
            self._total_train_tokens = saved["tokens"]
        elif checkpoint:
            logged = (line.get("num_tokens", 0) for line in self.state.log_history)
            self._total_train_tokens = int(max(logged, default=0))
        return prepared

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if self._checkpoint and self._saved_record:
            records.require_same_structure(self._checkpoint, self._saved_record, self.model)
        with fsdp.loading_tied_weights_once(self), self._converting_weights(checkpoint):
            super()._load_from_checkpoint(checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        with fsdp.loading_tied_weights_once(self), self._converting_weights(best):
            super()._load_best_model()

    def _converting_weights(self, checkpoint: str) -> AbstractContextManager[None]:
        """Loads the weights that a checkpoint holds under other names than the model's.

        `save_pretrained` writes them as the model's first release had them, as for LLaVA and for
        fused experts. The original does not convert them back, warns, and keeps the old weights.
        """
        warn = self._issue_warnings_after_load

        def convert(result: Any) -> None:
            if result is not None and result.missing_keys and result.unexpected_keys:
                result = type(result)(*load_converted(self.model, find_weight_files(checkpoint)))
            warn(result)

        is_plain = isinstance(self.model, transformers.PreTrainedModel) and not self.is_fsdp_enabled
        return replaced(self, "_issue_warnings_after_load", convert if is_plain else warn)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with fsdp.saving_shared_modules_once(self):  # under FSDP, this saves the model too
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        asked = records.optimizer_settings(self.optimizer)
        absent = set((self._saved_record or {}).get(records.NEVER_UPDATED, ()))
        with fsdp.loading_stateless_optimizer(self), fsdp.loading_without(self, absent):
            super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self.is_world_process_zero():
            records.report_optimizer(Path(checkpoint), asked, self.optimizer)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Notes the token counts before each step, so that a failed step can be taken back."""
        self._counts = self.state.num_input_tokens_seen, self.current_flos, self._total_train_tokens
        with self._saving_after_fault():
            return super().get_batch_samples(*args, **kwargs)

    def _take_back_counts(self) -> None:
        self.state.num_input_tokens_seen, self.current_flos, self._total_train_tokens = self._counts

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._saving_after_fault():
            return super()._evaluate(*args, **kwargs)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        self._grad_norm = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        return norm

    def _before_update(self, run_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stops at a gradient that is not finite, unless a callback repairs or drops it."""
        if math.isfinite(self._grad_norm) or self._may_diverge:
            return run_callbacks(*args, **kwargs)
        # If only the norm has overflowed, clipping has left zeros, and those are no repair.
        if not gradients_are_finite(self.model, self._agreement):
            control = run_callbacks(*args, **kwargs)
            if gradients_are_finite(self.model, self._agreement):
                return control
        self.model.zero_grad()
        self._take_back_counts()
        fault = f"the gradient's norm is {self._grad_norm} in step {self.state.global_step + 1}"
        if not weights_are_finite(self.model, self._agreement):
            raise self._divergence(f"{fault}, and the weights are not finite")
        self._save_good_steps()
        raise self._divergence(f"{fault}, so that step is not applied")

    @property
    def _may_diverge(self) -> bool:
        """A hyperparameter search expects that of some trials, and an error would end it."""
        return self._trial is not None

    def _is_diverged_trial(self) -> bool:
        return self._may_diverge and not weights_are_finite(self.model, self._agreement)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._locks is None:  # called by hand, after training
            super()._save_checkpoint(model, trial)
            return
        # Weights can be finite and still give no finite loss. Check that too if this checkpoint
        # will replace all others, or is the last.
        is_final = self.args.save_total_limit == 1 or self.control.should_training_stop
        self._require_sound_weights(try_them=is_final)
        # A callback may ask for a checkpoint under any strategy, so these may be the first calls.
        known_steps = self._hold_folder(self._locks)
        self._describe_run()
        super()._save_checkpoint(model, trial)
        self._saved_step = step = self.state.global_step
        known_steps.add(step)
        self._latest_checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{step}")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self._run_record and self.args.should_save:
            record = self._run_record | {"tokens": int(self._total_train_tokens)}
            if absent := fsdp.never_updated(self):
                record[records.NEVER_UPDATED] = absent
            records.write_record(Path(output_dir, records.RUN_RECORD), record)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """Checks the final weights, since no later step would reveal that they have diverged."""
        self._require_sound_weights(try_them=True)
        return super()._finalize_training(*args, **kwargs)

    def _require_sound_weights(self, *, try_them: bool) -> None:
        if self._may_diverge:
            return
        step = self.state.global_step
        if not weights_are_finite(self.model, self._agreement):
            raise self._divergence(f"after step {step} the weights are not finite")
        if try_them and step != self._tried_step:
            if not self._gives_finite_loss():
                raise self._divergence(f"after step {step} the loss is not finite")
            self._tried_step = step

    def _divergence(self, fault: str) -> DivergenceError:
        path = self._latest_checkpoint
        kept = f"the latest checkpoint is {path}" if path else "there is no checkpoint"
        return DivergenceError(f"{fault}; {kept}; {_AFTER_DIVERGENCE}")

    @contextmanager
    def _saving_after_fault(self) -> Iterator[None]:
        """Saves after a data or service error, which all ranks raise between the same steps."""
        try:
            yield
        except (InputError, ServiceError):
            if self._save_good_steps() and self.is_world_process_zero():
                _log.warning("the steps before the fault are saved as %s", self._latest_checkpoint)
            raise

    def _save_good_steps(self) -> bool:
        """Saves the steps before a fault, and returns whether it did.

        These weights may have caused the fault, so no older checkpoint is deleted.
        """
        with replaced(self.args, "save_total_limit", None):
            return self._known_steps is not None and self._save_new_steps()

    def _save_new_steps(self) -> bool:
        if self.state.global_step == self._saved_step:
            return False
        self._save_checkpoint(self.model_wrapped, self._trial)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        return True


@contextmanager
def _together() -> Iterator[None]:
    """As `Agreement.together`, on the trainer's own group, which exists before ours do."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    raise_fault(gather_object([describe_fault(error)]), error)


def _checkpoints_in(folder: Path) -> dict[int, Path]:
    steps = {path.name.removeprefix("checkpoint-"): path for path in folder.glob("checkpoint-*")}
    return {int(step): path for step, path in steps.items() if step.isdecimal() and path.is_dir()}


def _last_whole_checkpoint(folder: Path) -> Path:
    for _, path in sorted(_checkpoints_in(folder).items(), reverse=True):
        with suppress(FileNotFoundError, ValueError):
            json.loads((path / _STATE).read_bytes())
            return path
        _log.warning("passing over %s, whose save was cut short: it has no whole %s", path, _STATE)
    raise InputError(
        f"No valid checkpoint found in output directory ({folder}); correct output_dir, or train "
        "without resume_from_checkpoint"
    )
