"""The memory that attention over a prefix tree takes, beside its estimate."""

import pytest
import torch
from torch.profiler import profile

from scheduler_service.costs import HARDWARE, MODELS, ModelShape, Settings
from scheduler_service.costs.memory import memory_of
from scheduler_service.costs.setup import Setup
from scheduler_service.planning import Prefixes, Topology
from trainer.attention import PackLayout, attention
from trainer.groups import CpGroup

TOKENS = 1024


def estimate(shape, share_prefixes):
    settings = Settings(precision="bf16", share_prefixes=share_prefixes)
    return memory_of(Setup(shape, HARDWARE["h100"], settings, Topology(1, 1, TOKENS))).ring


def backward_peak(lengths, shared, heads, kv_heads):
    prefixes = shared and Prefixes(tuple(range(len(lengths))), shared)
    layout = PackLayout(lengths, lengths, CpGroup((0,), 0, None), prefixes=prefixes)
    sizes = ((TOKENS, count, 32) for count in (heads, kv_heads, kv_heads))
    inputs = [torch.ones(size, dtype=torch.bfloat16, requires_grad=True) for size in sizes]
    out = attention(*inputs, layout=layout)
    gradient = torch.ones_like(out)
    with profile(profile_memory=True) as profiler:
        out.backward(gradient)
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (4, 4)])
def test_the_estimate_covers_the_ancestors_blocks_where_no_mlp_has_left_room(heads, kv_heads):
    sizes = {"hidden_size": 32 * heads, "intermediate_size": 1, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": 8}
    shape = ModelShape.from_config({"model_type": "llama", **sizes})
    two_prompts = [120] * 16, ((0,) + (64,) * 7) * 2
    added = backward_peak(*two_prompts, heads, kv_heads)
    added -= backward_peak([128] * 8, None, heads, kv_heads)
    assert estimate(shape, False) == 0 < added <= estimate(shape, True) < 2 * added
    assert estimate(MODELS["qwen3-8b"], True) == 0  # its MLP leaves room enough
