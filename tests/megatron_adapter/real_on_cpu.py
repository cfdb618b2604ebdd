"""Runs the real megatron-core on gloo, by replacing only what needs a GPU.

That is the CUDA device, its streams and its random state, and from Transformer Engine the version
check, the index kernel for zigzag shards, the norm and core attention.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets import data_schedule
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer import TransformerConfig, transformer_block, transformer_config
from torch.overrides import TorchFunctionMode

from tests.megatron_adapter.cases import layout_of, zigzag
from trainer.attention import attention


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.cuda, torch.Tensor.record_stream):
            return args[0]
        if function is torch.device and args[:1] == ("cuda",):
            return torch.device("cpu")
        if str(kwargs.get("device")).startswith(("cuda", "0")):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def _on_cpu(allocate):
    """For backward, which the mode above does not reach."""
    return lambda *args, device=None, **kwargs: allocate(*args, device="cpu", **kwargs)


def _all_to_all(*args, _real=dist.all_to_all_single, **kwargs):
    """Megatron turns split sizes into numbers only while it fetches them from a GPU."""
    plain = {key: each.tolist() if torch.is_tensor(each) else each for key, each in kwargs.items()}
    return _real(*args, **plain)


def _partitioned_indices(boundaries, total, size, rank):
    return torch.tensor(zigzag(boundaries.tolist(), size, rank))


class Norm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


class CoreAttention(torch.nn.Module):
    """Our ring on a pack, and plain SDPA on a single document."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, q, k, v, mask, *, packed_seq_params=None, **_):
        if packed_seq_params is not None:
            return attention(q, k, v, layout_of(packed_seq_params)).flatten(1)
        heads_first = (each.permute(1, 2, 0, 3) for each in (q, k, v))
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
        return mixed.permute(2, 0, 1, 3).flatten(2)


@contextmanager
def megatron(**settings):
    """Megatron's own config, and the groups that its own initialization builds."""
    barrier = dist.barrier
    with ExitStack() as stack:
        for owner, name, value in (
            (torch.cuda, "current_device", lambda: 0),
            (torch.cuda, "synchronize", lambda: None),
            (torch.cuda, "current_stream", MagicMock()),
            (torch.cuda, "Stream", MagicMock()),
            (torch.cuda, "stream", nullcontext),
            (torch.cuda, "is_current_stream_capturing", lambda: False),
            (torch, "empty", _on_cpu(torch.empty)),
            (torch.Tensor, "new_empty", _on_cpu(torch.Tensor.new_empty)),
            (dist, "all_to_all_single", _all_to_all),
            (dist, "barrier", lambda group=None, device_ids=None: barrier(group)),
            (CudaRNGStatesTracker, "fork", lambda *_, **__: nullcontext()),
            (transformer_config, "is_te_min_version", lambda *_, **__: True),
            (transformer_block, "LayerNormImpl", Norm),
            (
                data_schedule,
                "tex",
                SimpleNamespace(thd_get_partitioned_indices=_partitioned_indices),
            ),
        ):
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(_CudaMeansCpu())
        config = TransformerConfig(
            **{
                "num_layers": 4,
                "hidden_size": 16,
                "num_attention_heads": 2,
                "hidden_dropout": 0.0,
                "attention_dropout": 0.0,
                "init_method_std": 0.3,
                "add_bias_linear": False,
                "use_cpu_initialization": True,
                "pipeline_dtype": torch.float32,
                "calculate_per_token_loss": True,
                "finalize_model_grads_func": finalize_model_grads,
                "dynamic_context_parallel": True,
                "max_seqlen_per_dp_cp_rank": 16,
            }
            | settings
        )
        names = (
            *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
            *("virtual_pipeline_model_parallel_size", "context_parallel_size"),
            *("dynamic_context_parallel", "min_dynamic_context_parallel_size"),
            "expert_model_parallel_size",
        )
        parallel_state.initialize_model_parallel(**{name: getattr(config, name) for name in names})
        stack.callback(parallel_state.destroy_model_parallel)
        yield config, ProcessGroupCollection.use_mpu_process_groups()


def gpt_chunks(config, groups):
    """This rank's virtual stages of Megatron's GPT, each under Megatron's DDP."""
    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    layer = spec.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = Norm
    layer.self_attention.submodules.core_attention = CoreAttention
    virtual = config.virtual_pipeline_model_parallel_size
    torch.manual_seed(groups.pp.rank())
    chunks = []
    for stage in range(virtual or 1):
        model = GPTModel(
            config,
            spec,
            vocab_size=64,
            max_sequence_length=256,
            pre_process=groups.pp.rank() == 0 and stage == 0,
            post_process=groups.pp.rank() == groups.pp.size() - 1 and stage == (virtual or 1) - 1,
            position_embedding_type="rope",
            pg_collection=groups,
            vp_stage=stage if virtual else None,
        )
        chunks.append(DistributedDataParallel(config, DistributedDataParallelConfig(), model))
    return chunks
