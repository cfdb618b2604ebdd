"""AdamW with clipping and a schedule, over parameters that may be sharded in several ways."""

from __future__ import annotations

import math
import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from ..divergence import DivergenceError
from .config import OptimizerConfig
from .parallel.gradients import Gradients
from .parallel.mesh import sharded_over

_BIAS_OR_NORM = re.compile(r"bias|(layer|rms)norm|(^|[._])norm($|\.)")


class NonFiniteGradient(DivergenceError):
    """The step has changed neither the weights nor the moments."""


def decayed_names(model: nn.Module) -> set[str]:
    """The matrices, except those that transformers' Trainer exempts as biases or norms.

    A bias has two dimensions where experts are stacked, and a norm where each head has its own.
    """
    norms = {p for m in model.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
    return {
        name
        for name, p in model.named_parameters()
        if p.ndim > 1 and p not in norms and not _BIAS_OR_NORM.search(name.lower())
    }


class Optimizer:
    def __init__(self, model: nn.Module, gradients: Gradients, config: OptimizerConfig) -> None:
        self.config = config
        self._gradients = gradients
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # On a GPU, the unfused update needs 4 more bytes for each parameter.
        self._fused = config.fused or gradients.parameters[0].is_cuda
        # One batched kernel cannot mix meshes, or DTensors with plain tensors.
        alike, decayed = defaultdict(list), decayed_names(model)
        for name, parameter in self._parameters.items():
            alike[name in decayed, sharded_over(parameter)].append(parameter)
        self._adam = torch.optim.AdamW(
            [
                {"params": parameters, "weight_decay": config.weight_decay if decays else 0.0}
                for (decays, _), parameters in alike.items()
            ],
            betas=config.betas,
            eps=config.eps,
            fused=self._fused or None,
        )

    def step(self, iteration: int) -> dict[str, float]:
        """Update the weights, and return the norm before clipping and the learning rate."""
        norm = self._gradients.norm()
        if not math.isfinite(norm):
            raise NonFiniteGradient(f"the gradient's norm is {norm} at iteration {iteration}")
        if 0 < self.config.clip_grad < norm:
            self._gradients.scale(self.config.clip_grad / norm)
        lr = self.config.schedule.at(iteration)
        for group in self._adam.param_groups:
            group["lr"] = lr
        with self._gradients.without_unused():
            self._adam.step()
        return {"grad_norm": norm, "lr": lr}

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live moments by parameter name, which no layout changes. Load into them in place."""
        for parameter in self._parameters.values():
            if not self._adam.state[parameter]:
                self._adam.state[parameter] = {
                    "step": torch.zeros((), device=parameter.device if self._fused else "cpu"),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        return {name: self._adam.state[p] for name, p in self._parameters.items()}
