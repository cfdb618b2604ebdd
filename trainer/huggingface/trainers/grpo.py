"""TRL's `GRPOTrainer`. The answers to a prompt compute it once, whichever ranks generated them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
import trl
from torch import Tensor, nn
from torch.nn.functional import pad

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...losses.head import Reader
from .completion_trainer import Needs
from .completions import Completions
from .generating import GeneratingTrainer
from .stand_ins import SuppliedOutputs

_Original: Any = trl.GRPOTrainer  # type: ignore[attr-defined]

_MEANS_OVER_SAMPLES = {"grpo", "sapo", "dr_grpo", "luspo"}
_SUMS_OVER_TOKENS = {"dapo", "cispo", "vespo"}  # divided by `num_items_in_batch`
_PER_TOKEN = (
    *("completion_mask", "tool_mask", "advantages"),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
)
_CANDIDATES = "sampling_mask"  # vLLM's `[samples, completion, K]` token ids, padded with -1


class GRPOTrainer(GeneratingTrainer, _Original):  # type: ignore[misc]
    """Takes the arguments of TRL's `GRPOTrainer`, and those that `BaseTrainer` adds."""

    _original = _Original
    _readings = ("log_probs", "entropy")
    _single_turn_options: ClassVar = {"num_generations": 1}
    _candidates: Tensor | None = None  # `[slots, K]`, of the batch that was joined last
    _counted_tokens: Any  # the `num_items_in_batch` of that batch

    def _frozen_models(self) -> list[nn.Module]:
        judges = [each for each in self.reward_funcs if isinstance(each, nn.Module)]
        return [*super()._frozen_models(), *judges]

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

        In the second case every rank brings its own samples, and all are scored in one packed pass.
        """
        if isinstance(model, SuppliedOutputs):
            return model.log_probs, model.entropy, model.aux_loss
        inputs = dict(others)
        widths = [input_ids.size(1) - logits_to_keep, logits_to_keep]
        inputs["prompt_ids"], inputs["completion_ids"] = input_ids.split(widths, 1)
        inputs["prompt_mask"], inputs["completion_mask"] = attention_mask.split(widths, 1)
        batch, sizes = self._joined([inputs]), self._agreement.gather(len(input_ids))
        own = torch.arange(len(batch)).split(sizes)[self._agreement.rank]
        names = self._readings if others.get("compute_entropy") else ["log_probs"]
        log_probs, *entropy = (
            batch.pad(values[batch.slots_of(own)], own, logits_to_keep)
            for values in self._score(model, batch, names)
        )
        return log_probs, entropy[0] if entropy else None, None

    def _joined(self, passes: Sequence[Mapping[str, Any]]) -> Completions:
        if passes[0].get(_CANDIDATES) is not None:
            most = max(self._agreement.gather(max(each[_CANDIDATES].size(2) for each in passes)))
            passes = [
                {**each, _CANDIDATES: pad(ids, (0, most - ids.size(2)), value=-1)}
                for each in passes
                for ids in [each[_CANDIDATES]]
            ]
        batch = super()._joined(passes)
        # The loss does not read the candidates, and padding them for it would be costly.
        self._candidates = batch.per_token.pop(_CANDIDATES, None)
        # TRL divides this by `steps_per_generation`, which gives each pass its share of the count.
        self._counted_tokens = sum(each.get("num_items_in_batch", 0) for each in passes)
        return batch

    def _completions(self, passes: Sequence[Mapping[str, Any]]) -> list[Completions]:
        parts = []
        for inputs in passes:
            fields = {n: inputs[n] for n in (*_PER_TOKEN, _CANDIDATES) if inputs.get(n) is not None}
            per_sample = {name: values for name, values in fields.items() if values.ndim == 1}
            per_token = {name: values for name, values in fields.items() if values.ndim > 1}
            parts.append(self._generated(inputs, per_token, per_sample))
        return parts

    def _plan_update(self, batch: Completions, *, training: bool) -> tuple[Step, Needs]:
        step = self._plan(batch, [self.model], training=training)
        is_known = self.loss_type in {*_MEANS_OVER_SAMPLES, *_SUMS_OVER_TOKENS, "bnpo"}
        if self.top_entropy_quantile < 1 or not is_known:
            return step, Needs.VALUES
        counts_tokens = self.loss_type == "bnpo" or self._entropy_bonus_enabled
        return step, Needs.MASKS if counts_tokens else Needs.MICROBATCH

    def _reader(self, batch: Completions, microbatch: PackedMicrobatch) -> Reader:
        support = None
        if (candidates := self._candidates) is not None:
            rows, slots = batch.locate(microbatch)
            support = rows.new_zeros(len(microbatch.tokens), candidates.size(1))
            support[rows] = candidates[slots.cpu()].to(support)
        float32 = self.args.cast_lm_head_to_fp32
        return Reader(self.temperature, targets_only=True, support=support, float32=float32)

    def _loss_of(
        self, batch: Completions, samples: Tensor, values: Mapping[str, Tensor], router_loss: Tensor
    ) -> Tensor:
        inputs = batch.fields(samples, self.args.device)
        mask = inputs["completion_mask"]  # TRL takes only shapes from the token ids
        inputs |= {"completion_ids": mask, "prompt_ids": mask[:, :0], "prompt_mask": mask[:, :0]}
        inputs["num_items_in_batch"] = self._counted_tokens
        loss: Tensor = self._compute_loss(SuppliedOutputs(**values, aux_loss=router_loss), inputs)
        return loss if self.loss_type in _SUMS_OVER_TOKENS else loss * (len(samples) / len(batch))
