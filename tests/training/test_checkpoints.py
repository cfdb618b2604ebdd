import json
import shutil
from pathlib import Path

import pytest

from tests.training.harness import (
    SMALL,
    job_flags,
    make_documents,
    read_metrics,
    run_training,
    run_with_own_flags,
    words,
    write_dataset,
)

DOCUMENTS = make_documents([90, 3, 17, 40, 9, 31, 1, 22, 14, 5, 28, 55, 47])
SCHEDULE = "--lr-warmup-iters 2 --lr-decay-style cosine --lr-decay-iters 6"
EXPERTS = "--num-experts 4"
TENSOR = "--tensor-model-parallel-size 2 --sequence-parallel"
PIPELINE = "--pipeline-model-parallel-size 2"


@pytest.fixture
def run(ranks, tmp_path):
    def run(world, *flags, metrics="metrics.jsonl"):
        job = job_flags(tmp_path, DOCUMENTS, cap=48, batch=5)
        argv = words(job, SMALL, SCHEDULE, "--metrics-file", tmp_path / metrics, *flags)
        faults = ranks.run(world, run_training, argv)
        assert faults == [None] * world or None not in faults
        return faults[0] or read_metrics(tmp_path / metrics)

    return run


def assert_same_run(ours, theirs):
    assert [record["iteration"] for record in ours] == list(range(len(theirs)))
    for key in ("loss", "grad_norm", "lr", "tokens"):
        assert [r[key] for r in ours] == pytest.approx([r[key] for r in theirs], rel=1e-9)


def test_stopped_on_4_ranks_and_resumed_on_3(run, tmp_path):
    unbroken = run(4, "--train-iters 6", metrics="unbroken.jsonl")
    assert len(run(4, "--train-iters 3 --save", tmp_path / "saved")) == 3
    assert_same_run(run(3, "--train-iters 6 --load", tmp_path / "saved"), unbroken)


@pytest.mark.slow
def test_a_checkpoint_moves_between_layouts(run, tmp_path):
    unbroken = run(2, EXPERTS, "--train-iters 7", metrics="unbroken.jsonl")
    saved = ["--save", tmp_path / "saved", "--load", tmp_path / "saved"]
    layouts = [
        (4, TENSOR),
        (4, f"{PIPELINE} --performance-mode"),
        (8, f"{TENSOR} {PIPELINE} --expert-model-parallel-size 2"),
        (3, "--use-torch-fsdp2"),
        (4, f"--use-torch-fsdp2 {TENSOR} --expert-model-parallel-size 2 --performance-mode"),
        (4, "--expert-model-parallel-size 4"),
        (2, ""),
    ]
    for done, (world, layout) in enumerate(layouts):
        records = run(world, EXPERTS, layout, saved, "--train-iters", done + 1)
    assert_same_run(records, unbroken)


@pytest.mark.parametrize(
    ("world", "layout"),
    [(3, "--use-torch-fsdp2"), (2, "--expert-model-parallel-size 2")],
)
@pytest.mark.slow
def test_a_sharded_state_is_saved_in_the_background(run, tmp_path, world, layout):
    saved = "--save-interval 1 --async-save --save", tmp_path / "saved"
    unbroken = run(world, EXPERTS, layout, "--train-iters 3", *saved)
    resumed = run(2, EXPERTS, "--train-iters 3 --load", tmp_path / "saved" / "iter_0000001")
    assert_same_run(resumed, unbroken)


def test_a_resume_rewrites_the_metrics_that_it_repeats(run, tmp_path):
    unbroken = run(2, "--train-iters 5 --save-interval 2 --save", tmp_path / "saved")
    names = sorted(path.name for path in (tmp_path / "saved").iterdir())
    assert names == ["iter_0000002", "iter_0000004", "iter_0000005"]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 5, "lo')
    resumed = run(2, "--train-iters 5 --load", tmp_path / "saved" / "iter_0000002")
    assert [record["loss"] for record in resumed] == [record["loss"] for record in unbroken]


def test_finetune_takes_the_weights_alone(run, tmp_path):
    whole = "--global-batch-size 13 --train-iters"
    unbroken = run(2, whole, 3, "--save-interval 2 --save", tmp_path / "saved")
    flags = ["--finetune --seed 5 --lr 0.1 --load", tmp_path / "saved" / "iter_0000002"]
    (record,) = run(3, whole, 1, flags, metrics="new.jsonl")
    assert (record["iteration"], record["loss"]) == (0, pytest.approx(unbroken[2]["loss"], 1e-9))
    flags += ["--save", tmp_path / "tuned"]
    run(2, whole, 2, flags, metrics="new.jsonl")
    restarted = run(2, whole, 3, flags, metrics="restarted.jsonl")
    assert [record["iteration"] for record in restarted] == [2]


def test_a_bad_validation_row_loses_no_training(run, tmp_path):
    bad = write_dataset(tmp_path / "bad.arrow", [([1, 300], [True, True])])
    fault = run(2, "--train-iters 3 --valid-data-path", bad, "--save", tmp_path / "saved")
    assert "token id 300" in fault
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["iter_0000003"]


def test_a_second_epoch_can_follow_a_full_last_batch(run, tmp_path):
    saved = ["--global-batch-size 13 --save", tmp_path / "saved", "--load", tmp_path / "saved"]
    run(2, saved, "--epochs 1")
    assert [record["samples"] for record in run(2, saved, "--epochs 2")] == [13, 13]


def test_a_folder_that_ranks_do_not_share_is_refused_before_training(ranks, tmp_path):
    job = words(job_flags(tmp_path, DOCUMENTS, cap=48), "--save")
    argv = [[*job, str(tmp_path / node)] for node in ("one", "other")]
    assert all("which all must share" in fault for fault in ranks.run(2, run_with_own_flags, argv))


def test_refusals_name_their_cause(run, tmp_path):
    saved = tmp_path / "saved"
    assert "no checkpoint in" in run(2, "--load", saved)
    run(2, "--train-iters 2 --save", saved)
    assert "num_layers = 2, and this one has 3" in run(2, "--num-layers 3 --load", saved)
    assert "--lr 0.003, and this run has 0.1" in run(2, "--lr 0.1 --load", saved)
    overridden = run(2, "--lr 0.1 --override-opt-param-scheduler --train-iters 3 --load", saved)
    assert overridden[2]["lr"] == 0.1
    assert "has trained 2 iterations" in run(2, "--train-iters 1 --load", saved)
    assert "iter_0000002 is ahead of this run" in run(2, "--save", saved)
    assert "cannot write checkpoints in" in run(2, "--save", tmp_path / "data.arrow")

    manifest = saved / "iter_0000002" / "dyncp.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "checkpoint format 99" in run(2, "--load", saved)


def test_format_1_still_loads(ranks, tmp_path):
    """The stored files must never be written again: they stand for what users have on disk."""
    stored = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    argv = words(
        (stored / "flags.txt").read_text(),
        ["--data-path", stored / "data.arrow", "--load", stored],
        ["--metrics-file", tmp_path / "metrics.jsonl"],
    )
    assert ranks.run(1, run_training, argv) == [None]
    losses = [record["loss"] for record in read_metrics(tmp_path / "metrics.jsonl")]
    assert losses == pytest.approx(json.loads((stored / "later_losses.json").read_text()), rel=1e-9)
