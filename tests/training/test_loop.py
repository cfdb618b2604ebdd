"""The loop's updates, validation and outputs."""

import re

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.training.harness import (
    SMALL,
    all_weights,
    job_flags,
    make_documents,
    mixed_lengths,
    read_metrics,
    run_first_step,
    run_training,
    run_with_own_flags,
    words,
    write_dataset,
)
from tests.training.reference import Reference

DOCUMENTS = make_documents(mixed_lengths(2, 24))


@pytest.mark.parametrize(
    ("world", "layout"),
    [(2, ""), (2, "--performance-mode"), (2, "--fsdp"), (4, "--pipeline-model-parallel-size 2")],
)
def test_steps_and_validation_match_plain_adamw(ranks, tmp_path, world, layout):
    held_out = make_documents([40, 7, 1, 12] * 3, seed=3)
    job = words(job_flags(tmp_path, DOCUMENTS, cap=24), SMALL, layout)
    weights = all_weights(ranks.run(world, run_first_step, job))
    argv = words(
        job,
        "--train-iters 4 --lr 0.01 --lr-warmup-iters 2 --lr-decay-style linear --min-lr 0.002",
        "--clip-grad 0.3 --weight-decay 0.1 --eval-interval 3",
        ["--valid-data-path", write_dataset(tmp_path / "valid.arrow", held_out)],
        ["--metrics-file", tmp_path / "metrics.jsonl"],
    )
    assert ranks.run(world, run_training, argv) == [None] * world
    records = read_metrics(tmp_path / "metrics.jsonl")
    assert ["valid_loss" in record for record in records] == [False, False, True, True]

    reference = Reference(weights)
    groups = [{"params": [w], "weight_decay": 0.1 * (w.ndim > 1)} for w in reference.w.values()]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for record, lr in zip(records, [0.005, 0.01, 0.01, 0.006], strict=True):
        logged, gradients = reference.step(DOCUMENTS)
        norm = torch.nn.utils.get_total_norm(gradients.values()).item()
        assert norm > 0.3
        for group, (name, weight) in zip(adam.param_groups, reference.w.items(), strict=True):
            weight.grad, group["lr"] = gradients[name] * 0.3 / norm, lr
        adam.step()
        expected = {"loss": logged["loss"], "grad_norm": norm, "lr": lr}
        if "valid_loss" in record:
            expected["valid_loss"] = reference.step(held_out)[0]["loss"]
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=1e-9)
        assert record["tokens"] == sum(len(tokens) for tokens, _ in DOCUMENTS)


def test_cut_tokens_are_counted_and_tensorboard_is_written(ranks, tmp_path):
    argv = words(
        job_flags(tmp_path, make_documents([4, 2, 3, 1]), cap=24),
        "--seq-length 3 --overlong truncate --tensorboard-dir",
        [tmp_path / "board", "--metrics-file", tmp_path / "metrics.jsonl"],
    )
    assert ranks.run(2, run_training, argv) == [None, None]
    (record,) = read_metrics(tmp_path / "metrics.jsonl")
    assert (record["tokens"], record["truncated_tokens"]) == (9, 1)
    (event,) = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("loss")
    assert event.value == np.float32(record["loss"])


def test_a_diverged_run_stops_on_all_ranks_and_keeps_its_good_steps(ranks, tmp_path):
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=24), "--save", tmp_path / "saved")
    argv += words("--lr 1e5 --lr-warmup-iters 1000 --weight-decay 1 --train-iters 99")
    for fault in ranks.run(2, run_training, argv):
        at = re.search(r"gradient's norm is .* iteration (\d+);.*--skip-iterations \1$", fault)[1]
    assert [path.name for path in (tmp_path / "saved").iterdir()] == [f"iter_{int(at):07d}"]


def test_a_metrics_file_never_overwrites_something_else(ranks, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("precious\n")
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=24), "--metrics-file", notes)
    assert all("other than metrics" in fault for fault in ranks.run(2, run_training, argv))
    assert notes.read_text() == "precious\n"


def test_a_rank_with_other_trainer_flags_is_named(ranks, tmp_path):
    job = words(job_flags(tmp_path, DOCUMENTS, cap=24))
    for fault in ranks.run(3, run_with_own_flags, [job, job, [*job, "--fsdp"]]):
        assert "rank 2 has --use-torch-fsdp2 = True where rank 0 has False" in fault


@pytest.mark.parametrize(
    ("world", "flags", "message"),
    [
        (3, "--tensor-model-parallel-size 2", "tensor 2 × pipeline 1 = 2 does not divide the 3"),
        (3, "--num-experts 4 --expert-model-parallel-size 2", "(tensor 1 × pipeline 1) = 3"),
        (4, "--tensor-model-parallel-size 4", "--num-query-groups 2 is not a multiple of"),
        (3, "--pipeline-model-parallel-size 3", "--num-layers 2 is not a multiple of"),
        (2, "--expert-model-parallel-size 2", "needs --num-experts"),
        (2, "--num-experts 3 --expert-model-parallel-size 2", "--num-experts 3 is not a multiple"),
        (2, "--num-experts 2 --tensor-model-parallel-size 2", "add --sequence-parallel"),
        (2, "--mtp-num-layers 1 --pipeline-model-parallel-size 2", "does not combine"),
        (2, "--sequence-packing-scheduler dp_balanced --context-parallel-size 3", "not divide"),
        (2, "--sequence-packing-scheduler dp_balanced --hybrid-context-parallel", "contradicts"),
        (2, "--scheduler-addr 127.0.0.1:1", "exactly one of"),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(ranks, tmp_path, world, flags, message):
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=99), flags)
    assert all(message in fault for fault in ranks.run(world, run_training, argv))


def test_a_megatron_command_line_carries_over(ranks, tmp_path):
    argv = words(
        "--sft --mock-data --calculate-per-token-loss --dataloader-type single",
        "--cuda-graph-impl none --dynamic-context-parallel --context-parallel-size 2",
        "--sequence-packing-scheduler default_dynamic_cp --min-dynamic-context-parallel-size 2",
        "--max-seqlen-per-dp-cp-rank 64 --seq-length 128 --global-batch-size 8 --train-iters 2",
        ["--metrics-file", tmp_path / "metrics.jsonl"],
    )
    assert ranks.run(2, run_training, argv) == [None, None]
    records = read_metrics(tmp_path / "metrics.jsonl")
    assert [(r["samples"], list(r["tokens_by_cp_size"])) for r in records] == [(8, ["2"])] * 2
