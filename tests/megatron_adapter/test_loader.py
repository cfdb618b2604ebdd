"""The adapter without megatron-core; check_real.py puts it beside the real package.

Here Megatron's config and groups are plain objects with the same attributes, and so are the two
classes that the adapter imports.
"""

import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from examples.own_loop import Model
from scheduler_service.costs import ModelShape
from scheduler_service.errors import InputError
from tests.megatron_adapter.cases import iterators_of, layout_of, open_loader, zigzag
from tests.rollouts.cases import assert_close, fault_of
from tests.training.harness import make_documents, mixed_lengths, write_dataset
from trainer.attention import PackLayout
from trainer.groups import CpGroup
from trainer.megatron import get_batch
from trainer.megatron import loader as loader_module
from trainer.megatron.grid import read_model

DEFAULTS = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "microbatch_group_size_per_vp_stage": 1,
    "context_parallel_size": 1,
    "sequence_parallel": False,
    "dynamic_context_parallel": True,
    "min_dynamic_context_parallel_size": 1,
    "sequence_packing_scheduler": "default_dynamic_cp",
    "max_seqlen_per_dp_cp_rank": 16,
    "calculate_per_token_loss": True,
    "cuda_graph_impl": "none",
    "attention_cp_layout": "zigzag",
    "linear_cp_layout": "zigzag",
    "fp4": None,
    "fp8": None,
    "fp8_recipe": "delayed",
    "pad_packed_seq_alignment": None,
    "num_layers": 3,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 16,
    "ffn_hidden_size": 96,
    "gated_linear_unit": True,
    "num_moe_experts": None,
    "recompute_granularity": "full",
}
TENSOR = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
FIXED = {
    "dynamic_context_parallel": False,
    "sequence_packing_scheduler": "dp_balanced",
    "context_parallel_size": 2,
}
_groups = {}


def params_stand_in(**fields):
    return SimpleNamespace(**fields, seq_idx=torch.zeros(1))


def own(table):
    """The process group of this rank's row."""
    rows = tuple(map(tuple, table.tolist()))
    if rows not in _groups:
        _groups[rows] = dist.new_subgroups_by_enumeration(list(map(list, rows)))[0]
    return _groups[rows]


@contextmanager
def megatron(**settings):
    config = SimpleNamespace(**DEFAULTS | settings)
    tensor, stages = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    grid = torch.arange(dist.get_world_size()).view(stages, -1, tensor)
    places = grid.size(1)
    sizes = [n for n in (1, 2, 4) if places % n == 0] + [places]
    groups = SimpleNamespace(
        tp=own(grid.reshape(-1, tensor)),
        cp=own(grid.mT.reshape(-1, config.context_parallel_size)),
        dp_cp=own(grid.mT.reshape(-1, places)),
        dynamic_cp={n: own(grid.mT.reshape(-1, n)) for n in sizes},
        dynamic_tp_cp={n: own(grid.reshape(-1, n * tensor)) for n in sizes},
    )
    with patch.object(loader_module, "_megatron_types", lambda: (params_stand_in, iter)):
        yield config, groups


def make_model():
    torch.manual_seed(0)
    return Model().double()


def train_one_step(settings, path, samples):
    model, sizes = make_model(), set()
    with megatron(**settings) as (config, groups):
        with open_loader(config, groups, path, samples) as loader:
            step = next(iter(loader))
        targets = 0
        for _ in range(step.num_microbatches):
            tokens, labels, mask, _, positions, params, padding = get_batch(step.data_iterator)
            assert not (padding & mask.bool()).any()
            assert params.cu_seqlens_q[1] > 0  # even on an idle rank
            logits = model(tokens[0], positions[0], layout_of(params, groups.cp))
            (cross_entropy(logits, labels[0], reduction="none") * mask[0]).sum().backward()
            targets += int(mask.sum())
            sizes.add(params.local_cp_size)
        assert next(step.data_iterator, None) is None
    return [p.grad for p in model.parameters()], targets, sizes, step[1:]


@pytest.mark.parametrize(
    ("world", "settings", "lengths", "sizes"),
    [
        (4, {}, mixed_lengths(4, 16), {1, 2, 4}),
        (4, {}, [20], {1, 2}),
        (4, {"min_dynamic_context_parallel_size": 2}, [9], {2}),
        (4, FIXED | {"fp8": "hybrid"}, [5, 21, 9], {None}),
    ],
)
def test_batches_give_the_gradients_of_unpacked_training(
    ranks, tmp_path, world, settings, lengths, sizes
):
    documents = make_documents(lengths)
    model, alone = make_model(), CpGroup((0,), 0, None)
    for tokens, mask in ((torch.tensor(t), torch.tensor(m)) for t, m in documents):
        layout = PackLayout([len(tokens)], [len(tokens)], alone)
        logits = model(tokens, torch.arange(len(tokens)), layout)
        cross_entropy(logits[:-1], tokens[1:], reduction="none")[mask[1:]].sum().backward()

    path = write_dataset(tmp_path / "data.arrow", documents)
    outcomes = ranks.run(world, train_one_step, settings, path, len(lengths))
    gradients, targets, used, numbers = zip(*outcomes, strict=True)
    assert_close(list(map(sum, zip(*gradients, strict=True))), [p.grad for p in model.parameters()])
    assert sum(targets) == sum(sum(mask[1:]) for _, mask in documents)
    assert set().union(*used) == sizes
    assert set(numbers) == {(numbers[0][0], sum(lengths), sum(n * n for n in lengths))}


def batches_in_both_forms(settings, path, samples):
    """For each form, each virtual stage's batches; None where a rank has no iterator."""
    forms = []
    with megatron(**settings) as (config, groups):
        for sharded in (True, False):
            with open_loader(config, groups, path, samples, sharded=sharded) as loader:
                step = next(iter(loader))
            forms.append([each and list(each) for each in iterators_of(step)])
        for batch in (batch for stage in forms[0] for batch in stage):
            params = batch["packed_seq_params"]
            params.cp_group = dist.get_process_group_ranks(params.cp_group)
            if params.tp_cp_group is not None:
                params.tp_cp_group = dist.get_process_group_ranks(params.tp_cp_group)
    return *forms, step[1:]


@pytest.mark.parametrize(
    ("precision", "total"),
    [
        ({}, 24),
        ({"fp8": "e4m3"}, 64),
        ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, 128),
        ({"pad_packed_seq_alignment": 10}, 40),
        ({"pad_packed_seq_alignment": "max"}, 512),
        ({"fp4": "e2m1"}, 512),
    ],
)
def test_packs_suit_sequence_parallelism_and_low_precision(ranks, tmp_path, precision, total):
    path = write_dataset(tmp_path / "data.arrow", make_documents([5, 9]))
    settings = {"min_dynamic_context_parallel_size": 2, "max_seqlen_per_dp_cp_rank": 256}
    outcomes = ranks.run(4, batches_in_both_forms, TENSOR | settings | precision, path, 2)
    for rank, ([[shard]], [wholes], numbers) in enumerate(outcomes):
        params = shard["packed_seq_params"]
        padded = params.cu_seqlens_q_padded.diff().tolist()
        assert sorted(padded[:2]) == [8, 16] and sum(padded) == params.total_tokens == total
        assert shard["tokens"].shape == shard["padding_mask"].shape == (1, total // 2)
        assert (params.cp_group, params.tp_cp_group) == ([rank % 2, rank % 2 + 2], [0, 1, 2, 3])
        assert numbers == (1, 14, 106)
        if rank % 2:
            assert wholes is None
        else:
            assert wholes[0]["cu_seqlens"][-1] == 14 and wholes[0]["cu_seqlens_padded"][-1] == total


def test_every_virtual_stage_gets_every_round(ranks, tmp_path):
    path = write_dataset(tmp_path / "data.arrow", make_documents([29, 15, 14, 13]))
    settings = {
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 3,
        "microbatch_group_size_per_vp_stage": 4,
    }
    outcomes = ranks.run(4, batches_in_both_forms, settings, path, 4)
    for rank, (shards, wholes, numbers) in enumerate(outcomes):
        assert numbers == (4, 71, 29**2 + 15**2 + 14**2 + 13**2)
        assert [len(stage) for stage in shards + wholes] == [4] * 6
        assert len({id(stage[0]["packed_seq_params"]) for stage in shards}) == 3
        for shard, whole in zip(shards[2], wholes[1], strict=True):
            size = whole["local_cp_size"]
            held = zigzag(whole["cu_seqlens_padded"].tolist(), size, rank % size)
            for key in ("tokens", "labels", "loss_mask", "position_ids"):
                assert torch.equal(shard[key][0], whole[key][held])


def resume(path):
    def tokens(step):
        return [batch["tokens"].tolist() for batch in step.data_iterator]

    with megatron() as (config, groups):
        with open_loader(config, groups, path, 2, train_iters=3) as loader:
            unbroken = [(tokens(step), loader.state_dict()) for step in loader]
        with open_loader(config, groups, path, 2, train_iters=3) as loader:
            loader.load_state_dict(unbroken[0][1])
            assert loader.iteration == 1
            assert [tokens(step) for step in loader] == [each for each, _ in unbroken[1:]]
    return len(unbroken)


def test_a_resumed_loader_carries_on(ranks, tmp_path):
    path = write_dataset(tmp_path / "data.arrow", make_documents([5, 9, 20, 3, 7]))
    assert ranks.run(2, resume, path) == [3, 3]


def open_badly(settings, replaced, options):
    with megatron(**settings) as (config, groups):
        strided = own(torch.arange(4).view(2, 2).T)
        vars(groups).update({name: strided if wrong else None for name, wrong in replaced.items()})
        return fault_of(open_loader, config, groups, "unread.arrow", 1, **options)


@pytest.mark.parametrize(
    ("settings", "replaced", "options", "message"),
    [
        ({"calculate_per_token_loss": False}, {}, {}, "--calculate-per-token-loss"),
        ({"sequence_packing_scheduler": None}, {}, {}, "not set up for packs"),
        ({"cuda_graph_impl": "local"}, {}, {}, "--cuda-graph-impl local"),
        ({"linear_cp_layout": "contiguous"}, {}, {}, "pass sharded=False"),
        ({"min_dynamic_context_parallel_size": 3}, {}, {}, "sizes [1, 2, 4]"),
        (TENSOR | {"fp8": "e4m3"}, {}, {}, "at least 32 tokens"),
        ({}, {"dynamic_cp": False}, {}, "pg_collection has no dynamic_cp"),
        (TENSOR, {"dynamic_tp_cp": False}, {}, "pg_collection has no dynamic_tp_cp"),
        (FIXED, {"cp": True}, {}, "not an aligned run of 2"),
        ({}, {"dp_cp_gtp_remat": True}, {}, "turn GTP off"),
        ({}, {}, {"calibrate": True}, "no option calibrate"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(ranks, settings, replaced, options, message):
    for fault in ranks.run(4, open_badly, settings, replaced, options):
        assert fault.startswith("InputError") and message in fault


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron", None)
    with pytest.raises(InputError, match=r"install megatron-core 0\.21"):
        loader_module._megatron_types()


@pytest.mark.parametrize("iterator", [None, iter([{"tokens": torch.zeros(4)}])])
def test_get_batch_refuses_whole_packs(iterator):
    with pytest.raises(InputError, match="sharded=True"):
        get_batch(iterator)


def test_the_default_cost_is_that_of_the_configs_model():
    same = {"num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 4}
    same |= {"num_key_value_heads": 2, "intermediate_size": 96, "vocab_size": 100}
    shape, settings = read_model(SimpleNamespace(**DEFAULTS), vocab_size=100)
    assert shape == replace(ModelShape.from_config(same), decoder=None)
    assert settings.recompute
