"""Checkpoints as they are published: their files, their configs, and their other modalities."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from scheduler_service.errors import InputError
from tests.huggingface.families import make_family
from tests.huggingface.models import make_model, save_model
from tests.huggingface.reference import assert_close
from tests.training.harness import job_flags, make_documents, read_metrics, run_training, words
from trainer.app.parallel.filling import fill
from trainer.huggingface import export
from trainer.huggingface.skeleton import Skeleton
from trainer.huggingface.source import Source

DOCUMENTS = make_documents([29, 15, 9, 1])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def load(folder):
    skeleton = Skeleton(Source(str(folder)), torch.float32)
    assert all(parameter.is_meta for parameter in skeleton.model.parameters())
    fill(skeleton.model, skeleton.stored_values(), torch.device("cpu"))
    return skeleton.model


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def edit_weights(folder, change):
    save_file(change(stored(folder)), folder / "model.safetensors", {"format": "pt"})


def in_many_files(folder):
    make_model("qwen3_moe").save_pretrained(folder, max_shard_size="20KB")


def pickled(folder):
    model = make_model("llama")
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def without_prefix(folder):
    save_model(folder, "llama")
    edit_weights(folder, lambda old: {k.removeprefix("model."): v for k, v in old.items()})


def with_a_head_that_is_not_tied_after_all(folder):
    save_model(folder, "llama")
    edit_weights(folder, lambda old: old | {"lm_head.weight": torch.randn(64, 32)})


@pytest.mark.parametrize(
    "publish", [in_many_files, pickled, without_prefix, with_a_head_that_is_not_tied_after_all]
)
def test_loading_gives_what_from_pretrained_gives(tmp_path, publish):
    publish(tmp_path)
    ours, theirs = load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()), 0)
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), 0)


def train_with_small_files(argv):
    with mock.patch.object(export, "FILE_BYTES", (0, 2**32)):
        return run_training(argv)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("qwen3_vl", "mistral3", "qwen3_5")),
    ],
)
def test_a_multimodal_model_trains_on_text_and_is_exported_whole(ranks, tmp_path, family):
    source, target = tmp_path / "source", tmp_path / "export"
    make_family(family, torch.float32).save_pretrained(source)
    (source / "preprocessor_config.json").write_text('{"size": 8}')
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=16), "--model", source, "--export", target)
    argv += words("--fsdp --lr 0.01 --train-iters 1 --valid-data-path", tmp_path / "data.arrow")
    argv += words("--metrics-file", tmp_path / "metrics")
    assert ranks.run(4, train_with_small_files, argv) == [None] * 4

    before, after = stored(source), stored(target)
    assert before.keys() == after.keys() and len(list(target.glob("*.safetensors"))) > 4
    changed = {key for key in before if not before[key].equal(after[key])}
    assert changed == {key for key in before if "language_model" in key or "lm_head" in key}
    assert len(changed) < len(before)
    assert (target / "preprocessor_config.json").read_text() == '{"size": 8}'
    (record,) = read_metrics(tmp_path / "metrics")
    for folder, key in ((source, "loss"), (target, "valid_loss")):
        model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
        assert mean_loss(model) == pytest.approx(record[key], rel=1e-5)


@torch.no_grad()
def mean_loss(model):
    losses = []
    for tokens, mask in (map(torch.tensor, document) for document in DOCUMENTS):
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        losses.append(each[mask[1:]])
    return torch.cat(losses).mean().item()


def test_overrides_change_the_training_and_the_export(ranks, tmp_path):
    source = save_model(tmp_path / "source", "qwen2", attention_dropout=0.1)
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=16), "--model", source, "--lr 0")
    argv += words("--metrics-file", tmp_path / "metrics", "--export", tmp_path / "export")
    argv += [
        "--model-config=attention_dropout=0.0",
        f"--model-config=rope_scaling={json.dumps(YARN)}",
    ]
    assert ranks.run(4, run_training, argv) == [None] * 4
    (record,) = read_metrics(tmp_path / "metrics")
    expected = make_model("qwen2", rope_parameters=YARN | {"rope_theta": 1e4})
    assert record["loss"] == pytest.approx(mean_loss(expected), rel=1e-5)
    assert record["loss"] != pytest.approx(mean_loss(make_model("qwen2")), rel=1e-3)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert mean_loss(exported) == pytest.approx(record["loss"], rel=1e-5)


def test_a_resume_needs_the_overrides_of_its_checkpoint(ranks, saved, tmp_path):
    job = words(job_flags(tmp_path, DOCUMENTS, cap=64), "--model", saved("llama"))
    theta, resumed = "--model-config rope_theta=5e5", words("--load", tmp_path / "saved")
    runs = [
        words(job, theta, "--save", tmp_path / "saved"),
        words(job, resumed, theta, '--model-config dtype="bfloat16"'),
        words(job, resumed, "--finetune"),
        words(job, resumed),
    ]
    *accepted, refusal = (ranks.run(1, run_training, argv)[0] for argv in runs)
    assert accepted == [None] * 3
    assert "--model-config rope_theta = 500000.0, and this run has nothing" in refusal


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    "published",
    [
        {"rope_parameters": LINEAR | {"rope_theta": 5e5}},
        {"rope_scaling": LINEAR, "rope_theta": 5e5},
    ],
)
@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("rope_scaling", YARN, YARN | {"rope_theta": 5e5}),
        ("rope_parameters", YARN, YARN | {"rope_theta": 5e5}),
        ("rope_scaling", None, {"rope_type": "default", "rope_theta": 5e5}),
        ("rope_theta", 7e6, LINEAR | {"rope_theta": 7e6}),
        ("rope_parameters.factor", 8.0, LINEAR | {"rope_theta": 5e5, "factor": 8.0}),
    ],
)
def test_every_spelling_of_rope_keeps_its_base(tmp_path, published, key, value, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **published}))
    assert Source(str(tmp_path), [(key, value)]).config.rope_parameters == expected


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("llama", "atention_dropout", 0, "has no 'atention_dropout'"),
        ("llama", "hidden_size", "wide", "cannot read the changed config"),
        ("gemma3_text", "rope_scaling", YARN, "each kind of layer has its own RoPE"),
    ],
)
def test_a_wrong_override_is_refused(tmp_path, family, key, value, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(InputError, match=message):
        Source(str(tmp_path), [(key, value)])
