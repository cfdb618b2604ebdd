"""The loss by dataset and by position, and validation at its own length, one sample at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from scheduler_service.data import Row, Samples
from scheduler_service.planning import Topology
from tests.huggingface.models import save_model
from tests.huggingface.reference import Reference as Transformers
from tests.training.harness import (
    SMALL,
    all_weights,
    make_documents,
    read_metrics,
    run_first_step,
    run_training,
    words,
    write_dataset,
)
from tests.training.reference import Reference
from tests.training.test_gradients import FSDP, MTP, PIPELINE, SEQUENCE, TENSOR
from trainer.app.loss_breakdown import LossBins
from trainer.loader.packing import Packer
from trainer.transforms import ALONE

DATASETS = {"books": make_documents([261, 129, 1]), "web": make_documents([128, 9, 30], seed=1)}
SPANS = {"1-127": range(1, 128), "128-255": range(128, 256), "256-511": range(256, 512)}


def blend(folder):
    paths = [write_dataset(folder / f"{name}.arrow", rows) for name, rows in DATASETS.items()]
    job = words("--data-path", 1, paths[0], 1, paths[1], "--valid-data-path", paths)
    return words(job, "--global-batch-size 6 --max-seqlen-per-dp-cp-rank 140 --lr 0")


def builtin_losses(ranks, world, argv):
    reference = Reference(all_weights(ranks.run(world, run_first_step, argv)))
    return lambda tokens, mask: reference.document(torch.tensor(tokens), torch.tensor(mask))[0][
        "loss"
    ]


def targets_of(losses, limit=None):
    """(dataset, position in the sample, loss) of each."""
    return [
        (f"{name}.arrow", position, loss)
        for name, rows in DATASETS.items()
        for tokens, mask in rows
        if len(tokens) > 1
        for position, loss in zip(
            [n for n, is_target in enumerate(mask[:limit]) if n and is_target],
            losses(tokens[:limit], mask[:limit]).tolist(),
            strict=True,
        )
    ]


def assert_parts(record, prefix, kind, targets, tolerance):
    parts = {}
    for dataset, position, loss in targets:
        span = next(name for name, span in SPANS.items() if position in span)
        parts.setdefault(dataset if kind == "dataset" else span, []).append(loss)
    means = {name: sum(each) / len(each) for name, each in parts.items()}
    assert record[f"{prefix}loss_by_{kind}"] == pytest.approx(means, rel=tolerance)
    assert record[f"{prefix}targets_by_{kind}"] == {name: len(each) for name, each in parts.items()}


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (2, MTP),
        pytest.param(4, SEQUENCE, marks=pytest.mark.slow),
        pytest.param(4, TENSOR, marks=pytest.mark.slow),
        pytest.param(4, PIPELINE, marks=pytest.mark.slow),
        pytest.param(2, f"{FSDP} --model", marks=pytest.mark.slow),
    ],
)
def test_each_part_is_the_mean_over_its_targets(ranks, tmp_path, world, flags):
    if flags.endswith("--model"):
        argv = words(blend(tmp_path), "--fp64", flags, save_model(tmp_path / "model", "llama"))
        reference, tolerance = Transformers(tmp_path / "model"), 1e-6
        targets = targets_of(lambda *document: -reference.log_probs(*document))
    else:
        argv, tolerance = words(blend(tmp_path), SMALL, flags), 1e-9
        targets = targets_of(builtin_losses(ranks, world, argv))
    argv += words("--train-iters 2 --metrics-file", tmp_path / "metrics")
    assert ranks.run(world, run_training, argv) == [None] * world
    first, last = read_metrics(tmp_path / "metrics")
    assert set(first["tokens_by_cp_size"]) >= {"2"} and len(first["loss_by_position"]) == 3
    for record in (first, last):  # each batch is the whole of both datasets
        assert_parts(record, "", "dataset", targets, tolerance)
        assert_parts(record, "", "position", targets, tolerance)
    assert_parts(last, "valid_", "position", targets, tolerance)


def test_adding_a_microbatch_reads_no_value_from_the_device():
    meta = torch.device("meta")  # its tensors have no values, so any read would raise
    packed = Packer(Topology(1), meta).pack([Row(np.arange(200), None)], ALONE)
    samples = Samples(*(np.array([value]) for value in (1, 0, 0, 200)))
    sums = torch.zeros(LossBins.size(2), dtype=torch.float64, device=meta)
    LossBins(sums).add(replace(packed, samples=samples), torch.zeros(200, device=meta))
    assert sums._version == 4  # losses and counts, by position and by dataset


def test_validation_at_its_own_length_is_the_same_whatever_the_stage(ranks, tmp_path):
    job = words(blend(tmp_path), SMALL)
    targets = targets_of(builtin_losses(ranks, 2, job), limit=150)
    job += words("--train-iters 1 --metrics-file", tmp_path / "metrics")

    def validate(*flags):
        assert ranks.run(2, run_training, words(job, *flags)) == [None] * 2
        return read_metrics(tmp_path / "metrics")[0]

    stages = "--seq-length 16 --overlong split", "--seq-length 270 --seed 1234 --no-shuffle"
    record = validate(stages[0], "--eval-seq-length 150")
    assert record["valid_loss"] == pytest.approx(sum(t[2] for t in targets) / len(targets), 1e-9)
    assert_parts(record, "valid_", "position", targets, 1e-9)

    part = "--eval-seq-length 150 --eval-iters 1 --eval-global-batch-size 2"
    short, long = validate(stages[0], part), validate(stages[1], part, "--global-batch-size 1")
    assert short["valid_loss"] == pytest.approx(long["valid_loss"], 1e-9)
    assert short["valid_targets_by_position"] != record["valid_targets_by_position"]

    argv = words(job, stages[0], "--eval-seq-length 150 --max-seqlen-per-dp-cp-rank 16")
    (fault, _) = ranks.run(2, run_training, argv)
    assert "in the validation set books.arrow" in fault and "--seq-length 32" in fault
    assert fault.endswith("give --eval-seq-length in place of --seq-length")
