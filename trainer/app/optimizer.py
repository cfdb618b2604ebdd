"""AdamW with clipping and a schedule, over parameters that may be sharded in several ways."""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from scheduler_service.errors import DyncpError

from .config import OptimizerConfig
from .parallel.gradients import Gradients
from .parallel.mesh import sharded_over


class DivergenceError(DyncpError, ArithmeticError):
    """A gradient is not finite."""


class Optimizer:
    def __init__(self, model: nn.Module, gradients: Gradients, config: OptimizerConfig) -> None:
        self.config = config
        self._gradients = gradients
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # On a GPU, the unfused update needs 4 more bytes for each parameter.
        self._fused = config.fused or gradients.parameters[0].is_cuda
        # One batched kernel cannot mix meshes, or DTensors with plain tensors.
        alike = defaultdict(list)
        for parameter in self._parameters.values():
            alike[parameter.ndim > 1, sharded_over(parameter)].append(parameter)
        self._adam = torch.optim.AdamW(
            [
                {"params": parameters, "weight_decay": config.weight_decay if is_matrix else 0.0}
                for (is_matrix, _), parameters in alike.items()
            ],
            betas=config.betas,
            eps=config.eps,
            fused=self._fused or None,
        )

    def step(self, iteration: int) -> dict[str, float]:
        """Update the weights, and return the norm before clipping and the learning rate."""
        norm = self._gradients.norm()
        if not math.isfinite(norm):
            raise DivergenceError(
                f"the gradient's norm is {norm} at iteration {iteration}, so the weights were "
                "left as they were; resume with a lower --lr or a longer --lr-warmup-iters"
            )
        if 0 < self.config.clip_grad < norm:
            self._gradients.scale(self.config.clip_grad / norm)
        lr = self.config.schedule.at(iteration)
        for group in self._adam.param_groups:
            group["lr"] = lr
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
