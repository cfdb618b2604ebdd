"""The memory model beside the peak of real training steps.

python benchmarks/memory.py full                             # real sizes, on fake tensors
torchrun --nproc-per-node 2 benchmarks/memory.py small       # the trainer, on real ones

Either takes words that select cases, as in `full qwen3 gemma`. Under planned recompute, there is
a row for the fullest microbatch of each kind of recompute, beside the estimate for that microbatch.
With a vision tower, there is a row for a pack of text, and one for a pack with the most images.
"""

from __future__ import annotations

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, logging

from scheduler_service.costs import HARDWARE, ModelShape, Settings
from scheduler_service.costs.fitting import with_recompute_choices
from scheduler_service.costs.memory import memory_of
from scheduler_service.costs.presets import PRESETS
from scheduler_service.costs.setup import Setup
from scheduler_service.data import Row
from scheduler_service.data.visuals import Visual
from scheduler_service.planning import Recompute, Topology
from trainer.app.assembly import assemble
from trainer.app.config import OptimizerConfig, ScheduleConfig
from trainer.app.engine import Engine
from trainer.app.flags import parse_args
from trainer.app.models.interface import LanguageModel
from trainer.app.models.pretrained import PretrainedBlueprint
from trainer.app.models.stacked_experts import take_over_experts
from trainer.app.optimizer import Optimizer
from trainer.app.parallel.fsdp import shard_model
from trainer.app.parallel.mesh import Mesh
from trainer.attention.operators import IMPLEMENTATIONS
from trainer.attention.pack import PackAttention
from trainer.groups import CpGroup
from trainer.huggingface.adapter import Adapter
from trainer.huggingface.parts import decoder_layers, untied_ends
from trainer.loader.packing import Packer
from trainer.loader.visuals import IMAGES, StepVisuals
from trainer.losses import head, output_layer
from trainer.losses.terms import LOSS, RouterLossConfig

CPU = torch.device("cpu")
# Model, ranks, sharding, recompute and tokens per rank.
FULL = [
    ("qwen3-8b", 8, "fsdp", "planned", 65536),
    ("qwen3-30b-a3b", 32, "fsdp", "planned", 32768),
    ("gemma3-12b", 16, "fsdp", "planned", 32768),
    ("gpt-oss-20b", 16, "fsdp", "planned", 32768),
    ("llama3-8b", 32, "optimizer", "planned", 16384),
    ("llama3-8b", 32, "hybrid", "full", 32768),
    ("llama3-8b", 32, "none", None, 4096),
]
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


class Tracker(MemTracker):
    """Totals only. A fake scalar reads as 1, since the step's logging asks for values."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker = MagicMock(is_bw=False, parents=set())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1
        if func in IMPLEMENTATIONS:  # the ring's buffers exist only inside attention's operators
            TorchDispatchMode.__enter__(self)
            try:
                return IMPLEMENTATIONS[func](*args)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        return super().__torch_dispatch__(func, types, args, kwargs)


class ColdMesh(Mesh):
    def _warm(self) -> None:
        """A fake process group has nothing to connect, and takes no timeout."""

    def _ranks_in_smallest_node(self) -> int:
        return 8


class Adapted(LanguageModel):
    """As the trainer wraps a Hugging Face model, with nothing to load."""

    def __init__(self, model, settings: Settings) -> None:
        super().__init__()
        self.model, self.adapter = model, Adapter(model, 64, RouterLossConfig(), None, settings)
        self.loss_weights = {LOSS: 1.0, **self.adapter.routers.weights}

    def forward(self, microbatch, hidden=None):
        loss, sums = self.adapter.run(microbatch, "loss")
        return None, {LOSS: loss, **sums}


class Microbatches(SimpleNamespace):
    def __iter__(self):
        return iter(self.microbatches)


def make(config):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False))


def narrow_twin(config, settings: Settings) -> Adapted:
    """The start-up check needs values, so it runs on a model of the same layers but narrow."""
    narrow = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8}
    narrow |= {"vocab_size": 256, "num_key_value_heads": 1, "num_attention_heads": 2}
    head_dim = ModelShape.from_config(config).head_dim  # the rotary table stays as it is
    return Adapted(make({**config, **narrow, "head_dim": head_dim}), settings).train()


def widen(model, wide) -> None:
    """Give the twin the sizes of `wide`, which is on the meta device."""
    made = {}
    for name, shaped in wide.named_parameters(remove_duplicate=False):
        owner, _, own_name = name.rpartition(".")
        parameter = made.setdefault(shaped, torch.nn.Parameter(torch.empty(shaped.shape)))
        setattr(model.get_submodule(owner), own_name, parameter)
    for name, module in wide.named_modules():
        sizes = {key: value for key, value in vars(module).items() if type(value) is int}
        vars(model.get_submodule(name)).update(sizes)
    model.config.vocab_size = wide.config.vocab_size


def fullest_microbatches(topology: Topology) -> dict[str, tuple[Recompute | None, int]]:
    """By kind of recompute: the choice, and its tokens a rank. Of several, the middle one."""
    kinds = defaultdict(list)
    for recompute, tokens in topology.recompute_choices:
        kinds[f", {recompute.kind(topology.model_layers)}"].append((recompute, tokens // 2 * 2))
    chosen = {kind: each[len(each) // 2] for kind, each in kinds.items()}
    return chosen or {"": (None, topology.max_tokens_per_rank)}


def estimates(setup: Setup) -> dict[str, int]:
    """Of `fullest_microbatches`, without NCCL's buffers."""
    memories = {
        n: memory_of(setup, *each) for n, each in fullest_microbatches(setup.topology).items()
    }
    return {name: memory.total_bytes - memory.communicators for name, memory in memories.items()}


def step_of(packer: Packer, group: CpGroup, recompute: Recompute | None, tokens: int):
    """Two microbatches: a short one that leaves gradients, and a full one on the group's ring."""
    draw = np.random.default_rng(0)
    packs = [
        replace(packer.pack([Row(draw.integers(256, size=n), None)], group), recompute=recompute)
        for n in (8 * group.size, tokens * group.size)
    ]
    return Microbatches(microbatches=packs, tokens=1, targets=1, future_targets=())


def steps_with_images(setup: Setup, packer: Packer, group: CpGroup) -> dict[str, Microbatches]:
    """As `step_of`. Each rank has only the stand-in, or as many images as it can hold."""
    topology, merged = setup.topology, setup.tower.merged
    budget, patches, features = topology.max_tokens_per_rank, SIDE * SIDE, SIDE * SIDE // merged
    charged = budget * patches / topology.max_patches_per_rank
    most = int((budget - 2) / (features + 1 + charged))
    on_grid = merged > 1
    shape = (patches, setup.tower.pixels) if on_grid else (1, 3, SIDE * PATCH, SIDE * PATCH)

    def pack(images: int, tokens: int):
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


def pack_of(handle: torch.Tensor, of=PackAttention.of) -> PackAttention:
    """A layout's handle is the one tensor whose value is needed."""
    with unset_fake_temporarily():
        return of(handle)


def softmax_in_place(chunk, names, _upstream):
    return {name: chunk.labels.float() for name in names}


@contextmanager
def head_as_on_a_gpu() -> Iterator[None]:
    """There its chunks are larger, and its kernels write into their inputs, allocating nothing."""
    with (
        patch.object(head, "CHUNK_LOGITS", head.CHUNK_LOGITS * head._GPU_FACTOR),
        patch.object(head, "softmax_for", lambda _: softmax_in_place),
        patch.object(output_layer, "add_product", lambda *_: None),
    ):
        yield


def fake_peaks(config, setup: Setup) -> dict[str, int]:
    """Of rank 0, on a ring of two."""
    topology = setup.topology
    with torch.device("meta"):
        wide = make(config)
    model = narrow_twin(config, Settings(recompute_policy=setup.settings.policy))
    dist.init_process_group("fake", rank=0, world_size=topology.ranks, store=FakeStore())
    mesh, packer = ColdMesh(setup.settings, CPU), Packer(topology, CPU)
    group = CpGroup((0, 1), 0, dist.new_group([0, 1]))
    steps = {n: step_of(packer, group, *each) for n, each in fullest_microbatches(topology).items()}
    real_handles = patch.object(PackAttention, "of", pack_of)
    with FakeTensorMode(allow_non_fake_inputs=True), real_handles, head_as_on_a_gpu():
        widen(model.model, wide)
        take_over_experts(model.model, mesh)
        shard_model(model.model, decoder_layers(model.model), mesh, ends=untied_ends(model.model))
        engine = Engine(model, mesh, overlap=False)
        optimizer = Optimizer(model, engine.gradients, OptimizerConfig(ScheduleConfig(1e-5)))
        peaks = {name: peak_of(step, engine, optimizer) for name, step in steps.items()}
    dist.destroy_process_group()
    return peaks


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


def peak_of(step, engine: Engine, optimizer: Optimizer) -> int:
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


def write_inputs(folder: Path) -> None:
    for name, config in SMALL_MODELS.items():
        make(config).save_pretrained(folder / name)
    for name, (text, tower) in VISION_MODELS.items():
        config = AutoConfig.for_model(name, text_config=dict(text), vision_config=dict(tower))
        config.image_token_id, config.video_token_id = 2046, 2047
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder / name)
    tokens = np.random.default_rng(0).integers(2046, size=(4, dist.get_world_size() * SMALL_TOKENS))
    table = pa.table({"input_ids": tokens.tolist()})
    with pa.ipc.new_file(str(folder / "data.arrow"), table.schema) as writer:
        writer.write_table(table)


def full_cases(selected, layers: int | None) -> Iterator[tuple[str, Setup, dict[str, int]]]:
    for name, ranks, sharding, policy, tokens in FULL:
        case = f"{name}, {ranks} ranks, sharding {sharding}, {policy or 'no'} recompute, {tokens:,}"
        if selected(case):
            settings = Settings(sharding=sharding, recompute_policy=policy, precision="bf16")
            topology = Topology(ranks, max_tokens_per_rank=tokens, max_cp_size=2)
            config = {**PRESETS[name].config, **({"num_hidden_layers": layers} if layers else {})}
            setup = Setup(ModelShape.from_config(config), HARDWARE["h100"], settings, topology)
            setup = with_recompute_choices(setup)
            yield case, setup, fake_peaks(config, setup)


def small_cases(selected) -> Iterator[tuple[str, Setup, dict[str, int]]]:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["full", "small"])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--layers", type=int, help="cut the full-sized models to this depth")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    logging.disable_progress_bar()

    def selected(case: str) -> bool:
        return not args.words or any(word in case for word in args.words)

    unit, scale = ("GiB", 2**30) if args.size == "full" else ("MiB", 2**20)
    cases = full_cases(selected, args.layers) if args.size == "full" else small_cases(selected)
    for case, setup, peaks in cases:
        by_kind = estimates(setup)
        for kind in peaks:
            estimate = by_kind["" if setup.tower else kind]
            sizes = " | ".join(f"{n / scale:.1f} {unit}" for n in (peaks[kind], estimate))
            print(f"| {case}{kind} | {sizes} | {estimate / peaks[kind] - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
