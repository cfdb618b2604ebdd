from .flags import add_loader_arguments
from .loader import Loader
from .microbatch import PackedMicrobatch
from .step import Step

__all__ = ["Loader", "PackedMicrobatch", "Step", "add_loader_arguments"]
