"""TRL's `SFTTrainer`. Its own preparation of the data makes the labels, and so the loss masks."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import trl
from torch import Tensor, nn

from scheduler_service import advice

from ...loader.packing import IGNORED, PackedMicrobatch
from ...loader.step import Step
from ...patching import replaced
from ..packed import PackedCausalLM
from ..token_loss import TokenLoss
from .feed import STEP
from .trainer import Trainer

_Original: Any = trl.SFTTrainer  # type: ignore[attr-defined]
_DFT = TokenLoss(lambda output, _: -output["log_probs"] * output["log_probs"].detach().exp())


class SFTTrainer(Trainer, _Original):  # type: ignore[misc]
    """Takes the arguments of TRL's `SFTTrainer`, and those that our `Trainer` adds."""

    _takes_models_loss = False  # TRL computes its own from the hidden states
    _advice = advice.SFT_TRAINER

    def _constructing(self, keywords: dict[str, Any]) -> AbstractContextManager[None]:
        asked, home = keywords.get("peft_config"), sys.modules[_Original.__module__]
        if asked is None:
            return nullcontext()
        wrap = functools.partial(_with_adapters, home.get_peft_model, copy.deepcopy(asked))
        return replaced(home, "get_peft_model", wrap)

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        if self.token_loss and self.args.loss_type == "dft":
            yield "loss_type='dft' with token_loss", "each replaces the loss; drop one of them"

    @property
    def _balance_weight(self) -> float:
        return self.router_aux_loss_coef if self.aux_loss_enabled else 0.0

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Keeps a padded batch without targets, for which TRL gives 0, out of the means."""
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        if STEP in inputs or "labels" not in inputs:
            return loss, *others
        targets = (inputs["labels"][..., 1:] != IGNORED).sum().to(loss.device)
        if not self.accelerator.reduce(targets, "sum"):
            metrics = self._metrics["eval"]
            for name in ("entropy", "mean_token_accuracy"):
                metrics[name].pop()
                if not metrics[name]:
                    del metrics[name]
        return loss if targets else torch.full_like(loss, torch.nan), *others

    def _sums(self, packed: PackedCausalLM, microbatch: PackedMicrobatch) -> dict[str, Tensor]:
        token_loss = _DFT if self.args.loss_type == "dft" else self.token_loss
        return self._loss_and_readings(packed, microbatch, token_loss, ("entropy", "correct"))

    def _log_step(self, step: Step, totals: dict[str, Tensor]) -> None:
        own = torch.stack([totals[name].float() for name in ("entropy", "correct", "router_loss")])
        entropy, correct, router_loss = self.accelerator.reduce(own, "sum").tolist()
        metrics = self._metrics["train" if self.model.training else "eval"]
        if step.supervised_tokens:
            metrics["entropy"].append(entropy / step.targets)
            metrics["mean_token_accuracy"].append(correct / step.targets)
        if self.model.training:
            self._total_train_tokens += step.tokens
        metrics["num_tokens"] = [self._total_train_tokens]
        if self.aux_loss_enabled:
            metrics["aux_loss"].append(router_loss / step.tokens)


def _with_adapters(
    get_peft_model: Callable[..., Any], asked: Any, model: Any, config: Any, **options: Any
) -> Any:
    """Calls `get_peft_model`, without those of TRL's additions that peft cannot run.

    For the new tokens of `chat_template_path`, TRL has peft train their rows of the embedding, and
    a copy of the whole head. A tied head learns through those rows, and cannot have a copy too.
    """
    if getattr(config, "trainable_token_indices", None):
        whole = asked.modules_to_save or []
        if "embed_tokens" in whole and not asked.trainable_token_indices:
            config.trainable_token_indices = None  # all rows are trained anyway
        elif "lm_head" not in whole and model.config.get_text_config().tie_word_embeddings:
            config.modules_to_save = asked.modules_to_save
    return get_peft_model(model, config, **options)
