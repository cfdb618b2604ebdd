"""Derived costs against the operations that torch counts in a real model."""

from dataclasses import astuple, replace

import pytest

from scheduler_service.costs import (
    DEFAULT_COST,
    HARDWARE,
    MODELS,
    Lora,
    ModelShape,
    Settings,
    derive_cost,
    forward_only,
)
from scheduler_service.costs.derivation import cost_of, model_flops
from scheduler_service.costs.setup import Setup
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology, microbatch_seconds

LLAMA = MODELS["llama3-8b"]
CONFIG = {"model_type": "llama", "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 8}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 48}
TOKENS = 40


def counted(settings, *, backward=True):
    """Operations in linear layers, and in attention's whole square, by torch's own counter."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils import flop_counter

    config = transformers.AutoConfig.for_model(**CONFIG, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if settings.recompute:
        enable = getattr(model, "activation_checkpointing_enable", None)  # the newer name
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if settings.lora:
        peft = pytest.importorskip("peft")
        model.enable_input_require_grads()
        lora = peft.LoraConfig(r=settings.lora.rank, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    # The counter knows these kernels only under their names on a GPU.
    aten = torch.ops.aten
    flash = {
        aten._scaled_dot_product_flash_attention_for_cpu: flop_counter.sdpa_flop_count,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            flop_counter.sdpa_backward_flop_count
        ),
    }
    mapping = {
        op: lambda *shapes, count=count, tensors=tensors, **_: count(*shapes[:tensors])
        for (op, count), tensors in zip(flash.items(), (3, 4), strict=True)
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        logits = model(torch.zeros(1, TOKENS, dtype=torch.long)).logits
        if backward:
            logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    return counts[aten.mm], sum(counts.get(op, 0) for op in flash)


def priced(cost):
    """The same two counts. A causal kernel skips half of the square."""
    cpu = HARDWARE["cpu"]
    linear = cost.per_token * TOKENS * cpu.matmul_flops
    return linear, 2 * cost.per_token_squared * TOKENS**2 * cpu.attention_flops


@pytest.mark.parametrize("settings", [Settings(), Settings(recompute=True), Settings(lora=Lora(4))])
def test_a_training_pass_is_priced_at_the_operations_that_it_runs(settings):
    cost = derive_cost(ModelShape.from_config(CONFIG), "cpu", settings=settings)
    assert priced(cost) == pytest.approx(counted(settings))


def test_a_forward_pass_is_priced_at_the_operations_that_it_runs():
    shape, forward = ModelShape.from_config(CONFIG), counted(Settings(), backward=False)
    assert priced(forward_only(derive_cost(shape, "cpu"))) == pytest.approx(forward)
    useful = 3 * (forward[0] + forward[1] / 2)
    assert model_flops(shape, Settings(recompute=True), TOKENS, TOKENS**2) == pytest.approx(useful)


def test_the_ring_moves_what_the_backend_sends():
    """In units of one token's keys and values in bfloat16, over all 32 layers."""

    def units(**options):
        cost = derive_cost(LLAMA, "h100", **options)
        return cost.hop_per_token_across_nodes * 40e9 / (32 * 8 * 2 * 128 * 2)

    again = Settings(recompute=True)
    assert [units(kernel="cudnn"), units(), units(settings=again)] == pytest.approx([3, 4, 5])


def test_the_kernel_changes_attention_alone():
    hardware = replace(HARDWARE["h100"], kernel_flops={"fa2": 100e12, "fa3": 400e12})
    setups = (Setup(LLAMA, hardware, Settings(), Topology(1), kernel) for kernel in ("fa2", "fa3"))
    slow, fast = map(cost_of, setups)
    assert slow.per_token_squared == pytest.approx(4 * fast.per_token_squared)
    assert replace(fast, per_token_squared=slow.per_token_squared) == slow


def test_fsdp_traffic_bounds_a_small_microbatch_and_hides_behind_a_large_one():
    topology = Topology(32, sync="lockstep")

    def seconds(tokens, sharding, **more):
        settings = Settings(sharding=sharding, **more)
        cost = derive_cost(LLAMA, "h100", settings=settings, topology=topology)
        return microbatch_seconds([tokens], 0, 1, topology, cost)

    assert seconds(1, "fsdp") == pytest.approx(0.2, rel=0.1)  # 8 bytes a weight, over 8 cards
    assert seconds(1, "fsdp", lora=Lora(8)) < 0.55 * seconds(1, "fsdp")
    assert seconds(1, "optimizer") < 0.02 < seconds(1, "hybrid") < seconds(1, "fsdp")
    assert seconds(8192, "fsdp") < 1.03 * seconds(8192, "none")


@pytest.mark.parametrize("name", ["gpt-oss-20b", "gemma3-27b", "qwen3.5-9b", "nemotron-h-8b"])
def test_only_layers_of_full_attention_pay_for_the_square_and_the_ring(name):
    shape = MODELS[name]
    full = sum(bool(n.attention and not n.attention.window) for n in shape.decoder.layers)
    cost, plain = derive_cost(shape, "h100"), derive_cost(ModelShape(*astuple(shape)[:6]), "h100")
    for term in ("per_token_squared", "hop_per_token_in_node"):
        assert getattr(cost, term) / getattr(plain, term) == pytest.approx(full / shape.layers)
    assert cost.per_exchange and (cost.window or cost.exchange_per_token_in_node)


def test_a_window_wider_than_the_sample_costs_what_full_attention_does():
    shapes = [ModelShape.from_config(CONFIG | {"sliding_window": w}) for w in (None, 8000, 100)]
    costs = [derive_cost(shape, "cpu") for shape in shapes]
    full, wide, narrow = (microbatch_seconds([8000], 0, 1, Topology(1), c) for c in costs)
    assert wide == pytest.approx(full) and narrow < full / 5


def test_tensor_peers_split_the_work_but_keep_a_whole_kv_head():
    split = derive_cost(LLAMA, "h100", tensor_parallel_size=16)
    pairs = zip(astuple(DEFAULT_COST)[:6], astuple(split)[:6], strict=True)
    assert [whole / part for whole, part in pairs] == pytest.approx([16, 16, 1, 1, 8, 8])


@pytest.mark.parametrize(
    ("hardware", "options", "message"),
    [
        ("tpu", {}, "choose from a100"),
        ("h100", {"tensor_parallel_size": 3}, "3 does not divide the model's 32"),
        ("a100", {"kernel": "fa3"}, "choose from fa2, cudnn"),
    ],
)
def test_bad_choices_are_refused(hardware, options, message):
    with pytest.raises(InputError, match=message):
        derive_cost(LLAMA, hardware, **options)
