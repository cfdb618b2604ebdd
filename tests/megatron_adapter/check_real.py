"""Checks against the real megatron-core. scripts/check_megatron.sh runs them."""

import dataclasses
import functools
import multiprocessing
from unittest.mock import patch

import pytest
import torch
from megatron.core.context_parallel import get_valid_dynamic_context_parallel_group_sizes
from megatron.core.datasets.data_schedule import (
    get_batch_on_this_rank_for_sequence_packing,
    scheduler_map,
    wrap_data_iterator,
)
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.training.losses import language_model_loss

from scheduler_service.planning import plan_batch
from tests.megatron_adapter.cases import iterators_of, open_loader
from tests.megatron_adapter.real_on_cpu import gpt_chunks, megatron
from tests.training.harness import DEAR_RINGS, make_documents, mixed_lengths, write_dataset
from trainer.megatron import get_batch, install_scheduler, scheduler

TENSOR = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PIPELINE = {"pipeline_model_parallel_size": 2}
VIRTUAL = PIPELINE | {"virtual_pipeline_model_parallel_size": 2}
OVERLAPPED = VIRTUAL | {"overlap_p2p_comm": True, "batch_p2p_comm": False}
FIXED = {
    "dynamic_context_parallel": False,
    "sequence_packing_scheduler": "dp_balanced",
    "context_parallel_size": 2,
}
EXPERTS = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 8,
    "expert_model_parallel_size": 2,
    "moe_token_dispatcher_type": "alltoall",
}


@pytest.fixture(scope="module", autouse=True)
def _import_megatron_once(ranks):
    multiprocessing.set_forkserver_preload([__name__])


def their_get_batch(iterator, config, groups, stage=None, everything=False):
    return get_batch_on_this_rank_for_sequence_packing(
        iterator,
        vpp_size=config.virtual_pipeline_model_parallel_size,
        mtp_on_this_rank=everything,
        vp_stage=stage,
        dynamic_cp=config.dynamic_context_parallel,
        pg_collection=groups,
        config=config,
    )


def run_schedule(config, chunks, iterators, count, fetch):
    """The mean loss, on the last stage, and the gradients that Megatron hands its optimizer."""

    def forward_step(iterator, model):
        tokens, labels, mask, _, positions, params, padding = fetch(iterator, model.module.vp_stage)
        options = {"labels": labels, "packed_seq_params": params, "padding_mask": padding}
        return model(tokens, positions, None, **options), functools.partial(
            language_model_loss, mask
        )

    for chunk in chunks:
        chunk.zero_grad_buffer()
    reports = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iterators,
        model=chunks,
        num_microbatches=count,
        seq_length=config.max_seqlen_per_dp_cp_rank,
        micro_batch_size=1,
    )
    totals = sum((report["lm loss"] for report in reports), torch.zeros(2))
    torch.distributed.all_reduce(totals)
    gradients = [p.main_grad.clone() for chunk in chunks for p in chunk.parameters()]
    return totals[0] / totals[1], gradients


def unpacked(documents, multiple):
    """One document per microbatch, padded to an even length, and a multiple of them."""
    for tokens, mask in documents + [([0], [False])] * (-len(documents) % multiple):
        pad = len(tokens) % 2
        yield (
            torch.tensor([tokens + [0] * pad]),
            torch.tensor([tokens[1:] + [0] * (pad + 1)]),
            torch.tensor([mask[1:] + [False] * (pad + 1)]).float(),
            *(None, torch.arange(len(tokens) + pad)[None], None, None),
        )


def as_sample(document, multiple=1):
    """As Megatron's datasets make it."""
    tokens, mask = document
    pad = -len(tokens) % multiple
    weights = torch.tensor(mask[1:] + [False] * (pad + 1)).float()
    return {
        "tokens": torch.tensor(tokens + [0] * pad),
        "labels": torch.tensor(tokens[1:] + [0] * (pad + 1)) * weights.long(),
        "loss_mask": weights,
        "position_ids": torch.arange(len(tokens) + pad),
        "original_seq_len": torch.tensor([len(tokens)], dtype=torch.int32),
        "padded_seq_len": torch.tensor([len(tokens) + pad], dtype=torch.int32),
    }


def hooked_step(config, groups, documents):
    """The call that `train_step` and `evaluate` make, with our scheduler installed."""
    multiple = 2 * groups.dp_cp.size() * groups.tp.size()
    own = [as_sample(each, multiple) for each in documents[groups.dp.rank() :: groups.dp.size()]]
    source = iter([own]) if groups.tp.rank() == 0 else None
    if source and (stages := config.virtual_pipeline_model_parallel_size):
        source = [source] * stages
    with patch.dict(scheduler_map), patch.object(scheduler, "plan_batch", wraps=plan_batch) as spy:
        install_scheduler(DEAR_RINGS)
        step = wrap_data_iterator(source, config, 1, groups)
    assert spy.called == (source is not None)
    assert step[2] == sum(len(tokens) for tokens, _ in documents)
    return step[:2]


def train_both_ways(settings, path, documents, sharded):
    """With `sharded=None`, Megatron loads the data and we only plan."""
    sizes = set()
    with megatron(**settings) as (config, groups):
        chunks = gpt_chunks(config, groups)

        def fetch(iterator, stage):
            batch = (
                get_batch(iterator) if sharded else their_get_batch(iterator, config, groups, stage)
            )
            sizes.add(batch[5].local_cp_size)
            return batch

        with open_loader(config, groups, path, len(documents), sharded=sharded) as loader:
            step = next(iter(loader))
            work = hooked_step(config, groups, documents) if sharded is None else step[:2]
            ours = run_schedule(config, chunks, *work, fetch)
        singles = list(unpacked(documents, config.microbatch_group_size_per_vp_stage))
        iterators = [iter(singles) for _ in chunks]
        expected = run_schedule(config, chunks, iterators, len(singles), lambda it, _: next(it))
        assert loader.topology.cp_sizes == tuple(
            size
            for size in get_valid_dynamic_context_parallel_group_sizes(groups.dp_cp.size())
            if size >= config.min_dynamic_context_parallel_size
        )
    return ours, expected, sizes


@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize(
    ("world", "settings", "lengths", "sizes"),
    [
        pytest.param(4, {}, mixed_lengths(4, 16), {1, 2, 4}, id="plain"),
        pytest.param(4, {}, [20], {1, 2}, id="idle"),
        pytest.param(4, {"min_dynamic_context_parallel_size": 2}, [9], {2}, id="idle-pair"),
        pytest.param(6, {}, [90, 30, 7, 15, 16, 14, 13, 12], {1, 2, 6}, id="six-ranks"),
        pytest.param(4, {"pad_packed_seq_alignment": "max"}, [50, 25, 3], None, id="padded"),
        pytest.param(4, TENSOR, mixed_lengths(2, 16), {1, 2}, id="tensor"),
        pytest.param(4, PIPELINE, mixed_lengths(2, 16), {1, 2}, id="pipeline"),
        pytest.param(4, VIRTUAL, [29, 15, 14, 13], {1, 2}, id="virtual"),
        pytest.param(4, OVERLAPPED, [3, 4], None, id="overlapped"),
        pytest.param(8, TENSOR | VIRTUAL, mixed_lengths(2, 16), {1, 2}, id="all"),
        pytest.param(4, EXPERTS, [61, 20, 9], None, id="experts"),
    ],
)
def test_megatrons_gpt_gets_the_gradients_of_unpacked_training(
    ranks, tmp_path, world, settings, lengths, sizes, sharded
):
    used = assert_trains_alike(ranks, tmp_path, world, settings, lengths, sharded)
    assert sizes in (None, used)


@pytest.mark.parametrize(
    ("world", "settings", "lengths", "sizes"),
    [
        pytest.param(4, {}, [61, 27, 20, 15, 14, 13, 7, 3], {1, 2, 4}, id="plain"),
        pytest.param(4, {}, [61, 60, 59, 20], {4}, id="widened"),
        pytest.param(6, {}, [90, 89, 88, 87, 20, 21], {6}, id="repacked"),
        pytest.param(4, {"pad_packed_seq_alignment": "max"}, [50, 25, 3, 9], None, id="padded"),
        pytest.param(4, TENSOR, [29, 15, 14, 3], {1, 2}, id="tensor"),
        pytest.param(4, OVERLAPPED, [29, 15, 14, 13, 16, 15], {1, 2}, id="virtual"),
        pytest.param(4, OVERLAPPED, [3, 4], {2}, id="virtual-split"),
        pytest.param(4, EXPERTS, [61, 20, 9, 5], None, id="experts"),
    ],
)
def test_so_it_does_with_our_scheduler_behind_its_own_loader(
    ranks, tmp_path, world, settings, lengths, sizes
):
    used = assert_trains_alike(ranks, tmp_path, world, settings, lengths, None)
    assert sizes in (None, used)


def refusal(settings):
    with megatron(**settings) as (config, groups), pytest.raises(ValueError) as caught:
        hooked_step(config, groups, make_documents([3, 4]))
    return str(caught.value)


def test_our_scheduler_refuses_a_virtual_pipeline_without_overlap(ranks):
    for message in ranks.run(4, refusal, VIRTUAL):
        assert "remove --no-overlap-p2p-communication" in message


def test_idle_ranks_add_nothing_to_the_balance_loss(ranks, tmp_path):
    """That loss is per pack, so it equals that of unpacked training on a single sample."""
    balanced = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 1.0}
    assert assert_trains_alike(ranks, tmp_path, 4, EXPERTS | balanced, [22], True) == {1, 2}


def assert_trains_alike(ranks, tmp_path, world, settings, lengths, sharded):
    documents = make_documents(lengths)
    path = write_dataset(tmp_path / "data.arrow", documents)
    outcomes = ranks.run(world, train_both_ways, settings, path, documents, sharded)
    for (loss, gradients), (expected_loss, expected_gradients), _ in outcomes:
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
        for ours, expected in zip(gradients, expected_gradients, strict=True):
            assert (ours - expected).abs().max() <= 1e-4 * expected.abs().max()
        assert any(each.any() for each in expected_gradients)
    return set().union(*(used for *_, used in outcomes))


def compare_batches(settings, overrides, path, samples):
    """Megatron shards our whole packs, and must arrive at our shards without padding them more."""
    compared = 0
    with megatron(**settings) as (config, groups):
        vars(config).update(overrides)  # its checks of these need Transformer Engine
        with open_loader(config, groups, path, samples, sharded=False) as loader:
            whole = next(iter(loader))
        with open_loader(config, groups, path, samples) as loader:
            shards = next(iter(loader))
        assert whole[1:] == shards[1:]
        for _ in range(shards.num_microbatches):
            *ours, params, padding = get_batch(shards.data_iterator)
            *theirs, their_params, their_padding = their_get_batch(
                whole.data_iterator, config, groups
            )
            assert params.total_tokens == their_params.total_tokens
            if len(params.cu_seqlens_q) > len(their_params.cu_seqlens_q):
                continue  # a filler is a document in one form and padding in the other
            if their_params.cu_seqlens_q[-1] == 1 and padding.all():
                continue  # an idle pack holds a real token in the whole form alone
            assert_same(ours, params, padding, theirs, their_params, their_padding)
            compared += 1
    return compared


def assert_same(ours, params, padding, theirs, their_params, their_padding):
    torch.testing.assert_close([*ours, padding], [*theirs, their_padding], rtol=0, atol=0)
    for field in dataclasses.fields(params):
        mine, expected = getattr(params, field.name), getattr(their_params, field.name)
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(mine, expected, rtol=0, atol=0)
        else:
            assert mine == expected and type(mine) is type(expected), field.name


MXFP8 = {"fp8": "e4m3", "fp8_recipe": "mxfp8", "max_seqlen_per_dp_cp_rank": 64}


@pytest.mark.parametrize(
    ("settings", "overrides", "lengths"),
    [
        ({}, {}, mixed_lengths(4, 16)),
        (FIXED, {}, mixed_lengths(2, 16)),
        (TENSOR, {}, mixed_lengths(2, 16)),
        (TENSOR, MXFP8, [127, 64, 63, 40, 5]),
    ],
)
def test_our_shards_are_those_that_megatron_makes(ranks, tmp_path, settings, overrides, lengths):
    path = write_dataset(tmp_path / "data.arrow", make_documents(lengths))
    assert all(ranks.run(4, compare_batches, settings, overrides, path, len(lengths)))


def schedule_one_sample_both_ways(path, document, overrides):
    """With one sample that needs every rank, Megatron's scheduler and ours must plan alike."""
    sample = as_sample(document)
    with megatron(context_parallel_size=4) as (config, groups):
        vars(config).update(overrides)
        iterator, *numbers = wrap_data_iterator(iter([[sample]]), config, 1, groups)
        *theirs, their_params, their_padding = their_get_batch(iterator, config, groups)
        with open_loader(config, groups, path, 1) as loader:
            step = next(iter(loader))
        assert list(step[1:]) == numbers
        assert type(iterators_of(step)[0]) is type(iterator)
        *ours, params, padding = get_batch(step.data_iterator)
        assert_same(ours, params, padding, theirs, their_params, their_padding)
    return params.cu_seqlens_q_padded.tolist()


@pytest.mark.parametrize(
    ("length", "overrides", "boundaries"),
    [(56, {}, [0, 56]), (139, MXFP8, [0, 144, 256])],
)
def test_a_step_equals_that_of_megatrons_scheduler(ranks, tmp_path, length, overrides, boundaries):
    (document,) = make_documents([length])
    path = write_dataset(tmp_path / "data.arrow", [document])
    assert (
        ranks.run(4, schedule_one_sample_both_ways, path, document, overrides) == [boundaries] * 4
    )
