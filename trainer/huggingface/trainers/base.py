"""What all our trainers share: their arguments, and the groups and model of one run."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import transformers.trainer
from torch import nn
from transformers.utils.versions import require_version

from scheduler_service import advice
from scheduler_service.costs import Settings, load_cost_file, save_cost_file
from scheduler_service.costs.settings import AttentionKernel, RecomputePolicy, VisionTower
from scheduler_service.planning import Topology

from ...agreement import Agreement
from ...groups import wait_seconds
from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...patching import replaced
from ...transform_check import leaving_no_trace
from . import fsdp, refusals
from .decisions import SharedDecisions
from .feed import Feed
from .runner import Runner, set_up_for, take_over_compiling

require_version("transformers>=5.27", "dyncp's trainers rely on hooks of that release")

COST_FILE = "dyncp-cost.json"

_log = logging.getLogger(__name__)


class BaseTrainer(SharedDecisions):
    """Adds these arguments to those of a trainer of transformers or TRL.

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
    _advice = advice.TRAINER
    _vision_tower: VisionTower | None = None  # set for a run whose data has images
    _shares_prefixes = False  # if the model can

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
        self._refuse_overrides()
        self._own_agreement: Agreement | None = None
        self._feed: Feed | None = None
        self._runner: Runner | None = None
        # The step that was trained but not yet reported, and its loss if it had targets.
        self._unreported: tuple[Step, float | None] | None = None
        self._latest: Step | None = None  # the latest trained step that had targets
        self._is_running = self._made_process_group = False
        with self._constructing(kwargs):
            super().__init__(*args, **kwargs)
        refusals.check(self)

    def _refuse_overrides(self) -> None:
        """Raises if a user's subclass overrides a method that a packed step would not call."""

    def _obstacles(self) -> Iterable[tuple[str, str]]:
        """The arguments that only this kind of trainer cannot honour, each with its reason."""
        return ()

    def _reserved_bytes(self) -> int:
        """The device memory that other models or a loss take, and the token budget must leave."""
        return 0

    def _teacher_or_reference(self) -> nn.Module | None:
        """A second model that runs on packed microbatches, whose activations need memory too."""
        return None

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
            output = super().train(*args, **kwargs)
            if self.calibrate and self._feed and self.args.should_save:
                self._save_cost_file(self._feed)
            return output._replace(training_loss=output.metrics["train_loss"])

    def _save_cost_file(self, feed: Feed) -> None:
        path, cost = Path(self.args.output_dir, COST_FILE), feed.training.revisions.latest.cost
        save_cost_file(path, cost)
        if cost == feed.training.runtime.cost:
            _log.warning(
                "calibration has not changed the cost constants, so %s holds those that the run "
                "began with; unless they were right already, train for 20 steps or more",
                path,
            )

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return super().evaluate(*args, **kwargs)

    def _note_trained(self, step: Step, loss: float | None) -> None:
        """`loss` is the global batch's, or None if that has no targets."""
        self._unreported = step, loss
        # Only a batch with a finite loss can show that later weights have diverged.
        if loss is not None and math.isfinite(loss):
            self._latest = step

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Stops the step's clock after the optimizer, and before logging, saving or evaluating."""
        if self._unreported is not None:
            self._opened().finish(*self._unreported, self.state)
            self._unreported = None
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    @property
    def _agreement(self) -> Agreement:
        """The training thread's. It can be had before the set-up."""
        if self._own_agreement is None:
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                self._made_process_group = True
            self._own_agreement = Agreement(wait_seconds(timedelta(seconds=self.args.ddp_timeout)))
        return self._own_agreement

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

    @property
    def _balance_weight(self) -> float:
        """A model adds its routers' loss only if its config asks for their logits."""
        config = self.model.config.get_text_config()
        is_on = getattr(config, "output_router_logits", False)
        return getattr(config, "router_aux_loss_coef", 0.0) if is_on else 0.0

    def _reducing(
        self, model: nn.Module, microbatch: PackedMicrobatch
    ) -> AbstractContextManager[None]:
        """Surrounds a microbatch's forward and backward, so that DDP reduces only in the last.

        FSDP reduces every time, or it would hold whole gradients.
        """
        reduces = microbatch.is_last or self.is_fsdp_enabled
        return nullcontext() if reduces else self.accelerator.no_sync(model)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Groups and threads last as long as the outermost `train` or `evaluate`."""
        if self._is_running:
            yield
            return
        refusals.check(self)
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
            if (agreement := self._own_agreement) and (not failed or agreement.size == 1):
                agreement.close()
            if self._made_process_group:
                dist.destroy_process_group()
            self._is_running = self._made_process_group = False
            self._own_agreement = self._feed = self._runner = None
            self._unreported = self._latest = None

    def _opened(self) -> Feed:
        if self._feed is None:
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
            self._check_model()
        return self._runner

    def _check_model(self) -> None:
        """A hook for further checks, once the model has passed its start-up check."""
