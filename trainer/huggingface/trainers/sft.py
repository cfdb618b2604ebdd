"""TRL's `SFTTrainer`. Its own preparation of the data makes the labels, and so the loss masks."""

from __future__ import annotations

from typing import Any

import torch
import trl
from torch import Tensor

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ..packed import PackedCausalLM
from .trainer import Trainer

_Original: Any = trl.SFTTrainer  # type: ignore[attr-defined]


class SFTTrainer(Trainer, _Original):  # type: ignore[misc]
    """Takes the original's arguments, and `max_tokens_per_rank` and `scheduler_addr`."""

    _takes_models_loss = False  # TRL computes its own from the hidden states

    @property
    def _balance_weight(self) -> float:
        return self.router_aux_loss_coef if self.aux_loss_enabled else 0.0

    def _sums(self, packed: PackedCausalLM, microbatch: PackedMicrobatch) -> dict[str, Tensor]:
        is_dft = self.args.loss_type == "dft"
        names = "log_probs" if is_dft else "loss", "entropy", "correct"
        output = packed(microbatch, returns=names, targets_only=True)
        loss = (
            -(output.log_probs * output.log_probs.detach().exp()).sum() if is_dft else output.loss
        )
        metrics = {name: output[name].detach().sum() for name in ("entropy", "correct")}
        return {"loss": loss, "router_loss": output.router_loss, **metrics}

    def _log_step(self, step: Step, totals: dict[str, Tensor]) -> None:
        own = torch.stack([totals[name].float() for name in ("entropy", "correct", "router_loss")])
        entropy, correct, router_loss = self.accelerator.reduce(own, "sum").tolist()
        metrics = self._metrics["train" if self.model.training else "eval"]
        metrics["entropy"].append(entropy / step.targets)
        metrics["mean_token_accuracy"].append(correct / step.targets)
        if self.model.training:
            self._total_train_tokens += step.tokens
        metrics["num_tokens"] = [self._total_train_tokens]
        if self.aux_loss_enabled:
            metrics["aux_loss"].append(router_loss / step.tokens)
