"""TRL's `DPOTrainer`. A pair's two samples share a microbatch, so their prompt is computed once."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import datasets
import pyarrow.compute as pc
import torch
import trl
from torch import Tensor, nn

from scheduler_service import advice
from scheduler_service.errors import InputError

from ...loader.step import Step
from ...patching import replaced
from ...sharding import reshard
from .batches import TrainerBatches
from .completion_trainer import CompletionTrainer, LossNeeds, SuppliedOutputs
from .completions import Completions
from .feed import ROWS, PlannedDataLoader
from .pairs import REFERENCE_SUMS, PairLoader, PairRows, why_unpackable
from .streaming import Steps, StreamingLoaders
from .streams import Position, SampleReader, StreamBatches

_Original: Any = trl.DPOTrainer  # type: ignore[attr-defined]

# These are means over pairs. Of the others, "sft" is a mean over tokens, and "aot" sorts the batch.
_PAIRWISE_LOSSES = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop", "udpo"),
}
_COMPLETIONS = {"chosen_ids", "rejected_ids"}  # the columns that TRL tokenizes them into


class DPOTrainer(CompletionTrainer, StreamingLoaders, _Original):  # type: ignore[misc]
    """Takes the arguments of TRL's `DPOTrainer`, and those that `BaseTrainer` adds.

    In its `Completions`, each chosen sample is followed by its rejected one. In TRL's batches, all
    chosen samples come first.
    """

    _original = _Original
    _advice = advice.DPO_TRAINER

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        yield from super()._obstacles()
        if self.args.activation_offloading:
            yield "activation_offloading", "it expects one backward pass; use recompute_policy"

    def _largest_batch(self) -> tuple[int, int | None]:
        dataset, limits = self.train_dataset, [self.args.max_length]
        if isinstance(dataset, datasets.Dataset) and {*dataset.column_names} >= _COMPLETIONS:
            lengths = (pc.list_value_length(dataset.data[name]) for name in _COMPLETIONS)
            limits.append(max(pc.max(each).as_py() or 1 for each in lengths))
        longest = min(filter(None, limits), default=None)
        return 2 * self.get_total_train_batch_size(self.args), longest

    def _rows(self, name: str, dataset: Any) -> PairRows:
        return PairRows(super()._rows(name, dataset), self.model.config)

    def _streamed_steps(
        self, batches: StreamBatches, start: Position, iterations: range, *, training: bool
    ) -> Steps:
        """Gives the loop padded batches, as `PairLoader` does for a dataset with an index."""
        rows: Any = batches.rows
        feed, agreement = self._opened(), self._agreement
        reader = SampleReader(batches, start, feed.stream_lock, agreement)
        while batch := reader.read(agreement):
            feed.require_fit(rows.name, batch.lengths, batch.first_row)
            examples = [example for each in batch.examples for example in each]
            indices = range(len(examples))
            yield batch, functools.partial(rows.own_passes, examples, indices, agreement)

    def _planned_loader(
        self, rows: Any, batches: TrainerBatches, *, training: bool
    ) -> PlannedDataLoader:
        passes = self.args.gradient_accumulation_steps if training else 1
        return PairLoader(
            rows.dataset, batches, passes=passes, rows=rows, agreement=self._agreement
        )

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> Any:
        if not isinstance(eval_dataset, dict):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        # TRL would go through the datasets itself, and only the first would get our loader.
        metrics: dict[str, float] = {}
        for name, dataset in eval_dataset.items():
            metrics |= self.evaluate(dataset, ignore_keys, f"{metric_key_prefix}_{name}")
        return metrics

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        # The loop averages these values, so each batch weighs as much as it has rows.
        return loss.expand(inputs[ROWS]) if ROWS in inputs else loss, *others

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        # TRL has rank 0 write the results to the dataset's cache, and all ranks read them there.
        # But a dataset in memory has a cache of its own in each process, so each must write.
        is_shared = datasets.is_caching_enabled() and getattr(dataset, "cache_files", None)
        accelerator = self.accelerator if is_shared else _MainProcess(self.accelerator)
        with self._running(), replaced(self, "accelerator", accelerator):
            return super()._precompute_ref_logps(dataset, *args, **kwargs)

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """Collective. Gives each rank the chosen and rejected log-probabilities of its batch."""
        with self._running():
            batch, own = self._global_batch([inputs]), self._own_samples(len(inputs["input_ids"]))
            return self._reference_sums(model, batch)[own].view(-1, 2).T.contiguous().unbind()

    @property
    def _output_names(self) -> Sequence[str]:
        names = "log_probs", "entropy", "mean_logit", "correct"
        return (*names, "log_sum_sq_probs") if self.use_weighting else names

    def _global_batch(self, passes: Sequence[Mapping[str, Any]]) -> Completions:
        """An epoch's last batch may leave some of this rank's passes empty."""
        return super()._global_batch([inputs for inputs in passes if len(inputs["input_ids"])])

    def _unpadded(self, inputs: Mapping[str, Any]) -> Completions:
        if fault := why_unpackable(inputs):
            raise InputError(f"this batch {fault}")
        tokens, is_real, mask = (
            torch.stack(inputs[name].chunk(2), 1).flatten(0, 1)  # from chosen first to pair by pair
            for name in ("input_ids", "attention_mask", "completion_mask")
        )
        is_real = is_real.bool()
        # Truncation may cut off a whole prompt. Nothing predicts the completion's first token then,
        # so it is treated as the prompt. Its mask is kept, since some losses count it in a length.
        is_first = is_real & (is_real.cumsum(1) == 1)
        per_sample = {"first_mask": (mask * is_first).sum(1, keepdim=True)}
        if REFERENCE_SUMS[0] in inputs:
            per_sample["reference"] = torch.stack([inputs[n] for n in REFERENCE_SUMS], 1).flatten()
        is_completion = (mask.cumsum(1) > 0) & is_real & ~is_first
        per_token = {"completion_mask": mask[is_completion]}
        is_target = is_completion & mask.bool()
        return Completions.from_padded(
            tokens, is_real, is_completion, is_target, per_token, per_sample
        )

    def _plan_update(self, batch: Completions, *, training: bool) -> tuple[Step, LossNeeds]:
        if not self.precompute_ref_logps:
            model = self.model if self.ref_model is None else self.ref_model
            batch.per_sample["reference"] = self._reference_sums(model, batch).cpu()
        others = set(self.loss_types) - _PAIRWISE_LOSSES
        needs_all_outputs = others - {"sft"} or (others and self.use_weighting)
        if training and not needs_all_outputs:
            # Try to keep each pair in one microbatch. If one fits no group, plan below without
            # that, at the cost of a forward pass. Any other fault is raised again there.
            with suppress(InputError):
                ties = torch.arange(len(batch)) // 2
                step = self._plan(batch, [self.model], training=True, ties=ties)
                return step, LossNeeds.ALL_MASKS if others else LossNeeds.OWN_SAMPLES
        return self._plan(batch, [self.model], training=training), LossNeeds.ALL_OUTPUTS

    def _reference_sums(self, model: nn.Module, batch: Completions) -> Tensor:
        """Each completion's log-probability under the reference.

        TRL's method switches a peft adapter and applies `ld_alpha`, so it runs around our forward.
        """
        all_samples = torch.arange(len(batch))

        def packed_reference(**_inputs: object) -> SuppliedOutputs:
            (log_probs,) = self._outputs_of(model, batch, ["log_probs"])
            return SuppliedOutputs(log_probs=_chosen_first(batch.pad(log_probs, all_samples)))

        # TRL turns an adapter off through `requires_grad`, so before that the start-up check must
        # have run, and FSDP must have freed its gathered copies of the parameters.
        self._runner_of(model)
        reshard(model)
        sums = super().compute_ref_log_probs(packed_reference, self._inputs(batch, all_samples))
        return torch.stack(sums, 1).flatten()

    def _inputs(self, batch: Completions, samples: Tensor) -> dict[str, Tensor]:
        """What TRL's loss reads of a collated batch. Each prompt is cut down to one token."""
        fields = batch.fields(samples, self.args.device)
        mask = _chosen_first(torch.cat([fields["first_mask"], fields["completion_mask"]], 1))
        inputs = {
            "input_ids": torch.zeros_like(mask),
            "completion_mask": mask,
            "attention_mask": batch.samples.lengths[samples],  # TRL only sums it, for num_tokens
        }
        if "reference" in fields:
            inputs.update(zip(REFERENCE_SUMS, fields["reference"].view(-1, 2).T, strict=True))
        return inputs

    def _loss_of(
        self, batch: Completions, samples: Tensor, outputs: Mapping[str, Tensor], aux_loss: Tensor
    ) -> Tensor:
        outputs = {name: _chosen_first(each) for name, each in outputs.items()}
        model = SuppliedOutputs(
            **outputs,
            mean_logits=outputs["mean_logit"],
            is_top1=outputs["correct"].bool(),
            aux_loss=aux_loss,
        )
        with replaced(self, "precompute_ref_logps", True):  # so that TRL runs no reference itself
            mean: Tensor = self._compute_loss(model, self._inputs(batch, samples), False)
        return mean * (len(samples) / len(batch))


def _chosen_first(values: Tensor) -> Tensor:
    return torch.cat([values[0::2], values[1::2]])


class _MainProcess:
    """An accelerator that tells every rank that it is the main one."""

    is_main_process = True

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)
