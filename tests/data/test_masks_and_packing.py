import numpy as np
import pytest

from scheduler_service.errors import InputError
from tests.data.files import load, targets_of, tokens_of

PACKED = [[1, 2, 3, 4, 5], [6, 7], [8, 9, 10]]
DOCUMENTS = [[1, 2], [3, 4, 5], [6, 7], [8], [9, 10]]


def test_the_attention_mask_gives_the_tokens_never_the_pad_id(write):
    rows = [[0, 5, 0, 0], [0, 0, 0, 6], [1, 2, 3, 4], [0, 0, 0, 0], [7, 0, 8, 0]]
    masks = [[1, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]]
    labels = [[-100, 5, 0, 9], [9, 9, -100, 6], [1, 2, 3, -100], [0, 0, 0, 0], [-100, 0, 8, 0]]
    dataset = load(write({"input_ids": rows, "attention_mask": masks, "labels": labels}))
    assert tokens_of(dataset) == [[0, 5, 0], [0, 6], [1, 2, 3, 4], [7, 8]]
    assert targets_of(dataset) == [[5, 0], [6], [1, 2, 3], [8]]
    assert dataset.skipped_rows == 1


@pytest.mark.parametrize(
    "beside",
    [
        {"labels": [[-100, 2, 3], [-100, -100], None]},
        {"loss_mask": [[0.0, 1.0, 1.0], [0.0, 0.0], []]},
        {"completion_mask": [[False, True, True], [False, False], [True]]},
        {"shift_labels": [[2, 3, -100], [-100, -100], []]},
        {"assistant_masks": [[0, 1, 1], [0, 0], []]},
        {"completion_mask": [[0, 1, 1], [0, 1], []], "labels": [[1, 2, 3], [4, -100], []]},
    ],
)
def test_loss_masks_are_honoured(write, beside):
    dataset = load(write({"input_ids": [[1, 2, 3], [4, 5], []], **beside}))
    assert tokens_of(dataset) == [[1, 2, 3], [4, 5]]
    assert targets_of(dataset) == [[2, 3], []]


def test_any_part_of_a_row_keeps_its_part_of_the_mask(write):
    random = np.random.default_rng(0)
    masks = [(random.random(length) < 0.5).tolist() for length in (3, 21, 8, 13)]
    dataset = load(write({"input_ids": [[1] * len(mask) for mask in masks], "loss_mask": masks}))
    for row, mask in enumerate(masks):
        for start in range(len(mask)):
            assert dataset.read(row, start).loss_mask.tolist() == mask[start:]
            assert dataset.read(row, 0, start).loss_mask.tolist() == mask[:start]


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"loss_mask": [[1, 1], [1, 1]]}, "'loss_mask' has 2 entries but 'input_ids' has 3"),
        ({"attention_mask": [[1, 1], None]}, "'attention_mask' has 0 entries"),
        ({"labels": [[1, 2], [4, 5, -100]]}, "the labels look already shifted"),
        ({"labels": [[1, 2], [3, -1, 5]]}, "has -1 at position 1, where 'input_ids' has 4\\. "),
        ({"loss_mask": [[1, 1], [1, 0.5, 1]]}, "'loss_mask' holds"),
        ({"labels": [[1, 2], [3, None, 5]]}, "'labels' holds (a )?null"),
        ({"seq_lengths": [[2], [1, 1]]}, r"'seq_lengths' is \[1, 1\], which does not divide"),
        ({"seq_start_id": [[0], [0, 4]]}, "'seq_start_id' is"),
        ({"seq_start_id": [[0], [1]]}, "'seq_start_id' is"),
        ({"seq_start_id": [[0], [0, 2, 1]]}, "'seq_start_id' is"),
    ],
)
def test_columns_that_contradict_the_tokens_are_refused(write, beside, message):
    with pytest.raises(InputError, match=f"(row 1|line 2): .*{message}"):
        load(write({"input_ids": [[1, 2], [3, 4, 5]], **beside}))


def test_a_class_label_is_no_mask_but_a_mask_saved_as_text_is_refused(write):
    assert targets_of(load(write({"input_ids": [[1, 2]], "labels": [0]}))) == [[1, 2]]
    with pytest.raises(InputError, match="'loss_mask' is string; cast it"):
        load(write({"input_ids": [[1, 2]], "loss_mask": ["[0, 1]"]}))


def test_masks_go_with_the_column_they_belong_to(write):
    path = write(
        {
            "input_ids": [[1, 2]],
            "labels": [[-100, 2]],
            "chosen_input_ids": [[3, 4, 5]],
            "chosen_labels": [[-100, -100, 5]],
            "other": [[6, 7]],
        }
    )
    assert targets_of(load(path)) == [[2]]
    assert targets_of(load(path, "chosen_input_ids")) == [[5]]
    assert targets_of(load(path, "other")) == [[6, 7]]


@pytest.mark.parametrize(
    "beside",
    [
        {"seq_lengths": [[2, 3], [2], [1, 2, 0]]},
        {"seq_start_id": [[0, 2], [0], [0, 1]]},
        {"cu_seqlens": [[0, 2, 5], [0, 2], [0, 1, 3]]},
        {"position_ids": [[0, 1, 0, 1, 2], [0, 1], [0, 0, 1]]},
        {"attention_mask": [[1, 1, 2, 2, 2], [1, 1], [1, 2, 2]]},
        {"segment_ids": [[7, 7, 8, 8, 8], [8, 8], [1, 2, 2]]},
    ],
)
def test_packed_rows_are_unpacked_into_documents(write, beside):
    masks = [[token % 3 != 0 for token in row] for row in PACKED]
    dataset = load(write({"input_ids": PACKED, "completion_mask": masks, **beside}))
    assert tokens_of(dataset) == DOCUMENTS
    assert targets_of(dataset) == [[1, 2], [4, 5], [7], [8], [10]]
    assert dataset.locate(4).endswith(("row 2", "line 3"))
    assert dataset.skipped_rows == 0


def test_packed_rows_may_be_padded_on_either_side(write):
    columns = {
        "input_ids": [[1, 2, 3, 0, 0], [0, 0, 4, 5, 6]],
        "attention_mask": [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]],
        "seq_lengths": [[1, 2], [2, 1]],
    }
    assert tokens_of(load(write(columns))) == [[1], [2, 3], [4, 5], [6]]


def test_a_packed_mask_that_looks_shifted_is_refused(write):
    columns = {"input_ids": [[1, 2, 3, 4, 5]], "seq_start_id": [[0, 2]]}
    assert targets_of(load(write({**columns, "loss_mask": [[0, 1, 0, 1, 1]]}))) == [[2], [4, 5]]
    with pytest.raises(InputError, match="looks shifted"):
        load(write({**columns, "loss_mask": [[1, 0, 1, 1, 0]]}))
