"""Saves and restores the position of GRPO and distillation in their prompts and completions.

TRL generates completions for several passes at once, and buffers them. It saves neither that buffer
nor its sampler's random state, so its own resume would repeat or skip prompts.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from scheduler_service.errors import InputError
from scheduler_service.job import first_difference

from ...patching import replaced
from .batches import RESTART
from .prompts import PromptBatch, PromptLoaders, hash_of_prompts
from .records import damaged, read_record, write_record

RECORD = "dyncp_prompts.json"
# With the global batch size, these decide which prompts each step gets.
_ORDER_ARGUMENTS = (
    *("seed", "shuffle_dataset", "generation_batch_size", "num_generations", "num_iterations"),
)
_ROWS_AT_A_TIME = 1000
_LAST_BATCH = "last_batch"  # an optional key of the record: a digest of a stream's last prompts

_Position = tuple[int, int]  # an epoch, and a number of its passes

_log = logging.getLogger(__name__)


class ResumedGeneration(PromptLoaders):
    """The part of a trainer that continues a checkpoint's run, and refuses other prompts."""

    _step: int  # TRL's count of passes
    _buffered_inputs: list[dict[str, Any]] | None  # TRL's latest generation, split into passes
    _before_step: tuple[int, list[dict[str, Any]] | None]  # both, to restore if the step fails
    _passes_per_epoch = 0  # unknown for a stream
    _prompt_sampler: Any = None
    _prompt_record: dict[str, Any]
    # For a stream: the digests of the latest batches that were read, each with its position.
    _recent_batches: deque[tuple[_Position, str]]
    _resumed_batch: tuple[_Position, str] | None  # the last one that the checkpoint trained on

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        self._passes_per_epoch = len(loader) if has_length(loader) else 0
        return loader

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._prompt_sampler = super()._get_train_sampler(*args, **kwargs)
        return self._prompt_sampler

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Returns the epoch to begin in, and how many of its passes to skip."""
        epochs, passes = super()._init_training_state(*args, **kwargs)
        is_stream = isinstance(self.train_dataset, IterableDataset)
        if is_stream and self._checkpoint and self.state.epoch:
            saved = TrainerState.load_from_json(str(self._checkpoint / TRAINER_STATE_NAME))
            epochs, passes = self._position_in_stream(saved)
            # `max_steps` may have changed, and this state may be saved before the next step.
            all_passes = self.state.max_steps * self.args.gradient_accumulation_steps
            self.state.epoch = epochs + passes / all_passes
            passes = 0 if self.args.ignore_data_skip else passes
        # After the last trained batch, the loop may have read a step that failed. accelerate also
        # reads one batch ahead, in each of the two epochs that those may lie in.
        self._recent_batches = deque(maxlen=self.args.gradient_accumulation_steps + 3)
        self._resumed_batch = None
        # TRL's sampler draws every epoch's order from one generator. Draw the earlier ones again.
        for _ in range(epochs if self._prompt_sampler is not None else 0):
            next(iter(self._prompt_sampler), None)
        # An epoch holds whole generations, but its last step may have fewer passes than the others.
        self._step, self._buffered_inputs = epochs * self._passes_per_epoch + passes, None
        self._prompt_record = self._describe_prompts()
        if self._checkpoint:
            self._opened().resume_cost(self._checkpoint / RECORD)
            if not self.args.ignore_data_skip:
                self._require_same_prompts(self._checkpoint, (epochs, passes))
                self._load_completions(self._checkpoint)
        self._opened().show_in_stats(self.get_total_train_batch_size(self.args))
        return epochs, passes

    def _position_in_stream(self, state: TrainerState) -> _Position:
        """The epoch and the number of its trained passes, which both follow from `state.epoch`.

        For a stream, the original counts each pass as `1 / (max_steps * passes)` of an epoch. Its
        own resume divides the step's number instead, which is wrong once the stream has restarted.
        """
        progress = state.epoch or 0.0
        epochs = math.ceil(progress) - 1
        steps = (progress - epochs) * state.max_steps
        return epochs, round(steps * self.args.gradient_accumulation_steps)

    def _training_batches(
        self, name: str, epoch: int, batches: Iterator[PromptBatch]
    ) -> Iterator[PromptBatch]:
        """Notes each batch's digest for a checkpoint, and refuses a stream that has changed.

        TRL repeats a whole generation's prompts in each of its passes. So the digest is the same on
        another number of ranks, where a step has another number of passes.
        """
        position, expected = self._resumed_batch or (None, "")
        for number, batch in enumerate(batches, 1):
            if (epoch, number) == position:
                if batch.digest != expected:
                    raise _other_stream(name, "has other prompts in", position)
                position = self._resumed_batch = None
            self._recent_batches.append(((epoch, number), batch.digest))
            yield batch
        if position is not None:
            raise _other_stream(name, "ends before", position)

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        # Otherwise TRL would recompute `_step`, as if no epoch had ended in a short step.
        with replaced(self.args, "ignore_data_skip", True):
            return super()._prepare_inputs(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._before_step = self._step, self._buffered_inputs
        return super().get_batch_samples(*args, **kwargs)

    def _take_back_counts(self) -> None:
        super()._take_back_counts()
        self._step, self._buffered_inputs = self._before_step

    def _save_rng_state(self, output_dir: str) -> None:
        """Of the original's hooks, this one runs on every rank for each resumable checkpoint."""
        super()._save_rng_state(output_dir)
        if self._feed is None:  # called by hand, after training
            return
        if self.args.should_save:
            record = self._prompt_record | self._feed.cost_record()
            if digest := dict(self._recent_batches).get(self._position_in_stream(self.state)):
                record[_LAST_BATCH] = digest
            write_record(Path(output_dir, RECORD), record)
        if self._is_inside_generation():
            torch.save(self._buffered_inputs, self._completions_file(Path(output_dir)))

    def _describe_prompts(self) -> dict[str, Any]:
        """Collective. Each rank hashes its share of the prompts. A stream's are not read here."""
        dataset, agreement = self.train_dataset, self._agreement
        count = len(dataset) if hasattr(dataset, "__len__") else 0
        first, last = (
            count * rank // agreement.size for rank in (agreement.rank, agreement.rank + 1)
        )
        total = 0
        with agreement.together():
            for start in range(first, last, _ROWS_AT_A_TIME):
                prompts = _prompts_in(dataset, range(start, min(start + _ROWS_AT_A_TIME, last)))
                total += hash_of_prompts(prompts, start)
        order = {name: getattr(self.args, name, None) for name in _ORDER_ARGUMENTS}
        return {
            "prompts": f"{count} rows with hash {sum(agreement.gather(total)) % 2**64:016x}",
            "order": order | {"global batch size": self.get_total_train_batch_size(self.args)},
        }

    def _require_same_prompts(self, checkpoint: Path, position: _Position) -> None:
        """A checkpoint of TRL's own trainer has no record, and is not checked.

        A stream is checked later, when it has been read up to `position`.
        """
        if (saved := read_record(checkpoint / RECORD, {"prompts": str, "order": dict})) is None:
            return
        if saved["prompts"] != self._prompt_record["prompts"]:
            raise InputError(
                f"train_dataset has other prompts than {checkpoint}; restore it, {RESTART}"
            )
        if difference := first_difference(saved["order"], self._prompt_record["order"]):
            name, before, after = difference
            raise InputError(
                f"{checkpoint} was trained with {name} = {before}, and this run has {after}, which "
                f"would skip or repeat prompts; restore it, {RESTART}"
            )
        if _LAST_BATCH in saved:
            self._resumed_batch = position, saved[_LAST_BATCH]

    def _load_completions(self, checkpoint: Path) -> None:
        """Restores the completions that later steps still train on. TRL would generate new ones."""
        if not self._is_inside_generation():
            return
        path, saved = self._completions_file(checkpoint), None
        with self._agreement.together():
            if path.exists():
                try:
                    saved = torch.load(path, self.args.device, weights_only=True)
                except Exception as error:  # torch raises many kinds
                    raise damaged(path, error) from error
        fits = saved is not None and len(saved) == self.args.steps_per_generation
        if all(self._agreement.gather(fits)):
            self._buffered_inputs = saved
        elif self.is_world_process_zero():
            _log.warning(
                "%s holds no completions for this number of ranks and batch size, so those of "
                "its last prompts are generated again",
                checkpoint,
            )

    def _completions_file(self, checkpoint: Path) -> Path:
        rank, ranks = self.args.process_index, self.args.world_size
        return checkpoint / f"dyncp_completions_{rank}_of_{ranks}.pt"

    def _is_inside_generation(self) -> bool:
        """Whether the next step trains on completions that an earlier one has generated."""
        return False


def _other_stream(name: str, how: str, position: _Position) -> InputError:
    epoch, passes = position
    return InputError(
        f"{name} is not the checkpoint's: it {how} batch {passes} of epoch {epoch}, the last that "
        f"was trained; restore the stream and the seed of its shuffle, {RESTART}"
    )


def _prompts_in(dataset: Any, rows: range) -> list[Any]:
    """Reads an Arrow dataset's column as it is stored, so that no random transform runs."""
    if not hasattr(dataset, "with_format"):
        return [dataset[row].get("prompt") for row in rows]
    table = dataset.with_format("arrow")[rows.start : rows.stop]
    return list(table["prompt"].to_pylist()) if "prompt" in table.column_names else []
