"""Forward and backward over one step, for any model and layout."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from ..loader.packing import PackedMicrobatch
from ..loader.step import Step
from ..losses.terms import LOSS, TOKEN_LOSSES, mtp_loss
from ..sharding import reshard
from .loss_breakdown import Breakdown, LossBins
from .models.interface import LanguageModel
from .parallel import fsdp
from .parallel.gradients import Gradients
from .parallel.mesh import Mesh
from .parallel.pipeline import Pipeline


class Engine:
    """Each loss term is summed over all ranks' tokens and divided by its global count.

    Attributes:
        breakdown: The latest loss of `forward_backward` or `evaluate`, by position and by dataset.
    """

    def __init__(
        self, model: LanguageModel, mesh: Mesh, *, overlap: bool, datasets: int = 0
    ) -> None:
        """`datasets` is the size of the blend, if the loss is wanted for each of its datasets."""
        self.model, self.mesh = model, mesh
        self.gradients = Gradients(model, mesh, model.optional_parameters)
        self._bf16 = mesh.compute_dtype == torch.bfloat16
        self._overlap = overlap
        self._counts: dict[str, int] = {}
        terms = len(model.loss_weights)
        size = terms + LossBins.size(datasets)
        self._sums = torch.zeros(size, dtype=torch.float64, device=mesh.device)
        self._bins, self.breakdown = LossBins(self._sums[terms:]), Breakdown({}, {})
        self._pipeline = None
        if mesh.pipeline.size() > 1:
            self._pipeline = Pipeline(mesh.pipeline, self._forward, self._stage_buffer)

    def forward_backward(self, step: Step) -> dict[str, float]:
        """Leave the step's raw gradients on the parameters, and return each loss term."""
        self.gradients.zero()
        self._sums.zero_()
        self._counts = self._global_counts(step)
        with fsdp.gathered(self.model, self.mesh):
            if self._pipeline is not None:
                self._pipeline.forward_backward(step)
            else:
                self._accumulate(step)
        self.gradients.reduce()
        return {name: total / self._counts[name] for name, total in self._global_sums().items()}

    @torch.no_grad()
    def evaluate(self, steps: Iterable[Step]) -> float:
        """The mean loss over all targets of all steps."""
        self.model.eval()
        self._sums.zero_()
        targets = 0
        with fsdp.gathered(self.model, self.mesh):
            for step in steps:
                self._counts = self._global_counts(step)
                targets += step.supervised_tokens
                if self._pipeline is not None:
                    self._pipeline.forward_only(step)
                else:
                    for microbatch in step:
                        self._forward(microbatch, None)
        reshard(self.model)  # forward passes with no backward leave some weights gathered
        self.model.train()
        return self._global_sums()[LOSS] / max(targets, 1)

    def gives_finite_loss(self, step: Step) -> bool:
        """Whether the present weights give a finite loss on a step that was already trained on."""
        untimed = copy.copy(step)
        untimed.timing = lambda microbatch: nullcontext()  # type: ignore[method-assign]
        # Compiling could outlast a pre-emption's grace period.
        with torch.compiler.set_stance("force_eager"):
            return math.isfinite(self.evaluate([untimed]))

    def _accumulate(self, step: Step) -> None:
        # FSDP can defer the sum across nodes only if all passes reach the same parameters, and a
        # round without an image does not reach the tower's.
        is_uneven = bool(step.microbatches[0]._step_visuals.kinds) and any(
            parameter.requires_grad for parameter in self.model.optional_parameters
        )
        for microbatch in step:
            _, loss = self._forward(microbatch, None)
            if self._overlap and microbatch.may_overlap:
                self.gradients.overlap_next_backward()
            is_last = microbatch is step.microbatches[-1]
            fsdp.reduce_across_nodes(self.model, self.mesh, now=is_last or is_uneven)
            if loss is not None:
                loss.backward()

    def _forward(
        self, microbatch: PackedMicrobatch, hidden: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the next pipeline stage's input, in the compute type, and the loss."""
        with torch.autocast(self.mesh.device.type, torch.bfloat16, enabled=self._bf16):
            given = None if hidden is None else hidden.to(self.mesh.hidden_dtype)
            output, sums = self.model(microbatch, given)
        if TOKEN_LOSSES in sums:
            self._bins.add(microbatch, sums[TOKEN_LOSSES])
        loss = None
        for index, (name, weight) in enumerate(self.model.loss_weights.items()):
            if name in sums:
                self._sums[index] += sums[name].detach()
                term = sums[name] * (weight / self._counts[name])
                loss = term if loss is None else loss + term
        return None if output is None else output.to(self.mesh.compute_dtype), loss

    def _global_counts(self, step: Step) -> dict[str, int]:
        counts = dict.fromkeys(self.model.loss_weights, step.tokens)
        counts[LOSS] = step.targets
        return counts | {mtp_loss(d + 1): n for d, n in enumerate(step.future_targets)}

    def _global_sums(self) -> dict[str, float]:
        if dist.get_world_size() > 1:
            dist.all_reduce(self._sums)
        settings = self.mesh.settings
        copies = 1 if settings.sequence_parallel else settings.tensor
        names, sums = self.model.loss_weights, self._sums.tolist()
        self.breakdown = LossBins.read(sums[len(names) :], copies, settings.tensor)
        return {name: total / copies for name, total in zip(names, sums, strict=False)}

    def _stage_buffer(self, microbatch: PackedMicrobatch) -> Tensor:
        settings = self.mesh.settings
        tokens = len(microbatch.tokens) // (settings.tensor if settings.sequence_parallel else 1)
        shape = tokens, self.model.hidden_size
        return microbatch.tokens.new_empty(shape, dtype=self.mesh.compute_dtype)
