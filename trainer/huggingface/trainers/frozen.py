"""The reference, teacher and reward models of TRL's trainers, which run but are not trained."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import fsdp2_prepare_model
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.fsdp import FSDPModule

from ...patching import patch, replaced
from ...sharding import local, reshard
from .. import parts
from .base import BaseTrainer
from .runner import Runner

_REFERENCE = "dyncp_reference"  # a folder in the checkpoint


class FrozenModels(BaseTrainer):
    """The part of a trainer that runs these models packed, leaves them memory, and saves them."""

    _frozen_runners: dict[nn.Module, Runner] | None = None  # during `train` and `evaluate`
    _at_run_end: ExitStack

    def _teacher_or_reference(self) -> nn.Module | None:
        reference: nn.Module | None = self.ref_model
        return reference

    def _frozen_models(self) -> list[nn.Module]:
        model = self._teacher_or_reference()
        return [] if model is None else [model]

    def _reserved_bytes(self) -> int:
        return sum(map(_weight_bytes, self._frozen_models()))

    @contextmanager
    def _running(self) -> Iterator[None]:
        with super()._running(), ExitStack() as stack:
            if self._frozen_runners is None:
                patch(stack, self, "_frozen_runners", {})
                patch(stack, self, "_at_run_end", stack)
            yield

    def _runner_of(self, model: nn.Module) -> Runner:
        """The first call for a model runs its start-up check, which must precede its first plan."""
        if model is self.model:
            return self._started()
        assert self._frozen_runners is not None
        if model not in self._frozen_runners:
            runtime, compiler = self._opened().runtime, self._compiler
            runner = Runner(model.eval(), runtime, 1, balance=False, compiler=compiler)
            self._frozen_runners[model] = runner
            self._at_run_end.callback(runner.close)
            reshard(model)
            # Autocast caches a narrow copy of each weight that requires a gradient, even under
            # `no_grad`. For a float32 model, those would add half of its size.
            for weight in set(model.parameters()) - set(self.model.parameters()):
                self._at_run_end.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(False)
        return self._frozen_runners[model]

    @property
    def _saves_reference(self) -> bool:
        """`sync_ref_model` changes the reference, and TRL does not save it.

        A distributed checkpoint needs a file system that all ranks share.
        """
        return getattr(self.args, "sync_ref_model", False) and not self.args.save_on_each_node

    def _save_rng_state(self, output_dir: str) -> None:
        """Of the original's hooks, this one runs on every rank for each resumable checkpoint."""
        super()._save_rng_state(output_dir)
        if self._saves_reference and self._is_running:
            folder = Path(output_dir, _REFERENCE)
            state_dict_saver.save(self.ref_model.state_dict(), checkpoint_id=folder)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self._saves_reference and (path := Path(checkpoint, _REFERENCE)).is_dir():
            # This fills the model's own tensors in place, on any number of ranks.
            state_dict_loader.load(self.ref_model.state_dict(), checkpoint_id=path)


def shard(model: Any, accelerator: Any) -> Any:
    """Shards a frozen model with FSDP, layer by layer as the trained one will be.

    TRL shards a reference as one unit, which every rank then gathers whole, and a teacher not at
    all.
    """
    # accelerate stores the class of the layers to wrap in the plugin, and a teacher's may differ.
    plugin = copy.copy(accelerator.state.fsdp_plugin)
    plugin.transformer_cls_names_to_wrap = None
    with replaced(accelerator.state, "fsdp_plugin", plugin):
        return fsdp2_prepare_model(accelerator, model.requires_grad_(False).eval())


def _weight_bytes(model: nn.Module) -> int:
    """The most that a model's weights take on a rank, during a forward pass.

    Besides its shards, FSDP holds the embedding, the head, one layer and the next.
    """
    if not isinstance(model, FSDPModule):
        return _bytes(model.parameters())
    shards = map(local, model.parameters())
    layers = [_bytes(layer.parameters()) for layer in parts.language_layers(model)]
    outside_layers = _bytes(model.parameters()) - sum(layers)
    return _bytes(shards) + outside_layers + sum(sorted(layers)[-2:])


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
