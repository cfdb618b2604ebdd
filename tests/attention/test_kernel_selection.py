"""Each kind of layer has the fastest kernel that is right on every rank, at its measured rate."""

import contextlib
import json
import logging
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from scheduler_service.client import SchedulerClient
from scheduler_service.costs import MODELS, ModelShape, Settings, derive_cost
from scheduler_service.data import BatchSpec
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec
from tests.attention import flash_double, te_double
from tests.attention.flash_double import AMPERE, BLACKWELL, HOPPER
from tests.attention.reference import Pack
from tests.attention.test_two_level import two_level_groups
from tests.rank_pool import shared_groups
from tests.service_process import ServiceProcess
from tests.training.harness import make_documents, write_dataset
from trainer.attention import AttentionLayer, joint_checks, kernel_check, pack, select_backend
from trainer.attention import startup_check as check
from trainer.attention.joint_checks import JointChecks
from trainer.attention.kernels.flash4 import Flash4Kernel
from trainer.attention.layer import options_of
from trainer.loader import Loader
from trainer.runtime import comparable_cost, require_attention, set_up

FULL, CAPPED = AttentionLayer(2, 1, 8), AttentionLayer(2, 1, 8, window=4096, softcap=2.0)
BF16 = {"dtype": torch.bfloat16}
BOTH = "fa3", "fa4"


@contextlib.contextmanager
def machine(*installed, capability=HOPPER, seconds=None, spoil=None):
    """`spoil` ails rank 1 alone. Gives the GPU, and a function that lists the warnings so far."""
    with (
        flash_double.cuda_kernel_on_cpu(*installed, capability=capability) as gpu,
        mock.patch.object(check, "PACKS", check.PACKS[:1]),
        mock.patch.object(Flash4Kernel, "document_counts", (2,)),
        mock.patch.object(joint_checks._log, "log") as log,
    ):
        gpu.seconds_per_pair |= seconds or {}
        gpu.spoil = spoil if dist.get_rank() == 1 else None
        yield gpu, lambda: [c.args[2] for c in log.call_args_list if c.args[0] == logging.WARNING]


def versions_that_run(gpu, layer, backend):
    gpu.calls.clear()
    Pack([21, 6], 2, heads=(2, 1), widths=(8, 8), **BF16, **options_of(layer)).verify(
        shared_groups([1, 2])[2], backend
    )
    return set(gpu.calls)


def choose(installed, layers=(FULL,), kernel=None, **options):
    """The versions that each layer then runs on, and the warnings. Or the error."""
    if isinstance(installed, list):
        installed = installed[dist.get_rank()]
    with machine(*installed, **options) as (gpu, warnings):
        try:
            groups = shared_groups([1, 2])
            backend = select_backend("auto", groups, **BF16, layers=layers, kernel=kernel)
        except InputError as error:
            return str(error), []
        return [versions_that_run(gpu, layer, backend) for layer in layers], warnings()


def agreed(results):
    (choice, warnings), (same, others) = results
    assert choice == same and not others
    return choice, "\n".join(warnings)


@pytest.mark.parametrize(
    ("installed", "options", "versions"),
    [
        (BOTH, {}, [{3}, {3}]),
        (BOTH, {"seconds": {3: 3e-9}}, [{4}, {4}]),
        (BOTH, {"seconds": {2: 1e-10}}, [{2}, {3}]),  # version 2 has no soft cap
        (BOTH, {"capability": BLACKWELL}, [{4}, {4}]),
        (BOTH, {"kernel": "fa4"}, [{4}, {4}]),
    ],
)
def test_each_kind_of_layer_runs_on_its_fastest_kernel(ranks, installed, options, versions):
    assert agreed(ranks.run(2, choose, installed, (FULL, CAPPED), **options)) == (versions, "")


def crash(version, scores, causal):
    if version == 3:
        raise RuntimeError("no kernel image")


def wrong_in_rings(version, scores, causal):
    if version == 3 and not causal:
        scores *= 2


def wrong_on_blocks_of_its_own(version, scores, causal):
    if version == 4 and scores.shape[1:] == (kernel_check._QUERIES, kernel_check._KEYS):
        scores *= 2


@pytest.mark.parametrize(
    ("installed", "spoil", "version", "warning"),
    [
        ([BOTH, ["fa4"]], None, 4, "3 cannot be loaded on rank 1: it is not installed"),
        (BOTH, crash, 4, "3 failed its check at CP size 1 on rank 1: RuntimeError: no kernel"),
        (BOTH, wrong_in_rings, 4, "3 failed its check at CP size 2 on rank 0 and 1 more: its"),
        (("fa4",), wrong_on_blocks_of_its_own, 2, "4 failed its check on rank 1: its output"),
    ],
)
def test_a_kernel_that_fails_on_one_rank_is_left_by_all(ranks, installed, spoil, version, warning):
    choice, warnings = agreed(ranks.run(2, choose, installed, spoil=spoil))
    assert choice == [{version}]
    assert warning in warnings and "going on without it" in warnings
    assert ("much faster attention kernels" in warnings) == (version == 2)


@pytest.mark.parametrize(
    ("kernel", "installed", "options", "message"),
    [
        (
            "fa4",
            (),
            {},
            "it is not installed; install FlashAttention 4 with pip install 'dyncp[gpu]'",
        ),
        (
            "fa3",
            BOTH,
            {"capability": BLACKWELL},
            "does not run on a GPU of compute capability 10.0",
        ),
        ("fa3", BOTH, {"spoil": crash}, "no kernel image; choose another --attention-kernel"),
        ("cudnn", BOTH, {}, "Transformer Engine needs CUDA"),
        ("fa5", BOTH, {}, "no attention kernel 'fa5'; choose from fa2, fa3, fa3-hub, fa4, cudnn"),
    ],
)
def test_a_forced_kernel_never_falls_back(ranks, kernel, installed, options, message):
    assert message in agreed(ranks.run(2, choose, installed, kernel=kernel, **options))[0]


@pytest.mark.parametrize(
    ("options", "ways"),
    [
        ({}, ["'dyncp[gpu]'", "fa3-hub"]),
        ({"capability": BLACKWELL}, ["'dyncp[gpu]'"]),
        ({"capability": AMPERE}, []),
        ({"kernel": "fa2"}, []),
    ],
)
def test_a_gpu_with_a_faster_kernel_is_told_what_to_install(ranks, options, ways):
    choice, warnings = agreed(ranks.run(2, choose, (), **options))
    assert choice == [{2}]
    assert [way for way in ("'dyncp[gpu]'", "fa3-hub") if way in warnings] == ways


def choose_from_the_hub(kernel):
    """Only the download is replaced. It returns a package that has its operators in `_ops`."""
    import kernels as hub

    with machine() as (gpu, _), mock.patch.object(hub, "get_kernel", autospec=True) as download:
        build = flash_double.module("a_build")
        build |= flash_double.module("a_build._ops", ops=flash_double.version_3_operators(gpu))
        download.return_value = build["a_build"]
        sys.modules.update(build)
        try:
            groups = shared_groups([1, 2])
            backend = select_backend("torch", groups, **BF16, layers=[FULL], kernel=kernel)
        finally:
            del sys.modules["a_build"], sys.modules["a_build._ops"]
        return versions_that_run(gpu, FULL, backend), [c.args for c in download.call_args_list]


def test_the_hub_is_asked_only_on_request(ranks):
    pytest.importorskip("kernels")
    assert ranks.run(2, choose_from_the_hub, None) == [({2}, [])] * 2
    asked = [("kernels-community/flash-attn3",)]
    assert ranks.run(2, choose_from_the_hub, "fa3-hub") == [({3}, asked)] * 2


def choose_on_pipeline_stages():
    with machine(*BOTH) as (gpu, _):
        own = (FULL, CAPPED)[dist.get_rank()]
        backend = select_backend("torch", shared_groups([1, 2]), **BF16, layers=[own])
        return [versions_that_run(gpu, layer, backend) for layer in (FULL, CAPPED)]


def test_ranks_with_different_layers_choose_together(ranks):
    assert ranks.run(2, choose_on_pipeline_stages) == [[{3}, {3}]] * 2


def run_a_layer_that_was_not_described():
    pack._warn_of_undescribed.cache_clear()
    with machine(*BOTH) as (gpu, _), mock.patch.object(pack._log, "warning") as warning:
        backend = select_backend("torch", shared_groups([1, 2]), **BF16, layers=[FULL])
        layers = replace(FULL, scale=0.3), replace(FULL, window=5)
        versions = [versions_that_run(gpu, layer, backend) for layer in layers]
    return versions, [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_a_kernel_runs_no_kind_of_layer_that_it_was_not_checked_on(ranks):
    versions, (warning,) = ranks.run(2, run_a_layer_that_was_not_described)[0]
    assert versions == [{3}, {2}]
    assert warning.startswith("layers with 2 query and 1 key heads of size 8, a window run on fa2")


def choose_beside_transformer_engine(name, its_flops):
    measure = JointChecks.measure

    def measured(checks, title, *arguments):
        return its_flops if title == "Transformer Engine" else measure(checks, title, *arguments)

    with machine("fa4"), te_double.installed(), mock.patch.object(JointChecks, "measure", measured):
        return select_backend(name, shared_groups([1, 2]), **BF16, layers=[FULL]).kernel


@pytest.mark.parametrize(
    ("name", "its_flops", "kernel"),
    [("auto", 1e15, "cudnn"), ("auto", 1, "fa4"), ("te", 1, "cudnn")],
)
def test_auto_takes_transformer_engine_only_if_it_is_no_slower(ranks, name, its_flops, kernel):
    assert ranks.run(2, choose_beside_transformer_engine, name, its_flops) == [kernel] * 2


SHAPE = ModelShape.from_config(
    {"model_type": "qwen3", "vocab_size": 64, "hidden_size": 16, "intermediate_size": 32}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "num_hidden_layers": 3}
    | {"layer_types": ["full_attention"] + 2 * ["sliding_attention"]}
    | {"sliding_window": 64, "use_sliding_window": True}
)


def launch(settings=None, **options):
    groups = options.pop("groups", None) or shared_groups([1, 2])
    return set_up(SHAPE, settings, hardware="h100", groups=groups, **BF16, **options)


def priced(seconds):
    with machine("fa4", seconds={4: seconds}) as (gpu, _), launch() as runtime:
        gpu.seconds_per_pair[2] = 1e-12  # too late for the kinds of layer that have their kernel
        require_attention(runtime, [FULL, replace(FULL, sinks=True), CAPPED])
        versions = [versions_that_run(gpu, layer, runtime.backend) for layer in (FULL, CAPPED)]
        return runtime.cost, comparable_cost(runtime, runtime.cost), versions


def test_plans_are_priced_with_the_measured_rate(ranks):
    """The double takes `seconds` for each head's pair of tokens, in forward and in backward."""
    on_paper = derive_cost(SHAPE, "h100", kernel="fa4")
    for seconds in 2e-9, 5e-10:
        (cost, comparable, versions), same = ranks.run(2, priced, seconds)
        assert (cost, comparable, versions) == same and versions == [{4}, {4}]
        each_layer = 2 * FULL.heads * seconds / 2  # a causal mask leaves half of the square
        assert cost.per_token_squared == pytest.approx(each_layer, rel=0.05)
        assert cost.window_per_token_squared == pytest.approx(2 * each_layer, rel=0.05)
        assert comparable == on_paper


def plans_of_a_launch(address, seconds, state=None, kernel=None):
    """The predicted seconds of each step from where it starts, and its state after the first."""
    settings, predicted = Settings(attention_kernel=kernel), {}
    with machine("fa4", seconds={4: seconds}), launch(settings) as runtime:
        spec = JobSpec(BatchSpec(2, epochs=1), runtime.topology, runtime.cost)
        with SchedulerClient(address) as client, Loader(spec, client, runtime=runtime) as loader:
            if state:
                loader.load_state_dict(json.loads(state))
            states = []
            for step in loader:
                predicted[step.iteration] = step.summary.predicted_seconds
                states.append(json.dumps(loader.state_dict()))
    return predicted, states[0]


def test_a_resume_keeps_the_measured_rate_unless_its_kernel_is_another(ranks, tmp_path):
    data = write_dataset(tmp_path / "data.arrow", make_documents([60, 3, 17, 40, 9, 31]))
    with ServiceProcess(data) as service:

        def run(*arguments):
            return ranks.run(2, plans_of_a_launch, service.address, *arguments)[0]

        whole, state = run(2e-9)
        assert run(1e-9)[0][1] < whole[1]
        resumed, later_state = run(1e-9, state)
        assert resumed == {1: whole[1], 2: whole[2]}
        assert run(5e-10, later_state)[0] == {2: whole[2]}
        assert run(2e-9, state, "fa2")[0][1] > whole[1]


def bytes_per_hop(per_node, policy=None, backend="te"):
    groups = two_level_groups(per_node) if per_node else shared_groups([1, 2, 4])
    options = {"groups": groups, "ranks_per_node": per_node or 4, "attention_backend": backend}
    with te_double.installed():
        try:
            with launch(Settings(recompute_policy=policy), **options) as runtime:
                rate = runtime._setup.hardware.in_node_bandwidth
                return round(runtime.cost.hop_per_token_in_node * rate)
        except InputError as error:
            return str(error)


def test_the_ring_that_runs_the_longest_samples_is_priced(ranks):
    """16 values travel twice in 16 bits. Their gradients take 16 in its ring, and 32 in ours."""
    assert ranks.run(4, bytes_per_hop, None) == [16 * (2 + 2 + 2)] * 4
    assert ranks.run(4, bytes_per_hop, 2) == [16 * (2 + 2 + 4)] * 4


def test_kept_attention_needs_our_own(ranks):
    assert ranks.run(4, bytes_per_hop, None, "keep-attention", "auto") == [16 * (2 + 2 + 4)] * 4
    (message,) = set(ranks.run(4, bytes_per_hop, None, "keep-attention"))
    assert "cannot keep the output of Transformer Engine's attention" in message


def test_a_forced_kernel_is_priced_as_in_a_dry_run():
    model = MODELS["llama3-8b"]
    for forced, kernel in ("fa3-hub", "fa3"), ("cudnn", "cudnn"):
        cost = derive_cost(model, "h100", settings=Settings(attention_kernel=forced))
        assert cost == derive_cost(model, "h100", kernel=kernel) != derive_cost(model, "h100")
