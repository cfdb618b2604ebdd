"""TRL's `GRPOTrainer`. A prompt is computed once for all its completions, from whichever ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import trl
from torch import Tensor, nn
from torch.nn.functional import pad

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...losses.head import Reader
from .completion_trainer import LossNeeds, SuppliedOutputs
from .completions import Completions
from .generating import GeneratingTrainer

_Original: Any = trl.GRPOTrainer  # type: ignore[attr-defined]

# How each `loss_type` is normalized. "bnpo" is the only mean over the tokens that it is given.
_MEANS_OVER_SAMPLES = {"grpo", "sapo", "dr_grpo", "luspo"}
_SUMS_OVER_TOKENS = {"dapo", "cispo", "vespo"}  # divided by `num_items_in_batch`
_LOSS_INPUTS = (
    *("completion_mask", "tool_mask", "advantages"),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
)
# From vLLM: the token ids that each token was sampled from, `[samples, completion, K]`, padded with
# -1. Log-probabilities are normalized over those alone.
_SAMPLING_MASK = "sampling_mask"


class GRPOTrainer(GeneratingTrainer, _Original):  # type: ignore[misc]
    """Takes the arguments of TRL's `GRPOTrainer`, and those that `BaseTrainer` adds."""

    _original = _Original
    _output_names = ("log_probs", "entropy")
    _single_turn_options: ClassVar = {"num_generations": 1}
    # These two belong to the latest global batch.
    _sampling_mask: Tensor | None = None  # `[completion tokens, K]`
    _num_items_in_batch: Any

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        yield from super()._obstacles()
        is_sharded = self._generates_from_shards and self.args.world_size > 1
        if is_sharded and self.use_transformers_continuous_batching:
            reason = "ranks would run different numbers of forward passes, and hang; use vLLM"
            yield "use_transformers_continuous_batching under FSDP", reason

    def _frozen_models(self) -> list[nn.Module]:
        reward_models = [each for each in self.reward_funcs if isinstance(each, nn.Module)]
        return [*super()._frozen_models(), *reward_models]

    def _is_inside_generation(self) -> bool:
        return bool(self._step % (self.args.steps_per_generation * self.num_iterations))

    def _collectives(self) -> Iterator[tuple[Any, str]]:
        yield from super()._collectives()
        yield sys.modules[_Original.__module__], "gather"  # of the rewards
        yield self, "_get_per_token_logps_and_entropies"

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *_: object,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """TRL calls this in its loss, and after generation for the old policy and the reference.

        In the second case every rank brings its own samples, and they run packed as one batch.
        """
        if isinstance(model, SuppliedOutputs):
            return model.log_probs, model.entropy, model.aux_loss
        inputs = dict(others)
        widths = [input_ids.size(1) - logits_to_keep, logits_to_keep]
        inputs["prompt_ids"], inputs["completion_ids"] = input_ids.split(widths, 1)
        inputs["prompt_mask"], inputs["completion_mask"] = attention_mask.split(widths, 1)
        batch, own = self._global_batch([inputs]), self._own_samples(len(input_ids))
        names = self._output_names if others.get("compute_entropy") else ["log_probs"]
        log_probs, *entropy = (
            batch.pad(values[batch.indices_of(own)], own, logits_to_keep)
            for values in self._outputs_of(model, batch, names)
        )
        return log_probs, entropy[0] if entropy else None, None

    def _global_batch(self, passes: Sequence[Mapping[str, Any]]) -> Completions:
        if passes[0].get(_SAMPLING_MASK) is not None:  # K must be the same in all that is joined
            most = max(self._agreement.gather(max(each[_SAMPLING_MASK].size(2) for each in passes)))
            passes = [
                {**each, _SAMPLING_MASK: pad(ids, (0, most - ids.size(2)), value=-1)}
                for each in passes
                for ids in [each[_SAMPLING_MASK]]
            ]
        batch = super()._global_batch(passes)
        # Only the output layer reads it, and padding it for the loss would take much memory.
        self._sampling_mask = batch.per_token.pop(_SAMPLING_MASK, None)
        # Each pass holds its whole generation's count of tokens. TRL divides the sum by
        # `steps_per_generation`, which leaves this step's share.
        self._num_items_in_batch = sum(each.get("num_items_in_batch", 0) for each in passes)
        return batch

    def _unpadded(self, inputs: Mapping[str, Any]) -> Completions:
        names = *_LOSS_INPUTS, _SAMPLING_MASK
        fields = {name: inputs[name] for name in names if inputs.get(name) is not None}
        return self._without_padding(inputs, fields)

    def _plan_update(self, batch: Completions, *, training: bool) -> tuple[Step, LossNeeds]:
        step = self._plan(batch, [self.model], training=training)
        is_known = self.loss_type in {*_MEANS_OVER_SAMPLES, *_SUMS_OVER_TOKENS, "bnpo"}
        if self.top_entropy_quantile < 1 or not is_known:
            return step, LossNeeds.ALL_OUTPUTS
        counts_tokens = self.loss_type == "bnpo" or self._entropy_bonus_enabled
        return step, LossNeeds.ALL_MASKS if counts_tokens else LossNeeds.OWN_SAMPLES

    def _head_options(self, batch: Completions, microbatch: PackedMicrobatch) -> Reader:
        support = None
        if (candidates := self._sampling_mask) is not None:
            rows, indices = batch.locate(microbatch)
            support = rows.new_zeros(len(microbatch.tokens), candidates.size(1))
            support[rows] = candidates[indices.cpu()].to(support)
        float32 = self.args.cast_lm_head_to_fp32
        return Reader(self.temperature, targets_only=True, support=support, float32=float32)

    def _loss_of(
        self, batch: Completions, samples: Tensor, outputs: Mapping[str, Tensor], aux_loss: Tensor
    ) -> Tensor:
        inputs = batch.fields(samples, self.args.device)
        mask = inputs["completion_mask"]  # TRL takes only shapes from the token ids
        inputs |= {"completion_ids": mask, "prompt_ids": mask[:, :0], "prompt_mask": mask[:, :0]}
        inputs["num_items_in_batch"] = self._num_items_in_batch
        loss: Tensor = self._compute_loss(SuppliedOutputs(**outputs, aux_loss=aux_loss), inputs)
        # A mean over these samples counts for their share of the batch.
        return loss if self.loss_type in _SUMS_OVER_TOKENS else loss * (len(samples) / len(batch))
