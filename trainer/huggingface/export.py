"""Writes a trained model in the form that it came in, for plain transformers, or for peft."""

from __future__ import annotations

import functools
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig

from scheduler_service.errors import InputError

from .. import heap
from ..agreement import Agreement
from .processor_files import PROCESSOR_FILES, processor_files
from .skeleton import Skeleton
from .source import ADAPTER_CONFIG, CONFIG, Source, quietly, summary
from .weights import Entry

if TYPE_CHECKING:  # peft is an extra
    from .lora import Adapters

# Rank 0 holds one file's tensors at a time: a sixteenth of the model, within these limits.
FILE_BYTES = (2**26, 2**32)
_PARTIAL = ".partial"
_MARKERS = (CONFIG, ADAPTER_CONFIG)
_GENERATION = "generation_config.json"

Finish = Callable[[Path], None]
"""Edits an export's files after they are written, and before they are moved into its folder."""
Wanted = Mapping[str, tuple[Tensor, torch.dtype]]
"""Parameters of the model by name, each with the type that its value is wanted in."""

_log = logging.getLogger(__name__)


class Exporter:
    def __init__(self, source: Source, adapters: Adapters | None, *, merged: bool) -> None:
        self._source, self._adapters = source, adapters
        self._adapter_alone = None if merged else adapters
        self._tokenizer: Any = None
        self._copied: dict[str, bytes] = {}

    def refuse_to_overwrite_model(self, folder: Path) -> None:
        if folder.resolve() in [Path(name).resolve() for name in self._source.locations]:
            raise InputError(f"an export to {folder} would overwrite --model; give another folder")

    def prepare(self, folder: Path) -> None:
        """Runs on rank 0 before training, to find now any error that the export would meet."""
        source = self._source
        self.refuse_to_overwrite_model(folder)
        with _writing(folder):
            (folder / _PARTIAL).mkdir(parents=True, exist_ok=True)
            shutil.rmtree(folder / _PARTIAL)
        if any((folder / marker).exists() for marker in _MARKERS):
            _log.warning("%s holds a model, which the export will replace", folder)
        self._tokenizer = source.load_tokenizer()
        if self._tokenizer is None:
            _log.warning("%s has no tokenizer, so the export will have none", source.name)
        with source.reading("the settings", "repair or remove that file"):
            path, default = (
                source.find(_GENERATION),
                GenerationConfig.from_model_config(source.config),
            )
            generation = path.read_bytes() if path else default.to_json_string().encode()
        self._copied = {_GENERATION: generation, **processor_files(source)}

    def write(
        self,
        skeleton: Skeleton,
        folder: Path,
        agreement: Agreement | None,
        finish: Finish | None = None,
        read: Callable[[Wanted], dict[str, Tensor]] | None = None,
    ) -> None:
        """Rank 0 writes. With an `agreement` all ranks call this, and its fault is raised on all.

        `read` gives the whole values of trained parameters, if the live model does not hold them.
        """
        partial, writes = folder / _PARTIAL, agreement is None or agreement.rank == 0
        read = read or functools.partial(_gather, keep=writes)

        @contextmanager
        def together() -> Iterator[None]:
            # Writing may outlast any deadline, and a rank that dies ends the wait.
            shared = agreement.together(wait_forever=True) if agreement else nullcontext()
            with shared, _writing(folder), quietly():
                yield

        with together():
            if writes:
                partial.mkdir(parents=True, exist_ok=True)
        live = self._adapters.factors() if self._adapters else {}
        factors = read({key: (factor, factor.dtype) for key, factor in live.items()})
        files = {} if self._adapter_alone else _plan_files(skeleton)
        dtypes = self._dtypes(skeleton)
        sizes: dict[str, dict[str, int]] = {}
        for file, entries in files.items():
            trained = read(_trained_tensors(skeleton, entries, dtypes))
            with together():
                if writes:
                    stored = self._as_stored(skeleton, entries, trained, factors, dtypes)
                    sizes[file] = _save(stored, partial / file)
                    del stored
            heap.trim()
        with together():
            if writes:
                if self._adapter_alone:
                    self._adapter_alone.save(partial, factors)
                else:
                    self._write_config(partial, sizes)
                for name, content in self._copied.items():
                    (partial / name).write_bytes(content)
                if self._tokenizer is not None:
                    self._tokenizer.save_pretrained(partial)
                if finish is not None:
                    finish(partial)
                _publish(partial, folder)
        _log.info("exported %s", folder)

    def _dtypes(self, skeleton: Skeleton) -> dict[str, torch.dtype]:
        """The dtype to export each tensor in, by the model's name for it.

        It is the config's dtype, except for tensors that the source stores in another dtype than
        the bulk of its weights. Those keep theirs.
        """
        config, layout = self._source.config, skeleton.translation.files.layout
        usual = max(layout.values(), key=Tensor.numel).dtype
        named = config.get_text_config().dtype or config.dtype or usual
        return {
            name: named if stored == usual else stored
            for entry in skeleton.translation.entries
            for stored in [layout[next(iter(entry.keys))].dtype]
            for name in entry.shapes
        }

    def _as_stored(
        self,
        skeleton: Skeleton,
        entries: Sequence[Entry],
        trained: dict[str, Tensor],
        factors: Mapping[str, Tensor],
        dtypes: Mapping[str, torch.dtype],
    ) -> dict[str, Tensor]:
        """The entries' tensors in the source's layout. Untrained ones are copied from it."""
        translation, adapters = skeleton.translation, self._adapters
        stored: dict[str, Tensor] = {}
        for entry in entries:
            adapted = [name for name in entry.shapes if adapters and adapters.adapts(name)]
            values = {name: trained.pop(name) for name in entry.shapes if name in trained}
            if not values and not adapted:
                stored |= translation.files.read(entry.keys)
                continue
            if len(values) < len(entry.shapes):
                values = translation.read(entry) | values
            if adapters is not None:
                for name in adapted:
                    values[name] = adapters.merged(name, values[name], factors).to(dtypes[name])
            stored |= translation.as_stored(entry, values)
        return stored

    def _write_config(self, folder: Path, sizes: Mapping[str, Mapping[str, int]]) -> None:
        """`sizes` has the bytes of each file's tensors."""
        if len(sizes) > 1:
            index = {
                "metadata": {"total_size": sum(sum(keys.values()) for keys in sizes.values())},
                "weight_map": {key: file for file, keys in sizes.items() for key in keys},
            }
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        # The live config describes training. The source's has its own dtype and attention.
        config = dict(self._source.stored_config)
        for name in ("auto_map", "transformers_weights"):  # files that the export does not hold
            config.pop(name, None)
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _plan_files(skeleton: Skeleton) -> dict[str, list[Entry]]:
    translation = skeleton.translation
    layout = translation.files.layout
    entries = [*translation.entries, *(Entry(key, None, {key: None}) for key in translation.unused)]
    sizes = [sum(layout[key].nbytes for key in entry.keys) for entry in entries]
    limit = min(max(sum(sizes) // 16, FILE_BYTES[0]), FILE_BYTES[1])
    files: list[list[Entry]] = []
    filled = 0
    for entry, size in zip(entries, sizes, strict=True):
        if not files or filled + size > limit:
            files.append([])
            filled = 0
        files[-1].append(entry)
        filled += size
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{n:05d}-of-{len(files):05d}.safetensors": f for n, f in enumerate(files, 1)}


def _trained_tensors(
    skeleton: Skeleton, entries: Sequence[Entry], dtypes: Mapping[str, torch.dtype]
) -> Wanted:
    tensors, names = skeleton.tensors(), (name for entry in entries for name in entry.shapes)
    return {name: (tensors[name], dtypes[name]) for name in names if tensors[name].requires_grad}


def _save(tensors: dict[str, Tensor], path: Path) -> dict[str, int]:
    for key, tensor in tensors.items():  # safetensors refuses views that share memory
        tensors[key] = tensor.clone(memory_format=torch.contiguous_format)
    save_file(tensors, path, {"format": "pt"})
    return {key: tensor.nbytes for key, tensor in tensors.items()}


def _gather(tensors: Wanted, keep: bool) -> dict[str, Tensor]:
    """Gathers sharded tensors one at a time. With `keep`, returns them in host memory.

    All ranks must call it.
    """
    kept = {}
    for name, (tensor, dtype) in tensors.items():
        whole = tensor.detach().to(dtype)
        whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
        if keep:
            kept[name] = whole.cpu().contiguous()
    return kept


def _publish(partial: Path, folder: Path) -> None:
    """Moves the files into `folder`. The config goes last, and so marks a complete model."""
    weights = (*folder.glob("model*.safetensors*"), *folder.glob("adapter_model.safetensors"))
    for stale in (*(folder / name for name in (*_MARKERS, *PROCESSOR_FILES)), *weights):
        stale.unlink(missing_ok=True)
    for path in sorted(partial.iterdir(), key=lambda path: path.name in _MARKERS):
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
            f"cannot export to {folder} ({summary(error)}); give a writable folder with room for "
            "the model"
        ) from error
