import numpy as np
import pytest

from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import Batches, BatchSpec, DataSource, open_dataset, reopen_dataset
from scheduler_service.data.shard import Shard
from scheduler_service.errors import InputError
from scheduler_service.job import JobInfo, JobSpec
from scheduler_service.planning import Topology
from scheduler_service.schedule import Schedule
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from tests.data.files import ROWS, load, targets_of, tokens_of, with_lengths, write_arrow
from tests.prefix_trees import fewest_rows

PAIRS = {
    "chosen_input_ids": [[1, 2], [], [5, 6, 7]],
    "chosen_loss_mask": [[0, 1], [], [0, 0, 1]],
    "rejected_input_ids": [[1, 3, 4], [], [5, 8]],
    "rejected_loss_mask": [[0, 1, 1], [], [0, 1]],
}


def pairs_of(folder, lengths):
    sides = zip(("chosen_input_ids", "rejected_input_ids"), zip(*lengths, strict=True), strict=True)
    columns = {name: [[1] * length for length in side] for name, side in sides}
    return load(write_arrow(folder / "pairs.arrow", columns))


def test_a_pair_is_two_rows_with_masks_of_their_own(write):
    path = write(PAIRS)
    dataset = reopen_dataset(load(path).ref)
    assert tokens_of(dataset) == [[1, 2], [1, 3, 4], [5, 6, 7], [5, 8]]
    assert targets_of(dataset) == [[2], [3, 4], [7], [8]]
    assert (dataset.paired, dataset.skipped_rows, list(dataset.passed_over)) == (True, 1, [])
    assert dataset.locate(3).endswith(("row 2 (rejected)", "line 3 (rejected)"))
    one_side = load(path, "chosen_input_ids")
    assert not one_side.paired and one_side.ref.fingerprint != dataset.ref.fingerprint


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"rejected_input_ids": [[1], []]}, "row 1: one side is empty"),
        ({"chosen_seq_lengths": [[2], [1, 1]]}, "row 1: a side is packed"),
        ({"prompt_input_ids": [[1], [2]]}, "keeps its prompts in 'prompt_input_ids'"),
        ({"rejected_response_mask": [[1], [1]]}, "--mask-column rejected_response_mask"),
    ],
)
def test_what_is_not_a_whole_pair_is_refused(tmp_path, beside, message):
    columns = {"chosen_input_ids": [[1, 2], [3, 4]], "rejected_input_ids": [[5], [6]], **beside}
    with pytest.raises(InputError, match=message):
        load(write_arrow(tmp_path / "d.arrow", columns))


@pytest.mark.parametrize("size", [{"global_batch_size": 7}, {"global_batch_tokens": 150}])
def test_pairs_are_ordered_and_batched_as_single_rows_of_their_length(tmp_path, size):
    lengths = np.random.default_rng(0).integers(1, 40, (50, 2))
    spec = BatchSpec(**size, epochs=2)
    paired = Batches([pairs_of(tmp_path, lengths)] * 2, [1, 2], spec)
    single = Batches([with_lengths(tmp_path, lengths.sum(axis=1))] * 2, [1, 2], spec)
    assert paired.iterations == single.iterations
    for iteration in range(paired.iterations):
        samples, expected = paired.batch(iteration).samples, single.batch(iteration).samples
        assert samples.rows.tolist() == [2 * row + side for row in expected.rows for side in (0, 1)]
        assert samples.datasets.tolist() == expected.datasets.repeat(2).tolist()
        assert samples.lengths.tolist() == lengths[expected.rows].reshape(-1).tolist()


def test_the_length_policy_never_parts_a_pair(tmp_path):
    dataset = pairs_of(tmp_path, [(2, 3), (1, 5), (3, 1)])

    def whole_epoch(overlong):
        spec = BatchSpec(9, seq_length=3, overlong=overlong, shuffle=False, epochs=1)
        return Batches([dataset], [], spec).batch(0)

    cut, dropped = whole_epoch("truncate"), whole_epoch("drop")
    assert (cut.samples.lengths.tolist(), cut.truncated_tokens) == ([2, 3, 1, 3, 3, 1], 2)
    assert dropped.samples.rows.tolist() == [0, 1, 4, 5]
    assert (dropped.dropped_rows, dropped.dropped_tokens) == (2, 6)
    for overlong, message in {
        "error": r"row 1 \(rejected\) has 5",
        "split": "cannot be split",
    }.items():
        with pytest.raises(InputError, match=message):
            whole_epoch(overlong)
    with pytest.raises(InputError, match="blend pairs with pairs"):
        Batches([dataset, load(write_arrow(tmp_path / "d.arrow", ROWS))], [], BatchSpec(2))


def job(batch_size=16):
    return JobSpec(BatchSpec(batch_size), Topology(ranks=4, max_tokens_per_rank=32), DEFAULT_COST)


def test_a_rank_finds_each_chosen_sample_followed_by_its_rejected_one(tmp_path):
    lengths = np.random.default_rng(1).integers(1, 60, (11, 2))  # so a batch repeats some pairs
    schedule = Schedule([pairs_of(tmp_path, lengths.clip(max=56))], job())
    for iteration in range(3):
        plan, seen = schedule.plan(iteration), []
        for rank in range(4):
            for microbatch in plan.slice(rank).microbatches:
                rows = microbatch.samples.rows
                assert not (rows[::2] % 2).any() and rows[1::2].tolist() == (rows[::2] + 1).tolist()
                seen += rows.tolist() * (microbatch.first_rank == rank)
        assert sorted(seen) == sorted(schedule.batches.batch(iteration).samples.rows)


def test_a_pair_that_fits_no_group_is_refused_at_the_start(tmp_path):
    Schedule([pairs_of(tmp_path, [(64, 64), (3, 4)])], job())
    with pytest.raises(InputError, match=r"pair at pairs\.arrow, row 1.* 65 \+ 57 tokens"):
        Schedule([pairs_of(tmp_path, [(64, 64), (65, 57)])], job())  # padded to 72 + 64


def sharing(datasets, **batch):
    spec = JobSpec(BatchSpec(**batch), Topology(ranks=2), DEFAULT_COST, share_prefixes=True)
    return Schedule(datasets, spec)


@pytest.mark.parametrize("seq_length", [99, 7])
def test_the_index_knows_what_the_tokens_of_a_pair_share(write, seq_length):
    random, columns = np.random.default_rng(2), {name: [] for name in PAIRS}
    for _ in range(60):
        prompt = random.integers(3, size=random.integers(12)).tolist()
        for side in ("chosen", "rejected"):
            tokens = prompt + random.integers(3, size=random.integers(1, 5)).tolist()
            first = random.choice([0, len(prompt), len(prompt), len(prompt) // 2, len(tokens)])
            columns[f"{side}_input_ids"].append(tokens)
            columns[f"{side}_loss_mask"].append([int(n >= first) for n in range(len(tokens))])
    dataset = load(write(columns))
    schedule = sharing([dataset], global_batch_size=60, seq_length=seq_length, overlong="truncate")
    batch = schedule.batches.batch(0)
    rows = list(map(dataset.read, batch.samples.rows, batch.samples.starts, batch.samples.lengths))
    borrowed = schedule.prefixes(batch).borrowed()
    assert borrowed[::2].any() and borrowed[1::2].any()
    for at in range(0, len(rows), 2):
        pair = rows[at : at + 2]
        distinct = sum(len(row.tokens) for row in pair) - borrowed[at : at + 2].sum()
        assert distinct == fewest_rows(pair)
    for row, tokens in zip(rows, borrowed, strict=True):
        assert not tokens or not row.loss_mask[1 : tokens + 1].any()


def test_only_the_first_job_that_shares_reads_tokens(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="would share nothing"):
        sharing([pairs_of(tmp_path, [(5, 6)])], global_batch_size=1)  # it has no masks
    columns = PAIRS | {"rejected_input_ids": [[1, 3, 4], [], [5, 6]]}
    path, cache = write_arrow(tmp_path / "masked.arrow", columns), tmp_path / "own cache"
    entries = lambda: {each for each in cache.glob("v*/indexes/*") if not each.suffix}  # noqa: E731
    Schedule([load(path, cache_dir=cache)], job())
    indexes = entries()

    def plan():
        return sharing([load(path, cache_dir=cache)] * 2, global_batch_size=4).plan(0).digest

    digest = plan()
    (added,) = entries() - indexes
    added.write_bytes(added.read_bytes()[1:])
    assert (len(indexes), plan()) == (2, digest)
    monkeypatch.delattr(Shard, "_stored")
    assert plan() == digest


def test_column_flags_reach_the_ranks_over_the_wire(tmp_path):
    columns = {"input_ids": [[1, 2]], "answer": [[0, 1]], "labels": [[9]], "position_ids": [[4, 5]]}
    path = str(write_arrow(tmp_path / "d.arrow", columns))
    source = DataSource(
        path, mask_columns=["answer"], ignore_columns=["labels"], renumber_positions=True
    )
    message = convert.write(pb.JobInfo, Schedule([open_dataset(source)], job()).info)
    (ref,) = convert.read(JobInfo, message.FromString(message.SerializeToString())).datasets
    assert targets_of(reopen_dataset(ref)) == [[2]]
