"""LoRA in the trainer, against peft in one process."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from scheduler_service.costs.settings import Lora
from scheduler_service.errors import InputError
from tests.huggingface.families import MULTIMODAL, make_family
from tests.huggingface.models import save_model
from tests.huggingface.reference import Reference, assert_close
from tests.training.harness import job_flags, make_documents, read_metrics, words, write_dataset
from tests.training.sharding import (
    EXPERT_PARALLEL,
    FSDP,
    HYBRID,
    OPTIMIZER,
    UPDATES,
    run_updates,
    train_on_nodes,
    update_alone,
)
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.huggingface.lora import Adapters
from trainer.huggingface.skeleton import Skeleton
from trainer.huggingface.source import Source

DOCUMENTS = make_documents([61, 27, 15, 14, 13, 12, 11, 1, 2])
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def mean_loss(reference):
    return -torch.cat([reference.log_probs(*document) for document in DOCUMENTS]).mean()


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", f"{OPTIMIZER} --recompute-activations"),
        pytest.param("llama", "", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", f"{HYBRID} {EXPERT_PARALLEL}", marks=pytest.mark.slow),
    ],
)
def test_three_updates_match_peft(ranks, saved, tmp_path, family, flags):
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=16), "--model", saved(family), UPDATES, flags)
    argv += words("--fp64 --lora-rank 3 --lora-alpha 5 --moe-router-load-balancing-type none")
    results = ranks.run(4, run_updates, argv)

    reference = Reference(saved(family))
    targets = [name for name, _ in reference.model.named_modules() if name.endswith("_proj")]
    config = LoraConfig(r=3, lora_alpha=5, target_modules=targets)
    get_peft_model(reference.model, config, autocast_adapter_dtype=False)
    weights = {f"model.{n}": p for n, p in reference.model.named_parameters() if p.requires_grad}
    for name, weight in weights.items():
        weight.data = results[0].first.weights[name].clone()
        assert weight.any() == ("lora_A" in name)

    def step():
        loss = mean_loss(reference)
        gradients = torch.autograd.grad(loss, list(weights.values()))
        return loss.item(), dict(zip(weights, gradients, strict=True))

    loss, gradients = update_alone(weights, step)
    expected = {f"model.{name}": p for name, p in reference.model.named_parameters()}
    for result in results:
        assert result.first.logged["loss"] == pytest.approx(loss, rel=1e-6)
        assert_close(result.first.gradients, gradients)
        assert_close(result.weights, expected, 1e-5)


@pytest.mark.parametrize("flags", ["", pytest.param(FSDP, marks=pytest.mark.slow)])
def test_the_base_is_frozen_in_bfloat16(ranks, saved, tmp_path, flags):
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=16), "--model", saved("qwen2"), flags)
    argv += words("--bf16 --lora-rank 2 --lora-target-modules q_proj v_proj --train-iters 1")
    loss = mean_loss(Reference(saved("qwen2"))).item()  # new adapters add nothing
    for result in ranks.run(4, run_updates, argv):
        assert result.first.logged["loss"] == pytest.approx(loss, rel=0.01)
        assert result.dtypes == {(False, torch.bfloat16), (True, torch.float32)}
        assert {name.split(".")[5] for name in result.first.gradients} == {"q_proj", "v_proj"}


@pytest.mark.slow
def test_checkpoints_exports_and_an_adapter_as_the_model(ranks, saved, tmp_path):
    base, out = saved("llama"), tmp_path
    other = save_model(out / "other", "llama", initializer_range=0.1)
    job = words(job_flags(out, DOCUMENTS, cap=16), "--fp64 --lr 0.02")
    lora = words(job, "--lora-rank 2 --train-iters 2 --valid-data-path", out / "data.arrow")
    first = words("--save-interval 1 --save", out / "saved", "--metrics-file", out / "first")
    resumed = words("--load", out / "saved/iter_0000001")
    errors = ranks.run(
        4,
        train_on_nodes,
        words(lora, "--model", base, first, "--export", out / "adapter"),
        words(lora, "--model", base, resumed, FSDP, "--export-merged --export", out / "merged"),
        words(job, "--model", out / "adapter", "--train-iters 1 --metrics-file", out / "again"),
        words(lora, "--model", other, resumed),
    )[0]
    assert errors[:3] == [None] * 3 and "with frozen_weights" in errors[3]
    stored = FileSystemReader(out / "saved/iter_0000001").read_metadata().state_dict_metadata
    assert stored and all(".lora_" in key for key in stored)

    unbroken = read_metrics(out / "first")
    trained = unbroken[1]["valid_loss"]
    assert trained < unbroken[0]["loss"] - 0.01
    adapted = Reference(base)
    PeftModel.from_pretrained(adapted.model, out / "adapter", autocast_adapter_dtype=False)
    assert mean_loss(adapted).item() == pytest.approx(trained, rel=1e-6)
    assert mean_loss(Reference(out / "merged")).item() == pytest.approx(trained, rel=1e-6)
    assert read_metrics(out / "again")[0]["loss"] == pytest.approx(trained, rel=1e-9)
    merged, source = (load_file(folder / "model.safetensors") for folder in (out / "merged", base))
    changed = {key for key in source if not merged[key].equal(source[key])}
    assert changed == {key for key in source if key.endswith("_proj.weight")}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5"])
def test_peft_reads_the_adapter_of_a_sparse_or_multimodal_model(ranks, saved, tmp_path, family):
    if family in MULTIMODAL:
        base, kind = tmp_path / "base", AutoModelForImageTextToText
        make_family(family, torch.float32).save_pretrained(base)
    else:
        base, kind = saved(family), AutoModelForCausalLM
    argv = words(job_flags(tmp_path, DOCUMENTS, cap=32), "--model", base, "--lora-rank 2 --lr 0.02")
    argv += words("--train-iters 1 --valid-data-path", tmp_path / "data.arrow")
    argv += words("--metrics-file", tmp_path / "metrics", "--export", tmp_path / "adapter")
    assert ranks.run(2, train_on_nodes, argv) == [[None]] * 2
    (record,) = read_metrics(tmp_path / "metrics")
    assert record["valid_loss"] != pytest.approx(record["loss"], rel=1e-3)
    adapted = Reference.__new__(Reference)
    adapted.model = PeftModel.from_pretrained(kind.from_pretrained(base), tmp_path / "adapter")
    assert mean_loss(adapted).item() == pytest.approx(record["valid_loss"], rel=1e-5)


@pytest.fixture(scope="module")
def adapter(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    config = LoraConfig(r=4, target_modules=["q_proj"], lora_dropout=0.05, init_lora_weights=False)
    model = AutoModelForCausalLM.from_pretrained(saved("llama"))
    get_peft_model(model, config).save_pretrained(folder)
    return folder


def cost_of_job(argv):
    with assemble(parse_args(argv), torch.device("cpu")) as run:
        return run.loader.spec.cost


def test_an_adapter_as_the_model_is_priced_as_lora(ranks, saved, adapter, tmp_path):
    job = words("--data-path", write_dataset(tmp_path / "data.arrow", DOCUMENTS), "--model")
    flags = "--lora-rank 4 --lora-target-modules q_proj"
    models = [adapter], [saved("llama"), flags], [saved("llama")]
    stored, new, full = (ranks.run(1, cost_of_job, words(job, *each))[0] for each in models)
    assert stored == new and new.per_token < full.per_token


def adapt(folder, settings=None):
    source = Source(str(folder))
    adapters = Adapters(settings, source, seed=0)
    adapters.add_to(Skeleton(source, torch.float32).model, torch.float32)
    return adapters


def test_an_adapter_that_peft_saved_is_read_without_its_dropout(adapter, caplog):
    adapters = adapt(adapter)
    values = [value for _, value in adapters.initial_values()]
    ours = dict(zip(adapters.factors(), values, strict=True))
    assert_close(ours, load_file(adapter / "adapter_model.safetensors"), 0)
    assert adapters.settings == Lora(4, 8, ("q_proj",))
    assert "without the adapter's dropout" in caplog.text


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"use_dora": True}, None, "is not plain LoRA, as it has use_dora"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights pissa"),
        ({"r": 2}, None, r"has no .*lora_A.weight of the shape \[2, 32\]"),
        ({"base_model_name_or_path": "/gone"}, None, "correct base_model_name_or_path in"),
        ({}, Lora(8), "is an adapter of rank 4"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(adapter, tmp_path, changes, settings, message):
    path = shutil.copytree(adapter, tmp_path / "copy") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        adapt(path.parent, settings)


def test_pefts_word_for_every_layer_is_understood():
    argv = words("--mock-data --model any --lora-rank 2 --lora-target-modules all-linear")
    assert parse_args(argv).settings.lora == Lora(2)


def test_an_unknown_target_is_refused_with_the_known_ones(saved):
    with pytest.raises(InputError, match=f"names 'query'.* those are: {' '.join(ATTENTION)}"):
        adapt(saved("llama"), Lora(2, target_modules=("query",)))
