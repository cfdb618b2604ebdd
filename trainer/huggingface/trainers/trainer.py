"""transformers' `Trainer`, with each global batch planned and packed over all ranks."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from scheduler_service.costs.settings import AttentionKernel, RecomputePolicy
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...patching import replaced
from ..packed import PackedCausalLM
from ..token_loss import TokenLoss
from . import refusals
from .columns import FieldColumns
from .feed import ROWS, STEP, StepLoader
from .images import ImageLoaders
from .logged_loss import LoggedLoss
from .runner import through

_MICROBATCH = "dyncp_microbatch"

_log = logging.getLogger(__name__)


class Trainer(ImageLoaders):
    """Takes the arguments of transformers' `Trainer`, and trains on the same batches.

    `BaseTrainer` describes the other arguments that it adds.

    Args:
        token_loss: Takes the place of the cross-entropy, in training, `evaluate` and `predict`.
    """

    _takes_models_loss = True
    _logged_loss: LoggedLoss | None = None
    _loss_loader: StepLoader | None = None  # for a loss beside the padded evaluation that follows
    _predicted: Any = None  # the dataset of a `predict` whose loop has not begun
    _totals: dict[str, Tensor]

    def __init__(
        self,
        *args: Any,
        max_tokens_per_rank: int | Literal["auto"] = Topology.max_tokens_per_rank,
        scheduler_addr: str | None = None,
        cost_file: str | Path | None = None,
        calibrate: bool = False,
        recompute_policy: RecomputePolicy | None = None,
        attention_kernel: AttentionKernel | None = None,
        token_loss: TokenLoss | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(token_loss, TokenLoss | None):
            raise InputError(f"token_loss is {token_loss!r}; give a TokenLoss(function)")
        self.token_loss = token_loss
        super().__init__(
            *args,
            max_tokens_per_rank=max_tokens_per_rank,
            scheduler_addr=scheduler_addr,
            cost_file=cost_file,
            calibrate=calibrate,
            recompute_policy=recompute_policy,
            attention_kernel=attention_kernel,
            **kwargs,
        )

    def _refuse_overrides(self) -> None:
        if type(self).compute_loss is not Trainer.compute_loss:
            raise InputError(
                f"{type(self).__name__} overrides compute_loss, which gets no padded batch here; "
                "write that loss as a token_loss, or with PackedCausalLM in your own loop"
            )

    def _check_model(self) -> None:
        if self._takes_models_loss and self.token_loss is None:
            refusals.check_own_loss(self.model, self.args.device)

    @property
    def _field_columns(self) -> FieldColumns:
        loss = self.token_loss
        return FieldColumns(loss.per_sample, loss.per_token) if loss else FieldColumns()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        logged_loss = LoggedLoss(is_speaker=self.is_world_process_zero())
        with replaced(self, "_logged_loss", logged_loss):
            return super().train(*args, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        """Runs all of a step's microbatches, and returns the global batch's loss on every rank.

        The original may take `train_loss` from one rank alone, so it cannot be a rank's share.
        """
        if STEP not in inputs:
            raise InputError(
                f"{type(self).__name__} got a batch that was not planned; do not override "
                "get_train_dataloader, and choose the order of the rows in _get_train_sampler"
            )
        total, step = torch.zeros((), device=self.args.device), inputs[STEP]
        if step is None:
            return total
        with self._stepping(step):
            for microbatch in step:
                with self._reducing(model, microbatch):
                    total += super().training_step(model, {STEP: step, _MICROBATCH: microbatch})
        if self._logged_loss is not None:
            self._logged_loss.count(step)
        if not step.supervised_tokens:
            self._note_trained(step, None)
            return torch.zeros_like(total)  # without the routers' loss too
        loss: Tensor = self.accelerator.reduce(total, "mean")
        self._note_trained(step, loss.item())
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._logged_loss is not None:
            self._logged_loss.correct(logs)
        super().log(logs, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if self.token_loss and self._loop_wants_loader and self._needs_logits:
            with replaced(self, "compute_metrics", None):
                self._loss_loader = super().get_eval_dataloader(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self.token_loss is None:
            return super().predict(test_dataset, *args, **kwargs)
        with self._running(), replaced(self, "_predicted", test_dataset):
            self._loop_wants_loader = False
            return super().predict(test_dataset, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """The original's padded loop knows no `token_loss`, so a packed pass gives that."""
        packed, self._loss_loader = self._loss_loader, None
        predicted, self._predicted = self._predicted, None
        loop, name = super().evaluation_loop, f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        output = loop(dataloader, *args, **kwargs)

        def loss_on(loader: StepLoader) -> Any:
            with replaced(self, "compute_metrics", None), replaced(self, "_log_step", _log_nothing):
                return loop(loader, *args, **kwargs).metrics[name]

        if packed is not None:
            output.metrics[name] = loss_on(packed)
        elif predicted is not None and output.metrics.pop(name, None) is not None:
            try:
                output.metrics[name] = loss_on(self._evaluation_loader(predicted))
            except InputError as error:  # test data often lacks weights; keep its predictions
                if self.is_world_process_zero():
                    _log.warning("predict reports no %s, since %s", name, error)
        return output

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if STEP not in inputs:
            return super().prediction_step(model, inputs, *args, **kwargs)
        step = inputs[STEP]
        with torch.no_grad(), self._stepping(step):
            losses = [self._loss(step, microbatch) for microbatch in step]
        if not step.supervised_tokens:
            return None, None, None  # the mean leaves this batch out
        loss = self.accelerator.reduce(torch.stack(losses).sum(), "mean")
        return loss.expand(inputs[ROWS]), None, None  # so each batch weighs as much as its rows

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if STEP not in inputs:
            return super().compute_loss(model, inputs, *args, **kwargs)
        microbatch = inputs[_MICROBATCH]
        return through(model, microbatch.tokens, lambda: self._loss(inputs[STEP], microbatch))

    def _sums(self, packed: PackedCausalLM, microbatch: PackedMicrobatch) -> dict[str, Tensor]:
        """This rank's `loss` and `router_loss`, and whatever else `_log_step` is to get."""
        return self._loss_and_readings(packed, microbatch, self.token_loss)

    def _loss_and_readings(
        self,
        packed: PackedCausalLM,
        microbatch: PackedMicrobatch,
        token_loss: TokenLoss | None,
        readings: Sequence[str] = (),
    ) -> dict[str, Tensor]:
        """This rank's sums of the two losses, and of these fields of `PackedOutput`."""
        needed = ("log_probs", *token_loss.returns) if token_loss else ("loss",)
        output = packed(microbatch, returns=sorted({*needed, *readings}), targets_only=True)
        loss = token_loss._summed(output, microbatch) if token_loss else output.loss
        sums = {name: output[name].detach().sum() for name in readings}
        return {"loss": loss, "router_loss": output.router_loss, **sums}

    def _log_step(self, step: Step, totals: dict[str, Tensor]) -> None:
        """A hook for a subclass's metrics. `totals` are this rank's sums over the step."""

    def _loss(self, step: Step, microbatch: PackedMicrobatch) -> Tensor:
        with self.accelerator.autocast():
            sums = self._sums(self._started().packed, microbatch)
        for name, value in sums.items():
            self._totals[name] = value.detach() + self._totals.get(name, 0)
        # The loss is a mean over targets, and the routers' is one over all tokens.
        weight = self._balance_weight * step.targets / step.tokens
        loss: Tensor = (sums["loss"] + weight * sums["router_loss"]) * microbatch.loss_scale
        return loss

    @contextmanager
    def _stepping(self, step: Step) -> Iterator[None]:
        self._totals = {}
        with self._started().packing():
            yield
        self._log_step(step, self._totals)


def _log_nothing(*_: object) -> None:
    pass
