"""`dyncp export`: feeds a checkpoint's tensors to the writer of `--export`, with no ranks."""

from __future__ import annotations

import functools
import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from scheduler_service.costs.settings import Lora, VisionTower
from scheduler_service.data import DatasetRef, DataSource
from scheduler_service.errors import InputError
from scheduler_service.job import first_difference
from scheduler_service.output_locks import OutputLocks
from scheduler_service.prepare.chat_format import ChatFormat, ProcessorFlags, chat_format_of

from ..huggingface.base_model import config_difference, frozen_digest_in_files
from ..huggingface.chat_format import install_chat_format
from ..huggingface.export import Exporter, Wanted
from ..huggingface.skeleton import Skeleton
from ..huggingface.source import ADAPTER_CONFIG, CONFIG, Overrides, Source
from ..losses.terms import RouterLossConfig
from ..progress import progress
from .checkpoint_files import MANIFEST, Found, find_alone, reporting, saved_in
from .config import BUILT_IN, ModelConfig
from .models.pretrained import PretrainedBlueprint

_PREFIX = "model.model."  # of a tensor in a checkpoint, before its name in transformers

_log = logging.getLogger(__name__)


def export_checkpoint(
    checkpoint: str | Path,
    folder: str | Path,
    *,
    model: str | None = None,
    merged: bool = False,
    dtype: str | None = None,
    chat_template_from: str | None = None,
) -> None:
    """Write what `--export` would have written if the run had ended at this checkpoint."""
    path, folder = Path(checkpoint).expanduser(), Path(folder).expanduser()
    retyped = [("dtype", dtype)] if dtype else []
    chat = _chat_format_in(chat_template_from) if chat_template_from else None
    weights: _Checkpoint | _Adapter
    has_checkpoint = (path / MANIFEST).exists() or saved_in(path)  # perhaps beside an export
    if not has_checkpoint and (path / ADAPTER_CONFIG).exists():
        weights = _Adapter(path, model, merged, retyped)
    elif not has_checkpoint and (path / CONFIG).exists():
        raise InputError(f"{path} is a Hugging Face model already, which from_pretrained loads")
    else:
        with progress("checking the checkpoint"):
            found = find_alone(path)
        weights = _Checkpoint(found, model, merged, retyped)
        chat = chat or _recorded_chat_format(found)
    exporter = Exporter(weights.blueprint.source, weights.blueprint.adapters, merged=merged)
    with OutputLocks() as locks, progress(f"writing {folder}"):
        exporter.refuse_to_overwrite_model(folder)
        locks.add_folder("the folder", folder)
        locks.acquire()
        exporter.prepare(folder)
        finish = functools.partial(install_chat_format, chat) if chat else None
        exporter.write(weights.skeleton, folder, None, finish, weights.read)


class _Checkpoint:
    """A checkpoint's trained tensors, with the model that they belong to. Refuses any other."""

    def __init__(self, found: Found, model: str | None, merged: bool, retyped: Overrides) -> None:
        self._path, self._manifest = found.path, found.manifest
        _log.info("exporting %s", found.path)
        self._model = self._name_of_model(model)
        with reporting(f"read {found.path}"):
            everything = dcp.FileSystemReader(found.path).read_metadata().state_dict_metadata
        self._stored: dict[str, Any] = {
            key: each for key, each in everything.items() if key.startswith(_PREFIX)
        }
        lora, overrides = self._lora(), self._overrides()
        if merged and lora is None:
            raise InputError(f"--merged is for LoRA, and {found.path} has no adapters; drop it")
        if lora and overrides and not merged:
            _log.warning("an adapter holds no config: load it with the run's --model-config")
        if lora and Source(self._model).adapter:  # which names its own layers and scaling
            lora = None
        tower = self._manifest["model"].get("vision_tower")
        self.blueprint = _blueprint(self._model, [*overrides, *retyped], lora, tower)
        self._check_identity(with_adapters=False)
        dtypes = {each.properties.dtype for each in self._stored.values()}
        self.skeleton = self.blueprint.skeleton(
            torch.float64 if torch.float64 in dtypes else torch.float32
        )
        self._check_identity(with_adapters=True)
        self._keys = self._match_tensors()
        self._check_base_model()

    def read(self, wanted: Wanted) -> dict[str, Tensor]:
        """torch reads one stored shard at a time, and converts it as it copies it."""
        values = {name: torch.empty(t.shape, dtype=dtype) for name, (t, dtype) in wanted.items()}
        by_key = {self._keys[id(wanted[name][0])]: value for name, value in values.items()}
        if by_key:
            with reporting(f"read {self._path}"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(dict(by_key), checkpoint_id=self._path, no_dist=True)
        # A model's files may hold a tied weight twice.
        return {name: by_key[self._keys[id(tensor)]] for name, (tensor, _) in wanted.items()}

    def _name_of_model(self, given: str | None) -> str:
        if "model_type" not in self._manifest["model"]:
            raise InputError(
                f"{self._path} holds the built-in model, which transformers does not have; only "
                "a run that had a Hugging Face --model can be exported"
            )
        if given is not None:
            return f"./{given}" if given == BUILT_IN else given
        if "export" not in self._manifest:
            raise InputError(
                f"{self._path} is from an earlier release, which did not record the model's name; "
                "give the --model that the run had"
            )
        recorded: str = self._manifest["export"]["model"]
        if Path(recorded).is_absolute() and not Path(recorded).is_dir():
            raise InputError(
                f"{self._path} was trained from {recorded}, which is not there any more; give "
                "--model the folder or hub name that has this model now"
            )
        return recorded

    def _overrides(self) -> list[tuple[str, Any]]:
        if record := self._manifest.get("export"):
            return [(key, value) for key, value in record["overrides"]]
        as_json = self._manifest.get("model_config", {})
        return [(key, json.loads(text)) for key, text in as_json.items()]

    def _lora(self) -> Lora | None:
        identity = self._manifest["model"]
        if "lora_rank" not in identity:
            return None
        layers = (key.removeprefix(_PREFIX).rpartition(".lora_")[0] for key in self._stored)
        return Lora(identity["lora_rank"], identity["lora_alpha"], tuple(dict.fromkeys(layers)))

    def _check_identity(self, *, with_adapters: bool) -> None:
        """The sizes come first, since another model may not have the adapted layers at all."""
        saved, ours = (
            {
                field: value
                for field, value in identity.items()
                if with_adapters or not field.startswith(("lora_", "frozen_"))
            }
            for identity in (self._manifest["model"], self.blueprint.identity())
        )
        if difference := first_difference(saved, ours):
            raise self._other_model(*difference)

    def _match_tensors(self) -> dict[int, str]:
        """The checkpoint's name for each trained parameter of the skeleton, by its `id`."""
        named = self.skeleton.model.named_parameters(remove_duplicate=False)
        trained = {_PREFIX + name: each for name, each in named if each.requires_grad}
        buffers = {_PREFIX + name for name, _ in self.skeleton.model.named_buffers()}
        saved = {key: list(each.size) for key, each in self._stored.items() if key not in buffers}
        ours = {key: list(each.shape) for key, each in trained.items()}
        if key := next((key for key in saved | ours if saved.get(key) != ours.get(key)), None):
            what = f"the shape of {key.removeprefix(_PREFIX)}"
            raise self._other_model(what, saved.get(key, "nothing"), ours.get(key, "nothing"))
        return {id(each): key for key, each in trained.items()}

    def _check_base_model(self) -> None:
        if (base := self._manifest.get("base_model")) is None:  # earlier releases recorded none
            return
        if difference := config_difference(base["config"], self.skeleton.model.config):
            raise self._other_model(*difference)
        with progress("checking the frozen weights"):
            digest = frozen_digest_in_files(self.skeleton)
        if digest != base["frozen_weights"]:
            raise self._other_model("frozen_weights", base["frozen_weights"], digest)

    def _other_model(self, field: str, saved: object, ours: object) -> InputError:
        return InputError(
            f"{self._path} holds a model with {field} = {saved}, and {self._model} has {ours}; "
            "give --model the model that the run started from"
        )


class _Adapter:
    """An adapter in peft's format, to be merged into the base model that it names."""

    def __init__(self, path: Path, model: str | None, merged: bool, retyped: Overrides) -> None:
        if not merged:
            raise InputError(f"{path} is an adapter already; add --merged to get a whole model")
        if model is not None:
            raise InputError(
                f"{path / ADAPTER_CONFIG} names the adapter's base model; drop --model, and "
                "correct base_model_name_or_path there if it has moved"
            )
        self.blueprint = _blueprint(str(path.resolve()), retyped, None)
        if self.blueprint.adapters and self.blueprint.adapters.names_tower:
            self.blueprint.vision_tower = "lora"
        self.skeleton: Skeleton = self.blueprint.skeleton(torch.float32)
        stored = self.blueprint.adapters.initial_values() if self.blueprint.adapters else ()
        self._values = {id(factor): value for factor, value in stored}

    def read(self, wanted: Wanted) -> dict[str, Tensor]:
        return {name: self._values[id(each)].to(dtype) for name, (each, dtype) in wanted.items()}


def _blueprint(
    name: str, overrides: Overrides, lora: Lora | None, tower: VisionTower | None = None
) -> PretrainedBlueprint:
    config = ModelConfig(name, {}, RouterLossConfig(), overrides=tuple(overrides))
    return PretrainedBlueprint(config, lora, seed=0, vision_tower=tower)


def _chat_format_in(dataset: str) -> ChatFormat:
    chat = chat_format_of([DatasetRef(DataSource(dataset), fingerprint="", files=())])
    if chat is None:
        raise InputError(
            f"{dataset} records no chat template; give --chat-template-from a dataset that "
            "`dyncp prepare` made from chats"
        )
    return chat


def _recorded_chat_format(found: Found) -> ChatFormat | None:
    record: Mapping[str, Any] | None = found.manifest.get("export")
    if record is None:
        _log.warning(
            "%s records no chat template, so the export keeps the model's own; if the run trained "
            "on prepared chats, add --chat-template-from DATASET",
            found.path,
        )
        return None
    if "chat_error" in record:
        raise InputError(
            f"the run could not record its data's chat template ({record['chat_error']}); choose "
            "one with --chat-template-from DATASET"
        )
    chat = record["chat"]
    if not chat:
        return None
    return ChatFormat(chat["template"], tuple(chat["stops"]), ProcessorFlags.in_record(chat))
