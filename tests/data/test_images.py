"""Batches and plans of prepared data with images, beside a plain walk along each row."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from scheduler_service.cli import main
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import Batches, BatchSpec, DataSource, open_dataset
from scheduler_service.data.sampling.batches import taken_under
from scheduler_service.data.sampling.stage import DatasetCursor, Stage
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec
from scheduler_service.planning import Topology, plan_batch
from scheduler_service.schedule import Schedule
from tests.data.files import write_arrow
from tests.huggingface.vision import make_vlm
from tests.prepare.images import chat, prepare, save_processor, write_image

IMAGE_TOKENS = 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    photo, random = write_image(folder / "a.png"), np.random.default_rng(0)

    def turns():
        return chat(*[photo] * random.integers(4), "w" * random.integers(1, 30))

    rows = [{"messages": [m for _ in range(n % 3 + 1) for m in turns()]} for n in range(24)]
    make_vlm("llava").config.save_pretrained(folder / "model")
    prepare(folder, rows, save_processor(folder / "model", "llava"))
    return folder


@pytest.fixture(scope="module")
def dataset(folder):
    return open_dataset(DataSource(str(folder / "chats.arrow")), cache_dir=folder / "cache")


def is_between_images(dataset, row, position):
    return (dataset.read(row).tokens[:position] < 0).sum() % IMAGE_TOKENS == 0


def pieces(dataset, row, start, stop, limit):
    """Each is the longest that ends outside an image."""
    while start < stop:
        ends = range(min(start + limit, stop), start, -1)
        end = next(end for end in ends if is_between_images(dataset, row, end))
        yield row, start, end - start
        start = end


def taken(batches, iterations):
    batches = [batches.batch(iteration).samples for iteration in iterations]
    return [s for b in batches for s in np.stack([b.rows, b.starts, b.lengths], 1).tolist()]


@pytest.mark.parametrize("limit", [16, 41, 90])
@pytest.mark.parametrize("weighted", [{}, {"long_rows_above": 100, "long_rows_weight": 1.0}])
def test_no_cut_falls_inside_an_image(dataset, limit, weighted):
    whole = [list(pieces(dataset, row, 0, n, limit)) for row, n in enumerate(dataset.lengths)]
    expected = {"split": [s for row in whole for s in row], "truncate": [row[0] for row in whole]}
    for overlong, samples in expected.items():
        spec = BatchSpec(len(samples), seq_length=limit, overlong=overlong, **weighted)
        batches = Batches([dataset], (), spec)
        assert sorted(map(tuple, taken(batches, [0]))) == samples
        trained = sum(length for *_, length in samples)
        assert batches.batch(0).truncated_tokens == dataset.lengths.sum() - trained
        assert batches._usage(10**7)[0][0].tokens == pytest.approx(10**7 * trained, rel=1e-6)


def test_a_later_stage_splits_what_is_left_between_images_too(dataset):
    first = BatchSpec(50, seq_length=37, overlong="split")
    used = taken(Batches([dataset], (), first), [0])
    stage = Stage(2, 1, (DatasetCursor(0, (taken_under(first, 50),)),))
    later = Batches([dataset], (), BatchSpec(1, seq_length=58, overlong="split"), stage=stage)
    while sum(length for *_, length in used) < dataset.lengths.sum():
        used += taken(later, [len(used) - 49])
    tokens = [(row, at) for row, start, length in used for at in range(start, start + length)]
    assert sorted(tokens) == [(row, at) for row, n in enumerate(dataset.lengths) for at in range(n)]
    assert all(n <= 58 and is_between_images(dataset, row, start) for row, start, n in used)


def test_an_image_that_no_sample_can_hold_is_refused(dataset):
    with pytest.raises(InputError, match=r"chats.arrow, row \d+ has an image or video of more"):
        Batches([dataset], (), BatchSpec(1, seq_length=15, overlong="split"))


def test_a_blend_with_text_is_planned_with_each_samples_images(dataset, tmp_path):
    path = write_arrow(tmp_path / "text.arrow", {"input_ids": [[1] * 70] * 9})
    datasets = [open_dataset(DataSource(str(path)), cache_dir=tmp_path), dataset]
    topology = Topology(2, max_tokens_per_rank=200, max_patches_per_rank=200)
    cost = replace(DEFAULT_COST, per_patch=1e-3)
    spec = JobSpec(BatchSpec(20, seq_length=90, overlong="split"), topology, cost)
    planned = Schedule(datasets, spec).plan(0)
    samples = planned.samples
    spans = zip(samples.datasets, samples.rows, samples.starts, samples.lengths, strict=True)
    counts = [(datasets[d].read(*span).tokens < 0).sum() // IMAGE_TOKENS for d, *span in spans]
    patches = [[16] * count for count in counts]
    assert planned.plan == plan_batch(samples.lengths, topology, cost, patches=patches)
    assert planned.summary.images == sum(counts) > 0
    with pytest.raises(
        InputError, match=r"sample at chats.arrow, row \d+ has \d+ tokens and images"
    ):
        Schedule(datasets, replace(spec, topology=replace(topology, max_patches_per_rank=40)))
    with pytest.raises(InputError, match="cannot be planned for a pipeline"):
        Schedule(datasets, replace(spec, topology=replace(topology, sync="pipeline")))


def test_a_dry_run_counts_the_towers_time_and_memory(folder, dataset, capsys):
    def plan(flags):
        words = f"plan {folder}/chats.arrow --ranks 2 --global-batch-size 24 --iterations 1"
        code = main(f"{words} --cache-dir {folder}/cache {flags}".split())
        output = capsys.readouterr()
        return output.err if code else output.out

    assert "the data has images; give --model" in plan("")
    assert "no vision tower" in plan("--vision-tower frozen")
    model = f"--model {folder}/model --vision-tower"
    trained, frozen = (json.loads(plan(f"{model} {each} --json")) for each in ("trained", "frozen"))
    images = sum((dataset.read(row).tokens < 0).sum() for row in range(24)) // IMAGE_TOKENS
    assert (trained["lengths"]["images"], trained["lengths"]["patches"]) == (images, 16 * images)
    assert trained["dynamic"]["tower_share"] > 2 * frozen["dynamic"]["tower_share"] > 0
    assert trained["max_patches_per_rank"] < frozen["max_patches_per_rank"]
    assert trained["memory"]["optimizer_bytes"] > frozen["memory"]["optimizer_bytes"]
    recommended = plan(f"{model} lora --lora-rank 2 --recommend")
    assert "in the vision tower" in recommended and "--vision-tower lora" in recommended
    tight = f"{model} trained --max-seqlen-per-dp-cp-rank"
    refusal = plan(f"{tight} {dataset.lengths.max() // 2 + 2}")
    advised = re.search(r"patches take the memory of .*-per-dp-cp-rank to (\d+) or more", refusal)
    assert json.loads(plan(f"{tight} {advised[1]} --json"))["max_patches_per_rank"]
