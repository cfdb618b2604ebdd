"""A Hugging Face model as the trainer's `Blueprint` and `LanguageModel`."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from scheduler_service.costs import ModelShape
from scheduler_service.errors import InputError

from ...huggingface import limits
from ...huggingface.adapter import Adapter
from ...huggingface.export import Exporter
from ...huggingface.source import Source, quietly
from ...loader.packing import PackedMicrobatch
from ...losses.terms import LOSS, RouterLossConfig
from ..parallel.fsdp import shard_model
from ..parallel.mesh import Mesh
from .interface import LanguageModel, Site

# Checkpoints record these, so the list is ours and not whatever a config happens to hold.
_IDENTITY = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "tie_word_embeddings"),
)

_log = logging.getLogger(__name__)


class PretrainedModel(LanguageModel):
    """Its parameters are named `model.` and then as in transformers."""

    def __init__(self, model: Any, adapter: Adapter, exporter: Exporter) -> None:
        super().__init__()
        self.model = model
        self.hidden_size = model.config.hidden_size
        self.loss_weights = {LOSS: 1.0, **adapter.routers.weights}
        self._adapter, self._exporter = adapter, exporter

    def forward(
        self, microbatch: PackedMicrobatch, hidden: Tensor | None = None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        loss, sums = self._adapter.run(microbatch, "loss")
        return None, {LOSS: loss, **sums}

    def blocks(self) -> Sequence[nn.Module]:
        """Inner ones first, as FSDP wants them."""
        return [m for m in self.modules() if isinstance(m, GradientCheckpointingLayer)][::-1]

    def export(self, folder: Path) -> None:
        self._exporter.write(self.model, folder)


class PretrainedBlueprint:
    """Reads the model's config, and refuses what that and the export folder already rule out."""

    mtp_depths = 0

    def __init__(self, name: str, router_losses: RouterLossConfig, export: Path | None) -> None:
        self._source = Source(name)
        self._config = config = self._source.config
        self._router_losses = router_losses
        limits.check_config(config)
        self.vocab_size: int = config.vocab_size
        self._exporter = Exporter(self._source)
        if export is not None and dist.get_rank() == 0:
            self._exporter.prepare(export)

    @property
    def shape(self) -> ModelShape:
        config = self._config
        aliases = {name: getattr(config, name, None) for name in config.attribute_map}
        if getattr(config, "num_attention_heads", None) is None:
            raise limits.Unsupported(f"no attention layers ({config.model_type})")
        return ModelShape.from_config(aliases | config.to_dict())

    def identity(self) -> Mapping[str, Any]:
        fields = {name: getattr(self._config, name, None) for name in _IDENTITY}
        shape = self.shape
        return fields | {"kv_heads": shape.kv_heads, "head_dim": shape.head_dim}

    def build(self, site: Site) -> LanguageModel:
        mesh = site.mesh
        with site.agreement.together():
            model = self._load(mesh, site.longest_sample)
        shard_model(model, model.blocks(), mesh)
        return model

    def _load(self, mesh: Mesh, longest_sample: int) -> LanguageModel:
        for limit in limits.config_limits(self._config):
            limit.check(longest_sample)
        model = self._source.load_model(mesh.weight_dtype)
        if mesh.settings.sharding != "none":
            _check_shardable(model)
        else:
            model.to(mesh.device)
        with quietly():
            adapter = Adapter(model, longest_sample, self._router_losses)
        if adapter.is_random:
            raise _refusal_of_randomness(self._config)
        if mesh.settings.recompute:
            _enable_recompute(model)
        for name, weight in adapter.routers.weights.items():
            _log.info("%s, a mean over the sparse layers, has the weight %g", name, weight)
        return PretrainedModel(model, adapter, self._exporter).train()


def _check_shardable(model: nn.Module) -> None:
    """An expert that is a module of its own has no gradient on a rank that sent it no token."""
    for name, module in model.named_modules():
        if name.endswith(".experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise InputError(
                f"{name} holds each expert apart, so FSDP's ranks would reduce different sets of "
                "gradients; drop --use-torch-fsdp2"
            )


def _enable_recompute(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} cannot recompute; drop --recompute-activations")
    enable = getattr(model, "activation_checkpointing_enable", None)  # the newer name
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def _refusal_of_randomness(config: Any) -> InputError:
    fields = [
        f"{name} = {value}"
        for name, value in config.to_dict().items()
        if re.search("dropout|pdrop|jitter", name) and value
    ]
    return InputError(
        f"this model draws random numbers in training ({', '.join(fields) or 'dropout'}), so its "
        "gradients would depend on the plan; set these to 0 in its config"
    )
