"""What one layer of full size asks of the device, counted on fake tensors.

Fake tensors have no values, so any wait for the host would raise.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.memory_fake import narrow_twin, widen
from benchmarks.memory_steps import causal_lm_of
from scheduler_service.costs import Settings
from scheduler_service.costs.presets import PRESETS
from scheduler_service.data import Row
from scheduler_service.planning import Recompute, Topology
from trainer.loader.packing import Packer
from trainer.transforms import ALONE

TOKENS = 8192
PRODUCTS = {"mm", "_grouped_mm", "attention", "attention_backward"}


class Work(TorchDispatchMode):
    """Counts each operator that is no view, and the bytes that those beside products touch."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not func.is_view and func.namespace != "prim" and name != "_unsafe_view":
            self.counts.update([name, "operators"])
            tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
            self.counts["bytes"] += sum(each.nbytes for each in tensors) * (name not in PRODUCTS)
        return result


def work_of(name, layers, choices, prepare=lambda model: None):
    config = {**PRESETS[name].config, "num_hidden_layers": layers, "vocab_size": 256}
    with torch.device("meta"):
        wide = causal_lm_of(config)
    model, works = narrow_twin(config, Settings(recompute_policy="planned")), []
    prepare(model.model)
    rows = [Row(np.zeros(length, np.int64), None) for length in (TOKENS - 1024, 1024)]
    with FakeTensorMode(allow_non_fake_inputs=True):
        widen(model.model, wide)
        microbatch = Packer(Topology(1), torch.device("cpu")).pack(rows, ALONE)
        for choice in choices:
            model.zero_grad()
            with Work() as work:
                with torch.autocast("cpu", torch.bfloat16):
                    _, sums = model(replace(microbatch, recompute=choice))
                sum(sums.values()).backward()
            works.append(work.counts)
    return works


def work_of_one_layer(name):
    """With no recompute, with attention kept and with all repeated."""
    one, two = (
        work_of(name, n, [Recompute(0), Recompute(n), Recompute(n, attention=True)]) for n in (1, 2)
    )
    return [more - less for more, less in zip(two, one, strict=True)]


def test_a_dense_layer_multiplies_and_attends_no_more_than_it_must():
    none, kept, full = work_of_one_layer("qwen3-8b")
    # Seven weights take a product forward and two backward. Recompute stops before the last.
    assert [each["mm"] for each in (none, kept, full)] == [21, 27, 27]
    assert [each["attention_backward"] for each in (none, kept, full)] == [1, 1, 1]
    # Most of these are transformers' norms, which compiling and Liger fuse.
    assert none["operators"] <= 190 and kept["operators"] <= 250
    assert none["bytes"] <= 3.8e6 * TOKENS and kept["bytes"] <= 4.9e6 * TOKENS


def test_experts_take_two_grouped_products_in_the_compute_type():
    none, kept, _ = work_of_one_layer("qwen3-30b-a3b")
    assert [none["_grouped_mm"], kept["_grouped_mm"]] == [6, 8]
    assert none["operators"] <= 250  # for 128 experts
    assert none["bytes"] <= 4.1e6 * TOKENS


def test_a_wait_for_the_host_would_be_found():
    def add_wait(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _m, _x, y: y * y.max().item())

    with pytest.raises(DataDependentOutputException):
        work_of("qwen3-8b", 1, [None], add_wait)
