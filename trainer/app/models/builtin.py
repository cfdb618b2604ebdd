"""A Llama-style decoder, with optional experts and multi-token prediction."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from scheduler_service.data.visuals import BarePlaceholders

from ...layer_runner import LayerRunner
from ...loader.packing import PackedMicrobatch
from ...losses.fast_paths import check_fast_paths
from ...losses.head import ChunkedHead, Distribution, Reader
from ...losses.output_layer import LinearLayer
from ...losses.routers import RouterLosses, Tally
from ...losses.terms import LOSS, TOKEN_LOSSES, mtp_loss
from ...transforms import Target, apply_transforms
from ..parallel.filling import fill
from ..parallel.fsdp import shard_model
from ..parallel.mesh import Mesh, shard_parameter
from ..parallel.tensor import TensorPeers
from .builtin_shape import BuiltinShape
from .experts import MixtureOfExperts
from .interface import BuildContext, LanguageModel
from .layers import NORM_EPS, LayerInputs, Mlp, Projection, SelfAttention, rotary_tables

_INIT_STD = 0.02
_BALANCE_WEIGHT = 0.01


class DecoderLayer(nn.Module):
    def __init__(self, config: BuiltinShape, peers: TensorPeers, mlp: nn.Module) -> None:
        super().__init__()
        size = config.hidden_size
        self.attention_norm = nn.RMSNorm(size, NORM_EPS)
        self.attention = SelfAttention(
            size, config.num_attention_heads, config.num_query_groups, peers
        )
        self.mlp_norm = nn.RMSNorm(size, NORM_EPS)
        self.mlp = mlp

    def forward(self, hidden: Tensor, pack: LayerInputs) -> tuple[Tensor, Tally | None]:
        hidden = hidden + self.attention(self.attention_norm(hidden), pack)
        update, tally = self.mlp(self.mlp_norm(hidden), pack)
        return hidden + update, tally


class PredictionDepth(nn.Module):
    """Joins a token's state with the embedding of a later token, to predict the one after that."""

    def __init__(self, config: BuiltinShape, peers: TensorPeers) -> None:
        super().__init__()
        size = config.hidden_size
        self.hidden_norm = nn.RMSNorm(size, NORM_EPS)
        self.embedding_norm = nn.RMSNorm(size, NORM_EPS)
        self.join = Projection(2 * size, size)
        self.block = DecoderLayer(config, peers, Mlp(size, config.ffn_hidden_size, peers))
        self.norm = nn.RMSNorm(size, NORM_EPS)

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        both = torch.cat([self.hidden_norm(hidden), self.embedding_norm(embedded)], -1)
        joined: Tensor = self.join(both)
        return joined.to(hidden.dtype)


class BuiltinModel(LanguageModel):
    """Parameters keep their names under every layout, so checkpoints move between layouts.

    Tensor peers split attention and dense MLPs, and each holds the whole embedding and head.
    """

    def __init__(self, config: BuiltinShape, mesh: Mesh) -> None:
        super().__init__()
        self.hidden_size = size = config.hidden_size
        self._head_dim = size // config.num_attention_heads
        self._peers = peers = TensorPeers(mesh.tensor, mesh.settings.sequence_parallel)
        self._routers = RouterLosses(config.router_losses, config.num_layers, _BALANCE_WEIGHT)
        depths = config.mtp_num_layers
        self.loss_weights = {
            LOSS: 1.0,
            **(self._routers.weights if config.num_experts else {}),
            **{mtp_loss(d + 1): config.mtp_loss_scaling_factor / depths for d in range(depths)},
        }

        def mlp() -> nn.Module:
            if not config.num_experts:
                return Mlp(size, config.ffn_hidden_size, peers)
            experts = config.num_experts, config.moe_router_topk, mesh.expert
            return MixtureOfExperts(size, config.ffn_hidden_size, *experts)

        per_stage = config.num_layers // mesh.pipeline.size()
        numbers = range(mesh.stage * per_stage, (mesh.stage + 1) * per_stage)
        self._is_last_stage = numbers.stop == config.num_layers
        if numbers.start == 0:
            self.embedding = nn.Embedding(config.vocab_size, size)
        self.layers = nn.ModuleDict({str(n): DecoderLayer(config, peers, mlp()) for n in numbers})
        if self._is_last_stage:
            self.norm = nn.RMSNorm(size, NORM_EPS)
            self.head = Projection(size, config.vocab_size)
            self.depths = nn.ModuleList(PredictionDepth(config, peers) for _ in range(depths))
        blocks = [module for module in self.modules() if isinstance(module, DecoderLayer)]
        self.runner = LayerRunner(blocks, config.shape.layers)

    def forward(
        self, microbatch: PackedMicrobatch, hidden: Tensor | None = None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        with self.runner.running(microbatch.recompute):
            return self._forward(microbatch, hidden)

    def _forward(
        self, microbatch: PackedMicrobatch, hidden: Tensor | None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        own = self._peers.own
        if hidden is None:
            hidden = self.embedding(own(microbatch.tokens))
        wide = torch.promote_types(hidden.dtype, torch.float32)
        pack = LayerInputs(
            microbatch.layout,
            *rotary_tables(microbatch.positions, self._head_dim, wide),
            own(microbatch.documents),
            own(microbatch.padding_mask),
        )
        tallies = []
        for block in self.layers.values():
            hidden, tally = block(hidden, pack)
            if tally is not None:
                tallies.append(tally)
        tensor_group = self._peers.group if self._peers.splits_tokens else None
        sums = self._routers.sums(tallies, [pack.layout.group.process_group, tensor_group])
        if not self._is_last_stage:
            return hidden, sums

        read = self._read(self.norm(hidden), microbatch, 0, [LOSS, TOKEN_LOSSES])
        sums[LOSS] = read[LOSS]
        sums[TOKEN_LOSSES] = read[TOKEN_LOSSES].new_zeros(len(microbatch.tokens))
        own(sums[TOKEN_LOSSES]).copy_(read[TOKEN_LOSSES])
        for number, tokens in enumerate(microbatch.future_tokens):
            depth = self.depths[number]
            joined = depth(hidden, self.embedding(own(tokens)))
            hidden, _ = depth.get_submodule("block")(joined, pack)
            normed = depth.get_submodule("norm")(hidden)
            sums[mtp_loss(number + 1)] = self._read(normed, microbatch, number + 1, [LOSS])[LOSS]
        return None, sums

    def stage_loss(self, microbatch: PackedMicrobatch, dtype: torch.dtype) -> Tensor:
        """For the start-up check: a loss of this pipeline stage alone, on a made-up input."""
        hidden = None
        if not hasattr(self, "embedding"):
            rows = len(self._peers.own(microbatch.tokens))
            hidden = torch.randn(
                rows, self.hidden_size, dtype=dtype, device=microbatch.tokens.device
            )
            hidden.requires_grad_()
        output, sums = self(microbatch, hidden)
        terms = [weight * sums[name] for name, weight in self.loss_weights.items() if name in sums]
        return torch.stack(
            terms if output is None else [output.float().square().sum(), *terms]
        ).sum()

    def _read(
        self, hidden: Tensor, microbatch: PackedMicrobatch, depth: int, names: list[str]
    ) -> dict[str, Tensor]:
        labels = microbatch.future_labels[depth - 1] if depth else microbatch.labels
        share = self._peers.share(len(labels))
        own = Distribution(hidden, ChunkedHead(LinearLayer(self.head.weight)))
        rows = microbatch._target_rows(depth, share)
        read: dict[str, Tensor] = Reader().read(own, labels[share], rows, names)
        return read


class BuiltinBlueprint(BuiltinShape):
    """Implements `Blueprint`."""

    lora = None
    bare_placeholders = BarePlaceholders()

    def load_processor(self) -> None:
        """It has no vision tower."""

    def build(self, context: BuildContext) -> LanguageModel:
        mesh = context.mesh
        with context.agreement.together():
            with torch.device("meta"):
                model = BuiltinModel(self, mesh).to(mesh.weight_dtype)
            _split(model, mesh)
            blocks = model.runner.layers
            shard_model(model, blocks, mesh)
            fill(model, _initial_values(model, self.seed), mesh.device)
            if hasattr(model, "head"):
                check_fast_paths(mesh.device, self.vocab_size, mesh.compute_dtype)
        parts = [module for block in blocks for module in block.modules()]
        target = Target(
            model,
            runner=model.runner,
            linears=[part for part in parts if isinstance(part, Projection)],
            in_parts=blocks if self.num_experts or mesh.tensor.size() > 1 else (),
            eager=[part for part in parts if isinstance(part, MixtureOfExperts)],
            loss=lambda microbatch: model.stage_loss(microbatch, mesh.hidden_dtype),
            device=mesh.device,
            epsilon=torch.finfo(mesh.compute_dtype).eps,
            vocab_size=self.vocab_size,
            mtp_depths=self.mtp_depths,
        )
        model.settings = apply_transforms(target, mesh.settings, context.agreement)
        return model


def _split(model: nn.Module, mesh: Mesh) -> None:
    """Among tensor peers and expert ranks."""
    for module in model.modules():
        if isinstance(module, Projection) and module.split is not None:
            if mesh.tensor.size() > 1:
                shard_parameter(module, "weight", mesh.tensor, module.split)
        elif isinstance(module, MixtureOfExperts) and mesh.expert is not None:
            for name in module.EXPERT_WEIGHTS:
                shard_parameter(module, name, mesh.expert, 0)


def _initial_values(model: nn.Module, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each matrix has a generator of its own, so no layout changes what is drawn."""
    for name, parameter in model.named_parameters():
        whole = torch.ones(parameter.shape, dtype=torch.float32)
        if parameter.ndim > 1:
            key = hashlib.blake2b(f"{seed} {name}".encode(), digest_size=7).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(key))
            whole.normal_(std=_INIT_STD, generator=generator)
        yield parameter, whole
