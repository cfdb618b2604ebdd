"""Packs with images and video get the gradients of one sample at a time, in both towers."""

import contextlib
import functools
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from scheduler_service.architectures import Unsupported
from scheduler_service.costs import Settings
from scheduler_service.data import Row, Samples
from scheduler_service.data.visuals import Visual, patches_of
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology, plan_batch
from scheduler_service.prefix_finding import find_prefixes
from scheduler_service.schedule import slice_in_memory
from tests.huggingface.families import VISION
from tests.huggingface.models import SMALL, make_model
from tests.huggingface.reference import assert_close
from tests.huggingface.test_families import arithmetic
from tests.huggingface.vision import BY_FRAME, IMAGE, VIDEO, make_vlm, model_inputs
from tests.rank_pool import shared_groups
from tests.training.harness import whole
from trainer.agreement import Agreement
from trainer.huggingface import PackedCausalLM
from trainer.huggingface.adapter import Adapter
from trainer.huggingface.parts import decoder_layers
from trainer.loader.core import LoaderCore
from trainer.loader.packing import Packer
from trainer.loader.revisions import Revision, Revisions
from trainer.losses.terms import RouterLossConfig
from trainer.runtime import set_up
from trainer.sharding import whole_weights
from trainer.transforms import ALONE

CPU = torch.device("cpu")
# A long video among images; one image that spans ranks; several images; one; and none.
MIXED = [
    [4, (2, 2), 3, (5, 2, 2), 2, (1, 3), 5],
    [2, (5, 6), 4],
    [(1, 1), (2, 1), 3],
    [3, (1, 2), 2],
]
MIXED += [[9], [21], [1], [14]]
ONE_IMAGE, NO_IMAGE = [[2, (1, 2), 3], [12], [17], [8], [20]], [[12], [5]]
STEPS = [MIXED, ONE_IMAGE, NO_IMAGE]
ONE_VIDEO = [[2, (1, 1, 1), 3], [12], [17], [8], [20]]  # so the tower makes its second pass alone
BUDGETS = {"llava": 132, "llava_onevision": 88, "llava_next_video": 160}

decoded = []  # on this rank, as (sample, visual, piece)


def row_of(inputs, number=0, loss_mask=None, digest=None):
    """Each visual's pieces are cut from the processor's batch."""
    tokens, found = inputs["input_ids"][0].numpy(), []
    for token, name in ((IMAGE, "pixel_values"), (VIDEO, "pixel_values_videos")):
        if name not in inputs:
            continue
        grids = inputs.get("video_grid_thw" if token == VIDEO else "image_grid_thw")
        sizes = [1] * len(inputs[name]) if grids is None else grids.prod(1).tolist()
        positions = np.flatnonzero(tokens == token)
        positions = np.split(positions, np.cumsum(sizes)[:-1] * len(positions) // sum(sizes))
        for index, pixels in enumerate(inputs[name].split(sizes)):
            grid = None if grids is None else tuple(grids[index].tolist())
            if token == VIDEO and not grid:
                pixels = pixels[0]
            steps = grid[0] if grid else len(pixels)
            others = {n: inputs[n][index : index + 1] for n in ["image_sizes"] if n in inputs}
            others |= {n: inputs[n] for n in ["batch_num_images"] if n in inputs}
            others = others if token == IMAGE else {}
            cut, label = pixels.chunk(steps), (number, len(found))

            def load(pieces, cut=cut, label=label, others=others):
                decoded.extend((*label, piece) for piece in pieces)
                return {"pixel_values": torch.cat([cut[piece] for piece in pieces]), **others}

            patches = (grid[1] * grid[2],) * steps if grid else (16,) * steps
            seconds = 1.5 if "second_per_grid_ts" in inputs and token == VIDEO else None
            options = grid, token == VIDEO, seconds, digest
            found.append(Visual(positions[index], patches, load, f"row {number}", *options))
    return Row(
        tokens, loss_mask, visuals=sorted(found, key=lambda visual: visual.token_positions[0])
    )


def steps_of(family):
    return [*STEPS, ONE_VIDEO] if family in BY_FRAME else STEPS


def adapted(family, tower):
    model = make_vlm(family).train()
    if tower == "lora":
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if tower == "frozen" and "language_model" not in name and "lm_head" not in name:
            parameter.requires_grad_(False)
        if tower == "projector" and "merger" not in name and "projector" not in name:
            parameter.requires_grad_(False)
    return model


def summed_loss(model, inputs, first_target=1):
    logits = model(**inputs, use_cache=False).logits[0, first_target - 1 : -1]
    return F.cross_entropy(logits, inputs["input_ids"][0, first_target:], reduction="sum")


def gradients_of(model):
    found = {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


@functools.cache
def one_at_a_time(family, tower):
    model, outcomes = adapted(family, tower), []
    for step in steps_of(family):
        samples = [model_inputs(family, parts, seed) for seed, parts in enumerate(step)]
        targets = sum(each["input_ids"].numel() - 1 for each in samples)
        with arithmetic(model, wide=True):
            loss = sum(summed_loss(model, each) for each in samples) / targets
            if loss.requires_grad:
                loss.backward()
        outcomes.append((loss.item(), gradients_of(model)))
    return outcomes


@functools.cache
def world_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


@contextlib.contextmanager
def planning(model, settings, budget):
    """Gives the runtime, and a function from rows to this rank's step."""
    ranks = dist.get_world_size()
    groups = shared_groups(Topology(ranks).cp_sizes)
    options = {"max_tokens_per_rank": -(-budget // ranks), "groups": groups}
    with set_up(model, settings, **options) as runtime:
        agreement, topology = Agreement(60), replace(runtime.topology, max_patches_per_rank=0)
        revisions = Revisions(Revision(0, 0, runtime.cost))
        core = LoaderCore(runtime, agreement, Packer(topology, CPU), revisions)

        def step_of(rows):
            lengths = np.array([len(row.tokens) for row in rows])
            samples = Samples(0 * lengths, np.arange(len(rows)), 0 * lengths, lengths)
            plan = plan_batch(
                lengths, topology, runtime.cost, patches=[patches_of(r.visuals) for r in rows]
            )
            own = slice_in_memory(plan, samples, ranks, groups.rank, 0)
            return core.step(0, lambda *_: (own, lambda some: [rows[n] for n in some.rows]))

        yield runtime, step_of
        agreement.close()


def trained(family, tower, wrapper, **settings):
    """For each step: this rank's share of the loss, the gradients, and what it decoded."""
    model = adapted(family, tower)
    if wrapper in ("fsdp", "whole"):
        for module in (*decoder_layers(model), model):
            fully_shard(module, mesh=world_mesh())
    sharding = {"fsdp": "fsdp", "whole": "optimizer"}.get(wrapper, "none")
    settings |= {"vision_tower": "trained" if tower == "projector" else tower}
    settings = Settings(sharding=sharding, precision="fp64", **settings)
    outcomes, budget = [], BUDGETS.get(family, 72)
    with planning(model, settings, budget) as (runtime, step_of), arithmetic(model, wide=True):
        packed = PackedCausalLM(model, balance="none", runtime=runtime)
        assert packed._adapter.settings == settings
        if wrapper.startswith("ddp"):
            packed = DistributedDataParallel(packed, find_unused_parameters=wrapper == "ddp_unused")
        for parts in steps_of(family):
            decoded.clear()
            step = step_of([row_of(model_inputs(family, p, n), n) for n, p in enumerate(parts)])
            total = 0.0
            with whole_weights(model) if wrapper == "whole" else contextlib.nullcontext():
                for mb in step:
                    defers = wrapper.startswith("ddp") and not mb.is_last
                    with packed.no_sync() if defers else contextlib.nullcontext():
                        loss = packed(mb).loss
                        (loss * mb.loss_scale).backward()
                    total += loss.item() / step.targets
            sizes = {mb.layout.group.size for mb in step.microbatches if mb.visuals}
            outcomes.append((total, gradients_of(model), list(decoded), sizes))
    return outcomes


def traced(*arguments, **settings):
    """The tests of compiling cover Inductor, which would take a minute here."""
    with torch.compiler.set_stance(force_backend="aot_eager"):
        return trained(*arguments, compile=True, **settings)


def check(ranks, world, family, tower, wrapper, run=trained, **settings):
    by_step = zip(*ranks.run(world, run, family, tower, wrapper, **settings), strict=True)
    for parts, outcomes, (loss, exact) in zip(
        steps_of(family), by_step, one_at_a_time(family, tower), strict=True
    ):
        losses, gradients, pieces, sizes = zip(*outcomes, strict=True)
        assert sum(losses) == pytest.approx(loss, rel=1e-10)
        # A key's bias has no gradient but rounding.
        exact = {name: each for name, each in exact.items() if "k_proj.bias" not in name}
        for found in gradients:
            assert_close({name: found[name] for name in exact}, exact, 1e-8)
            idle = {name for name in found if name not in exact and "k_proj.bias" not in name}
            assert not any(found[name].any() for name in idle)
            assert not idle or wrapper == "ddp" or (wrapper, tower) == ("ddp_unused", "projector")
        everywhere = [piece for own in pieces for piece in own]
        expected = sum((1, *part)[-3] for each in parts for part in each if type(part) is tuple)
        assert len(everywhere) == len(set(everywhere)) == expected
        for own in pieces:  # a video's are consecutive on each rank
            for _, run in itertools.groupby(own, lambda piece: piece[:2]):
                assert all(b[2] == a[2] + 1 for a, b in itertools.pairwise(run))
        if parts is MIXED:
            assert world in set().union(*sizes)
            assert all(any(sample == 0 for sample, *_ in own) for own in pieces)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("world", "family", "tower", "wrapper"),
    [
        (4, "qwen3_vl", "trained", "fsdp"),
        (4, "qwen3_vl", "trained", "ddp"),
        (2, "qwen3_5", "trained", "ddp_unused"),
        (2, "qwen2_5_vl", "lora", "fsdp"),
        (2, "llava", "frozen", "fsdp"),
        (1, "llava", "trained", "ddp_unused"),
        (2, "llava_onevision", "trained", "fsdp"),
        slow(4, "llava_onevision", "trained", "ddp_unused"),
        slow(3, "llava_onevision", "lora", "fsdp"),
        slow(4, "llava_next_video", "trained", "fsdp"),
        slow(2, "llava_next_video", "trained", "whole"),
        slow(1, "qwen3_vl", "trained", "fsdp"),
        slow(3, "qwen3_vl", "lora", "ddp"),
        slow(3, "qwen3_vl", "frozen", "ddp"),
        slow(2, "qwen3_vl", "projector", "ddp_unused"),
        slow(4, "qwen3_vl", "trained", "whole"),
        slow(2, "qwen3_vl_moe", "trained", "fsdp"),
        slow(3, "qwen3_5", "trained", "fsdp"),
        slow(4, "qwen2_5_vl", "trained", "ddp"),
        slow(3, "llava", "trained", "fsdp"),
        slow(4, "llava", "projector", "fsdp"),
    ],
)
def test_both_towers_get_the_gradients_of_one_sample_at_a_time(
    ranks, world, family, tower, wrapper
):
    check(ranks, world, family, tower, wrapper)


@pytest.mark.parametrize("policy", ["keep-attention", slow("full")])
def test_deeper_features_survive_recompute(ranks, policy):
    check(ranks, 2, "qwen3_vl", "trained", "fsdp", recompute_policy=policy)


@pytest.mark.slow
def test_both_passes_of_a_sharded_tower_survive_recompute(ranks):
    check(ranks, 2, "llava_next_video", "trained", "fsdp", recompute_policy="full")


@pytest.mark.slow
def test_deeper_features_survive_compiling(ranks):
    check(ranks, 2, "qwen3_vl", "trained", "ddp", traced, recompute_policy="keep-attention")


def alone(rows, prefixes=None):
    return Packer(Topology(1), CPU).pack(rows, ALONE, prefixes)


def test_recompute_covers_the_tower():
    model, calls = make_vlm("qwen3_vl").train(), []
    adapter = Adapter(model, None, RouterLossConfig(), None, Settings(recompute=True), images=True)
    model.model.visual.blocks[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    adapter.run(alone([row_of(model_inputs("qwen3_vl", MIXED[0]))]), "loss")[0].backward()
    assert len(calls) == 2


def test_samples_share_a_prefix_across_an_image_only_if_it_is_the_same_image():
    model = make_vlm("qwen3_vl")
    samples = [model_inputs("qwen3_vl", [3, (2, 2), 6], 0) for _ in range(4)]
    for number, each in enumerate(samples):
        each["input_ids"][0, -3:] = 10 + number
    samples[2]["pixel_values"] += 1
    samples[3]["pixel_values"] -= 1
    mask, digests = np.arange(15) >= 12, ["cat", "cat", "dog", None]
    rows = [row_of(each, 0, mask, digest) for each, digest in zip(samples, digests, strict=True)]
    prefixes = find_prefixes(rows)
    assert sorted(prefixes.shared) == [0, 3, 3, 11]
    with arithmetic(model, wide=True):
        sum(summed_loss(model, each, 12) for each in samples).backward()
        exact = gradients_of(model)
        PackedCausalLM(model, images=True)(alone(rows, prefixes)).loss.backward()
    assert_close(gradients_of(model), exact, 1e-8)

    by_tokens_alone = find_prefixes([Row(row.tokens, mask) for row in rows])
    with pytest.raises(InputError, match="begins differently"):
        alone(rows, by_tokens_alone)


def test_a_model_set_up_for_text_never_runs_its_tower_and_refuses_images():
    model = make_vlm("qwen3_vl")
    model.model.visual.register_forward_pre_hook(lambda *_: pytest.fail("the tower ran"))
    packed = PackedCausalLM(model)
    packed(alone([Row(np.arange(9), None)])).loss.backward()
    with pytest.raises(InputError, match=r"set up for text alone.*images=True"):
        packed(alone([row_of(model_inputs("qwen3_vl", MIXED[1]))]))


def test_the_tower_keeps_its_own_attention():
    model = make_vlm("llava")
    model.set_attn_implementation({"vision_config": "eager"})
    with PackedCausalLM(model, images=True).unpacked():
        assert model.config.text_config._attn_implementation == "sdpa"
        assert model.config.vision_config._attn_implementation == "eager"
    assert model.config.vision_config._attn_implementation == "eager"


def renamed(model):
    model.config.to_dict = lambda to_dict=model.config.to_dict: to_dict() | {"model_type": "other"}


def mixing_images(model):
    projector = model.model.multi_modal_projector
    projector.register_forward_hook(lambda _module, _inputs, out: out + 0.05 * out.mean(0))


def wrapping_its_forward(change):
    """The change is made only where the model's own forward pass gets pixels."""

    def spoil(model):
        def hook(_module, inputs, keywords):
            return inputs, change(keywords) if keywords.get(
                "pixel_values"
            ) is not None else keywords

        model.model.register_forward_pre_hook(hook, with_kwargs=True)

    return spoil


def with_other_positions(keywords):
    positions = torch.arange(keywords["input_ids"].size(1))
    return keywords | {"position_ids": positions.expand(3, 1, -1)}


@pytest.mark.parametrize(
    ("family", "spoil", "obstacle"),
    [
        ("gemma3", lambda _: None, "attention that goes both ways inside an image"),
        ("gemma3", renamed, "attention that goes both ways inside an image"),
        ("llava", mixing_images, "a way of taking images that a pack cannot follow: its image"),
        (
            "llava",
            wrapping_its_forward(lambda given: given | {"gates": torch.ones(3)}),
            r"an unknown input that comes with images \(gates\)",
        ),
        ("qwen3_vl", wrapping_its_forward(with_other_positions), "positions for images"),
        (
            "llava",
            lambda model: model.model.vision_tower.add_module("norm", torch.nn.BatchNorm2d(3)),
            "batch norm in its vision tower",
        ),
    ],
)
def test_a_model_that_would_be_wrong_on_images_is_refused_and_still_trains_on_text(
    family, spoil, obstacle
):
    model = make_vlm(family, torch.float32)
    spoil(model)
    with pytest.raises(Unsupported, match=obstacle):
        PackedCausalLM(model, images=True)
    assert PackedCausalLM(model)(alone([Row(np.arange(9, 20), None)])).loss.isfinite()


def test_smolvlms_architecture_is_refused_for_the_form_of_its_pixels():
    config = transformers.Idefics3Config(
        text_config=SMALL | {"model_type": "llama"}, vision_config=dict(VISION), pad_token_id=0
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with pytest.raises(Unsupported, match=r"takes pixels in an unknown form .*; train it on text"):
        PackedCausalLM(model, images=True)
    assert PackedCausalLM(model)(alone([Row(np.arange(9, 20), None)])).loss.isfinite()


def test_a_language_model_is_refused():
    with pytest.raises(Unsupported, match="AutoModelForImageTextToText"):
        PackedCausalLM(make_model("llama"), images=True)


def test_a_video_is_refused_by_a_model_that_has_no_way_to_take_it():
    packed = PackedCausalLM(make_vlm("llava", torch.bfloat16), images=True)
    row = row_of(model_inputs("llava", [2, (1, 1), 2]))
    with pytest.raises(Unsupported, match="no known way to take video"):
        packed(alone([row._replace(visuals=[replace(row.visuals[0], is_video=True)])]))


def test_a_video_is_refused_by_a_model_that_mixes_its_frames():
    model = make_vlm("llava_onevision", torch.float32)
    encode = model.model.get_video_features

    def mixing(pixels, **options):
        return encode(pixels + pixels.roll(1, 1), **options)

    model.model.get_video_features = mixing
    packed = PackedCausalLM(model, images=True)
    with pytest.raises(Unsupported, match="a pack cannot follow: its video"):
        packed(alone([row_of(model_inputs("llava_onevision", [2, (2, 1, 1)]))]))


def fault_of_too_few_placeholders(family, size, missing):
    """The sample fits one rank, so the other has no part in its pack."""
    model, rows = make_vlm(family), [row_of(model_inputs(family, p)) for p in ([2, size], [9])]
    (visual,) = rows[0].visuals
    visual = replace(visual, token_positions=visual.token_positions[missing:])
    rows[0] = rows[0]._replace(visuals=[visual])
    with planning(model, Settings(), 256) as (runtime, step_of):
        packed, step = PackedCausalLM(model, runtime=runtime, images=True), step_of(rows)
        with pytest.raises(InputError) as caught:
            packed(step.microbatches[0])
    return str(caught.value), step.microbatches[0].visuals is None


@pytest.mark.parametrize(
    ("family", "size", "missing", "features"),
    [
        ("llava", (1, 1), 1, 16),
        slow("qwen2_5_vl", (2, 2), 2, 4),
        slow("llava_next_video", (1, 1), 4, 52),
        slow("llava_onevision", (2, 1, 1), 1, 9),
    ],
)
def test_too_few_placeholders_are_an_error_on_all_ranks(ranks, family, size, missing, features):
    errors, has_no_image = zip(
        *ranks.run(2, fault_of_too_few_placeholders, family, size, missing), strict=True
    )
    words = f"{features} features for {features - missing} placeholders, those of row 0"
    assert all(words in error for error in errors) and any(has_no_image)


def fault_of_a_step(load):
    model, rows = make_vlm("qwen3_vl"), [row_of(model_inputs("qwen3_vl", p)) for p in ONE_IMAGE]
    rows[0] = rows[0]._replace(visuals=[replace(rows[0].visuals[0], load=load)])
    with planning(model, Settings(), 72) as (_, step_of), pytest.raises(InputError) as caught:
        step_of(rows)
    return str(caught.value)


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (lambda _: Path("absent.png").read_bytes(), "row 0 cannot be read: [Errno 2] No such file"),
        (
            lambda _: {"pixel_values": np.zeros((4, 24))},
            "row 0 has 4 patches, and was measured as 8",
        ),
        (
            lambda _: {"pixel_values": np.zeros((8, 24)), "image_grid_thw": [[1, 4, 2]]},
            "row 0 is 4 patches high, and was measured as 2",
        ),
    ],
)
def test_an_image_that_one_rank_cannot_load_is_an_error_on_all(ranks, load, words):
    assert all(words in said for said in ranks.run(2, fault_of_a_step, load))
