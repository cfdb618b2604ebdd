"""Data that could be read in two ways is read as its owner meant it, or refused."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from scheduler_service.cli import main
from scheduler_service.data import (
    Batches,
    BatchSpec,
    DataSource,
    check_same_data,
    open_dataset,
    reopen_dataset,
)
from scheduler_service.errors import InputError
from scheduler_service.flags import split_blend
from tests.data.files import load, targets_of, tokens_of, write_arrow, write_jsonl, write_parquet

PROMPTED = {"input_ids": [[1, 2, 3], [4, 5]]}
MASK = [[0, 1, 1], [0, 1]]
ONE, TWO = list(range(10, 50)), list(range(50, 90))
POSITIONS = [*range(40), *range(40)]


def opened(path, **fields):
    return open_dataset(DataSource(str(path), **fields))


def corpus(root, names):
    """A file for each name, whose one token is its place in `names`."""
    for number, name in enumerate(names.split()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / name, [[number]])
    return root


def files_in(dataset):
    return sorted(row[0] for row in tokens_of(dataset))


def test_a_word_in_a_folders_name_makes_no_split(tmp_path):
    for name in ("web", "dev-docs", "unit-test-code"):
        write_parquet(tmp_path / name / "train.parquet", [[1]] * 10)
    for path in (tmp_path, tmp_path / "*/train.parquet", tmp_path / "*", tmp_path / "**/*.parquet"):
        assert len(load(path)) == len(load(path, split="train")) == 30


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        ("web/0.jsonl dev-docs/0.jsonl Model_Eval_Papers/0.jsonl", [0, 1, 2]),
        ("web.jsonl dev-docs.jsonl unit-test-code.jsonl", [0, 1, 2]),
        ("training-manuals/train.jsonl dev.to/train.jsonl web/train.jsonl", [0, 1, 2]),
        ("web/train.jsonl web/test.jsonl dev-docs/train.jsonl dev-docs/test.jsonl", [0, 2]),
        ("contest.jsonl latest.jsonl valérie.jsonl", [0, 1, 2]),
        ("train/dev-docs.jsonl train/web.jsonl test/web.jsonl", [0, 1]),
        ("train/train.jsonl test/train.jsonl", [0]),
        ("c4-train.00000.jsonl c4-train.00001.jsonl c4-validation.00000.jsonl", [0, 1]),
        ("wiki_train.jsonl books_train.jsonl wiki_test.jsonl", [0, 1]),
        ("wiki_train.jsonl test.jsonl", [0]),
        ("trainset.jsonl testSet.jsonl valData.jsonl holdout.jsonl", [0]),
        ("devsettings.jsonl contestdata.jsonl", [0, 1]),
        ("Train_Data/0.jsonl val_set/0.jsonl", [0]),
    ],
)
def test_files_are_used_or_listed_as_another_split(tmp_path, names, taken):
    dataset = load(corpus(tmp_path, names))
    assert files_in(dataset) == taken
    left = {name for number, name in enumerate(names.split()) if number not in taken}
    assert set(dataset.passed_over.files) == left


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl dev-docs.jsonl",
        "wiki_train.jsonl unseen_test.jsonl",
        "web/train.jsonl dev/train.jsonl",
        "wiki_train/train.jsonl unseen_test/train.jsonl",
    ],
)
def test_a_name_that_may_be_a_split_is_left_to_the_flag(tmp_path, names):
    with pytest.raises(InputError, match=r"--split train to leave it out, or --split all"):
        load(corpus(tmp_path, names))
    assert files_in(load(tmp_path, split="train")) == [0]
    assert files_in(load(tmp_path, split="all")) == [0, 1]


@pytest.mark.parametrize("names", ["wiki.jsonl wiki_test.jsonl", "web.jsonl test_data.jsonl"])
def test_a_likely_test_file_beside_unmarked_ones_is_not_trained_on_unasked(tmp_path, names):
    with pytest.raises(InputError, match="--split all"):
        load(corpus(tmp_path, names))
    assert files_in(load(tmp_path, split="train")) == [0]
    assert files_in(load(tmp_path, split="test")) == [1]


def test_inspect_lists_what_was_passed_over(tmp_path, capsys):
    corpus(tmp_path, "test.jsonl _old/train.jsonl train-1.jsonl.xz README.md")
    write_jsonl(tmp_path / "train.jsonl", {**PROMPTED, "quality": [1, 1]})
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert report["passed_over_columns"] == ["quality"]
    assert list(report["passed_over_files"]) == [
        "README.md",
        "_old",
        "test.jsonl",
        "train-1.jsonl.xz",
    ]
    assert "README" not in printed.err
    main(["inspect", str(tmp_path)])
    for text in (printed.err, capsys.readouterr().out):
        assert all(name in text for name in ("_old", "test.jsonl", "jsonl.xz", "quality"))


def test_an_unknown_mask_is_applied_or_ignored_as_the_flags_say(write):
    path = write({**PROMPTED, "response_mask": MASK})
    with pytest.raises(InputError, match=r"--mask-column response_mask .*--ignore-column resp"):
        load(path)
    masked, whole = (
        opened(path, mask_columns=["response_mask"]),
        opened(path, ignore_columns="response_mask"),
    )
    assert targets_of(masked) == targets_of(reopen_dataset(masked.ref)) == [[2, 3], [5]]
    assert targets_of(whole) == PROMPTED["input_ids"]
    assert list(whole.passed_over.columns) == ["response_mask"]
    with pytest.raises(InputError, match="--mask-column"):
        check_same_data(masked.ref, whole.ref)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, MASK) for name in ("token_mask", "mask", "Loss_Mask", "lossMask", "loss_weights")),
        ("is_answer", [[False, True, True], [False, True]]),
        ("label_ids", [[-100, 2, 3], [-100, 5]]),
    ],
)
def test_masks_by_other_names(tmp_path, name, values):
    path = write_arrow(tmp_path / "d.arrow", {**PROMPTED, "length": [3, 2], name: values})
    for column in (None, "length"):
        with pytest.raises(InputError, match=f"--mask-column {name}"):
            load(path, column)
        assert targets_of(opened(path, column=column, mask_columns=[name])) == [[2, 3], [5]]


def test_a_prompts_length_is_no_substitute_for_a_mask(write):
    path = write({**PROMPTED, "prompt_len": [1, 1]})
    with pytest.raises(InputError, match="add a loss_mask, or pass --ignore-column prompt_len"):
        load(path)
    assert targets_of(opened(path, ignore_columns=["prompt_len"])) == PROMPTED["input_ids"]


def test_a_named_mask_goes_with_the_named_column(tmp_path):
    path = write_arrow(tmp_path / "d.arrow", {**PROMPTED, "own": [[6, 7, 8], [9, 9]], "m": MASK})
    assert targets_of(opened(path, column="own", mask_columns=["m"])) == [[7, 8], [9]]


def test_a_named_mask_must_exist_and_an_ignored_one_changes_the_fingerprint(tmp_path):
    path = write_arrow(tmp_path / "d.arrow", {**PROMPTED, "loss_mask": MASK})
    with pytest.raises(InputError, match="no list named 'answer'"):
        opened(path, mask_columns=["answer"])
    ignoring = opened(path, ignore_columns=["loss_mask"])
    assert targets_of(ignoring) == PROMPTED["input_ids"]
    assert ignoring.ref.fingerprint != load(path).ref.fingerprint
    assert opened(path, mask_columns=["loss_mask"]).ref.fingerprint == load(path).ref.fingerprint


@pytest.mark.parametrize(
    "name", ["length", "doc_ids", "document_lengths", "cu_seq_lens", "positions"]
)
def test_boundaries_by_other_names_are_refused(tmp_path, name):
    with pytest.raises(InputError, match=f"packed documents.*--ignore-column {name}"):
        load(write_arrow(tmp_path / "d.arrow", {**PROMPTED, name: [[1, 2], [2]]}))


def test_harmless_columns_are_passed_over(write):
    beside = {"special_tokens_mask": MASK, "token_type_ids": MASK, "topic_labels": [["a"], ["b"]]}
    dataset = load(write({**PROMPTED, **beside, "weight": [0.5, 1.0]}))
    assert targets_of(dataset) == PROMPTED["input_ids"]
    assert list(dataset.passed_over.columns) == [*beside, "weight"]


def test_columns_kept_by_prepare_mean_nothing(tmp_path):
    table = pa.table({**PROMPTED, "loss_mask": MASK, "labels": [[7], [8]], "ids": [[1], [2]]})
    table = table.replace_schema_metadata({"dyncp.prepared.version": "1"})
    assert targets_of(load(write_arrow(tmp_path / "d.arrow", table))) == [[2, 3], [5]]


@pytest.mark.parametrize("block_characters", [1, 1 << 20])
@pytest.mark.parametrize(
    ("first", "later"),
    [("", ', "response_mask": [0, 1]'), (', "labels": 0', ', "labels": [-100, 2]')],
)
def test_a_mask_on_later_lines_is_noticed(tmp_path, monkeypatch, block_characters, first, later):
    monkeypatch.setattr("scheduler_service.data.formats.text._BLOCK_CHARACTERS", block_characters)
    (tmp_path / "d.jsonl").write_text(
        "".join(f'{{"input_ids": [1, 2]{more}}}\n' for more in (first, later))
    )
    with pytest.raises(InputError, match=r"'(response_mask|labels)'"):
        load(tmp_path / "d.jsonl")


@pytest.mark.parametrize("name", ["loss_mask", "attention_mask", "segment_ids"])
@pytest.mark.parametrize("having", [0, 1])
def test_shards_must_agree_on_their_masks(tmp_path, name, having):
    write_arrow(tmp_path / f"part-{having}.arrow", {**PROMPTED, name: MASK})
    write_arrow(tmp_path / f"part-{1 - having}.arrow", PROMPTED)
    with pytest.raises(InputError, match=f"part-{having}.arrow has .*{name}.* part-{1 - having}"):
        load(tmp_path)
    assert len(opened(tmp_path, ignore_columns=[name])) == 4


def test_one_loss_mask_may_stand_in_for_another(tmp_path):
    write_arrow(tmp_path / "a.arrow", {**PROMPTED, "loss_mask": MASK})
    write_arrow(tmp_path / "b.arrow", {"input_ids": [[6, 7]], "labels": [[-100, 7]]})
    assert targets_of(load(tmp_path)) == [[2, 3], [5], [7]]


def test_a_list_of_other_numbers_is_not_taken_for_tokens(write):
    pages = {"page_numbers": [[1, 2], [3]]}
    path = write({"length": [700, 90], **pages})
    with pytest.raises(InputError, match="page_numbers, length; choose one with --column"):
        load(path)
    assert load(path, "length").lengths.tolist() == [700, 90]
    with pytest.raises(InputError, match="'page_numbers' may not hold token ids"):
        load(write({"text": ["a", "b"], **pages}))
    for name in ("page_numbers", "years", "ner_tags", "n_tokens_by_page"):
        with pytest.raises(InputError, match=f"{name!r} may not hold token ids"):
            load(write({"id": [1], name: [[7]]}))
    with pytest.raises(InputError, match="refs, length; choose one"):
        load(write({"length": [700], "refs": [[7]]}))
    assert load(write({"length": [5], "note": [None]})).lengths.tolist() == [5]


def test_the_one_list_of_integers_is_the_tokens_as_in_release_0_1(write):
    for name in ("encoded", "gpt2_tokens", "llama", "x", "text_ids"):
        assert tokens_of(load(write({"text": ["a"], "year": [1999], name: [[7]]}))) == [[7]]
    assert tokens_of(load(write({"length": [1], "encoded": [[7]]}))) == [[7]]


@pytest.mark.parametrize(
    ("meta", "named"),
    [
        ([{"loss_mask": None}, {"loss_mask": MASK[1]}], "meta.loss_mask"),
        ([{"sft": {"labels": [-100, 2, 3]}}, None], "meta.sft.labels"),
    ],
)
def test_a_mask_inside_a_struct_is_refused(write, meta, named):
    path = write({**PROMPTED, "meta": meta})
    with pytest.raises(InputError, match=f"{named!r} looks like a mask.*--ignore-column meta"):
        load(path)
    assert targets_of(opened(path, ignore_columns=["meta"])) == PROMPTED["input_ids"]


def test_a_struct_with_no_mask_of_these_tokens_is_passed_over(write):
    meta = {"labels": ["news"], "weight": 1.0, "other": {"input_ids": [7], "loss_mask": [1]}}
    assert list(load(write({**PROMPTED, "meta": [meta] * 2})).passed_over.columns) == ["meta"]


@pytest.mark.parametrize("name", ["completion_ids", "prompt_input_ids", "output_tokens"])
def test_a_prompt_or_answer_beside_the_tokens_needs_a_mask(write, name):
    columns = {**PROMPTED, name: [[2, 3], [5]]}
    with pytest.raises(InputError, match=f"a prompt or an answer.*--ignore-column {name}"):
        load(path := write(columns))
    assert targets_of(opened(path, ignore_columns=[name])) == PROMPTED["input_ids"]
    assert tokens_of(load(path, name)) == [[2, 3], [5]]
    assert targets_of(load(write({**columns, "completion_mask": MASK}))) == [[2, 3], [5]]


def test_a_folder_with_a_number_for_a_name_is_no_weight(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="2023 could be a weight or a dataset"):
        split_blend(["2023", "2024"])  # the service's names, say
    for name in ("2022", "2023", "2024", "2024_01", "web"):
        (tmp_path / name).mkdir()
    for words in ("2023 2024", "2024_01 web", "2022 2023 2024 web"):
        with pytest.raises(
            InputError, match=r"could be a weight or a dataset; write a path as \./"
        ):
            split_blend(words.split())
    for words in ("2022 2023 2024", "./2023 2024"):
        assert split_blend(words.split()) == (tuple(words.split()), ())
    assert split_blend(["1", "2023", "3", "2024"]) == (("2023", "2024"), (1, 3))


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("doc,length\n# of items,7\nb,9\n", None),
        ('doc,length\n"# of items",7\n# a note, on b\nb,9\n', None),
        ("doc\tlength\n#\t7\n ## Intro\t9.0\n", None),
        ("length,doc\n# 5,left out\n7,# of items\n9,b\n", None),
        ("# exported today\n# of items,7\nb,9\n", "2"),
    ],
)
def test_a_csv_row_may_begin_like_a_comment(tmp_path, text, column):
    (tmp_path / "d.csv").write_text(text)
    assert load(tmp_path / "d.csv", column).lengths.tolist() == [7, 9]


def test_csv_rows_above_a_header_do_not_vanish(tmp_path):
    (tmp_path / "d.csv").write_text("a,5\nb,6\ndoc,length\nc,7\n")
    with pytest.raises(InputError, match="line 1: rows stand above the header"):
        load(tmp_path / "d.csv")


@pytest.mark.parametrize(
    "beside",
    [
        {"position_ids": POSITIONS + [0] * 48, "labels": ..., "attention_mask": [1] * 128},
        {"position_ids": POSITIONS + [0] * 48},
        {"position_ids": POSITIONS + [1] * 48, "labels": ...},
        {"position_ids": [*POSITIONS, *range(48)], "labels": ...},
        {"seq_lengths": [40, 40, 48], "loss_mask": [1] * 80 + [0] * 48},
        {"segment_ids": [1] * 40 + [2] * 40 + [0] * 48},
        {"cu_seqlens": [0, 40, 80]},
    ],
)
def test_padding_of_a_packed_row_is_counted_and_is_no_sample(write, beside):
    labels = ONE + TWO + [-100] * 48
    columns = {name: [labels if values is ... else values] for name, values in beside.items()}
    dataset = load(write({"input_ids": [ONE + TWO + [3] * 48], **columns}))
    assert tokens_of(dataset) == targets_of(dataset) == [ONE, TWO]
    assert dataset.padding_tokens == 48


def test_pads_are_told_from_short_documents(write):
    rows = [[5, 6, 7, 0], [0, 0, 5, 6], [5, 6, 7, 9], [0, 0, 0, 0], [5, 6, 8, 8]]
    positions = [[0, 1, 2, 0], [0, 0, 0, 1], [0, 1, 2, 0], [0, 0, 0, 0], [0, 1, 0, 1]]
    dataset = load(write({"input_ids": rows, "position_ids": positions}))
    assert tokens_of(dataset) == [[5, 6, 7], [5, 6], [5, 6, 7], [9], [5, 6], [8, 8]]
    assert (dataset.padding_tokens, dataset.skipped_rows) == (7, 1)


@pytest.mark.parametrize(
    ("positions", "lengths"),
    [([0, 1, 2, 100, 101, 102], [6]), ([0, 2, 4, 6, 8, 10], [6]), ([7, 8, 9, 0, 1, 2], [3, 3])],
)
def test_positions_are_not_renumbered_unasked(write, positions, lengths):
    path = write({"input_ids": [[1, 2, 3, 4, 5, 6]], "position_ids": [positions]})
    with pytest.raises(InputError, match=r"(row 0|line 1): 'position_ids' has .*--renumber-pos"):
        load(path)
    assert opened(path, renumber_positions=True).lengths.tolist() == lengths


def test_positions_may_skip_padding_or_count_it(write):
    columns = {"input_ids": [[0, 0, 5, 6]] * 2, "attention_mask": [[0, 0, 1, 1]] * 2}
    path = write({**columns, "position_ids": [[0, 1, 2, 3], [1, 1, 0, 1]]})
    assert tokens_of(load(path)) == [[5, 6], [5, 6]]


def test_names_are_spelt_out_wherever_they_are_shown(tmp_path, capsys):
    odd = "a\n\x1b[31m\udcff"
    write_jsonl(tmp_path / f"{odd}.jsonl", {"input_ids": [[1]], "x\n\x1b[0m": [1]})
    (tmp_path / f"{odd}.txt").touch()
    path = str(tmp_path)
    assert main(["inspect", path]) == main(["batch", path, "--iteration", "0"]) == 0
    assert main(["inspect", path, "--column", "y"]) == main(["inspect", f"{path}/{odd}"]) == 1
    dataset = load(path)
    (tmp_path / f"{odd}.jsonl").write_text("{}")
    with pytest.raises(InputError) as changed:
        dataset.check_unchanged()
    with pytest.raises(InputError) as refused:
        reopen_dataset(dataset.ref)
    for text in (*capsys.readouterr(), str(changed.value), str(refused.value)):
        assert "\x1b" not in text and "a\n" not in text and r"a\n\x1b[31m" in text


RELEASED = Path(__file__).with_name("release_0_1")  # files, and what release 0.1 made of them
READINGS = json.loads((RELEASED / "readings.json").read_text())


def reading(dataset):
    samples = Batches([dataset], [], BatchSpec(global_batch_tokens=40, seed=7)).batch(2).samples
    return {"fingerprint": dataset.ref.fingerprint, "rows": samples.rows.tolist()}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("splits", {}),
        ("masked.jsonl", {}),
        ("packed.jsonl", {}),
        ("lengths.csv", {}),
        ("unknown_mask.jsonl", {"ignore_columns": ["response_mask"]}),
    ],
)
def test_data_that_was_read_rightly_keeps_its_fingerprint_and_order(name, fields):
    assert reading(opened(RELEASED / name, **fields)) == READINGS[name]


@pytest.mark.parametrize(("name", "lengths"), [("hash.csv", [7, 9]), ("padded.jsonl", [2, 2])])
def test_a_released_cache_brings_back_no_wrong_reading(cache, name, lengths):
    shutil.copytree(RELEASED / "cache", cache, dirs_exist_ok=True)
    dataset = load(RELEASED / name)
    assert dataset.lengths.tolist() == lengths
    assert dataset.ref.fingerprint != READINGS[name]["fingerprint"]  # its order is another now
