"""What GRPO and distillation share: both train on completions that TRL generates."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from scheduler_service import advice
from scheduler_service.data import Row
from scheduler_service.data.visuals import BarePlaceholders

from ...patching import patch, replaced
from ...sharding import reshard
from .completion_trainer import TEXT_ONLY
from .completions import Completions
from .faults import TORCH_COLLECTIVES, SharedFaults
from .placeholders import require_pixels
from .resumed_generation import ResumedGeneration

# The attributes of TRL's trainers that run a user's code, and what an error calls each.
_ACTIVITIES = {
    "_generate": "generation",
    "_tool_call_loop": "calling the tools",
    "rollout_func": "rollout_func",
    "_calculate_rewards": "a reward function",
}


class GeneratingTrainer(ResumedGeneration):
    """Keeps TRL's generation and rewards, and keeps the ranks in step while they run."""

    _advice = advice.GENERATING_TRAINER
    _single_turn_options: ClassVar[dict[str, Any]] = {}  # of `_generate_single_turn`

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """TRL generates and scores completions here. A fault on one rank is raised on all."""
        self._started()  # the start-up check must run before TRL turns an adapter off
        faults = SharedFaults(self._agreement, "an environment, or preparing the prompts,")
        with faults, ExitStack() as undo:
            for owner, name in self._collectives():
                patch(undo, owner, name, faults.collective(getattr(owner, name)))
            for name in TORCH_COLLECTIVES:
                patch(undo, dist, name, faults.torch_collective(getattr(dist, name)))
            for name, activity in _ACTIVITIES.items():
                if function := getattr(self, name, None):
                    patch(undo, self, name, faults.named(activity, function))
            return super()._prepare_inputs(*args, **kwargs)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self.model.training
        try:
            return super()._generate(*args, **kwargs)
        finally:
            if not is_training:
                self.model.eval()  # continuous batching leaves it in training mode
            reshard(self.model)

    def _tool_call_loop(self, prompts: Any, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """Under FSDP, a rank that has no tool calls left keeps generating until no rank has any.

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

    def _without_padding(
        self, inputs: Mapping[str, Any], fields: Mapping[str, Tensor]
    ) -> Completions:
        """One pass's samples. Each field is `[samples]`, or padded as `completion_ids` is."""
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
            {name: values[in_completion] for name, values in fields.items() if values.ndim > 1},
            {name: values for name, values in fields.items() if values.ndim == 1},
        )

    def _largest_batch(self) -> tuple[int, int | None]:
        return self.get_total_train_batch_size(self.args), self.args.max_completion_length

    def _reserved_bytes(self) -> int:
        """Adds the share of a vLLM that stays on this GPU during training."""
        args, reserved = self.args, super()._reserved_bytes()
        if self.use_vllm and args.vllm_mode == "colocate" and not args.vllm_enable_sleep_mode:
            memory = torch.cuda.get_device_properties(args.device).total_memory
            reserved += int(args.vllm_gpu_memory_utilization * memory)
        return reserved
