"""Writes a trained model in the form that it came in, for plain transformers."""

from __future__ import annotations

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig

from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..groups import WAIT_SECONDS
from .source import Source, quietly, summary

_PARTIAL = ".partial"

_log = logging.getLogger(__name__)


class Exporter:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._tokenizer: Any = None

    def prepare(self, folder: Path) -> None:
        """On rank 0, before training: refuse now what would fail after it."""
        name = self._source.name
        if folder.resolve() == Path(name).resolve():
            raise InputError(f"--export {folder} would overwrite --model; give another folder")
        with _writing(folder):
            (folder / _PARTIAL).mkdir(parents=True, exist_ok=True)
            shutil.rmtree(folder / _PARTIAL)
        if (folder / "config.json").exists():
            _log.warning("%s holds a model, which the export will replace", folder)
        self._tokenizer = self._source.load_tokenizer()
        if self._tokenizer is None:
            _log.warning("%s has no tokenizer, so the export will have none", name)

    def write(self, model: Any, folder: Path) -> None:
        """Collective over the world. Rank 0 writes, and its fault is raised on every rank."""
        agreement = Agreement(WAIT_SECONDS)
        weights = self._gather(model, keep=agreement.rank == 0)
        # Writing a large model may outlast any deadline, and a rank that dies ends the wait.
        with agreement.together(wait_forever=True), _writing(folder), quietly():
            if agreement.rank == 0:
                self._save(model, weights, folder / _PARTIAL)
                _publish(folder / _PARTIAL, folder)
        agreement.close()
        _log.info("exported %s", folder)

    def _gather(self, model: Any, *, keep: bool) -> dict[str, Tensor]:
        """One tensor at a time, so that no device holds the whole. Tied weights stay one tensor."""
        stored = self._source.config.dtype or torch.float32
        precise = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        state = model.state_dict(keep_vars=True)
        copies: dict[int, Tensor] = {}
        for name, tensor in {id(item[1]): item for item in state.items()}.values():
            whole = tensor.detach()
            whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
            if keep:
                dtype = torch.float32 if any(re.search(p, name) for p in precise) else stored
                copies[id(tensor)] = whole.to("cpu", dtype if whole.is_floating_point() else None)
        return {name: copies[id(tensor)] for name, tensor in state.items()} if keep else {}

    def _save(self, model: Any, weights: dict[str, Tensor], folder: Path) -> None:
        # save_pretrained rejects some generation settings that from_pretrained accepts.
        generation, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.save_pretrained(folder, state_dict=weights)
        finally:
            model.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")
        # The live config describes training. The source's has its own dtype and attention.
        config = dict(self._source.stored_config)
        config.pop("auto_map", None)  # names code that the export does not hold
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        if self._tokenizer is not None:
            self._tokenizer.save_pretrained(folder)


def _publish(partial: Path, folder: Path) -> None:
    """The config goes last, so that a folder with one holds a whole model."""
    for stale in (folder / "config.json", *folder.glob("model*.safetensors*")):
        stale.unlink(missing_ok=True)
    for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.json"):
        if (folder / path.name).is_dir():
            shutil.rmtree(folder / path.name)
        path.replace(folder / path.name)
    partial.rmdir()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors reports a full disk with a type of its own
        raise InputError(
            f"cannot export to {folder} ({summary(error)}); give --export a writable folder with "
            "room for the model"
        ) from error
