"""TRL's `DPOTrainer`. A pair shares a microbatch, and computes its prompt once."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import datasets
import torch
import trl
from torch import Tensor, nn

from scheduler_service import advice
from scheduler_service.errors import InputError

from ...loader.step import Step
from ...patching import replaced
from ...sharding import reshard
from .batches import TrainerBatches
from .completion_trainer import CompletionTrainer, Needs
from .completions import Completions
from .feed import ROWS, PlannedDataLoader
from .pairs import REFERENCE_SUMS, PairLoader, PairRows, why_unpackable
from .stand_ins import MainAccelerator, SuppliedOutputs
from .streaming import Steps, StreamingLoaders
from .streams import Position, SampleReader, StreamBatches

_Original: Any = trl.DPOTrainer  # type: ignore[attr-defined]

# Each is a mean over pairs. "sft" is a mean over tokens, and the "aot" losses sort the batch.
_PAIRWISE_LOSSES = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop", "udpo"),
}


class DPOTrainer(CompletionTrainer, StreamingLoaders, _Original):  # type: ignore[misc]
    """Takes the arguments of TRL's `DPOTrainer`, and those that `BaseTrainer` adds.

    In its `Completions`, each chosen sample is followed by its rejected one.
    """

    _original = _Original
    _advice = advice.DPO_TRAINER

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        yield from super()._obstacles()
        if self.args.activation_offloading:
            yield "activation_offloading", "it expects one backward pass; use recompute_policy"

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
            everyone = range(len(examples))
            yield batch, functools.partial(rows.own_passes, examples, everyone, agreement)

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
        # Each batch is to weigh as much as its rows.
        return loss.expand(inputs[ROWS]) if ROWS in inputs else loss, *others

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        # TRL has rank 0 write the results to the dataset's cache, and all ranks read them there.
        # But a dataset in memory has a cache of its own in each process.
        is_shared = datasets.is_caching_enabled() and getattr(dataset, "cache_files", None)
        accelerator = self.accelerator if is_shared else MainAccelerator(self.accelerator)
        with self._running(), replaced(self, "accelerator", accelerator):
            return super()._precompute_ref_logps(dataset, *args, **kwargs)

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """Every rank calls it, and gets the sums for its own padded batch."""
        with self._running():
            batch, sizes = self._joined([inputs]), self._agreement.gather(len(inputs["input_ids"]))
            own = torch.arange(len(batch)).split(sizes)[self._agreement.rank]
            return self._reference_sums(model, batch)[own].view(-1, 2).T.contiguous().unbind()

    @property
    def _readings(self) -> Sequence[str]:
        names = "log_probs", "entropy", "mean_logit", "correct"
        return (*names, "log_sum_sq_probs") if self.use_weighting else names

    def _completions(self, passes: Sequence[Mapping[str, Any]]) -> list[Completions]:
        return [_pairs_in_turn(inputs) for inputs in passes if len(inputs["input_ids"])]

    def _plan_update(self, batch: Completions, *, training: bool) -> tuple[Step, Needs]:
        if not self.precompute_ref_logps:
            model = self.model if self.ref_model is None else self.ref_model
            batch.per_sample["reference"] = self._reference_sums(model, batch).cpu()
        others = set(self.loss_types) - _PAIRWISE_LOSSES
        is_coupled = others - {"sft"} or (others and self.use_weighting)
        if training and not is_coupled:
            # A pair that fits no group is split up. Any other fault is raised again below.
            with suppress(InputError):
                ties = torch.arange(len(batch)) // 2
                step = self._plan(batch, [self.model], training=True, ties=ties)
                return step, Needs.MASKS if others else Needs.MICROBATCH
        return self._plan(batch, [self.model], training=training), Needs.VALUES

    def _reference_sums(self, model: nn.Module, batch: Completions) -> Tensor:
        """Each sample's log-probability. TRL picks the adapter, and sums over the tokens."""
        everyone = torch.arange(len(batch))

        def scored(**_inputs: object) -> SuppliedOutputs:
            (log_probs,) = self._score(model, batch, ["log_probs"])
            return SuppliedOutputs(log_probs=_chosen_first(batch.pad(log_probs, everyone)))

        # The model must be checked, and its weights sharded, before TRL turns an adapter off.
        self._runner_of(model)
        reshard(model)
        sums = super().compute_ref_log_probs(scored, self._inputs(batch, everyone))
        return torch.stack(sums, 1).flatten()

    def _inputs(self, batch: Completions, samples: Tensor) -> dict[str, Tensor]:
        """A batch as TRL's collator makes it, but with only the last token of each prompt."""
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
        self, batch: Completions, samples: Tensor, values: Mapping[str, Tensor], router_loss: Tensor
    ) -> Tensor:
        values = {name: _chosen_first(each) for name, each in values.items()}
        outputs = SuppliedOutputs(
            **values,
            mean_logits=values["mean_logit"],
            is_top1=values["correct"].bool(),
            aux_loss=router_loss,
        )
        with replaced(self, "precompute_ref_logps", True):
            mean: Tensor = self._compute_loss(outputs, self._inputs(batch, samples), False)
        return mean * (len(samples) / len(batch))


def _chosen_first(values: Tensor) -> Tensor:
    return torch.cat([values[0::2], values[1::2]])


def _pairs_in_turn(inputs: Mapping[str, Any]) -> Completions:
    """From a batch of TRL's, in which all chosen samples come before the rejected ones."""
    if fault := why_unpackable(inputs):
        raise InputError(f"this batch {fault}")
    tokens, is_real, mask = (
        torch.stack(inputs[name].chunk(2), 1).flatten(0, 1)
        for name in ("input_ids", "attention_mask", "completion_mask")
    )
    is_real = is_real.bool()
    # Truncation may leave a completion no prompt. Its first token is then no target, but some
    # losses still count it in the completion's length.
    is_first = is_real & (is_real.cumsum(1) == 1)
    per_sample = {"first_mask": (mask * is_first).sum(1, keepdim=True)}
    if REFERENCE_SUMS[0] in inputs:
        per_sample["reference"] = torch.stack([inputs[n] for n in REFERENCE_SUMS], 1).flatten()
    is_completion = (mask.cumsum(1) > 0) & is_real & ~is_first
    per_token = {"completion_mask": mask[is_completion]}
    is_target = is_completion & mask.bool()
    return Completions.from_padded(tokens, is_real, is_completion, is_target, per_token, per_sample)
