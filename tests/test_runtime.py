"""The one set-up, as a user's own loop meets it."""

import argparse
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import transformers

import dyncp
from dyncp.rollouts import RolloutLoader, Rollouts
from tests.rollouts.cases import fault_of
from tests.training.harness import make_documents, words, write_dataset

CONFIG = transformers.MistralConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    sliding_window=8,
)
SHAPE = dyncp.ModelShape.from_config(CONFIG.to_dict())
SHARDED = dyncp.Settings(sharding="fsdp", recompute=True)

LATE_IMPORT = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
from dyncp import CpGroups
CpGroups([1])
"""


def python(program, **environment):
    inherited = {name: value for name, value in os.environ.items() if "NCCL" not in name}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_importing_dyncp_orders_nccls_launches_unless_the_user_chose():
    program = "import dyncp, os; print(os.environ['NCCL_LAUNCH_ORDER_IMPLICIT'])"
    assert python(program).stdout == "1\n"
    assert python(program, NCCL_LAUNCH_ORDER_IMPLICIT="0").stdout == "0\n"


def test_groups_warn_if_that_came_after_the_process_group():
    assert "import dyncp first" in python(LATE_IMPORT).stderr


def describe(**arguments):
    with (
        dyncp.set_up(CONFIG, SHARDED, **arguments) as runtime,
        RolloutLoader(runtime=runtime) as loader,
    ):
        (microbatch,) = loader.plan(Rollouts([[1, 2, 3]]))
        assert microbatch.layout.backend is runtime.backend
        return runtime.topology, runtime.cost, runtime.backend.kernel, runtime.memory_bytes


def test_the_model_and_its_settings_decide_topology_cost_and_memory(ranks, tmp_path):
    topology, cost, kernel, memory = ranks.run(2, describe, max_tokens_per_rank=64)[0]
    assert (topology.sync, topology.cp_sizes, kernel) == ("lockstep", (1, 2), "cpu")
    assert cost == dyncp.derive_cost(SHAPE, "cpu", settings=SHARDED, topology=topology)

    dyncp.save_cost_file(tmp_path / "cost.json", measured := replace(cost, per_hop=7.0))
    arguments = {"max_tokens_per_rank": "auto", "cost": tmp_path / "cost.json"}
    topology, cost, _, most = ranks.run(2, describe, **arguments)[0]
    assert cost == measured and topology.max_tokens_per_rank >= 1024 and most > memory


def budget_without_recompute(dtype):
    deep = transformers.MistralConfig(**CONFIG.to_dict() | {"num_hidden_layers": 16})
    model = transformers.AutoModelForCausalLM.from_config(deep, dtype=dtype)
    settings = dyncp.Settings(recompute_policy="planned", precision="bf16")
    with dyncp.set_up(model, settings) as runtime:
        return runtime.memory_bytes, runtime.topology.recompute_budgets[0]


def test_a_model_in_bfloat16_is_sized_for_its_narrower_hidden_states(ranks):
    narrow, wide = (ranks.run(1, budget_without_recompute, n)[0] for n in ("bfloat16", "float32"))
    assert narrow[0] < wide[0] and narrow[1] < wide[1]


def set_up_badly():
    runtime, by_hand = dyncp.set_up(), dyncp.Topology(2, sync="lockstep", recompute_budgets=(8, 16))
    own = 64 + int(os.environ["RANK"])
    return [
        fault_of(dyncp.set_up, max_tokens_per_rank="auto"),
        fault_of(dyncp.set_up, "a name"),
        fault_of(dyncp.set_up, CONFIG, max_tokens_per_rank=own),
        fault_of(dyncp.set_up, CONFIG, cost="absent.json" if own == 65 else None),
        fault_of(dyncp.set_up, None, dyncp.Settings(recompute_policy="planned")),
        fault_of(dyncp.set_up, CONFIG, recompute_budgets=(8, 16)),
        fault_of(dyncp.set_up, None, SHARDED, recompute_budgets=(8, 16), sync="lockstep"),
        fault_of(RolloutLoader, by_hand, runtime=runtime),
    ]


def test_bad_arguments_are_refused_on_every_rank(ranks):
    messages = ["needs to know the model", "shape of a str", "per_rank = 65", "absent.json"]
    messages += ["derives its token budgets from the model", "2 entries, and the model 2 layers"]
    messages += ["need recompute_by_round=True"] * 2
    for faults in ranks.run(2, set_up_badly):
        for fault, message in zip(faults, messages, strict=True):
            assert message in fault


def loop_from_flags(argv):
    parser = argparse.ArgumentParser()
    dyncp.add_loader_arguments(parser)
    with dyncp.Loader.from_args(parser.parse_args(argv), model=CONFIG, settings=SHARDED) as loader:
        return loader.spec


def test_flags_and_a_model_give_a_loader_the_same_set_up(ranks, tmp_path):
    data = write_dataset(tmp_path / "data.arrow", make_documents([30, 7, 19, 4]))
    argv = words("--data-path", data, "--global-batch-size 2 --max-seqlen-per-dp-cp-rank auto")
    spec = ranks.run(2, loop_from_flags, argv)[0]
    assert (spec.topology, spec.cost) == ranks.run(2, describe, max_tokens_per_rank="auto")[0][:2]


@pytest.mark.parametrize(
    "settings",
    [
        dyncp.Settings(recompute=True),
        dyncp.Settings(lora=dyncp.Lora(1)),
        dyncp.Settings(recompute=True, lora=dyncp.Lora(1)),
    ],
)
def test_a_forward_pass_costs_the_same_however_the_job_trains(settings):
    shape = dyncp.MODELS["qwen3-8b"]
    plain = dyncp.forward_only(dyncp.derive_cost(shape, "h100"))
    cost = dyncp.derive_cost(shape, "h100", settings=settings)
    other = dyncp.forward_only(cost, settings=settings, shape=shape)
    for name in ("per_token", "per_token_squared", "per_hop", "per_microbatch"):
        assert getattr(other, name) == pytest.approx(getattr(plain, name), rel=1e-3), name
