"""What surrounds the steps of `--model`: loading, costs, checkpoints and the export."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from scheduler_service.errors import InputError
from tests.huggingface.models import make_model, save_model
from tests.huggingface.reference import Reference, assert_close
from tests.training.harness import (
    job_flags,
    make_documents,
    mixed_lengths,
    read_metrics,
    run_training,
    words,
)
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.app.models.selection import blueprint_of
from trainer.huggingface.skeleton import Skeleton
from trainer.huggingface.source import Source

DOCUMENTS = make_documents(mixed_lengths(2, 16))
FSDP = "--use-torch-fsdp2"


@pytest.fixture
def argv(tmp_path):
    return lambda model, *flags: words(
        job_flags(tmp_path, DOCUMENTS, cap=16), "--model", model, *flags
    )


@pytest.fixture
def train(ranks, argv):
    """The error that every rank ends with, if any."""

    def train(*flags):
        errors = ranks.run(4, run_training, argv(*flags))
        assert all(errors) or not any(errors)
        return errors[0] and errors[-1]

    return train


def config_of(model):
    return blueprint_of(parse_args(words("--data-path unread --model", model)))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", FSDP),
        ("deepseek_v3", ""),
        pytest.param(
            "qwen3_moe",
            "--use-distributed-optimizer --expert-model-parallel-size 2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_resumed_run_and_its_export_equal_an_unbroken_one(train, saved, tmp_path, family, flags):
    common = [saved(family), "--fp64 --lr 0.01 --train-iters 2 --metrics-file"]
    validation = ["--valid-data-path", tmp_path / "data.arrow"]
    first = [tmp_path / "a.jsonl", "--save", tmp_path / "saved", "--save-interval 1", *validation]
    assert not train(*common, *first, "--export", tmp_path / "a", flags)
    second = [tmp_path / "b.jsonl", "--load", tmp_path / "saved/iter_0000001"]
    assert not train(*common, *second, "--export", tmp_path / "b", "" if flags else FSDP)

    unbroken, (resumed,) = read_metrics(tmp_path / "a.jsonl"), read_metrics(tmp_path / "b.jsonl")
    assert unbroken[1]["loss"] < unbroken[0]["loss"]
    for key in ("iteration", "loss", "grad_norm"):
        assert resumed[key] == pytest.approx(unbroken[1][key], rel=1e-6)
    exported = Reference(tmp_path / "a")
    assert_close(Reference(tmp_path / "b").model.state_dict(), exported.model.state_dict())
    logged, _ = exported.step(DOCUMENTS)
    assert logged["loss"] == pytest.approx(unbroken[1]["valid_loss"], rel=1e-6)


def test_a_checkpoint_names_its_model_and_refuses_another(train, saved, tmp_path):
    assert not train(saved("llama"), "--save", tmp_path / "saved")
    folder = tmp_path / "saved/iter_0000001"
    assert json.loads((folder / "dyncp.json").read_text())["model"] == {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 32,
        "intermediate_size": 24,
        "vocab_size": 64,
        "num_attention_heads": 4,
        "tie_word_embeddings": True,
        "kv_heads": 2,
        "head_dim": 8,
    }
    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    assert {"model.model.model.norm.weight", "optimizer.model.model.norm.weight.step"} <= set(keys)
    assert "holds a model with" in train(saved("qwen2"), "--load", folder)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "flags"), [("llama", FSDP), ("qwen3_moe", "")])
def test_the_export_has_the_form_that_the_model_came_in(train, tmp_path, family, flags):
    source, export = save_model(tmp_path / "model", family, torch.bfloat16), tmp_path / "export"
    edit_json(source / "config.json", attn_implementation="eager")
    edit_json(source / "generation_config.json", temperature=0.6)  # save_pretrained rejects it
    vocabulary = Tokenizer(models.WordLevel({"?": 0, "hello": 7}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, chat_template="x").save_pretrained(source)
    export.mkdir()
    (export / "model-00001-of-00002.safetensors").write_text("of an earlier export")

    assert not train(source, "--lr 0 --bf16 --recompute-activations --export", export, flags)
    assert {path.name for path in export.iterdir()} == {path.name for path in source.iterdir()}
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (export, source))
    assert_close(ours, theirs, tolerance=0)
    assert {tensor.dtype for tensor in ours.values()} == {torch.bfloat16}
    model = AutoModelForCausalLM.from_pretrained(export)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.generation_config.temperature == 0.6
    assert AutoTokenizer.from_pretrained(export).chat_template == "x"


def test_an_export_that_cannot_work_is_refused_before_training(train, saved, tmp_path):
    (tmp_path / "file").touch()
    common = [saved("llama"), "--metrics-file", tmp_path / "metrics", "--export"]
    assert "cannot export to" in train(*common, tmp_path / "file/export")
    assert "would overwrite --model" in train(*common, saved("llama"))
    assert not (tmp_path / "metrics").exists()


def export_into(argv, folder):
    with (
        assemble(parse_args(argv), torch.device("cpu")) as run,
        pytest.raises(InputError) as caught,
    ):
        run.engine.model.export(folder)
    return str(caught.value)


def test_a_fault_while_exporting_reaches_every_rank(ranks, argv, saved, tmp_path):
    (tmp_path / "file").touch()
    errors = ranks.run(4, export_into, argv(saved("llama"), FSDP), tmp_path / "file/export")
    assert all("cannot export to" in error for error in errors)
    assert "on rank 0" in errors[3]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"attention_dropout": 0.1}, "--model-config attention_dropout=0.0"),
        ("phi", {"resid_pdrop": 0.1}, "--model-config resid_pdrop=0.0"),
    ],
)
def test_every_rank_refuses_what_cannot_be_trained(train, tmp_path, family, changes, message):
    assert message in train(save_model(tmp_path / "model", family, **changes))


def test_a_sample_that_only_validation_has_too_long_names_its_flag(train, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = save_model(tmp_path / "m", "llama", rope_parameters=rope, max_position_embeddings=20)
    flags = "--overlong truncate --eval-seq-length 25 --valid-data-path", tmp_path / "data.arrow"
    assert "use --eval-seq-length 20" in train(model, *flags, "--seq-length 20")
    assert "use --seq-length 20" in train(model, *flags, "--seq-length 25")


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def with_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "cannot read the weights of"),
        (
            lambda folder: (folder / "model.safetensors").write_text("cut"),
            "cannot read the weights",
        ),
        (drop_a_weight, "lacks 1 weights .* such as model.norm.weight"),
        (with_config(intermediate_size=40), "lacks 6 weights of the shape"),
        (shutil.rmtree, "is not a folder; give --model a name on the Hugging Face hub"),
        (lambda folder: (folder / "config.json").unlink(), "cannot read the config"),
        (lambda folder: (folder / "config.json").write_text("{}"), "no 'model_type'"),
        (with_config(model_type="mine", auto_map={"AutoConfig": "a.B"}), "is never run"),
        (with_config(model_type="vit"), "give a causal language model"),
        (with_config(quantization_config={"quant_method": "fp8"}), "is quantized"),
    ],
)
def test_a_damaged_model_gets_a_one_line_error(saved, tmp_path, damage, message):
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    damage(folder)
    with pytest.raises(InputError, match=message) as caught:
        Skeleton(Source(str(folder)), torch.float32)
    assert "\n" not in str(caught.value)


def test_an_unknown_name_gets_a_one_line_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"^cannot read the config of nobody/nothing .*; give --m"):
        config_of("nobody/nothing")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'dyncp\[hf\]'"):
        config_of("any/model")


@pytest.mark.parametrize(
    ("family", "heads"),
    [("qwen3", (4, 2, 16, 16)), ("qwen3_moe", (4, 2, 8, 8)), ("deepseek_v3", (4, 4, 16, 4))],
)
def test_the_cost_models_shape_is_the_real_models(saved, family, heads):
    shape = config_of(saved(family)).shape
    assert (shape.heads, shape.kv_heads, shape.head_dim, shape.value_dim) == heads
    assert shape.active_parameters == sum(
        weight.numel() * (2 / 16 if ".experts." in name else 1)
        for name, weight in make_model(family).named_parameters()
        if weight.ndim > 1 and "embed_tokens" not in name
    )
