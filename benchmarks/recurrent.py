"""How a recurrent layer scales to 2 ranks, forward and backward, on one long document.

torchrun --nproc-per-node 2 benchmarks/recurrent.py

The layers are transformers' own. In the ideal, sharing the document takes as long as each rank
takes for a document of half the length, alone and at the same time.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from trainer.attention import PackLayout
from trainer.groups import CpGroup, CpGroups
from trainer.huggingface.mixers import Mixers
from trainer.huggingface.pack import PackContext

HIDDEN = 1024
COMMON = {"vocab_size": 8, "hidden_size": HIDDEN, "intermediate_size": 8, "num_hidden_layers": 1}
# The recurrent layers of Qwen3.5-0.8B and, at this width, of Nemotron-H.
LAYERS = {
    "gated delta net": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention"], "linear_num_value_heads": 16},
    ),
    "Mamba-2": (
        "nemotron_h",
        {"layers_block_type": ["linear_attention"], "mamba_num_heads": 32, "n_groups": 2},
    ),
}


def seconds(layer: torch.nn.Module, tokens: int, group: CpGroup) -> float:
    layout = PackLayout([tokens], [tokens], group)
    zeros = torch.zeros(layout.local_tokens, dtype=torch.int64)
    hidden = torch.randn(1, layout.local_tokens, HIDDEN, requires_grad=True)
    dist.barrier()
    start = time.perf_counter()
    layer(hidden, dyncp_pack=PackContext(layout, zeros, zeros, {})).sum().backward()
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    size = dist.get_world_size()
    groups = CpGroups([size])
    for name, (kind, settings) in LAYERS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **COMMON, **settings)
        mixers = Mixers(AutoModelForCausalLM.from_config(config))
        mixers.attach()
        (layer,) = mixers.layers
        cases = (args.tokens // size, groups[1]), (args.tokens, groups[size])
        times = [[seconds(layer, *case) for case in cases] for _ in range(args.repeats + 1)]
        ideal, shared = map(statistics.median, zip(*times[1:], strict=True))
        if dist.get_rank() == 0:
            print(f"{name}: {shared:.2f} s, ideally {ideal:.2f} s: {ideal / shared:.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
