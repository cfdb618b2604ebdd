"""Builds a published model with no memory behind its parameters, to be sharded and then filled."""

from __future__ import annotations

import copy
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping

from scheduler_service.costs.settings import VisionTower
from scheduler_service.errors import InputError

from .parts import language_parameters
from .source import Source
from .weights import Translation

_log = logging.getLogger(__name__)


class Skeleton:
    """Refuses files that do not fit the config, before any weight is read.

    Attributes:
        model: Its parameters are on the meta device, and its buffers real. Of a multimodal model,
            the encoders are left out, and all else but the language model is frozen. With a
            `vision_tower`, the encoders stay, and they are frozen unless it is "trained".
        translation: Maps the model's tensors to those in its files.
    """

    def __init__(
        self, source: Source, dtype: torch.dtype, vision_tower: VisionTower | None = None
    ) -> None:
        self._source = source
        files = source.weight_files()
        with source.reading("the config", "correct its config.json"):
            self.model = model = _without_memory(source.config, dtype)
        rules = get_model_conversion_mapping(model)
        is_multimodal = source.config.get_text_config() is not source.config
        if is_multimodal:
            if vision_tower is None:
                _drop_encoders(model)
            else:  # eager attention would hold the scores of every pair of patches
                model.set_attn_implementation({"vision_config": "sdpa"})
            for parameter in set(model.parameters()) - language_parameters(model):
                parameter.requires_grad_(vision_tower == "trained")
        with source.reading("the weights", "check that they are complete"):
            self.translation = Translation(files, model, rules)
            self._untie_what_differs()
        self._check_complete()
        if unused := self.translation.unused:
            _log.log(
                logging.INFO if is_multimodal else logging.WARNING,
                "%d tensors of %s, such as %s, are no part of its language model: "
                "they are not trained, and an export holds them unchanged",
                *(len(unused), source.name, unused[0]),
            )

    def tensors(self) -> dict[str, Tensor]:
        """The live parameters and buffers, by the names that they had before any LoRA."""
        state = self.model.state_dict(keep_vars=True)
        return {name.replace(".base_layer.", "."): tensor for name, tensor in state.items()}

    def stored_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of the model's tensors, with its whole value from the files."""
        tensors = self.tensors()
        for entry in self.translation.entries:
            with self._source.reading("the weights", "check that they are complete"):
                values = self.translation.read(entry)
            yield from ((tensors[name], values.pop(name)) for name in entry.shapes)

    def precise_parameters(self) -> list[nn.Parameter]:
        """The parameters that the model keeps in float32, even when the rest are bfloat16."""
        patterns = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        named = self.model.named_parameters()
        return [p for name, p in named if any(re.search(pattern, name) for pattern in patterns)]

    def _untie_what_differs(self) -> None:
        """Unties weights that the config ties but the files store with different values.

        `from_pretrained` does the same.
        """
        tensors, sharing = self.tensors(), defaultdict(list)
        for entry in self.translation.entries:
            for name in entry.shapes:
                sharing[id(tensors[name])].append((entry, name))
        for (first_entry, first), *others in sharing.values():
            for entry, name in others:
                read = self.translation.read
                if not read(entry)[name].equal(read(first_entry)[first]):
                    owner, _, attribute = name.rpartition(".")
                    own = nn.Parameter(torch.empty_like(tensors[name]))
                    self.model.get_submodule(owner).register_parameter(attribute, own)

    def _check_complete(self) -> None:
        tensors = self.tensors()
        shapes = {n: shape for each in self.translation.entries for n, shape in each.shapes.items()}
        wrong = {name for name, shape in shapes.items() if shape != tensors[name].shape}
        stored = {id(tensors[name]) for name in shapes}
        optional = self.model._keys_to_ignore_on_load_missing or ()
        missing = {
            name
            for name, tensor in tensors.items()
            if id(tensor) not in stored
            and (tensor.is_meta or not any(re.search(pattern, name) for pattern in optional))
        }
        if absent := sorted(wrong | missing):
            raise InputError(
                f"{self._source.name} lacks {len(absent)} weights of the shape that its config "
                f"asks for, such as {absent[0]}; give a complete checkpoint of the causal "
                "language model"
            )


def _without_memory(config: Any, dtype: torch.dtype) -> Any:
    """Builds the model with its parameters on the meta device, and real buffers.

    `torch.device("meta")` would lose the buffers too, and no weight file holds RoPE's.
    """

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:  # it is being tied
            return None
        floating = parameter.is_floating_point()  # some ask for float32 whatever is given
        empty = torch.empty_like(parameter, device="meta", dtype=dtype if floating else None)
        return nn.Parameter(empty, floating)

    is_multimodal = config.get_text_config() is not config
    sees_images = is_multimodal and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
    # The grouped matrix product that experts use by default has no float64.
    experts = {"experts_implementation": "eager"} if dtype == torch.float64 else {}
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return auto.from_config(
            copy.deepcopy(config),
            dtype=dtype,
            attn_implementation="eager",  # its config may name a kernel that is not installed
            trust_remote_code=False,
            **experts,
        )


def _drop_encoders(model: Any) -> None:
    language = language_parameters(model)
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, PreTrainedModel) and language.isdisjoint(child.parameters()):
                setattr(module, name, None)
