"""What the trainers share that generate their own samples. Generation itself stays TRL's."""

from __future__ import annotations

import functools
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from scheduler_service import advice
from scheduler_service.data import Row
from scheduler_service.data.visuals import BarePlaceholders
from scheduler_service.errors import InputError
from scheduler_service.job import first_difference

from ...patching import patch, replaced
from ...sharding import reshard
from .batches import RESTART
from .completion_trainer import TEXT_ONLY
from .completions import Completions
from .faults import SharedFaults
from .images import require_pixels
from .prompts import PromptLoaders, hash_of_prompts
from .records import damaged, read_record, write_record

RECORD = "dyncp_prompts.json"
# With the global batch size, these decide which prompts each step gets.
_ORDER_ARGUMENTS = (
    *("seed", "shuffle_dataset", "generation_batch_size", "num_generations", "num_iterations"),
)
_ROWS_AT_A_TIME = 1000
# The attributes of TRL's trainers that run a user's code, and what an error calls each.
_ACTIVITIES = {
    "_generate": "generation",
    "_tool_call_loop": "calling the tools",
    "rollout_func": "rollout_func",
    "_calculate_rewards": "a reward function",
}

_log = logging.getLogger(__name__)


class GeneratingTrainer(PromptLoaders):
    """Keeps TRL's data loader, generation and rewards, and resumes them where they stopped."""

    _advice = advice.GENERATING_TRAINER
    _step: int  # TRL's count of passes
    _buffered_inputs: list[dict[str, Any]] | None  # TRL's passes of the latest generation
    _before_step: tuple[int, list[dict[str, Any]] | None]  # those two
    _passes_per_epoch = 0  # unknown for a stream
    _prompt_sampler: Any = None
    _prompt_record: dict[str, Any]
    _single_turn_options: ClassVar[dict[str, Any]] = {}  # for one completion of each prompt

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self.model.training
        try:
            return super()._generate(*args, **kwargs)
        finally:
            if not is_training:
                self.model.eval()  # continuous batching leaves it in training mode
            reshard(self.model)

    def _tool_call_loop(self, prompts: Any, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """Under FSDP, a rank that has no tool calls left generates along until no rank has any.

        In TRL it would leave the loop, and the others would wait for its shards of the weights.
        """
        if not self._generates_from_shards:
            return super()._tool_call_loop(prompts, prompt_ids, *args, **kwargs)
        generate = self._generate_single_turn

        def next_turn(*args: Any, **kwargs: Any) -> Any:
            self._any_rank_goes_on(True)
            return generate(*args, **kwargs)

        with replaced(self, "_generate_single_turn", next_turn):
            results = super()._tool_call_loop(prompts, prompt_ids, *args, **kwargs)
        while self._any_rank_goes_on(False):
            generate(prompt_ids[:1], None, {}, **self._single_turn_options)
        return results

    def _any_rank_goes_on(self, own: bool) -> bool:
        return any(self._agreement.gather(own))

    @property
    def _generates_from_shards(self) -> bool:
        return self.is_fsdp_enabled and not self.use_vllm

    def _collectives(self) -> Iterator[tuple[Any, str]]:
        """The owner and name of each collective that TRL calls while it generates and scores."""
        yield self.accelerator, "gather"
        yield sys.modules[self._original.__module__], "gather_object"
        if self._generates_from_shards:
            yield self, "_generate_single_turn"
            yield self, "_any_rank_goes_on"
        if vllm := getattr(self, "vllm_generation", None):
            yield vllm, "sync_weights"
            if self.args.vllm_mode == "server" or self.args.vllm_tensor_parallel_size > 1:
                yield vllm, "generate"

    @functools.cached_property
    def _placeholders(self) -> BarePlaceholders:
        return BarePlaceholders(self.model.config)

    def _generated(
        self,
        inputs: Mapping[str, Any],
        per_token: Mapping[str, Tensor],
        per_sample: Mapping[str, Tensor],
    ) -> Completions:
        """One of TRL's passes. `per_token` fields are padded as its `completion_ids` are."""
        # Completions are not checked, since the model may sample any token.
        for prompt in inputs["prompt_ids"].cpu().numpy() if self._placeholders.token_ids else ():
            require_pixels(self._placeholders, Row(prompt, None), "a prompt", TEXT_ONLY)
        in_prompt, in_completion = inputs["prompt_mask"].bool(), inputs["completion_mask"].bool()
        is_target = torch.cat([torch.zeros_like(in_prompt), in_completion], 1)
        return Completions.from_padded(
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1),
            torch.cat([in_prompt, in_completion], 1),
            is_target,
            is_target,
            {name: values[in_completion] for name, values in per_token.items()},
            per_sample,
        )

    def _reserved_bytes(self) -> int:
        args, reserved = self.args, super()._reserved_bytes()
        if self.use_vllm and args.vllm_mode == "colocate" and not args.vllm_enable_sleep_mode:
            memory = torch.cuda.get_device_properties(args.device).total_memory
            reserved += int(args.vllm_gpu_memory_utilization * memory)
        return reserved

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
        if (
            isinstance(self.train_dataset, IterableDataset)
            and self._checkpoint
            and self.state.epoch
        ):
            epochs, passes = self._position_in_stream(self._checkpoint)
        # TRL's sampler draws every epoch's order from one generator, which it does not save.
        for _ in range(epochs if self._prompt_sampler is not None else 0):
            next(iter(self._prompt_sampler), None)
        # An epoch holds whole generations, but its last step may have fewer passes than the others.
        self._step, self._buffered_inputs = epochs * self._passes_per_epoch + passes, None
        self._prompt_record = self._describe_prompts()
        if self._checkpoint:
            self._opened().resume_cost(self._checkpoint / RECORD)
            if not self.args.ignore_data_skip:
                self._require_same_prompts(self._checkpoint)
                self._load_completions(self._checkpoint)
        self._opened().show_in_stats(self.get_total_train_batch_size(self.args))
        return epochs, passes

    def _position_in_stream(self, checkpoint: Path) -> tuple[int, int]:
        """The epoch and the pass within it, which both follow from the checkpoint's `epoch`.

        For a stream, the original counts each pass as `1 / (max_steps * passes)` of an epoch. Its
        own resume divides the step's number instead, which is wrong once the stream has restarted.
        """
        saved = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME))
        epochs = math.ceil(self.state.epoch) - 1
        steps = 0 if self.args.ignore_data_skip else (self.state.epoch - epochs) * saved.max_steps
        return epochs, round(steps * self.args.gradient_accumulation_steps)

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL generates and scores completions here. A fault on one rank is raised on all."""
        self._started()  # the start-up check must run before TRL turns an adapter off
        faults = SharedFaults(self._agreement, "an environment, or preparing the prompts,")
        with faults, ExitStack() as undo:
            for owner, name in self._collectives():
                patch(undo, owner, name, faults.collective(getattr(owner, name)))
            for name, activity in _ACTIVITIES.items():
                if function := getattr(self, name, None):
                    patch(undo, self, name, faults.named(activity, function))
            # Otherwise TRL would set `_step` again, as if every step had had all its passes.
            patch(undo, self.args, "ignore_data_skip", True)
            return super()._prepare_inputs(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._before_step = self._step, self._buffered_inputs
        return super().get_batch_samples(*args, **kwargs)

    def _take_back_counts(self) -> None:
        super()._take_back_counts()
        self._step, self._buffered_inputs = self._before_step

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank runs this for each checkpoint that can be resumed."""
        super()._save_rng_state(output_dir)
        if self._feed is None:  # called by hand, after training
            return
        if self.args.should_save:
            write_record(Path(output_dir, RECORD), self._prompt_record | self._feed.cost_record())
        if self._is_inside_generation():
            torch.save(self._buffered_inputs, self._completions_file(Path(output_dir)))

    def _describe_prompts(self) -> dict[str, Any]:
        """Collective. Each rank hashes its share of the prompts. A stream's are left out."""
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

    def _require_same_prompts(self, checkpoint: Path) -> None:
        """A checkpoint of TRL's own trainer has no record, and is not checked."""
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

    def _load_completions(self, checkpoint: Path) -> None:
        """Restores a generation that later steps still train on. TRL would generate it again."""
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
        return (
            checkpoint / f"dyncp_completions_{self.args.process_index}_of_{self.args.world_size}.pt"
        )

    def _is_inside_generation(self) -> bool:
        """Whether the next step trains on completions that an earlier one has generated."""
        return False


def _prompts_in(dataset: Any, rows: range) -> list[Any]:
    """An Arrow dataset's are read as they are stored, so that no transform runs."""
    if not hasattr(dataset, "with_format"):
        return [dataset[row].get("prompt") for row in rows]
    table = dataset.with_format("arrow")[rows.start : rows.stop]
    return list(table["prompt"].to_pylist()) if "prompt" in table.column_names else []
