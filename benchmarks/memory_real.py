"""For `memory.py small`: the peaks of the trainer with small models, on real tensors and ranks."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.memory_steps import (
    CPU,
    Microbatches,
    causal_lm_of,
    fullest_microbatches,
    peak_of,
    step_of,
)
from scheduler_service.costs.setup import Setup
from scheduler_service.data import Row
from scheduler_service.data.visuals import Visual
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.app.models.pretrained import PretrainedBlueprint
from trainer.groups import CpGroup
from trainer.loader.packing import PackedMicrobatch, Packer
from trainer.loader.visuals import IMAGES, StepVisuals

SIZES = {"num_hidden_layers": 6, "hidden_size": 128, "vocab_size": 2048, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 384}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
SMALL_MODELS = {
    "llama": {"model_type": "llama", **SIZES},
    "qwen3_moe": {"model_type": "qwen3_moe", **SIZES, **EXPERTS},
}
SIDE, PATCH = 8, 4  # an image has SIDE × SIDE patches, each of PATCH × PATCH pixels
TOWER = {"hidden_size": 128, "intermediate_size": 512, "patch_size": PATCH}
QWEN_TOWER = TOWER | {"depth": 6, "num_heads": 4, "out_hidden_size": 128}
CLIP = TOWER | {"num_hidden_layers": 6, "num_attention_heads": 4, "image_size": SIDE * PATCH}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 4, 4]}}
VISION_MODELS = {
    "qwen3_vl": (SIZES | MROPE, QWEN_TOWER | {"deepstack_visual_indexes": [1, 3]}),
    "qwen2_5_vl": (SIZES | MROPE, QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [5]}),
    "llava": (SMALL_MODELS["llama"], CLIP | {"model_type": "clip_vision_model"}),
}
BUILT_IN = "--num-layers 6 --hidden-size 128 --vocab-size 2048"
SMALL = [
    ("llama", ""),
    ("llama", "--use-distributed-optimizer"),
    ("llama", "--lora-rank 8"),
    ("qwen3_moe", "--use-torch-fsdp2"),
    ("qwen3_moe", "--expert-model-parallel-size 2"),
    ("built-in", "--use-torch-fsdp2"),
]
SMALL += [
    (model, f"--vision-tower {tower} {flags}")
    for model in VISION_MODELS
    for tower in ("trained", "frozen")
    for flags in ("", "--use-torch-fsdp2 --recompute-activations")
]
SMALL_TOKENS = 512


def steps_with_images(setup: Setup, packer: Packer, group: CpGroup) -> dict[str, Microbatches]:
    """As `step_of`. Each rank has only the stand-in, or as many images as it can hold."""
    topology, merged = setup.topology, setup.tower.merged
    budget, patches, features = topology.max_tokens_per_rank, SIDE * SIDE, SIDE * SIDE // merged
    charged = budget * patches / topology.max_patches_per_rank
    most = int((budget - 2) / (features + 1 + charged))
    on_grid = merged > 1
    shape = (patches, setup.tower.pixels) if on_grid else (1, 3, SIDE * PATCH, SIDE * PATCH)

    def pack(images: int, tokens: int) -> PackedMicrobatch:
        starts = range(0, group.size * images * (features + 1), features + 1)
        visuals = [
            Visual(
                np.arange(start, start + features),
                (patches,),
                lambda _: {"pixel_values": torch.randn(shape)},
                grid=(1, SIDE, SIDE) if on_grid else None,
            )
            for start in starts
        ]
        row = Row(np.ones(tokens // 2 * 2 * group.size, np.int64), None, visuals=visuals)
        awaited = StepVisuals(awaited_passes=frozenset([IMAGES]))
        return replace(packer.pack([row], group), _step_visuals=awaited)

    return {
        f", {images} images": Microbatches(
            microbatches=[pack(1, 2 * features), pack(images, int(budget - images * charged))],
            tokens=1,
            targets=1,
            future_targets=(),
        )
        for images in (0, most)
    }


def real_peaks(folder: Path, model: str, flags: str) -> tuple[Setup, dict[str, int]]:
    """Of the trainer on a ring of all ranks. A text model runs under planned recompute."""
    words = BUILT_IN if model == "built-in" else f"--model {folder / model}"
    words += f" --data-path {folder / 'data.arrow'} --global-batch-size 2 --train-iters 1"
    words += "" if model in VISION_MODELS else " --recompute-policy planned"
    words += f" --max-seqlen-per-dp-cp-rank {SMALL_TOKENS} {flags}"
    config = parse_args([*words.split(), "--cache-dir", str(folder / "cache")])
    no_processor = patch.object(PretrainedBlueprint, "load_processor", lambda _: None)
    with no_processor, assemble(config, CPU) as run:
        topology, group = run.setup.topology, run.loader.runtime.groups[dist.get_world_size()]
        packer, fullest = Packer(topology, CPU), fullest_microbatches(topology).items()
        if run.setup.tower:
            steps = steps_with_images(run.setup, packer, group)
        else:
            steps = {name: step_of(packer, group, *each) for name, each in fullest}
        peaks = {name: peak_of(step, run.engine, run.optimizer) for name, step in steps.items()}
    return run.setup, peaks


def write_inputs(folder: Path) -> None:
    for name, config in SMALL_MODELS.items():
        causal_lm_of(config).save_pretrained(folder / name)
    for name, (text, tower) in VISION_MODELS.items():
        config = AutoConfig.for_model(name, text_config=dict(text), vision_config=dict(tower))
        config.image_token_id, config.video_token_id = 2046, 2047
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder / name)
    tokens = np.random.default_rng(0).integers(2046, size=(4, dist.get_world_size() * SMALL_TOKENS))
    table = pa.table({"input_ids": tokens.tolist()})
    with pa.ipc.new_file(str(folder / "data.arrow"), table.schema) as writer:
        writer.write_table(table)


def small_cases(selected: Callable[[str], bool]) -> Iterator[tuple[str, Setup, dict[str, int]]]:
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        if dist.get_rank() == 0:
            write_inputs(Path(own))
        dist.broadcast_object_list(folders)
        for model, flags in SMALL:
            if selected(case := f"{model} {flags}".strip()):
                setup, peaks = real_peaks(Path(folders[0]), model, flags)
                if dist.get_rank() == 0:
                    yield case, setup, peaks
        dist.barrier()
    dist.destroy_process_group()
