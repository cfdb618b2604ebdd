"""Runs the real verl on gloo. Import it before any other part of verl."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
from transformers import AutoModelForTokenClassification
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class PlatformCpu(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "test"
    device_module = MagicMock(
        **dict.fromkeys(
            ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"],
            lambda *_: 0,
        ),
        mem_get_info=lambda *_: (0, 0),
        get_device_name=lambda *_: "CPU",
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
    )

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return nullcontext()


set_platform(PlatformCpu())

from verl.utils import model  # noqa: E402
from verl.workers import engine_workers  # noqa: E402
from verl.workers.engine import EngineRegistry  # noqa: E402
from verl.workers.engine.fsdp import transformer_impl as stock  # noqa: E402

EngineRegistry.register("language_model", "fsdp2", "cpu")(stock.FSDPEngineWithLMHead)
EngineRegistry.register("value_model", "fsdp2", "cpu")(stock.FSDPEngineWithValueHead)
# These ask for a GPU's NUMA node, pinned memory and FlashAttention.
engine_workers.set_numa_affinity = lambda: None
stock.CPUOffloadPolicy = lambda pin_memory, _real=stock.CPUOffloadPolicy: _real(pin_memory=False)
model.load_valuehead_model = lambda local_path, torch_dtype, model_config, **_: (
    AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config
    )
)
