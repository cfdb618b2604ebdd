"""For `memory.py full`: the peaks of models of real sizes, on fake tensors and a fake group."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.memory_steps import CPU, causal_lm_of, fullest_microbatches, peak_of, step_of
from scheduler_service.costs import HARDWARE, ModelShape, Settings
from scheduler_service.costs.fitting import with_recompute_choices
from scheduler_service.costs.presets import PRESETS
from scheduler_service.costs.setup import Setup
from scheduler_service.planning import Topology
from trainer.app.config import OptimizerConfig, ScheduleConfig
from trainer.app.engine import Engine
from trainer.app.models.interface import LanguageModel
from trainer.app.models.stacked_experts import take_over_experts
from trainer.app.optimizer import Optimizer
from trainer.app.parallel.fsdp import shard_model
from trainer.app.parallel.mesh import Mesh
from trainer.attention.pack import PackAttention
from trainer.groups import CpGroup
from trainer.huggingface.adapter import Adapter
from trainer.huggingface.parts import decoder_layers, untied_ends
from trainer.loader.packing import PackedMicrobatch, Packer
from trainer.losses import head, output_layer
from trainer.losses.terms import LOSS, RouterLossConfig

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


class ColdMesh(Mesh):
    def _warm(self) -> None:
        """A fake process group has nothing to connect, and takes no timeout."""

    def _ranks_in_smallest_node(self) -> int:
        return 8


class Adapted(LanguageModel):
    """As the trainer wraps a Hugging Face model, with nothing to load."""

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        self.model, self.adapter = model, Adapter(model, 64, RouterLossConfig(), None, settings)
        self.loss_weights = {LOSS: 1.0, **self.adapter.routers.weights}

    def forward(
        self, microbatch: PackedMicrobatch, hidden: torch.Tensor | None = None
    ) -> tuple[None, dict[str, torch.Tensor]]:
        loss, sums = self.adapter.run(microbatch, "loss")
        return None, {LOSS: loss, **sums}


def narrow_twin(config: Mapping[str, Any], settings: Settings) -> Adapted:
    """The start-up check needs values, so it runs on a model of the same layers but narrow."""
    narrow = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8}
    narrow |= {"vocab_size": 256, "num_key_value_heads": 1, "num_attention_heads": 2}
    head_dim = ModelShape.from_config(config).head_dim  # the rotary table stays as it is
    return Adapted(causal_lm_of({**config, **narrow, "head_dim": head_dim}), settings).train()


def widen(model: Any, wide: Any) -> None:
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


def pack_of(
    handle: torch.Tensor, of: Callable[[torch.Tensor], PackAttention] = PackAttention.of
) -> PackAttention:
    """A layout's handle is the one tensor whose value is needed."""
    with unset_fake_temporarily():
        return of(handle)


def softmax_in_place(chunk: Any, names: Sequence[str], _upstream: Any) -> dict[str, torch.Tensor]:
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


def fake_peaks(config: Mapping[str, Any], setup: Setup) -> dict[str, int]:
    """Of rank 0, on a ring of two."""
    topology = setup.topology
    with torch.device("meta"):
        wide = causal_lm_of(config)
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


def full_cases(
    selected: Callable[[str], bool], layers: int | None
) -> Iterator[tuple[str, Setup, dict[str, int]]]:
    for name, ranks, sharding, policy, tokens in FULL:
        case = f"{name}, {ranks} ranks, sharding {sharding}, {policy or 'no'} recompute, {tokens:,}"
        if selected(case):
            settings = Settings(sharding=sharding, recompute_policy=policy, precision="bf16")
            topology = Topology(ranks, max_tokens_per_rank=tokens, max_cp_size=2)
            config = {**PRESETS[name].config, **({"num_hidden_layers": layers} if layers else {})}
            setup = Setup(ModelShape.from_config(config), HARDWARE["h100"], settings, topology)
            setup = with_recompute_choices(setup)
            yield case, setup, fake_peaks(config, setup)
