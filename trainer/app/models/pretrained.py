"""A Hugging Face model as the trainer's `Blueprint` and `LanguageModel`."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scheduler_service import architectures
from scheduler_service.costs import ModelShape
from scheduler_service.costs.settings import Lora, VisionTower
from scheduler_service.data.visuals import BarePlaceholders
from scheduler_service.errors import InputError
from scheduler_service.settings_flags import check_tower_flags

from ...huggingface import limits, parts
from ...huggingface.adapter import Adapter
from ...huggingface.export import Exporter, Finish
from ...huggingface.skeleton import Skeleton
from ...huggingface.source import Source, quietly
from ...loader.packing import PackedMicrobatch
from ...losses.terms import LOSS, TOKEN_LOSSES
from ...progress import progress
from ...runtime import shape_of
from ...transforms import check_fp8
from ..config import ModelConfig
from ..parallel.filling import fill
from ..parallel.fsdp import one_at_a_time, shard_model
from ..parallel.mesh import Mesh
from .interface import BuildContext, LanguageModel
from .stacked_experts import take_over_experts

if TYPE_CHECKING:  # peft is an extra
    from ...huggingface.lora import Adapters

# Checkpoints record these, so the list is ours and not whatever a config happens to hold.
_IDENTITY = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "tie_word_embeddings"),
)

_log = logging.getLogger(__name__)


class PretrainedModel(LanguageModel):
    """Its parameters are named `model.` and then as in transformers.

    Its `state_dict`, and so a checkpoint, leaves out frozen weights, which `--model` has.
    """

    def __init__(
        self, model: Any, adapter: Adapter, export: Callable[[Path, Finish | None], None]
    ) -> None:
        super().__init__()
        self.model = model
        self.hidden_size = model.config.get_text_config().hidden_size
        self.loss_weights = {LOSS: 1.0, **adapter.routers.weights}
        self.attention_layers, self.settings = adapter.layers, adapter.settings
        language = parts.language_parameters(model) if self.settings.vision_tower else None
        self.optional_parameters = [p for p in model.parameters() if language and p not in language]
        self._adapter, self._export = adapter, export
        self.register_state_dict_post_hook(_drop_frozen)  # type: ignore[no-untyped-call]

    def forward(
        self, microbatch: PackedMicrobatch, hidden: Tensor | None = None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        losses, router_sums = self._adapter.read(microbatch, [LOSS, TOKEN_LOSSES])
        return None, losses | router_sums

    def export(self, folder: Path, finish: Finish | None = None) -> None:
        self._export(folder, finish)


class PretrainedBlueprint:
    """Reads the model's config, and refuses what that and the export folder already rule out."""

    mtp_depths = 0

    def __init__(
        self,
        config: ModelConfig,
        lora: Lora | None,
        seed: int,
        vision_tower: VisionTower | None = None,
    ) -> None:
        self.vision_tower = vision_tower
        self.source = source = Source(config.name, config.overrides)
        self._config = source.config
        self._text = source.config.get_text_config()
        self._router_losses = config.router_losses
        limits.check_before_data(source.config)
        self.vocab_size: int = self._text.vocab_size
        self.bare_placeholders = BarePlaceholders(source.config)
        self.adapters = _adapters(lora, source, seed)
        self.lora = self.adapters.settings if self.adapters else None
        if vision_tower:
            check_tower_flags(vision_tower, self.adapters is not None)
            architectures.refuse(architectures.image_obstacles(source.config.to_dict()))
        self._frozen_weights: str | None = None
        if config.export_merged and self.adapters is None:
            raise InputError("--export-merged is for LoRA; drop it, or give --lora-rank")
        self._exporter = Exporter(source, self.adapters, merged=config.export_merged)
        if config.export is not None and dist.get_rank() == 0:
            self._exporter.prepare(config.export)
            if self.adapters and config.overrides and not config.export_merged:
                _log.warning("an adapter holds no config: load it with the same --model-config")

    @property
    def shape(self) -> ModelShape:
        if getattr(self._text, "num_attention_heads", None) is None:
            raise limits.Unsupported(f"no attention layers ({self._text.model_type})")
        return shape_of(self._config if self.vision_tower else self._text)

    def load_processor(self) -> Any:
        if self.vision_tower is None:
            return None
        if find_spec("PIL") is None:
            raise InputError("images need Pillow; pip install 'dyncp[images]'")
        from scheduler_service.images.processing import load_processor

        with quietly():
            return load_processor(self.source.name)

    def identity(self) -> Mapping[str, Any]:
        fields = {name: getattr(self._text, name, None) for name in _IDENTITY}
        shape = self.shape
        fields |= {"kv_heads": shape.kv_heads, "head_dim": shape.head_dim}
        if self._text is not self._config:
            fields["model_type"] = self._config.model_type
        if self.vision_tower:
            fields["vision_tower"] = self.vision_tower
        if self.adapters is not None:
            fields |= self.adapters.identity() | {"frozen_weights": self._frozen_weights}
        return fields

    def skeleton(self, dtype: torch.dtype) -> Skeleton:
        """The model with its adapters, if it has any, and no memory behind its parameters."""
        skeleton = Skeleton(self.source, dtype, self.vision_tower)
        if self.adapters is not None:
            self.adapters.add_to(skeleton.model, dtype, self.vision_tower == "lora")
            self._frozen_weights = skeleton.translation.files.fingerprint()
        return skeleton

    def build(self, context: BuildContext) -> LanguageModel:
        mesh, agreement = context.mesh, context.agreement
        # A download may outlast any deadline, and a rank that dies ends the wait.
        with agreement.together(wait_forever=True):
            limits.check_config(self._config, context.longest_sample)
            if mesh.settings.fp8_recipe:
                check_fp8(mesh.settings.fp8_recipe, mesh.device)
            with progress("fetching and opening the model's files"):
                skeleton = self.skeleton(mesh.weight_dtype)
            self._load(skeleton, mesh)
        model = skeleton.model
        with quietly(), one_at_a_time(model):
            adapter = Adapter(
                *(model, context.longest_sample, self._router_losses),
                *(context.groups, mesh.settings, agreement),
                images=self.vision_tower is not None,
            )
        if adapter.is_random:
            raise _refusal_of_randomness(self._text)
        for name, weight in adapter.routers.weights.items():
            _log.info("%s, a mean over the sparse layers, has the weight %g", name, weight)

        def export(folder: Path, finish: Finish | None) -> None:
            self._exporter.write(skeleton, folder, agreement, finish)

        return PretrainedModel(model, adapter, export).train()

    def _load(self, skeleton: Skeleton, mesh: Mesh) -> None:
        """Shards first, so that this rank only ever holds its part and one stored entry."""
        model, adapters = skeleton.model, self.adapters
        take_over_experts(model, mesh)
        precise = {*skeleton.precise_parameters()} if mesh.compute_dtype.itemsize < 4 else set()
        for parameter in set(model.parameters()) - precise:
            if not parameter.requires_grad and parameter.is_floating_point():
                narrow = nn.Parameter(parameter.to(mesh.compute_dtype), requires_grad=False)
                torch.utils.swap_tensors(parameter, narrow)
        layers, ends = parts.decoder_layers(model), parts.untied_ends(model)
        shard_model(model, layers, mesh, ends=ends, unsharded=precise)
        added = adapters.initial_values() if adapters else ()
        fill(model, itertools.chain(skeleton.stored_values(), added), mesh.device)


def _adapters(lora: Lora | None, source: Source, seed: int) -> Adapters | None:
    if lora is None and source.adapter is None:
        return None
    if find_spec("peft") is None:
        raise InputError("LoRA needs peft; pip install 'dyncp[lora]'")
    from ...huggingface.lora import Adapters

    return Adapters(lora, source, seed)


def _drop_frozen(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            del state[prefix + name]


def _refusal_of_randomness(config: Any) -> InputError:
    fields = {
        name: value
        for name, value in config.to_dict().items()
        if re.search("dropout|pdrop|jitter", name) and value
    }
    found = ", ".join(f"{name} = {value}" for name, value in fields.items())
    flags = " ".join(f"--model-config {name}=0.0" for name in fields)
    return InputError(
        f"this model draws random numbers in training ({found or 'dropout'}), so its gradients "
        f"would depend on the plan; {f'add {flags}' if flags else 'turn that off in its config'}"
    )
