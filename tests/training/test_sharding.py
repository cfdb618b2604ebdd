"""Every way of sharding gives one process's gradients and updates, and reads its checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.training.harness import (
    SMALL,
    all_weights,
    assert_matches,
    cp_sizes_used,
    job_flags,
    make_documents,
    read_metrics,
    words,
)
from tests.training.reference import Reference
from tests.training.sharding import (
    EXPERT_PARALLEL,
    FSDP,
    HYBRID,
    OPTIMIZER,
    UPDATES,
    real_counts,
    run_updates,
    train_on_nodes,
    update_alone,
)

DOCUMENTS = make_documents([93, 43, 23, 22, 21, 20, 19, 1, 2])
EXPERTS = "--num-experts 4"
SEQUENCE = "--tensor-model-parallel-size 2 --sequence-parallel"
RECOMPUTE = "--recompute-activations"


@pytest.fixture
def check(ranks, tmp_path):
    def check(world, *flags):
        argv = words(job_flags(tmp_path, DOCUMENTS, cap=24), SMALL, UPDATES, *flags)
        results = ranks.run(world, run_updates, argv)
        first = [result.first for result in results]
        reference = Reference(all_weights(first))
        assert_matches(first, *update_alone(reference.w, lambda: reference.step(DOCUMENTS)))
        torch.testing.assert_close(all_weights(results), reference.w, rtol=0, atol=1e-11)
        return results

    return check


@pytest.mark.parametrize(
    ("flags", "sync", "held"),
    [
        (OPTIMIZER, "free", 1 / 4),
        (f"{HYBRID} {RECOMPUTE}", "lockstep", 1 / 2),
        (f"{EXPERTS} {EXPERT_PARALLEL} {OPTIMIZER} {RECOMPUTE}", "lockstep", 1 / 4),
    ],
)
def test_three_updates_match_one_process(check, flags, sync, held):
    results = check(4, flags)
    assert cp_sizes_used([result.first for result in results]) == {1, 2, 4}
    assert len(real_counts(results)) > 1
    for result in results:
        assert (result.sync, result.held) == (sync, pytest.approx(held, abs=0.01))
        # Once for each layer and once for the rest, however many microbatches there are.
        assert result.reductions_across_nodes == (3 if HYBRID in flags else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (3, f"{OPTIMIZER} --mtp-num-layers 1 --performance-mode --max-seqlen-per-dp-cp-rank 32"),
        (4, f"{OPTIMIZER} {SEQUENCE} --max-seqlen-per-dp-cp-rank 48"),
        (4, f"{OPTIMIZER} --pipeline-model-parallel-size 2 --max-seqlen-per-dp-cp-rank 48"),
        (4, f"{HYBRID} {EXPERTS} {EXPERT_PARALLEL}"),
        (4, f"{HYBRID} {SEQUENCE} --max-seqlen-per-dp-cp-rank 48"),
        (4, f"{FSDP} {EXPERTS} {EXPERT_PARALLEL} {RECOMPUTE}"),
    ],
)
def test_sharding_combines_with_the_other_layouts(check, world, flags):
    check(world, flags)


@pytest.mark.slow
def test_a_checkpoint_moves_between_all_kinds_of_sharding(ranks, tmp_path):
    job = words(job_flags(tmp_path, DOCUMENTS, cap=24, batch=4), SMALL, EXPERTS)
    job += words("--valid-data-path", tmp_path / "data.arrow", "--eval-iters 1 --eval-interval 1")
    saved = words("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    layouts = [OPTIMIZER, HYBRID, f"{FSDP} {EXPERT_PARALLEL}", ""]
    runs = [
        words(job, saved, layout, "--metrics-file", tmp_path / "moved", "--train-iters", done + 1)
        for done, layout in enumerate(layouts)
    ]
    runs.append(words(job, "--metrics-file", tmp_path / "unbroken", "--train-iters 4"))
    assert ranks.run(4, train_on_nodes, *runs) == [[None] * 5] * 4
    moved, unbroken = (read_metrics(tmp_path / name) for name in ("moved", "unbroken"))
    for key in ("loss", "grad_norm", "valid_loss"):
        assert [r[key] for r in moved] == pytest.approx([r[key] for r in unbroken], rel=1e-9)


def test_format_1_loads_into_the_new_layouts(ranks, tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    job = words((stored / "flags.txt").read_text(), "--data-path", stored / "data.arrow")
    runs = [
        words(job, "--load", stored, layout, "--metrics-file", tmp_path / layout)
        for layout in (OPTIMIZER, HYBRID)
    ]
    assert ranks.run(4, train_on_nodes, *runs) == [[None, None]] * 4
    expected = json.loads((stored / "later_losses.json").read_text())
    for layout in (OPTIMIZER, HYBRID):
        losses = [record["loss"] for record in read_metrics(tmp_path / layout)]
        assert losses == pytest.approx(expected, rel=1e-9)
