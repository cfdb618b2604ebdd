"""A `TokenLoss`, beside the original trainer with the same loss written on whole logits."""

import os
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, pad

from dyncp.huggingface import TokenLoss
from tests.huggingface.trainers.runs import FSDP, assert_alike, build, fault, make_data, train
from tests.huggingface.trainers.test_across_ranks import EVALUATED, LOGGED, LOGGED_BY_TRL, batch
from tests.huggingface.trainers.test_streams import Stream


def weighted(output, mb):
    weights = mb.at_labels("weight") * mb.at_labels("stress")
    return weights * -output.log_probs + 0.01 * output.log_sum_exp.square()


LOSS = TokenLoss(weighted, returns="log_sum_exp", per_sample="weight", per_token="stress")


def weighted_on_logits(trainer, model, inputs, return_outputs=False, num_items_in_batch=None):
    """A sample's weight and its tokens' stresses follow from its tokens, as in `with_weights`."""
    tokens, labels = inputs["input_ids"], inputs["labels"][:, 1:]
    output = model(input_ids=tokens, attention_mask=inputs["attention_mask"])
    logits, weights = output.logits[:, :-1], tokens[:, :1] / 32 * (tokens[:, 1:] % 3)
    losses = weights * cross_entropy(logits.mT, labels, reduction="none")
    loss = (losses + 0.01 * logits.logsumexp(-1).square())[labels != -100].sum()
    loss = loss / num_items_in_batch
    return (loss, output) if return_outputs else loss


def with_weights(row):
    return {"weight": row["input_ids"][0] / 32, "stress": [n % 3 for n in row["input_ids"]]}


def weighted_run(folder, streamed=False, given=None, **settings):
    data = make_data("tokens").map(with_weights)
    train_data = data.to_iterable_dataset() if streamed else data
    arguments = {"train_dataset": train_data, "eval_dataset": data.take(8)} | (given or {})
    if settings.get("ours", True):
        return train(folder, given=arguments | {"token_loss": LOSS}, **EVALUATED, **settings)
    with mock.patch.object(transformers.Trainer, "compute_loss", weighted_on_logits):
        return train(folder, given=arguments, **EVALUATED, **settings)


def test_weights_and_a_z_loss_match_the_original_also_beside_metrics(tmp_path):
    given = {"compute_metrics": lambda each: {"mean": float(each.predictions[:, 0].mean())}}
    theirs = weighted_run(tmp_path, ours=False, **batch(4), given=given)
    ours = weighted_run(tmp_path, budget=48, **batch(2, 2), given=given)
    assert_alike(ours, theirs, LOGGED)
    assert ours.series("eval_mean") == pytest.approx(theirs.series("eval_mean"), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "case"),
    [(2, {"budget": 24}), (3, FSDP | {"form": "text", "streamed": True})],
    ids=["Trainer, DDP", "SFTTrainer, FSDP, stream"],
)
def test_several_ranks_match_the_original_in_one_process(ranks, tmp_path, size, case):
    streamed = case.get("streamed", False)
    theirs = weighted_run(tmp_path, streamed, ours=False, **batch(6))
    for ours in ranks.run(size, weighted_run, tmp_path, **batch(6 // size), **case):
        assert size in ours.cp_sizes
        assert all(ours.series(name) for name in LOGGED_BY_TRL) == streamed
        assert_alike(ours, theirs, LOGGED)


def test_fields_follow_a_row_that_is_stored_with_padding(tmp_path):
    def padded(row):
        row = with_weights(row) | row | {"attention_mask": [1] * len(row["labels"])}
        lists = {n: torch.tensor(v) for n, v in row.items() if n != "weight"}
        return row | {n: pad(v, (2, 0), value=-100 * (n == "labels")) for n, v in lists.items()}

    def loss_on(rows):
        given = {"eval_dataset": rows, "token_loss": LOSS, "max_tokens_per_rank": 48}
        with mock.patch.dict(os.environ):
            given["data_collator"] = transformers.default_data_collator
            return build(tmp_path, given=given).evaluate()["eval_loss"]

    rows = make_data("tokens").take(3)
    assert loss_on(list(map(padded, rows))) == loss_on(rows.map(with_weights))


def test_predict_reports_this_loss_or_none(tmp_path, caplog):
    rows, given = make_data("tokens").take(3), {"token_loss": LOSS, "max_tokens_per_rank": 48}
    weighted_rows = rows.map(with_weights)
    with mock.patch.dict(os.environ):
        trainer = build(tmp_path, given=given)
        whole, bare = trainer.predict(weighted_rows), trainer.predict(rows)
        assert whole.metrics["test_loss"] == trainer.evaluate(weighted_rows)["eval_loss"]
    assert "test_loss" not in bare.metrics and "has no column 'weight'" in caplog.text
    assert whole.predictions.shape[:2] == (3, 40) and (bare.predictions == whole.predictions).all()


def loss_with_weights(folder, kind, weights):
    rows = make_data("tokens").take(3).map(with_weights)
    dataset = kind([row | {"weight": n} for row, n in zip(rows, weights, strict=True)])
    given = {"token_loss": LOSS, "max_tokens_per_rank": 48}
    with mock.patch.dict(os.environ):
        return build(folder, given=given).evaluate(dataset)["eval_loss"]


@pytest.mark.parametrize("kind", [list, Stream])
def test_rows_may_mix_whole_and_fractional_weights(tmp_path, kind):
    floats = loss_with_weights(tmp_path, kind, [1.0, 0.5, 0.0])
    assert loss_with_weights(tmp_path, kind, [1, 0.5, 0]) == floats


@pytest.mark.slow
def test_a_rank_that_has_measured_only_whole_weights_makes_them_floats_too(ranks, tmp_path):
    mixed = ranks.run(2, loss_with_weights, tmp_path, list, [1, 0.5, 0])
    assert mixed == ranks.run(2, loss_with_weights, tmp_path, list, [1.0, 0.5, 0.0])


@pytest.mark.parametrize(
    ("loss", "changes", "expected"),
    [
        (TokenLoss(weighted, per_sample="reward"), {}, "row 0 of train_dataset has no column"),
        (LOSS, {"weight": None}, "row 1 of train_dataset has None in 'weight'"),
        (LOSS, {"stress": [1]}, r"row 1 of train_dataset has 3 tokens, and 'stress' of shape"),
        (TokenLoss(lambda output, mb: -output.log_probs.mean()), {}, "one loss for each token"),
        (TokenLoss(lambda output, mb: mb.loss_mask.float()), {}, "without a gradient"),
        (weighted, {}, "give a TokenLoss"),
    ],
)
def test_a_bad_column_or_result_is_named(tmp_path, loss, changes, expected):
    good, bad = make_data("tokens").take(2).map(with_weights)
    given = {"train_dataset": [good, bad | changes], "token_loss": loss}
    assert expected in fault(tmp_path, budget=48, given=given)


def test_what_would_need_logits_or_replace_the_loss_twice_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot return 'logits'"):
        TokenLoss(weighted, returns=["logits"])
    message = fault(tmp_path, form="text", loss_type="dft", given={"token_loss": LOSS})
    assert "loss_type='dft' with token_loss" in message
