"""The training steps that memory.py measures, and the peak of their live tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from scheduler_service.data import Row
from scheduler_service.planning import Recompute, Topology
from trainer.app.engine import Engine
from trainer.app.optimizer import Optimizer
from trainer.attention.operators import IMPLEMENTATIONS
from trainer.groups import CpGroup
from trainer.loader.packing import PackedMicrobatch, Packer

CPU = torch.device("cpu")


class Tracker(MemTracker):
    """Totals only. A fake scalar reads as 1, since the step's logging asks for values."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker = MagicMock(is_bw=False, parents=set())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1
        if func in IMPLEMENTATIONS:  # the ring's buffers exist only inside attention's operators
            TorchDispatchMode.__enter__(self)
            try:
                return IMPLEMENTATIONS[func](*args)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        return super().__torch_dispatch__(func, types, args, kwargs)


class Microbatches(SimpleNamespace):
    def __iter__(self) -> Iterator[PackedMicrobatch]:
        return iter(self.microbatches)


def causal_lm_of(config: Mapping[str, Any]) -> Any:
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False))


def fullest_microbatches(topology: Topology) -> dict[str, tuple[Recompute | None, int]]:
    """By kind of recompute: the choice, and its tokens a rank. Of several, the middle one."""
    kinds = defaultdict(list)
    for recompute, tokens in topology.recompute_choices:
        kinds[f", {recompute.kind(topology.model_layers)}"].append((recompute, tokens // 2 * 2))
    chosen = {kind: each[len(each) // 2] for kind, each in kinds.items()}
    return chosen or {"": (None, topology.max_tokens_per_rank)}


def step_of(
    packer: Packer, group: CpGroup, recompute: Recompute | None, tokens: int
) -> Microbatches:
    """Two microbatches: a short one that leaves gradients, and a full one on the group's ring."""
    draw = np.random.default_rng(0)
    packs = [
        replace(packer.pack([Row(draw.integers(256, size=n), None)], group), recompute=recompute)
        for n in (8 * group.size, tokens * group.size)
    ]
    return Microbatches(microbatches=packs, tokens=1, targets=1, future_targets=())


def peak_of(step: Microbatches, engine: Engine, optimizer: Optimizer) -> int:
    """The bytes of all live tensors at their most.

    The profiler's allocation events would not do: they miss what gloo's threads free.
    """
    engine.gradients.zero()
    tracker, moments = Tracker(), optimizer.state().values()
    tracker.track_external(engine.model, *(t for each in moments for t in each.values()))
    if visuals := step.microbatches[-1].visuals:  # on a GPU, the pass would copy these
        tracker.track_external(*visuals.inputs.values())
    with tracker:
        engine.forward_backward(step)
    return tracker.get_tracker_snapshot("peak")[CPU]["Total"]
