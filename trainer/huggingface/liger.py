"""Liger's fused norms, rotary embedding and gated MLP, applied so that they can be undone."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from transformers import PreTrainedModel

from scheduler_service.errors import InputError

from .parts import experts_of

# Our chunked output layer computes the loss, so Liger's losses stay off.
_WITHOUT_LOSS = {"cross_entropy": False, "fused_linear_cross_entropy": False}


def apply_liger(model: Any, options: Mapping[str, bool], undo: ExitStack) -> None:
    """`options` are those of Liger's `apply_liger_kernel_to_*`, such as `rope=False`."""
    if find_spec("liger_kernel") is None:
        raise InputError("Liger's kernels are not installed; pip install 'dyncp[liger]'")
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    # Liger sets attributes of the model's modules, and globals of the files that define them.
    base: Any = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    kinds = {kind for module in base.modules() for kind in type(module).__mro__}
    files = {kind.__module__ for kind in kinds if ".modeling_" in kind.__module__}
    before = [
        (vars(each), dict(vars(each))) for each in (*base.modules(), *map(sys.modules.get, files))
    ]
    # Stacked experts keep their grouped products, which expert parallelism relies on.
    gated = {"swiglu": False} if experts_of(base) else {}
    try:
        _apply_liger_kernel_to_instance(base, **{**options, **gated, **_WITHOUT_LOSS})
    finally:
        changes = sum(_record_changes(now, earlier, undo) for now, earlier in before)
    if not changes:
        raise InputError(
            f"Liger has no kernels for {base.config.model_type} models; compile the model instead"
        )


def _record_changes(now: dict[str, Any], earlier: dict[str, Any], undo: ExitStack) -> int:
    changed = [name for name in now if name not in earlier or now[name] is not earlier[name]]
    for name in changed:
        if name in earlier:
            undo.callback(now.__setitem__, name, earlier[name])
        else:
            undo.callback(now.pop, name)
    return len(changed)
