"""The one NCCL setting that dyncp relies on. Importing this module sets it.

NCCL reads its environment once, so the setting must precede the first process group. This module
needs no torch, which lets `import dyncp` do that at the top of any script.
"""

import os
import sys

# Rings run beside FSDP's gathers, on other communicators. Only with this variable does NCCL
# promise that communicators in use at the same time cannot deadlock.
LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"

came_too_late = False
"""Whether a process group already existed when the variable was set."""


def set_environment() -> None:
    """Leaves a value that the user has chosen."""
    global came_too_late
    if LAUNCH_ORDER not in os.environ:
        os.environ[LAUNCH_ORDER] = "1"
        distributed = sys.modules.get("torch.distributed")
        came_too_late = distributed is not None and distributed.is_initialized()


set_environment()
