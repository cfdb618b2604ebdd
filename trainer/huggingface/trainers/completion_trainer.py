"""What the DPO, GRPO and distillation trainers share: TRL's loss on packed microbatches.

TRL's losses never need logits. They take per-token outputs of the model, such as log-probabilities
and entropies, as padded `[samples, completion]` tensors. So for each microbatch:

1. the model runs on the pack, and the ranks of its CP group exchange their tokens' outputs;
2. each of those ranks runs TRL's loss on the whole completions, and differentiates it with respect
   to those outputs;
3. each backpropagates through the model the part of that gradient which is for its own tokens.

After the last microbatch, TRL's loss runs once more on the outputs of the whole global batch,
without a gradient. That gives the logged loss and TRL's metrics.

In this package a "pass" is one step of gradient accumulation in the original's loop. It is no
microbatch of ours: all passes of an optimizer step are joined, and planned into microbatches anew.
"""

from __future__ import annotations

import copy
import enum
import functools
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scheduler_service.costs.hardware import GIB
from scheduler_service.errors import InputError

from ...loader.packing import PackedMicrobatch
from ...loader.step import Step
from ...losses.head import Reader
from ...patching import replaced
from ...sharding import reshard
from . import frozen
from .completions import Completions
from .runner import Runner, through

TEXT_ONLY = "train on text, or use TRL's trainer"
NO_IMAGES = f"this trainer packs only tokens; {TEXT_ONLY}"
# The most that TRL's loss and its gradient take, for each entry of `[samples, longest completion]`.
# Plain GRPO takes 85 bytes, DPO 102, and GRPO with a KL term, masks and vLLM's corrections 157.
LOSS_BYTES = 160

_log = logging.getLogger(__name__)


class LossNeeds(enum.Enum):
    """How much of the global batch a loss must see, to give the gradient for one microbatch."""

    OWN_SAMPLES = enum.auto()  # only that microbatch's
    ALL_MASKS = enum.auto()  # every sample's mask, since it divides by a count of tokens
    ALL_OUTPUTS = enum.auto()  # every sample's outputs, which take a forward pass beforehand


class SuppliedOutputs(SimpleNamespace):
    """What TRL's loss gets in place of a model. Calling it returns the outputs that it holds."""

    def __call__(self, **_inputs: object) -> Self:
        return self


class CompletionTrainer(frozen.FrozenModels):
    """Trains on all passes of an optimizer step at once, as one global batch.

    The original's loop stays. `compute_loss` only collects each pass's samples, until the last.

    The model's outputs for a global batch are held as `[output names, completion tokens]`, with the
    tokens in the flat order of `Completions`.
    """

    _shares_prefixes = True
    _original: ClassVar[Any]  # TRL's class
    _passes: list[Mapping[str, Any]]  # of the present step, so far

    # What each trainer defines.

    @property
    def _output_names(self) -> Sequence[str]:
        """The per-token outputs that the loss takes, of `READINGS`. The first has a gradient."""
        raise NotImplementedError

    def _unpadded(self, inputs: Mapping[str, Any]) -> Completions:
        """The samples of one pass, from the padded batch that TRL's loss would have got."""
        raise NotImplementedError

    def _plan_update(self, batch: Completions, *, training: bool) -> tuple[Step, LossNeeds]:
        """Plans the trained model's microbatches for this batch."""
        raise NotImplementedError

    def _loss_of(
        self, batch: Completions, samples: Tensor, outputs: Mapping[str, Tensor], aux_loss: Tensor
    ) -> Tensor:
        """These samples' part of the batch's loss, from their padded outputs. It may log."""
        raise NotImplementedError

    def _largest_batch(self) -> tuple[int, int | None]:
        """The number of samples in a training step, and any bound on a completion's length."""
        raise NotImplementedError

    def _head_options(self, batch: Completions, microbatch: PackedMicrobatch) -> Reader:
        """How the output layer computes the outputs, such as with which temperature."""
        return Reader(targets_only=True)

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
        """Adds TRL's loss on a whole global batch, which may run beside a full microbatch."""
        samples, longest = self._largest_batch()
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", 0)
        loss_bytes = LOSS_BYTES * samples * (longest := longest or context)
        if loss_bytes > 4 * GIB and self.is_world_process_zero():
            _log.warning(
                "TRL's loss pads %d samples to up to %d tokens, and may take %.0f GiB on each "
                "rank; if that is too much, lower the global batch size or the completions' limit",
                *(samples, longest, loss_bytes / GIB),
            )
        return super()._reserved_bytes() + loss_bytes

    @property
    def _balance_weight(self) -> float:
        return self.router_aux_loss_coef if self.aux_loss_enabled else 0.0

    # The original's loops.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._passes = []
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Saves the earlier steps after an `InputError`, which all ranks raise before backward."""
        with self._saving_after_fault():
            try:
                return super().training_step(*args, **kwargs)
            except InputError:
                self._take_back_counts()
                raise

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():  # `predict` calls this loop without going through `evaluate`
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
            return self._run_batch(model, self._global_batch([inputs]), training=False)
        self._passes.append(inputs)
        loss = torch.zeros((), device=self.args.device)
        if self.accelerator.sync_gradients:
            loss = self._run_batch(model, self._global_batch(self._passes), training=True)
        return loss.requires_grad_()

    # One global batch. Every rank calls each of these methods.

    def _global_batch(self, passes: Sequence[Mapping[str, Any]]) -> Completions:
        """Joins the samples of these passes on all ranks."""
        with self._agreement.together():
            if any(inputs.get("pixel_values") is not None for inputs in passes):
                raise InputError(f"this batch has images, and {NO_IMAGES}")
            parts = [self._unpadded(inputs) for inputs in passes]
        return Completions.of_all_ranks(parts, self._agreement)

    def _own_samples(self, count: int) -> Tensor:
        """The indices in a global batch of the `count` samples that this rank brought to it."""
        first = sum(self._agreement.gather(count)[: self._agreement.rank])
        return torch.arange(first, first + count)

    def _plan(
        self,
        batch: Completions,
        models: Sequence[nn.Module],
        *,
        training: bool,
        ties: Tensor | None = None,
    ) -> Step:
        """Microbatches that all these models can run. Samples with equal `ties` share one."""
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

    def _outputs_of(self, model: nn.Module, batch: Completions, names: Sequence[str]) -> Tensor:
        """Runs a model without gradients, and gives every rank the outputs for the whole batch."""
        step, runner = self._plan(batch, [model], training=False), self._runner_of(model)
        own = self._zero_outputs(batch, names)
        with torch.no_grad(), runner.packing():
            for microbatch in step:
                indices, outputs, _ = self._forward_pack(runner, batch, microbatch, names)
                own[:, indices] = torch.stack(outputs)
        reshard(model)
        whole: Tensor = self.accelerator.reduce(own, "sum")
        return whole

    def _run_batch(self, model: nn.Module, batch: Completions, *, training: bool) -> Tensor:
        """Runs forward, and in training backward. Logs TRL's metrics, and returns the loss."""
        step, needs = self._plan_update(batch, training=training)
        runner, names = self._started(), self._output_names
        # This rank's outputs. Those of other ranks' tokens stay 0, so that a sum joins them.
        own, own_aux_loss = (
            self._zero_outputs(batch, names),
            torch.zeros((), device=self.args.device),
        )
        rest = None
        if training and needs is LossNeeds.ALL_MASKS:
            rest = torch.zeros_like(own)
        elif training and needs is LossNeeds.ALL_OUTPUTS:
            rest = self._outputs_of(self.model, batch, names)

        def forward(microbatch: PackedMicrobatch) -> Tensor:
            """Returns a surrogate loss, which has the real loss's gradient on this rank."""
            indices, outputs, aux_loss = self._forward_pack(runner, batch, microbatch, names)
            own[:, indices] = torch.stack(outputs).detach()
            own_aux_loss.add_(aux_loss.detach())
            total = self._balance_weight * aux_loss / step.tokens
            if training:
                gradients = self._loss_gradients(batch, microbatch, indices, own, rest)
                for output, gradient in zip(outputs, gradients, strict=True):
                    total = total if gradient is None else total + (output * gradient).sum()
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

        whole, aux_loss = self.accelerator.reduce([own, own_aux_loss], "sum")
        with torch.no_grad():
            loss = self._local_loss(batch, torch.arange(len(batch)), whole, aux_loss / step.tokens)
        if training:
            self._note_trained(step, loss.item())
        return loss.float()

    def _zero_outputs(self, batch: Completions, names: Sequence[str]) -> Tensor:
        dtype = torch.promote_types(self.model.dtype, torch.float32)
        return torch.zeros(
            len(names), int(batch.lengths.sum()), dtype=dtype, device=self.args.device
        )

    def _forward_pack(
        self, runner: Runner, batch: Completions, microbatch: PackedMicrobatch, names: Sequence[str]
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Returns the flat indices of this rank's targets, their outputs, and the routers' loss."""
        rows, indices = batch.locate(microbatch)
        with self.accelerator.autocast():
            options = self._head_options(batch, microbatch)
            results, sums = runner.adapter.read(microbatch, names, options)
        aux_loss = rows.new_zeros((), dtype=torch.float32)
        for name, weight in runner.adapter.routers.weights.items():
            aux_loss = aux_loss + weight * sums[name]
        dtype = torch.promote_types(self.model.dtype, torch.float32)
        return indices, [results[name][rows].to(dtype) for name in names], aux_loss

    def _loss_gradients(
        self,
        batch: Completions,
        microbatch: PackedMicrobatch,
        indices: Tensor,
        own: Tensor,
        rest: Tensor | None,
    ) -> list[Tensor | None]:
        """The loss's gradient with respect to each output at `indices`, or None if it is unused.

        Collective over the microbatch's CP group. `own` has this rank's outputs so far. With
        `rest`, the loss runs on the whole batch, and takes other microbatches' outputs from there.
        """
        if microbatch.samples is None:  # an empty one must still run backward, for DDP and FSDP
            return [own.new_zeros(0), *[None] * (len(own) - 1)]
        samples = torch.tensor(microbatch.samples.rows).sort().values
        in_pack = batch.indices_of(samples).to(own.device)
        outputs = own[:, in_pack].contiguous()
        if (group := microbatch.layout.group).size > 1:
            dist.all_reduce(outputs, group=group.process_group)
        if rest is None:
            indices = torch.searchsorted(in_pack, indices)
        else:
            samples, outputs = torch.arange(len(batch)), rest.index_copy_(1, in_pack, outputs)

        # TRL's loss also logs metrics and updates counters. Here a copy of the trainer gets those.
        scratch = copy.copy(self)
        scratch._metrics = defaultdict(lambda: defaultdict(list))
        leaves = [each.detach().requires_grad_() for each in outputs]
        loss = scratch._local_loss(batch, samples, leaves, own.new_zeros(()))
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        return [each if each is None else each[indices] for each in gradients]

    def _local_loss(
        self, batch: Completions, samples: Tensor, outputs: Iterable[Tensor], aux_loss: Tensor
    ) -> Tensor:
        """Pads the outputs for `_loss_of`, and has TRL run as one process without accumulation."""
        named = zip(self._output_names, outputs, strict=True)
        padded = {name: batch.pad(each, samples) for name, each in named}
        with (
            replaced(self, "accelerator", _SingleProcess(self.accelerator)),
            replaced(self, "current_gradient_accumulation_steps", 1),
        ):
            return self._loss_of(batch, samples, padded, aux_loss)


class _SingleProcess:
    """An accelerator whose collectives return their input."""

    num_processes = 1

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def gather(self, values: Tensor) -> Tensor:
        return values.detach() if values.ndim else values.detach()[None]

    gather_for_metrics = gather

    def reduce(self, values: Tensor, *_: object, **__: object) -> Tensor:
        return values

    pad_across_processes = reduce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)
