"""LoRA through peft, on a model that has no memory yet and may be sharded later."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from scheduler_service.costs.settings import Lora
from scheduler_service.errors import InputError

from .parts import linear_layers, tower_linear_layers
from .source import ADAPTER_CONFIG, Source, summary
from .weights import WeightFiles

_NAME = "default"
_WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# peft options that make an adapter more than the two low-rank matrices A and B, its *factors*.
_VARIANTS = (
    *("use_dora", "use_qalora", "lora_bias", "modules_to_save", "target_parameters"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens"),
)

_log = logging.getLogger(__name__)


class Adapters:
    """New adapters as `settings` describe them, or else those that `source` brings."""

    def __init__(self, settings: Lora | None, source: Source, seed: int) -> None:
        self._source, self._seed = source, seed
        self._layers: dict[str, Any] = {}
        self._stored: WeightFiles | None = None
        if settings is not None and source.adapter is None:
            self._wanted = settings.target_modules
            alpha = settings.alpha or 2 * settings.rank
            whole_or_not: Any = int(alpha) if alpha == int(alpha) else alpha  # peft takes either
            self._config: Any = LoraConfig(r=settings.rank, lora_alpha=whole_or_not)
            return
        self._config, self._stored = _read_adapter(source)
        self._wanted = tuple(dict.fromkeys(map(self._module_of, self._stored.layout)))
        if settings is not None and (
            settings.rank != self._config.r
            or settings.alpha not in (None, self._config.lora_alpha)
            or settings.target_modules
        ):
            raise InputError(
                f"{source.adapter} is an adapter of rank {self._config.r} and alpha "
                f"{self._config.lora_alpha}, with targets of its own; drop the --lora flags to "
                "train it further, or merge it first with --export-merged"
            )

    @property
    def settings(self) -> Lora:
        short = dict.fromkeys(name.rpartition(".")[2] for name in self._wanted)
        return Lora(self._config.r, self._config.lora_alpha, tuple(short))

    @property
    def names_tower(self) -> bool:
        """Whether a stored adapter has factors for a vision tower."""
        return any(re.search(r"\b(visual|vision_\w+)\.", name) for name in self._wanted)

    def identity(self) -> dict[str, Any]:
        names = hashlib.blake2b(" ".join(self._layers).encode(), digest_size=4).hexdigest()
        return {
            "lora_rank": self._config.r,
            "lora_alpha": self._config.lora_alpha,
            "lora_target_modules": f"{len(self._layers)} layers ({names})",
        }

    def add_to(self, model: Any, dtype: torch.dtype, with_tower: bool = False) -> None:
        """Freeze the model, and give it adapters in `dtype` on the meta device."""
        if self.names_tower and not with_tower:
            origin = self._source.adapter or "--lora-target-modules"
            raise InputError(f"{origin} adapts the vision tower; pass --vision-tower lora")
        tower = tower_linear_layers(model) if with_tower else {}
        targets = self._targets(linear_layers(model) | tower)
        if with_tower and tower.keys().isdisjoint(targets):
            names = " ".join(dict.fromkeys(name.rpartition(".")[2] for name in tower))
            raise InputError(
                f"--vision-tower lora finds no adapter in the tower, whose layers are {names}; "
                "name some in --lora-target-modules, or pass --vision-tower frozen"
            )
        # Whole names, or peft would take `down_proj` to mean stacked experts too.
        self._config.target_modules, self._config.exclude_modules = set(targets), None
        self._config.layers_to_transform = self._config.layers_pattern = None
        self._config.fan_in_fan_out = isinstance(model.get_submodule(targets[0]), Conv1D)
        try:
            inject_adapter_in_model(copy.deepcopy(self._config), model, _NAME, True)
        except ValueError as error:
            raise InputError(
                f"peft cannot adapt this model ({summary(error)}); change --lora-target-modules"
            ) from error
        self._layers = {name: model.get_submodule(name) for name in targets}
        for key, factor in self.factors().items():
            factor.data = factor.data.to(dtype)
            stored = None if self._stored is None else self._stored.layout.get(key)
            if self._stored is not None and (stored is None or stored.shape != factor.shape):
                raise InputError(
                    f"{self._source.adapter} has no {key} of the shape {list(factor.shape)}; "
                    f"check that it was made for {self._source.name}"
                )

    def factors(self) -> dict[str, Tensor]:
        """The live parameters, by the names that peft saves them under."""
        return {
            _key(name, letter): getattr(layer, f"lora_{letter}")[_NAME].weight
            for name, layer in self._layers.items()
            for letter in "AB"
        }

    def initial_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each factor with its unsharded initial value, which does not depend on the sharding."""
        factors = self.factors()
        stored = {} if self._stored is None else self._stored.read(factors)
        for key, factor in factors.items():
            whole = stored[key] if stored else torch.zeros(factor.shape, dtype=torch.float32)
            if not stored and key.endswith("A.weight"):
                seed = hashlib.blake2b(f"{self._seed} {key}".encode(), digest_size=7).digest()
                generator = torch.Generator().manual_seed(int.from_bytes(seed))
                nn.init.kaiming_uniform_(whole, a=5**0.5, generator=generator)
            yield factor, whole

    def adapts(self, name: str) -> bool:
        return name.removesuffix(".weight") in self._layers

    def merged(self, name: str, weight: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        """The model's weight `name` with its adapter added, from whole `factors`."""
        module = name.removesuffix(".weight")
        first, second = (factors[_key(module, letter)] for letter in "AB")
        change = second @ first * self._layers[module].scaling[_NAME]
        total: Tensor = weight + (change.T if self._config.fan_in_fan_out else change)
        return total

    def save(self, folder: Path, factors: dict[str, Tensor]) -> None:
        """As `PeftModel.save_pretrained` would."""
        base = self._source.name
        config = copy.deepcopy(self._config)
        config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
        config.task_type, config.inference_mode = "CAUSAL_LM", True
        config.save_pretrained(str(folder))
        save_file(factors, folder / _WEIGHTS, {"format": "pt"})

    def _module_of(self, key: str) -> str:
        if (match := _KEY.fullmatch(key)) is None:
            raise InputError(
                f"{self._source.adapter} holds {key}, which is no factor of a linear layer; "
                "merge the adapter into its model with peft, and give --model the result"
            )
        return match[1]

    def _targets(self, linears: Mapping[str, nn.Module]) -> list[str]:
        def matching(wanted: str) -> list[str]:
            return [name for name in linears if f".{name}".endswith(f".{wanted}")]

        for wanted in self._wanted:
            if not matching(wanted):
                names = " ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
                origin = self._source.adapter or "--lora-target-modules"
                raise InputError(
                    f"{origin} names {wanted!r}, which is no linear layer that LoRA can adapt in "
                    f"{self._source.name}; those are: {names}"
                )
        chosen = {name for wanted in self._wanted for name in matching(wanted)}
        return [name for name in linears if name in chosen or not self._wanted]


def _key(module: str, letter: str) -> str:
    return f"base_model.model.{module}.lora_{letter}.weight"


def _read_adapter(source: Source) -> tuple[Any, WeightFiles]:
    try:
        config_file = source.find(ADAPTER_CONFIG)
        weights = source.find(_WEIGHTS) or source.find("adapter_model.bin")
        if config_file is None or weights is None:
            raise FileNotFoundError(f"there is no {_WEIGHTS}")
        stored = json.loads(config_file.read_bytes())
        kept = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
        config = LoraConfig(**{name: stored[name] for name in kept if stored.get(name)})
        files = WeightFiles([str(weights)])
    except Exception as error:
        raise InputError(
            f"cannot read the adapter {source.adapter} ({summary(error)}); check its files"
        ) from error
    variants = [name for name in _VARIANTS if stored.get(name)]
    if stored.get("peft_type") != "LORA":
        variants.append(f"peft_type {stored.get('peft_type')}")
    if stored.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        variants.append(f"init_lora_weights {stored['init_lora_weights']}")
    if variants:
        raise InputError(
            f"{source.adapter} is not plain LoRA, as it has {', '.join(variants)}; merge the "
            "adapter into its model with peft, and give --model the result"
        )
    if stored.get("lora_dropout"):
        _log.warning("training without the adapter's dropout, whose draws would depend on the plan")
    return config, files
