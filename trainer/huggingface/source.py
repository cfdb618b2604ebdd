"""Reads what `--model` names, from a folder or the hub. No code from there is ever run."""

from __future__ import annotations

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file

from scheduler_service.errors import InputError

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")

_log = logging.getLogger(__name__)


class Source:
    """A model as it was published.

    Attributes:
        stored_config: The contents of its config.json.
        config: The same, as transformers reads it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        fix = "give --model a name on the Hugging Face hub, or a folder written by save_pretrained"
        if Path(name).is_file() or (name.startswith(("/", ".", "~")) and not Path(name).exists()):
            raise InputError(f"{name} is not a folder; {fix}")
        with self._reading("the config", fix):
            path = cached_file(name, "config.json")
            if path is None:
                raise FileNotFoundError("there is no config.json")
            self.stored_config: dict[str, Any] = json.loads(Path(path).read_bytes())
            kind = self.stored_config["model_type"]
        if kind not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{name} is of the type {kind!r}, which transformers {transformers.__version__} "
                "does not have; upgrade transformers (code that comes with a model is never run)"
            )
        with self._reading("the config", "correct its config.json"):
            self.config: Any = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(f"{name} is of the type {kind!r}; give a causal language model")
        if getattr(self.config, "quantization_config", None):
            raise InputError(f"{name} is quantized; give its bfloat16 or float32 version")

    def load_model(self, dtype: torch.dtype) -> Any:
        """On the CPU, with every weight read from the files."""
        # The grouped matrix product that experts use by default has no float64.
        experts = {"experts_implementation": "eager"} if dtype == torch.float64 else {}
        with self._reading("the weights", "check that they are complete"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                config=copy.deepcopy(self.config),
                dtype=dtype,
                attn_implementation="eager",  # its config may name a kernel that is not installed
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **experts,
            )
        model, report = loaded
        if absent := sorted({*report["missing_keys"], *(m[0] for m in report["mismatched_keys"])}):
            raise InputError(
                f"{self.name} lacks {len(absent)} weights of the shape that its config asks for, "
                f"such as {absent[0]}; give a complete checkpoint of the causal language model"
            )
        if unused := sorted(report["unexpected_keys"]):
            _log.warning(
                "%d tensors of %s, such as %s, are no part of its %s: neither trained nor exported",
                *(len(unused), self.name, unused[0], type(model).__name__),
            )
        for parameter in model.parameters():  # some are held in float32 whatever is asked
            parameter.data = parameter.data.to(dtype)
        return model

    def load_tokenizer(self) -> Any:
        """None if there is none, where transformers may make up an empty one."""
        with self._reading("the tokenizer", "repair or remove its tokenizer files"):
            if any(self._has(file) for file in _TOKENIZER_FILES):
                return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        return None

    def _has(self, file: str) -> bool:
        return bool(cached_file(self.name, file, _raise_exceptions_for_missing_entries=False))

    @contextmanager
    def _reading(self, what: str, fix: str) -> Iterator[None]:
        try:
            with quietly():
                yield
        except Exception as error:  # the hub, safetensors and each config have types of their own
            raise InputError(
                f"cannot read {what} of {self.name} ({summary(error)}); {fix}"
            ) from error


def summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    first = " ".join(map(str.strip, lines[:2])) if lines[0].endswith(":") else lines[0]
    return f"no {first}" if isinstance(error, KeyError) else first.rstrip(".")


@contextmanager
def quietly() -> Iterator[None]:
    """Otherwise every rank draws progress bars, and reports at length what we refuse in a line."""
    settings = transformers.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()
