"""TRL's `DistillationTrainer`. Teacher and student run on the same microbatches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import trl
from torch import Tensor, nn

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...losses.head import Reader
from . import frozen
from .completion_trainer import LossNeeds
from .completions import Completions
from .generating import GeneratingTrainer

_Original: Any = trl.DistillationTrainer  # type: ignore[attr-defined]


class DistillationTrainer(GeneratingTrainer, _Original):  # type: ignore[misc]
    """Takes the arguments of TRL's `DistillationTrainer`, and those that `BaseTrainer` adds.

    Only the teacher's last hidden states are kept. Both models' logits are made a chunk at a time.
    """

    _original = _Original
    _output_names = ("divergence", "entropy")
    _balance_weight = 0.0  # TRL adds no router loss here

    @contextmanager
    def _constructing(self, keywords: dict[str, Any]) -> Iterator[None]:
        yield  # TRL leaves a teacher whole on every rank
        for teacher in self._frozen_models() if self.is_fsdp_enabled else ():
            frozen.shard(teacher, self.accelerator)

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        yield from super()._obstacles()
        if self._multi_teacher or not self.teacher_models:
            yield "teacher_model", "the samples of a pack share a teacher; give exactly one model"

    def _teacher_or_reference(self) -> nn.Module | None:
        return next(iter(self.teacher_models.values()), None)

    def _unpadded(self, inputs: Mapping[str, Any]) -> Completions:
        """What tools have returned is part of a completion, but is not trained on."""
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        return self._without_padding(inputs, {"mask": mask})

    def _plan_update(self, batch: Completions, *, training: bool) -> tuple[Step, LossNeeds]:
        models = [self.model, *self._frozen_models()]
        return self._plan(batch, models, training=training), LossNeeds.OWN_SAMPLES

    def _head_options(self, batch: Completions, microbatch: PackedMicrobatch) -> Reader:
        (teacher,) = map(self._runner_of, self._frozen_models())
        with torch.no_grad(), teacher.packing():
            predicted = teacher.packed(microbatch, returns="distribution").distribution
        return Reader(self.temperature, predicted, self.beta, targets_only=True)

    def _loss_of(
        self, batch: Completions, samples: Tensor, outputs: Mapping[str, Tensor], aux_loss: Tensor
    ) -> Tensor:
        mask = batch.fields(samples, self.args.device)["mask"]
        targets = max(int(batch.per_token["mask"].sum()), 1)
        divergence, entropy = (
            (outputs[name] * mask).sum() / targets for name in self._output_names
        )
        self._metrics["train" if self.model.training else "eval"]["entropy"].append(entropy.item())
        return divergence
