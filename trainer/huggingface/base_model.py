"""Describes the parts of a model that a checkpoint depends on but does not store.

Those are the config, and under LoRA the frozen weights. A resume compares both.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
import xxhash
from torch.distributed.tensor import DTensor

from scheduler_service.job import first_difference

from .. import heap
from ..agreement import Agreement
from .skeleton import Skeleton
from .source import CONFIG, quietly

# Keys of a config that say where it came from, or how to load, run or sample from the model.
_INCIDENTAL = re.compile(
    r"_.*|.*_version|.*_token_id|.*_implementation|output_.*|(torch_)?dtype|architectures|auto_map"
    r"|use_cache|return_dict|initializer_range|id2label|label2id|transformers_weights"
)


def record_of(
    model: Any, agreement: Agreement, *, hash_only_under_adapters: bool = False
) -> dict[str, Any]:
    """The config and a digest of the frozen weights, as JSON. All ranks must call it.

    The result does not depend on how the model is sharded. `hash_only_under_adapters` is for
    the checkpoints of transformers and verl, which hold the frozen weights too unless the model has
    adapters. The digest is then empty.
    """
    is_hashed = has_adapters(model) or not hash_only_under_adapters
    digest = frozen_digest(model, agreement) if is_hashed else ""
    return {"config": config_as_json(model.config), "frozen_weights": digest}


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def config_difference(saved: Mapping[str, Any], config: Any) -> tuple[str, Any, Any] | None:
    """The first key on which a recorded config and a live one differ, with both values.

    Both are parsed again by the installed transformers, so keys that a newer release has added or
    renamed do not count as differences.
    """
    if (kind := saved.get("model_type")) != config.model_type:
        return "model_type", kind, config.model_type
    before, now = (_essential(_reread(each, config)) for each in (saved, config_as_json(config)))
    return first_difference(before, now)


def _reread(values: Mapping[str, Any], like: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, quietly():
        Path(folder, CONFIG).write_text(json.dumps(values))
        return config_as_json(type(like).from_pretrained(folder))


def config_as_json(config: Any) -> dict[str, Any]:
    return dict(json.loads(config.to_json_string(use_diff=False)))


def _essential(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _essential(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not _INCIDENTAL.fullmatch(key)
    }


@torch.no_grad()
def frozen_digest(model: Any, agreement: Agreement) -> str:
    """A digest of all frozen weights, rounded to bfloat16. Ranks share the hashing.

    Names are left out, since wrappers change them. So is any module or embedding row that peft
    replaces with a trained copy: the original is never read, and the rows of added tokens are
    initialised at random in each launch.
    """
    named = model.named_parameters(remove_duplicate=False)
    read = dict.fromkeys(p for name, p in named if ".original_module." not in name)
    copied_rows = _trainable_token_rows(model)
    digests = []
    for number, weight in enumerate(p for p in read if not p.requires_grad):
        whole = weight.data
        if isinstance(weight, DTensor):  # its shard may be offloaded to the host
            whole = cast(DTensor, weight.to(weight.device_mesh.device_type)).full_tensor()
        if number % agreement.size == agreement.rank:
            if weight in copied_rows:
                whole = whole.clone()
                whole[copied_rows[weight]] = 0
            digests.append(_digest_of(whole))
    return _combined(each for own in agreement.gather(digests, wait_forever=True) for each in own)


def frozen_digest_in_files(skeleton: Skeleton) -> str:
    """What `record_of` would give as `frozen_weights` once the model was loaded."""
    tensors, digests = skeleton.tensors(), []
    frozen = {id(each) for each in skeleton.model.parameters() if not each.requires_grad}
    for entry in skeleton.translation.entries:
        if names := [name for name in entry.shapes if id(tensors[name]) in frozen]:
            values = skeleton.translation.read(entry)
            digests += [_digest_of(values.pop(name)) for name in names]
            heap.trim()
    return _combined(digests)


def _digest_of(weight: torch.Tensor) -> str:
    values = weight.to(torch.bfloat16).cpu().flatten().view(torch.int16)
    return xxhash.xxh3_64_hexdigest(values.numpy().data)


def _combined(digests: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(sorted(set(digests))).encode())


def _trainable_token_rows(model: Any) -> dict[torch.Tensor, list[int]]:
    """By weight, the rows that peft's `trainable_token_indices` replaces."""
    return {
        weight: [row for rows in layer.token_indices.values() for row in rows]
        for layer in model.modules()
        if "trainable_tokens_delta" in dict(layer.named_children())
        for weight in layer.base_layer.parameters()
        if weight.ndim == 2
    }
