"""Where a cost model comes from: a model's shape and a hardware preset, or a file."""

from scheduler_service.costs.derivation import DEFAULT_COST, derive_cost, forward_only
from scheduler_service.costs.files import load_cost_file, load_model_shape, save_cost_file
from scheduler_service.costs.hardware import HARDWARE
from scheduler_service.costs.presets import MODELS
from scheduler_service.costs.settings import Lora, Settings
from scheduler_service.costs.shape import ModelShape

__all__ = [
    "DEFAULT_COST",
    "HARDWARE",
    "MODELS",
    "Lora",
    "ModelShape",
    "Settings",
    "derive_cost",
    "forward_only",
    "load_cost_file",
    "load_model_shape",
    "save_cost_file",
]
