"""A vision tower's operations and bytes on paper, beside those of transformers' own modules."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from scheduler_service.costs import HARDWARE, Lora, ModelShape, Settings, derive_cost
from scheduler_service.costs.derivation import adapted_cost
from scheduler_service.costs.fitting import with_patch_budget
from scheduler_service.costs.memory import memory_of
from scheduler_service.costs.setup import Setup
from scheduler_service.costs.shape import tower_of
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology
from scheduler_service.planning.batch import budgets_with_images
from scheduler_service.planning.images import Images
from scheduler_service.planning.topology import fit_alone
from trainer.runtime import shape_of

transformers = pytest.importorskip("transformers")

TEXT = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
TEXT |= {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 128, "pad_token_id": 0}
QWEN = {"depth": 4, "hidden_size": 128, "intermediate_size": 448, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 256}
TOWERS = {
    "qwen3_vl": QWEN | {"deepstack_visual_indexes": [1, 2]},
    "qwen2_5_vl": QWEN | {"fullatt_block_indexes": [3], "window_size": 16},
    "llava": {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    | {"num_attention_heads": 2, "image_size": 64, "patch_size": 4},
}
SIDE = 16


def config_of(family):
    more = {"vision_feature_layer": -1} if family == "llava" else {}
    return transformers.AutoConfig.for_model(
        family, text_config=dict(TEXT), vision_config=dict(TOWERS[family]), **more
    )


def encoder(family, attention):
    """The model, and a function that encodes one image of `SIDE` by `SIDE` patches."""
    make = transformers.AutoModelForImageTextToText.from_config
    model = make(config_of(family), attn_implementation=attention).model
    inputs = torch.ones(SIDE * SIDE, 3 * 2 * 4 * 4), torch.tensor([[1, SIDE, SIDE]])
    inputs = (torch.ones(1, 3, 64, 64),) if family == "llava" else inputs

    def encode():
        output = model.get_image_features(*inputs, return_dict=True)
        deeper = [each for depth in output.get("deepstack_features") or () for each in depth]
        return sum(each.sum() for each in (*output.pooler_output, *deeper))

    return model, encode


@pytest.mark.parametrize("family", TOWERS)
def test_operations_are_those_that_torch_counts(family):
    tower, (model, encode) = tower_of(shape_of(config_of(family))), encoder(family, "eager")
    for kind in ("frozen", "trained"):
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(kind == "trained"):
            loss = encode()
            if loss.requires_grad:
                loss.backward()
        settings, patches = Settings(vision_tower=kind), SIDE * SIDE
        recomputed = replace(settings, recompute=True)  # which is no useful work
        expected = tower.model_flops(recomputed, patches, patches**2)
        assert counter.get_total_flops() == pytest.approx(expected, rel=0.01)
    real = sum(p.numel() for name, p in model.named_parameters() if "language" not in name)
    assert 1 <= tower.parameters / real < 1.003


@pytest.mark.parametrize("family", TOWERS)
def test_bytes_are_a_little_above_those_that_autograd_keeps(family):
    tower, (model, encode) = tower_of(shape_of(config_of(family))), encoder(family, "sdpa")
    kept, weights = {}, {p.untyped_storage().data_ptr() for p in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        encode()
    real = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    trained, frozen = (
        tower.patch_bytes(Settings(vision_tower=kind), 4, 4) for kind in ("trained", "frozen")
    )
    working = (trained - frozen) / tower.layers  # one more block's, which backward takes
    assert 1 <= (trained - working) * SIDE * SIDE / real < 1.15


def test_a_job_without_images_is_priced_as_if_the_model_had_no_tower():
    config = config_of("qwen3_vl").to_dict()
    whole, text = ModelShape.from_config(config), ModelShape.from_config(config["text_config"])
    assert derive_cost(whole, "h100") == derive_cost(text, "h100")
    setup = Setup(whole, HARDWARE["h100"], Settings(), Topology(8))
    assert with_patch_budget(setup) == setup
    assert memory_of(setup) == memory_of(replace(setup, shape=text))
    with pytest.raises(InputError, match="has no vision tower"):
        derive_cost(text, "h100", settings=Settings(vision_tower="frozen"))


def test_a_tower_that_learns_less_takes_less_time_and_memory():
    shape, found = shape_of(config_of("qwen3_vl")), []
    for kind in ("frozen", "lora", "trained"):
        settings = Settings(vision_tower=kind, lora=Lora(4))
        setup = with_patch_budget(Setup(shape, HARDWARE["h100"], settings, Topology(8)))
        cost = derive_cost(shape, "h100", settings=settings)
        measured = replace(cost, per_patch=0, per_patch_squared=0, per_token=3 * cost.per_token)
        assert adapted_cost(measured, setup).per_patch == pytest.approx(3 * cost.per_patch)
        found.append(
            (cost.per_patch, memory_of(setup).optimizer, setup.topology.max_patches_per_rank)
        )
    seconds, moments, patches = zip(*found, strict=True)
    assert seconds[0] < seconds[1] < seconds[2] and moments[0] < moments[1] < moments[2]
    assert patches[0] > 2 * patches[1]


@pytest.mark.parametrize("budget", [256, 512, 1024])
def test_a_short_budget_under_fsdp_is_advised_one_near_the_least_that_fits(budget):
    """The default config's embedding is so large that its gradient is the peak of a short pack."""
    shape = shape_of(transformers.Qwen3VLConfig())
    settings = Settings(sharding="fsdp", recompute_policy="full", vision_tower="trained")
    lengths, load = np.array([1500]), Images.of([[4096]], 1).load(np.array([0]), 1)

    def derived(tokens):
        topology = Topology(8, max_tokens_per_rank=tokens, sync="lockstep")
        return with_patch_budget(Setup(shape, HARDWARE["h100"], settings, topology)).topology

    (advised,) = budgets_with_images(lengths, load, derived(budget)).tolist()
    fitting = [fit_alone(derived(n), lengths, load)[0] for n in (budget, advised // 2, advised)]
    assert fitting == [False, False, True]
