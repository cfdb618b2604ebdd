"""transformers' `Trainer`, with each global batch planned and packed over all ranks."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import transformers.trainer
from torch import Tensor, nn
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils.versions import require_version

from scheduler_service import advice
from scheduler_service.costs import Settings, load_cost_file, save_cost_file
from scheduler_service.costs.settings import AttentionKernel, RecomputePolicy
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology

from ...agreement import Agreement
from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...transforms import leaving_no_trace
from ..limits import check_config
from ..packed import PackedCausalLM
from . import fsdp, refusals
from .batches import RECORD, TrainerBatches
from .decisions import SharedDecisions
from .feed import ROWS, STEP, DeferredDataLoader, Feed, PlannedDataLoader
from .logged_loss import LoggedLoss
from .patching import replaced
from .records import write_record
from .rows import Lengths, Rows, is_arrow, without_padding
from .runner import Runner, set_up_for, take_over_compiling, through

require_version("transformers>=5.27", "dyncp's trainers rely on hooks of that release")

COST_FILE = "dyncp-cost.json"
_MICROBATCH = "dyncp_microbatch"

_log = logging.getLogger(__name__)


class Trainer(SharedDecisions):
    """Takes the arguments of transformers' `Trainer`, and trains on the same batches.

    Comments in this package call the class that we replace "the original".

    Args:
        max_tokens_per_rank: The most that a rank holds at once, which decides its memory. A longer
            sample is shared by several ranks. "auto" is the most that is estimated to fit.
        scheduler_addr: Ask this `dyncp serve` for plans, in place of making the same ones here,
            and show the job in its stats.
        cost_file: Plan with these cost constants, in place of those derived from the model.
        calibrate: Fit the constants to the steps' timings, and leave them in `output_dir`.
        recompute_policy: "full", "keep-attention" or "planned", as in `Settings`. It takes the
            place of the original's activation checkpointing.
        attention_kernel: As in `Settings`. By default it is the fastest that is installed.
    """

    loss_is_scaled_for_ga = True
    _takes_models_loss = True
    _advice = advice.TRAINER

    def __init__(
        self,
        *args: Any,
        max_tokens_per_rank: int | Literal["auto"] = Topology.max_tokens_per_rank,
        scheduler_addr: str | None = None,
        cost_file: str | Path | None = None,
        calibrate: bool = False,
        recompute_policy: RecomputePolicy | None = None,
        attention_kernel: AttentionKernel | None = None,
        **kwargs: Any,
    ) -> None:
        # Bad values are refused here, before the original spends minutes on the dataset.
        if max_tokens_per_rank != "auto":
            Topology(1, 1, max_tokens_per_rank)
        if cost_file is not None:
            load_cost_file(cost_file)
        Settings(recompute_policy=recompute_policy, attention_kernel=attention_kernel)
        self.recompute_policy, self.attention_kernel = recompute_policy, attention_kernel
        self.max_tokens_per_rank, self.scheduler_addr = max_tokens_per_rank, scheduler_addr
        self.cost_file, self.calibrate = cost_file, calibrate
        if type(self).compute_loss is not Trainer.compute_loss:
            raise InputError(
                f"{type(self).__name__} overrides compute_loss, which gets no padded batch here; "
                "write that loss with PackedCausalLM in your own loop"
            )
        self._feed: Feed | None = None
        self._runner: Runner | None = None
        self._batches: TrainerBatches | None = None
        self._step: Step | None = None  # the step that was trained but not yet reported
        self._latest: Step | None = None  # the latest trained step that had targets
        self._logged_loss: LoggedLoss | None = None
        self._is_running = self._made_process_group = False
        self._loop_wants_loader = False
        self._totals: dict[str, Tensor] = {}
        with self._constructing(kwargs):
            super().__init__(*args, **kwargs)
        refusals.check(self)

    def _constructing(self, keywords: dict[str, Any]) -> AbstractContextManager[None]:
        """Surrounds the original's constructor, which gets these keywords."""
        return nullcontext()

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        fsdp.adapt_accelerator(self)
        self._compiler = take_over_compiling(self)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.world_size > 1 and not self.is_fsdp_enabled:
            # An earlier `evaluate` leaves this mark, and accelerate would then skip DDP.
            self.model.__dict__.pop("_is_accelerate_prepared", None)
        with self._running():
            self._logged_loss = LoggedLoss(is_speaker=self.is_world_process_zero())
            output = super().train(*args, **kwargs)
            if self.calibrate and self._feed and self.args.should_save:
                cost = self._feed.training.revisions.latest.cost
                save_cost_file(Path(self.args.output_dir, COST_FILE), cost)
            return output._replace(training_loss=output.metrics["train_loss"])

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return super().evaluate(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        """The loop gets planned steps. Any other caller gets the original's padded batches."""
        if not self._is_loop_asking():
            return super().get_train_dataloader()
        if self.train_dataset is None:
            raise InputError("there is no train_dataset; give the trainer one")
        rows, lengths = self._measured("train_dataset", self.train_dataset)
        sampler, passes = (
            self._get_train_sampler(rows.dataset),
            self.args.gradient_accumulation_steps,
        )
        batches = TrainerBatches.of(self.args, sampler, lengths, self._train_batch_size, passes)
        if self._checkpoint and not self.args.ignore_data_skip:
            batches = batches.resumed(self._checkpoint)
        if self._checkpoint:
            self._opened().resume_cost(self._checkpoint / RECORD)
        self._batches = batches
        self._opened().show_in_stats(batches.size)
        return PlannedDataLoader(
            rows.dataset, batches, functools.partial(self._steps, rows, lengths, True), passes
        )

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self.callback_handler.train_dataloader = DeferredDataLoader(self.get_train_dataloader)
        return prepared

    def get_resumed_dataloader(
        self, dataloader: PlannedDataLoader, num_batches: int
    ) -> PlannedDataLoader:
        return replace(dataloader, skipped=num_batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        size: int = super().get_total_train_batch_size(args)
        return self._batches.size if self._batches else size

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Planned steps for the evaluation loop, unless `compute_metrics` needs whole logits.

        In that case, and for any other caller, it returns the original's padded batches.
        """
        needs_logits = self.compute_metrics is not None and not self.args.prediction_loss_only
        if not self._is_loop_asking() or needs_logits:
            return super().get_eval_dataloader(eval_dataset)
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:
            raise InputError("there is no eval_dataset; give one to the trainer or to evaluate")
        rows, lengths = self._measured("eval_dataset", dataset)
        batches = TrainerBatches.of(
            self.args, range(len(dataset)), lengths, self.args.eval_batch_size, 1
        )
        return PlannedDataLoader(
            rows.dataset, batches, functools.partial(self._steps, rows, lengths, False)
        )

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        is_planned = isinstance(dataloader, PlannedDataLoader)
        if is_planned and self._runner is None and self._is_diverged_trial():
            # The start-up check would refuse this model, and so end the search.
            output: Any = EvalLoopOutput(np.empty(0), None, {}, len(dataloader.dataset))
        else:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if is_planned:
            padded = functools.partial(self.get_eval_dataloader, dataloader.dataset)
            self.callback_handler.eval_dataloader = DeferredDataLoader(padded)
            output.metrics.setdefault(name, math.nan)
        if math.isnan(output.metrics.get(name, 0)) and self.is_world_process_zero():
            _log.warning(
                "%s is NaN: no row has a target, or the model's output is not finite", name
            )
        return output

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
                # FSDP reduces every time, or it would hold whole gradients.
                reduces = microbatch.is_last or self.is_fsdp_enabled
                with nullcontext() if reduces else self.accelerator.no_sync(model):
                    total += super().training_step(model, {STEP: step, _MICROBATCH: microbatch})
        self._step = step
        if self._logged_loss is not None:
            self._logged_loss.count(step)
        if not step.supervised_tokens:
            return torch.zeros_like(total)  # without the routers' loss too
        loss: Tensor = self.accelerator.reduce(total, "mean")
        if loss.isfinite():  # a batch that was bad already is no test of later weights
            self._latest = step
        return loss

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Stops the step's clock after the optimizer, and before logging, saving or evaluating."""
        if self._step is not None:
            self._opened().training.finish(self._step)
            self._step = None
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._logged_loss is not None:
            self._logged_loss.correct(logs)
        super().log(logs, *args, **kwargs)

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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self._batches and self.args.should_save:
            cost = self._feed.cost_record() if self._feed else {}
            write_record(Path(output_dir, RECORD), self._batches.record() | cost)

    @property
    def _agreement(self) -> Agreement:
        return self._opened().runtime.agreement

    def _gives_finite_loss(self) -> bool:
        if self._latest is None:
            return True
        runner = self._started()
        with (
            leaving_no_trace(self.model, self.args.device, training=False),
            torch.no_grad(),
            runner.packing(),
            self.accelerator.autocast(),
        ):
            losses = [runner.packed(microbatch).loss for microbatch in self._latest.microbatches]
        return bool(self.accelerator.reduce(torch.stack(losses).sum(), "sum").isfinite())

    def _is_loop_asking(self) -> bool:
        """Whether the caller is the trainer's own loop, which is the first to ask for a loader."""
        is_loop, self._loop_wants_loader = self._loop_wants_loader, False
        return is_loop

    @property
    def _balance_weight(self) -> float:
        """A model adds its routers' loss only if its config asks for their logits."""
        config = self.model.config.get_text_config()
        is_on = getattr(config, "output_router_logits", False)
        return getattr(config, "router_aux_loss_coef", 0.0) if is_on else 0.0

    def _sums(self, packed: PackedCausalLM, microbatch: PackedMicrobatch) -> dict[str, Tensor]:
        """This rank's `loss` and `router_loss`, and whatever else `_log_step` is to get."""
        return dict(packed(microbatch))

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

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Groups and threads last as long as the outermost `train` or `evaluate`."""
        if not self._is_running:
            refusals.check(self)
        self._loop_wants_loader = True
        if self._is_running:
            yield
            return
        self._is_running, failed = True, True
        try:
            # The original must not apply Liger. `Runner` does, so that it is checked and can be
            # undone.
            with (
                advice.worded_for(self._advice),
                replaced(transformers.trainer, "apply_liger_kernel", lambda *_: None),
            ):
                yield
            failed = False
        finally:
            if self._runner is not None:
                self._runner.close()
            if self._feed is not None:
                self._feed.close(after_fault=failed)
            if self._made_process_group:
                dist.destroy_process_group()
            self._is_running = self._made_process_group = self._loop_wants_loader = False
            self._feed = self._runner = self._step = self._latest = self._logged_loss = None

    def _opened(self) -> Feed:
        if self._feed is None:
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                self._made_process_group = True
            address, calibrate = self.scheduler_addr, self.calibrate
            self._feed = Feed(
                set_up_for(self), self.args, scheduler_addr=address, calibrate=calibrate
            )
        return self._feed

    def _started(self, longest_sample: int = 1) -> Runner:
        if self._runner is None:
            balance = bool(self._balance_weight)
            self._runner = Runner(
                self.model,
                self._opened().runtime,
                longest_sample,
                balance=balance,
                compiler=self._compiler,
            )
            if self._takes_models_loss:
                refusals.check_own_loss(self.model, self.args.device)
        return self._runner

    def _measured(self, name: str, dataset: Any) -> tuple[Rows, Lengths]:
        collator = without_padding(self.data_collator)
        if is_arrow(dataset):
            dataset = self._remove_unused_columns(dataset, description=name)
        else:
            collator = self._get_collator_with_removed_columns(collator, description=name)
        rows = Rows(name, dataset, collator, self.model.config.get_text_config().vocab_size)
        lengths = self._opened().measure(rows)
        check_config(self.model.config, lengths.longest()[0])
        return rows, lengths

    def _steps(
        self, rows: Rows, lengths: Lengths, training: bool, batches: Sequence[Tensor], first: int
    ) -> Iterator[Step]:
        self._started(lengths.longest()[0])
        feed = self._opened()
        return feed.steps(
            feed.training if training else feed.evaluation, rows, lengths, batches, first
        )
