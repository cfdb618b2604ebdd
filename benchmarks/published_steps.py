"""Our predictions beside step times that others have measured on GPUs and published.

python benchmarks/published_steps.py
"""

from __future__ import annotations

from dataclasses import replace

from scheduler_service.costs import MODELS, ModelShape, Settings, derive_cost
from scheduler_service.costs.derivation import model_flops
from scheduler_service.costs.presets import PRESETS
from scheduler_service.planning import Topology, microbatch_seconds

K, M = 2**10, 2**20
SMALL_QWEN = {"num_hidden_layers": 28, "hidden_size": 1024, "num_attention_heads": 16}
SHAPES = {
    **MODELS,
    "qwen3-0.6b": ModelShape.from_config(
        {**PRESETS["qwen3-8b"].config, **SMALL_QWEN, "intermediate_size": 3072}
    ),
    "llama2-7b": ModelShape.from_config(
        {**PRESETS["llama3-8b"].config, "num_key_value_heads": 32}
        | {"intermediate_size": 11008, "vocab_size": 32000}
    ),
}
# huggingface/trl, pull requests 6845 and 6846: model, tokens, H100s and seconds.
TRL = [
    ("qwen3-0.6b", M, 8, 137),
    ("qwen3-0.6b", 4 * M, 8, 2135),
    ("qwen3-8b", M, 8, 380),
    ("qwen3-8b", 2 * M, 16, 696),
    ("qwen3-8b", 4 * M, 32, 1346),
    ("qwen3-30b-a3b", M, 8, 483),
    ("qwen3-32b", M, 8, 1295),
]
# zhuzilin/ring-flash-attention, README: tokens, H800s and milliseconds for one layer's attention.
RING_FLASH = [(8 * K, 1, 6.5), (64 * K, 8, 57.5)]
# NVIDIA/NeMo, performance_long_sequence.md: tokens, tensor size, CP size and TFLOP/s per H100.
NEMO = [(4 * K, 1, 1, 768), (32 * K, 2, 2, 610), (128 * K, 4, 4, 555), (M, 8, 32, 536)]


def row(source: str, case: str, unit: str, measured: float, predicted: float) -> None:
    figures = (f"{n:,.{1 if n < 100 else 0}f} {unit}" for n in (measured, predicted))
    print(f"| {source} | {case} | {' | '.join(figures)} | {predicted / measured - 1:+.0%} |")


def size(tokens: int) -> str:
    return f"{tokens // M}M" if tokens >= M else f"{tokens // K}K"


def main() -> None:
    print("| source | case | measured | predicted | error |\n| --- | --- | --- | --- | --- |")
    settings = Settings(sharding="fsdp", recompute=True)
    for name, tokens, gpus, measured in TRL:
        topology = Topology(gpus, max_tokens_per_rank=tokens)
        cost = derive_cost(
            SHAPES[name], "h100", settings=settings, kernel="cudnn", topology=topology
        )
        predicted = microbatch_seconds([tokens], 0, gpus, topology, cost)
        row("TRL", f"{name}, {size(tokens)} on {gpus}", "s", measured, predicted)

    llama = SHAPES["llama3-8b"]
    attention = replace(derive_cost(llama, "h100", kernel="fa2"), per_token=0, per_microbatch=0)
    for tokens, gpus, measured in RING_FLASH:
        seconds = microbatch_seconds([tokens], 0, gpus, Topology(gpus), attention) / llama.layers
        case = f"one layer's attention, {size(tokens)} on {gpus}"
        row("ring-flash-attention", case, "ms", measured, 1e3 * seconds)

    llama = SHAPES["llama2-7b"]
    for tokens, tensor, cp, measured in NEMO:
        settings = Settings(tensor=tensor, fp8_recipe="tensorwise", compile=True)  # fused, like TE
        cost = derive_cost(llama, "h100", settings=settings, kernel="cudnn")
        seconds = microbatch_seconds([tokens], 0, cp, Topology(cp, 8 // tensor), cost)
        rate = model_flops(llama, settings, tokens, tokens**2) / (seconds * tensor * cp)
        case = f"llama2-7b in FP8, {size(tokens)}, tensor {tensor} × CP {cp}"
        row("NeMo", case, "TFLOP/s", measured, rate / 1e12)


if __name__ == "__main__":
    main()
