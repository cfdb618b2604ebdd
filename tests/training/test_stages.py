"""`--new-stage` in the trainer, and `new_stage=True` in one's own loop."""

import json
import shutil
from pathlib import Path

import pytest

from scheduler_service.data import Batches, BatchSpec
from scheduler_service.errors import InputError
from tests.data.files import load
from tests.training.harness import (
    SMALL,
    job_flags,
    make_documents,
    read_metrics,
    run_training,
    words,
    write_dataset,
)
from tests.training.test_loader import fault_of, make_loader, own_rows

LENGTHS = [40, 3, 17, 40, 9, 31, 2, 22, 14, 5, 28, 45]
FORMAT_1 = Path(__file__).with_name("format_1")
SHORT = "--seq-length 16 --overlong truncate"


@pytest.fixture
def run(ranks, tmp_path):
    def run(*flags, load="saved", save="saved", world=1):
        job = job_flags(tmp_path, make_documents(LENGTHS), cap=48, batch=2)
        metrics = tmp_path / f"{save}.jsonl"
        folders = "--load", tmp_path / load, "--save", tmp_path / save, "--metrics-file", metrics
        fault = ranks.run(world, run_training, words(job, SMALL, *folders, *flags))[0]
        return fault or read_metrics(metrics)

    return run


def column(records, key):
    return [record[key] for record in records]


def test_a_stage_carries_on_the_weights_the_moments_the_cursor_and_the_schedule(run):
    """No row reaches the new limit, so the run must equal one that had no second stage."""
    schedule = "--lr-warmup-iters 3 --lr-decay-style cosine --lr-decay-iters 8"
    unbroken = run(schedule, "--train-iters 8", load="whole", save="whole")
    run(schedule, "--train-iters 2")
    second = schedule, "--seq-length 48 --train-iters 8"
    assert "begin a new stage with --new-stage" in run(*second)
    staged = run(*second, "--new-stage", world=2)
    assert column(staged, "stage") == [1, 1, 2, 2, 2, 2, 2, 2]
    for key in ("loss", "grad_norm", "lr", "tokens", "data.arrow/epochs"):
        assert column(staged, key) == pytest.approx(column(unbroken, key), rel=1e-9)
    assert staged[5]["data.arrow/epochs"] == 1


def test_the_same_commands_resume_their_stages_and_pass_over_those_that_are_done(run, tmp_path):
    stages = [
        (SHORT, "--train-iters 2"),
        ("--new-stage --train-tokens 150 --lr 0.01 --lr-warmup-iters 2",),
        ("--new-stage --train-tokens 150 --lr 0.01 --lr-decay-style WSD --lr-wsd-decay-iters 2",),
    ]
    for flags in stages:
        unbroken = run(*flags, "--save-interval 1")
    second, third = ([r for r in unbroken if r["stage"] == number] for number in (2, 3))
    for records in (second, third):
        assert sum(column(records[:-1], "tokens")) < 150 <= sum(column(records, "tokens"))
    assert column(second, "lr")[:3] == [0.005, 0.01, 0.01]
    assert column(third, "lr") == [0.01] * (len(third) - 1) + [0.005]

    for path in sorted((tmp_path / "saved").iterdir())[second[0]["iteration"] + 1 :]:
        shutil.rmtree(path)  # as if it had been killed after the second stage's first step
    assert "stage 2 stopped before iteration 3 of" in run(*stages[2])
    for flags in stages[:2]:
        assert isinstance(run(*flags, "--override-opt-param-scheduler"), list)
    assert "stage 3 was stopped before its first" in run(*stages[2], "--exit-duration-in-mins 1e-7")
    again = run(*stages[2])
    for key in ("loss", "lr", "stage", "data.arrow/epochs"):
        assert column(again, key) == column(unbroken, key)


def test_a_stage_in_its_own_folder_branches_from_any_checkpoint_and_resumes_there(run, tmp_path):
    assert "for --new-stage to go on from" in run("--new-stage")
    run(SHORT, "--train-iters 3 --save-interval 1")
    branch = {"load": "saved/iter_0000001", "save": "branch"}
    assert "has trained 1 iterations" in run("--new-stage --train-iters 1", **branch)
    first = run("--new-stage --train-iters 4 --save-interval 1", **branch)
    assert column(first, "iteration") == [1, 2, 3]
    fault = run("--new-stage --train-iters 9 --seed 1", **branch)
    assert "not of this stage. It had seed = 1234, and this command has 1." in fault

    for name in ("iter_0000003", "iter_0000004"):
        shutil.rmtree(tmp_path / "branch" / name)
    slower = "--new-stage --train-iters 4 --lr 0.001"
    again = run(slower, "--override-opt-param-scheduler", **branch)
    assert column(again, "lr") == [0.003, 0.001, 0.001] and column(again, "stage") == [2] * 3
    assert again[1]["loss"] == first[1]["loss"] and run(slower, **branch) == again
    run(SHORT, "--train-iters 3 --metrics-file", tmp_path / "branch.jsonl")  # which is done
    assert read_metrics(tmp_path / "branch.jsonl") == again


def test_a_script_cannot_lose_a_stage_without_a_word(run, tmp_path):
    run("--train-tokens 100 --save-interval 1")
    assert "give another --seed" in run("--new-stage --train-tokens 100", save="more")

    last = max((tmp_path / "saved").iterdir())
    stopped = "--new-stage --train-tokens 200 --exit-duration-in-mins 1e-7"
    assert "stage 2 was stopped before its first" in run(stopped, load=last)

    shutil.rmtree(last)  # so the first stage was interrupted
    decay = "--new-stage --train-tokens 100 --lr-decay-style linear --override-opt-param-scheduler"
    assert "It had schedule.lr_decay_style = constant" in run(decay, save="decayed")
    assert "stage 1 stopped before" in run(decay, "--train-iters 9")


def test_a_stable_rate_may_go_on_for_longer_until_its_decay_has_begun(run):
    wsd = "--lr-decay-style WSD --lr-wsd-decay-iters 2 --save-interval 2"
    run(wsd, "--train-iters 4")
    assert "--lr-decay-iters 4, and this run has 6" in run(wsd, "--train-iters 6")
    longer = run(wsd, "--train-iters 6", load="saved/iter_0000002", save="longer")
    assert column(longer, "lr") == [0.003, 0.003, 0.003, 0.0015]


def test_the_metrics_give_each_datasets_share_and_validation_ignores_the_blend(run, tmp_path):
    fives = write_dataset(tmp_path / "fives.arrow", make_documents([5] * 4))
    tens = write_dataset(tmp_path / "tens.arrow", make_documents([10] * 8))
    valid = "--valid-data-path", tmp_path / "data.arrow", "--lr 0"
    blend = "--data-path 1", fives, 1, tens
    last = run(*blend, *valid, "--train-iters 2")[-1]
    assert (last["fives.arrow/token_share"], last["tens.arrow/epochs"]) == (1 / 3, 0.25)
    by_tokens = "--blend-by tokens --weight-long-rows 20 3 --train-tokens 200"
    later = run(*blend, *valid, "--new-stage", by_tokens)[-1]
    assert later["fives.arrow/token_share"] == pytest.approx(0.5, abs=0.03)
    assert later["valid_loss"] == last["valid_loss"]


def test_a_checkpoint_of_the_first_release_starts_a_new_stage(ranks, tmp_path):
    stored = (FORMAT_1 / "flags.txt").read_text(), "--data-path", FORMAT_1 / "data.arrow"
    flags = "--load", FORMAT_1, "--new-stage --seq-length 999 --metrics-file", tmp_path / "metrics"
    assert ranks.run(1, run_training, words(*stored, *flags)) == [None]
    records = read_metrics(tmp_path / "metrics")
    expected = json.loads((FORMAT_1 / "later_losses.json").read_text())
    assert column(records, "loss") == pytest.approx(expected, rel=1e-6)
    assert column(records, "stage") == [2] * len(expected)
    assert "trained_tokens" not in records[0]  # as that release did not count them


def read_stage(path, state, steps, *, take_back=False, new_stage=True, **batch):
    with make_loader(path, cap=64, batch=batch) as loader:
        if state:
            loader.load_state_dict(json.loads(state), new_stage=new_stage)
        rows = [own_rows(step) for _, step in zip(range(steps), loader, strict=False)]
        if take_back:
            loader.iteration -= 1
            rows.pop()
        stage_info = loader.stage, loader.stage_start, loader.stage_is_past
        return [row for step in rows for row in step], json.dumps(loader.state_dict()), stage_info


def test_an_own_loop_begins_and_resumes_a_stage_with_one_call(ranks, tmp_path):
    data = write_dataset(tmp_path / "data.arrow", make_documents(LENGTHS))
    short = {"global_batch_size": 2, "seq_length": 8, "overlong": "truncate"}
    ((first, state, _),) = ranks.run(1, read_stage, data, None, 3, take_back=True, **short)
    assert json.loads(state)["stages"][0]["used"][0]["samples"] == 4
    (fault,) = ranks.run(1, fault_of, read_stage, data, state, 1, new_stage=False)
    assert "new_stage=True" in fault
    ((second, state, stage_info),) = ranks.run(1, read_stage, data, state, 1)
    ((third, state, same),) = ranks.run(1, read_stage, data, state, 1)
    assert sorted(first + second + third) == list(range(12)) and stage_info == same == (2, 2, False)
    ((none, kept, stage_info),) = ranks.run(1, read_stage, data, state, 1, **short)
    assert (none, stage_info) == ([], (2, 2, True))
    assert json.loads(kept)["stages"] == json.loads(state)["stages"]


def spec_of_stage(path, state, **batch):
    with make_loader(path, cap=64, batch=batch) as loader:
        loader.load_state_dict(json.loads(state), new_stage=True)
        return loader.spec


def test_batches_list_a_later_stages_rows_from_a_loaders_spec(ranks, tmp_path):
    path = write_dataset(tmp_path / "data.arrow", make_documents(LENGTHS))
    ((_, state, _),) = ranks.run(1, read_stage, path, None, 2, global_batch_size=2)
    ((trained, _, _),) = ranks.run(1, read_stage, path, state, 1, global_batch_size=5)
    (spec,) = ranks.run(1, spec_of_stage, path, state, global_batch_size=5)
    batches = Batches([load(path)], [], spec.batch, stage=spec.stage)
    assert sorted(batches.batch(2).samples.rows.tolist()) == sorted(trained)
    with pytest.raises(InputError, match=r"stage is 2; pass `loader\.spec\.stage`"):
        Batches([load(path)], [], spec.batch, stage=2)


@pytest.mark.parametrize("saved", [FORMAT_1, FORMAT_1.parents[1] / "huggingface/format_2/full"])
def test_a_loaders_state_of_each_release_starts_a_stage_with_the_unused_rows(ranks, saved):
    state = json.loads((saved / "iter_0000002/dyncp.json").read_text())["loader"]
    data = load(path := FORMAT_1 / "data.arrow")
    batches = Batches([data], [], BatchSpec(**state["batch"]))
    used = [row for n in (0, 1) for row in batches.batch(n).samples.rows.tolist()]
    left = 2 * len(data) - len(used)  # of the second epoch, which it has begun
    batch = {"global_batch_size": left, "seed": 7, "seq_length": 4, "overlong": "truncate"}
    ((rows, _, stage_info),) = ranks.run(1, read_stage, path, json.dumps(state), 1, **batch)
    assert sorted(used + rows) == sorted([*range(len(data))] * 2) and stage_info == (2, 2, False)
