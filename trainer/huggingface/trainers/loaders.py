"""Gives a trainer's loops whole global batches of a dataset, in place of one per device."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from scheduler_service.errors import InputError

from ...loader.step import Step
from ...patching import replaced
from ..limits import check_config
from .base import BaseTrainer
from .batches import RECORD, TrainerBatches
from .columns import FieldColumns
from .feed import DeferredDataLoader, PlannedDataLoader, StepLoader
from .records import write_record
from .rows import Lengths, Rows, is_arrow, without_padding
from .streams import StreamBatches

_log = logging.getLogger(__name__)


class PlannedLoaders(BaseTrainer):
    """The part of a trainer that measures its datasets, and cuts them into global batches."""

    _batches: TrainerBatches | StreamBatches | None = None
    _loop_wants_loader = False

    def get_train_dataloader(self) -> Any:
        """The loop gets planned steps. Any other caller gets the original's padded batches."""
        if not self._is_loop_asking():
            return super().get_train_dataloader()
        if self.train_dataset is None:
            raise InputError("there is no train_dataset; give the trainer one")
        loader = self._training_loader(self.train_dataset)
        if self._checkpoint:
            self._opened().resume_cost(self._checkpoint / RECORD)
        self._opened().show_in_stats(self.get_total_train_batch_size(self.args))
        return loader

    def _training_loader(self, dataset: Any) -> StepLoader:
        rows, lengths = self._measured("train_dataset", dataset, training=True)
        sampler, passes = (
            self._get_train_sampler(rows.dataset),
            self.args.gradient_accumulation_steps,
        )
        batches = TrainerBatches.of(self.args, sampler, lengths, self._train_batch_size, passes)
        if self._checkpoint and not self.args.ignore_data_skip:
            batches = batches.resumed(self._checkpoint)
        self._batches = batches
        return self._planned_loader(rows, batches, training=True)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self.callback_handler.train_dataloader = DeferredDataLoader(self.get_train_dataloader)
        return prepared

    def get_resumed_dataloader(
        self, dataloader: PlannedDataLoader, num_batches: int
    ) -> PlannedDataLoader:
        return replace(dataloader, skipped=num_batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        size: int = super().get_total_train_batch_size(args)
        return self._batches.size if self._batches else size

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Planned steps for the evaluation loop, unless `compute_metrics` needs whole logits.

        In that case, and for any other caller, it returns the original's padded batches.
        """
        if not self._is_loop_asking() or self._needs_logits:
            return super().get_eval_dataloader(eval_dataset)
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("there is no eval_dataset; give one to the trainer or to evaluate")
        return self._evaluation_loader(dataset)

    def _evaluation_loader(self, dataset: Any) -> StepLoader:
        rows, lengths = self._measured("eval_dataset", dataset, training=False)
        batches = TrainerBatches.of(
            self.args, range(len(dataset)), lengths, self.args.eval_batch_size, 1
        )
        return self._planned_loader(rows, batches, training=False)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        is_planned = isinstance(dataloader, StepLoader)
        if is_planned and self._runner is None and self._is_diverged_trial():
            # The start-up check would refuse this model, and so end the search.
            output: Any = EvalLoopOutput(np.empty(0), None, {}, 0)
        else:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if is_planned:
            padded = functools.partial(self.get_eval_dataloader, dataloader.dataset)
            self.callback_handler.eval_dataloader = DeferredDataLoader(padded)
            output.metrics.setdefault(name, math.nan)
        if math.isnan(output.metrics.get(name, 0)) and self.is_world_process_zero():
            _log.warning(
                "%s is NaN: no row has a target, or the model's output is not finite", name
            )
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self._batches and self.args.should_save:
            cost = self._feed.cost_record() if self._feed else {}
            write_record(Path(output_dir, RECORD), self._batches.record() | cost)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with super()._running(), replaced(self, "_loop_wants_loader", True):
            yield

    def _is_loop_asking(self) -> bool:
        """Whether the caller is the trainer's own loop, which is the first to ask for a loader."""
        is_loop, self._loop_wants_loader = self._loop_wants_loader, False
        return is_loop

    @property
    def _needs_logits(self) -> bool:
        return self.compute_metrics is not None and not self.args.prediction_loss_only

    @property
    def _field_columns(self) -> FieldColumns:
        return FieldColumns()

    def _rows(self, name: str, dataset: Any) -> Rows:
        collator, fields = without_padding(self.data_collator), self._field_columns
        if is_arrow(dataset):
            self._set_signature_columns_if_needed()
            with replaced(self, "_signature_columns", [*self._signature_columns, *fields.names]):
                dataset = self._remove_unused_columns(dataset, description=name)
        else:
            collator = self._get_collator_with_removed_columns(collator, description=name)
        vocab_size = self.model.config.get_text_config().vocab_size
        return Rows(name, dataset, collator, vocab_size, fields)

    def _measured(self, name: str, dataset: Any, *, training: bool) -> tuple[Rows, Lengths]:
        rows = self._rows(name, dataset)
        lengths = self._lengths_of(rows, training=training)
        check_config(self.model.config, lengths.longest()[0])
        return rows, lengths

    def _lengths_of(self, rows: Rows, *, training: bool) -> Lengths:
        return self._opened().measure(rows)

    def _planned_loader(
        self, rows: Rows, batches: TrainerBatches, *, training: bool
    ) -> PlannedDataLoader:
        steps = functools.partial(self._steps, rows, batches.lengths, training)
        passes = self.args.gradient_accumulation_steps if training else 1
        return PlannedDataLoader(rows.dataset, batches, steps, passes)

    def _steps(
        self, rows: Rows, lengths: Lengths, training: bool, batches: Sequence[Tensor], first: int
    ) -> Iterator[Step]:
        self._started(lengths.longest()[0])
        feed = self._opened()
        return feed.steps(feed.core(training), rows, lengths, batches, first)
