"""What the DPO, GRPO and distillation trainers share: TRL's loss on packed microbatches.

TRL's loss takes padded `[samples, completion]` tensors of per-token values, such as
log-probabilities. It never needs logits. So for each microbatch:

1. the model runs packed, and the ranks of the group exchange the values of their tokens;
2. each of them runs TRL's loss on those whole completions, and takes its gradient;
3. each backpropagates the part of that gradient that belongs to its own tokens.

After the last microbatch, TRL's loss runs once more on all values of the global batch, without a
gradient. That gives the logged loss and TRL's metrics.
"""

from __future__ import annotations

import copy
import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scheduler_service.errors import InputError

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...losses.head import Reader
from ...patching import replaced
from ...sharding import reshard
from . import frozen
from .base import BaseTrainer
from .completions import Completions
from .runner import Runner, through
from .stand_ins import LoneAccelerator

TEXT_ONLY = "train on text, or use TRL's trainer"
NO_IMAGES = f"this trainer packs only tokens; {TEXT_ONLY}"
_REFERENCE = "dyncp_reference"  # a folder in the checkpoint


class Needs(enum.Enum):
    """What a loss must see, to give the gradient of one microbatch's samples."""

    MICROBATCH = enum.auto()  # only those samples
    MASKS = enum.auto()  # the whole batch's masks too, since it divides by a count of tokens
    VALUES = enum.auto()  # the whole batch's values too, which cost a forward pass beforehand


class CompletionTrainer(BaseTrainer):
    """Trains on all passes of gradient accumulation at once, as one global batch.

    The original's loop stays. `compute_loss` only collects each pass's samples, until the last.
    """

    _shares_prefixes = True
    _original: ClassVar[Any]  # TRL's class
    _collected: list[Mapping[str, Any]]
    _frozen_runners: dict[nn.Module, Runner] | None = None  # during `train` and `evaluate`

    # What each trainer defines.

    @property
    def _readings(self) -> Sequence[str]:
        """The output layer's `READINGS` that the loss takes. The first has a gradient."""
        raise NotImplementedError

    def _completions(self, passes: Sequence[Mapping[str, Any]]) -> list[Completions]:
        """This rank's samples, from the padded batches that TRL's loss would have got."""
        raise NotImplementedError

    def _plan_update(self, batch: Completions, *, training: bool) -> tuple[Step, Needs]:
        """The step in which the model runs on this batch, and what the loss needs there."""
        raise NotImplementedError

    def _loss_of(
        self, batch: Completions, samples: Tensor, values: Mapping[str, Tensor], router_loss: Tensor
    ) -> Tensor:
        """These samples' part of the batch's loss, from their padded `values`. It may log."""
        raise NotImplementedError

    def _reader(self, batch: Completions, microbatch: PackedMicrobatch) -> Reader:
        return Reader(targets_only=True)

    def _frozen_models(self) -> list[nn.Module]:
        return [] if self.ref_model is None else [self.ref_model]

    # Set-up.

    def _refuse_overrides(self) -> None:
        for name in ("compute_loss", "_compute_loss"):
            owner = next(kind for kind in type(self).__mro__ if name in vars(kind))
            if owner is not self._original and not owner.__module__.startswith(f"{__package__}."):
                raise InputError(
                    f"{owner.__name__} overrides {name}, which gets no padded batch here; write "
                    "that loss with RolloutLoader and PackedCausalLM in your own loop"
                )

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        evaluated = self.eval_dataset
        datasets = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
        for dataset in (self.train_dataset, *datasets):
            if not {"image", "images"}.isdisjoint(getattr(dataset, "column_names", None) or ()):
                yield "images", NO_IMAGES
                break
        if self.scheduler_addr and self.args.dataloader_num_workers:
            reason = "workers are forked, and gRPC does not survive a fork; set it to 0"
            yield "dataloader_num_workers with scheduler_addr", reason

    def _constructing(self, keywords: dict[str, Any]) -> AbstractContextManager[None]:
        return replaced(sys.modules[self._original.__module__], "prepare_fsdp", frozen.shard)

    def _reserved_bytes(self) -> int:
        return sum(map(frozen.resident_bytes, self._frozen_models()))

    @property
    def _balance_weight(self) -> float:
        return self.router_aux_loss_coef if self.aux_loss_enabled else 0.0

    @contextmanager
    def _running(self) -> Iterator[None]:
        with super()._running(), ExitStack() as stack:
            if self._frozen_runners is None:
                stack.enter_context(replaced(self, "_frozen_runners", {}))
                stack.callback(self._close_frozen_runners)
            yield

    def _close_frozen_runners(self) -> None:
        for runner in (self._frozen_runners or {}).values():
            runner.close()

    def _runner_of(self, model: nn.Module) -> Runner:
        """The first call for a model checks it. Make that call before the model's first plan."""
        if model is self.model:
            return self._started()
        assert self._frozen_runners is not None
        if model not in self._frozen_runners:
            runtime, compiler = self._opened().runtime, self._compiler
            runner = Runner(model.eval(), runtime, 1, balance=False, compiler=compiler)
            self._frozen_runners[model] = runner
            reshard(model)
        return self._frozen_runners[model]

    # The original's loops.

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank runs this for each checkpoint that can be resumed."""
        super()._save_rng_state(output_dir)
        if self._saves_reference and self._is_running:
            frozen.save(self.ref_model, Path(output_dir, _REFERENCE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self._saves_reference and Path(checkpoint, _REFERENCE).is_dir():
            frozen.load(self.ref_model, Path(checkpoint, _REFERENCE))

    @property
    def _saves_reference(self) -> bool:
        """TRL does not save a reference that follows the model. We do, on a shared file system."""
        return getattr(self.args, "sync_ref_model", False) and not self.args.save_on_each_node

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._collected = []
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """A sample that fits no group shows only here, on all ranks and before any backward."""
        with self._saving_after_fault():
            try:
                return super().training_step(*args, **kwargs)
            except InputError:
                self._take_back_counts()
                raise

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():  # `predict` comes here too
            return super().evaluation_loop(*args, **kwargs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """In a step's last pass, runs forward and backward, and returns the global batch's loss.

        The result has no graph, so the original's own backward does nothing.
        """
        if return_outputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if not self._is_running:
            raise InputError("compute_loss works only inside train or evaluate; call one of those")
        if not self.model.training:
            return self._run(model, self._joined([inputs]), training=False)
        self._collected.append(inputs)
        loss = torch.zeros((), device=self.args.device)
        if self.accelerator.sync_gradients:
            loss = self._run(model, self._joined(self._collected), training=True)
        return loss.requires_grad_()

    # Steps.

    def _joined(self, passes: Sequence[Mapping[str, Any]]) -> Completions:
        with self._agreement.together():
            if any(inputs.get("pixel_values") is not None for inputs in passes):
                raise InputError(f"this batch has images, and {NO_IMAGES}")
            parts = self._completions(passes)
        return Completions.of_all_ranks(parts, self._agreement)

    def _plan(
        self,
        batch: Completions,
        models: Sequence[nn.Module],
        *,
        training: bool,
        ties: Tensor | None = None,
    ) -> Step:
        """A step that all these models can run. Every rank raises the same errors."""
        runners, feed = [self._runner_of(model) for model in models], self._opened()
        longest, topology = int(batch.samples.lengths.max()), feed.runtime.topology
        if longest > topology.max_sample_length:
            raise InputError(
                f"a prompt and its completion have {longest} tokens, and the largest group holds "
                f"{topology.max_sample_length} ({topology.cp_sizes[-1]} ranks × "
                f"{topology.max_tokens_per_rank}); raise max_tokens_per_rank, use more ranks, or "
                + self._advice.shorten.format(tokens=topology.max_sample_length)
            )
        for runner in runners:
            runner.adapter.check_length(longest)
        return feed.plan_in_memory(
            feed.training if training else feed.evaluation,
            replace(batch.samples, ties=ties),
            self.state.global_step,
            share_prefixes=all(runner.packed.can_share_prefixes for runner in runners),
            vocab_size=self.model.config.get_text_config().vocab_size,
        )

    def _score(self, model: nn.Module, batch: Completions, names: Sequence[str]) -> Tensor:
        """The named readings as `[names, slots]` on every rank, from a forward-only pass."""
        step, runner = self._plan(batch, [model], training=False), self._runner_of(model)
        table = self._table(batch, names)
        with torch.no_grad(), runner.packing():
            for microbatch in step:
                slots, values, _ = self._read(runner, batch, microbatch, names)
                table[:, slots] = torch.stack(values)
        reshard(model)
        whole: Tensor = self.accelerator.reduce(table, "sum")
        return whole

    def _run(self, model: nn.Module, batch: Completions, *, training: bool) -> Tensor:
        """Runs the model on a global batch, logs TRL's metrics, and returns the loss."""
        step, needs = self._plan_update(batch, training=training)
        runner, names, device = self._started(), self._readings, self.args.device
        own, own_router_loss = self._table(batch, names), torch.zeros((), device=device)
        others = None
        if training and needs is Needs.MASKS:
            others = torch.zeros_like(own)
        elif training and needs is Needs.VALUES:
            others = self._score(self.model, batch, names)

        def forward(microbatch: PackedMicrobatch) -> Tensor:
            """Returns a sum that has the gradient of the loss, on this rank's tokens."""
            slots, values, router_loss = self._read(runner, batch, microbatch, names)
            own[:, slots] = torch.stack(values).detach()
            own_router_loss.add_(router_loss.detach())
            total = self._balance_weight * router_loss / step.tokens
            if training:
                gradients = self._gradients(batch, microbatch, slots, own, others)
                for value, gradient in zip(values, gradients, strict=True):
                    total = total if gradient is None else total + (value * gradient).sum()
            return total * self._agreement.size  # DDP and FSDP average over the ranks

        with runner.packing():
            for microbatch in step:
                if training:
                    with self._reducing(model, microbatch):
                        run = functools.partial(forward, microbatch)
                        self.accelerator.backward(through(model, microbatch.tokens, run))
                else:
                    forward(microbatch)
        for each in (self.model, *self._frozen_models()):
            reshard(each)

        whole, router_loss = self.accelerator.reduce([own, own_router_loss], "sum")
        with torch.no_grad():
            loss = self._lone_loss(
                batch, torch.arange(len(batch)), whole, router_loss / step.tokens
            )
        if training:
            self._unreported = step
            if loss.isfinite():  # a batch that was bad already is no test of later weights
                self._latest = step
        return loss.float()

    def _table(self, batch: Completions, names: Sequence[str]) -> Tensor:
        dtype = torch.promote_types(self.model.dtype, torch.float32)
        return torch.zeros(len(names), batch.slots, dtype=dtype, device=self.args.device)

    def _read(
        self, runner: Runner, batch: Completions, microbatch: PackedMicrobatch, names: Sequence[str]
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """The slots of this rank's targets, each reading on them, and the summed router loss."""
        rows, slots = batch.locate(microbatch)
        with self.accelerator.autocast():
            adapter = runner.adapter
            results, sums = adapter.read(microbatch, names, self._reader(batch, microbatch))
        router_loss = rows.new_zeros((), dtype=torch.float32)
        for name, weight in adapter.routers.weights.items():
            router_loss = router_loss + weight * sums[name]
        dtype = torch.promote_types(self.model.dtype, torch.float32)
        return slots, [results[name][rows].to(dtype) for name in names], router_loss

    def _gradients(
        self,
        batch: Completions,
        microbatch: PackedMicrobatch,
        slots: Tensor,
        own: Tensor,
        others: Tensor | None,
    ) -> list[Tensor | None]:
        """The loss's gradient for each reading at `slots`, or None where it has none.

        Collective over the microbatch's group. `own` has this rank's values so far. `others`
        stands for the rest of the batch, if the loss needs that.
        """
        if microbatch.samples is None:  # it must still run backward, for DDP and FSDP
            return [own.new_zeros(0), *[None] * (len(own) - 1)]
        samples, group = (
            torch.tensor(microbatch.samples.rows).sort().values,
            microbatch.layout.group,
        )
        pack_slots = batch.slots_of(samples).to(own.device)
        values = own[:, pack_slots]
        if group.size > 1:
            dist.all_reduce(values := values.contiguous(), group=group.process_group)
        if others is None:
            slots = torch.searchsorted(pack_slots, slots)
        else:
            samples, values = torch.arange(len(batch)), others.index_copy_(1, pack_slots, values)

        # The loss runs on a copy of the trainer, which keeps its metrics and counters to itself.
        scratch = copy.copy(self)
        scratch._metrics = defaultdict(lambda: defaultdict(list))
        leaves = [row.detach().requires_grad_() for row in values]
        loss = scratch._lone_loss(batch, samples, leaves, own.new_zeros(()))
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        return [each if each is None else each[slots] for each in gradients]

    def _lone_loss(
        self,
        batch: Completions,
        samples: Tensor,
        values: Tensor | Sequence[Tensor],
        router_loss: Tensor,
    ) -> Tensor:
        """`_loss_of`, as in one process and without gradient accumulation."""
        readings = zip(self._readings, values, strict=True)
        padded = {name: batch.pad(each, samples) for name, each in readings}
        with (
            replaced(self, "accelerator", LoneAccelerator(self.accelerator)),
            replaced(self, "current_gradient_accumulation_steps", 1),
        ):
            return self._loss_of(batch, samples, padded, router_loss)
