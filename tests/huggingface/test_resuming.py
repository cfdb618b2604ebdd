"""A resume needs the model that the checkpoint was trained on, and earlier releases' still open."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Trainer

from tests.huggingface.models import make_model
from tests.training.harness import read_metrics, words
from tests.training.sharding import FSDP, train_on_nodes
from trainer.app.optimizer import decayed_names
from trainer.huggingface.base_model import config_difference

STORED = Path(__file__).with_name("format_2")
DATA = Path(__file__).parents[1] / "training/format_1/data.arrow"
KINDS = ("full", "lora")


def job(kind, model, *flags):
    stored = (STORED / kind / "flags.txt").read_text()
    return words(stored, "--data-path", DATA, "--model", model, *flags)


@pytest.mark.parametrize("kind", KINDS)
def test_format_2_as_the_second_release_wrote_it_still_loads(ranks, tmp_path, kind):
    """The stored files must never be written again: they stand for what users have on disk."""
    saved = shutil.copytree(STORED / kind, tmp_path / "saved")
    flags = "--load", saved, "--save", saved, "--metrics-file", tmp_path / "metrics"
    assert ranks.run(2, train_on_nodes, job(kind, STORED / "model", *flags)) == [[None]] * 2
    losses = [record["loss"] for record in read_metrics(tmp_path / "metrics")]
    assert losses == pytest.approx(json.loads((saved / "later_losses.json").read_text()), rel=1e-6)


def variant(base, folder, *, last_row=0.0, drop=(), **config):
    shutil.copytree(base, folder)
    stored = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in stored.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | config))
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][-1] += last_row
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_resume_on_another_base_is_refused_and_one_on_a_copy_is_not(ranks, saved, tmp_path):
    base = saved("llama")

    def resume(kind, name, *flags, **changes):
        model = variant(base, tmp_path / name, **changes)
        return job(kind, model, "--train-iters 2 --load", tmp_path / kind, *flags)

    # The same model, as an older transformers would have stored it.
    respelt = {"drop": ["rope_parameters", "mlp_bias"], "rope_theta": 10000.0, "use_cache": False}
    theta = {"drop": ["rope_parameters"], "rope_theta": 5e5}
    cases = [
        *((job(k, base, "--train-iters 1 --save", tmp_path / k), None) for k in KINDS),
        (resume("lora", "copy", FSDP, **respelt, transformers_version="4.40.0"), None),
        (resume("lora", "rows", last_row=0.5), "on frozen weights other than those of --model"),
        (resume("lora", "theta", **theta), "rope_theta = 10000.0 in the model's config"),
        (resume("full", "gelu", hidden_act="gelu"), 'hidden_act = "silu" in the model'),
        (resume("full", "undone", "--model-config", 'hidden_act="silu"', hidden_act="gelu"), None),
        (resume("lora", "longer", "--finetune", **theta), None),
    ]
    faults = ranks.run(2, train_on_nodes, *(argv for argv, _ in cases))[1]
    for fault, (_, expected) in zip(faults, cases, strict=True):
        assert fault is None if expected is None else expected in fault, fault


@pytest.mark.parametrize("family", ["falcon_h1", "gemma3"])
def test_a_config_with_an_infinity_or_with_parts_is_compared_too(family):
    config = AutoConfig.for_model(family)
    saved = json.loads(config.to_json_string(use_diff=False))
    assert config_difference(saved, config) is None
    config.get_text_config().rms_norm_eps = 0.5
    assert config_difference(saved, config)[0].endswith("rms_norm_eps")


@pytest.mark.parametrize(
    ("family", "config"), [("gpt_oss", {"num_local_experts": 4}), ("cohere", {"use_qk_norm": True})]
)
def test_weight_decay_spares_what_transformers_trainer_spares(family, config):
    model = make_model(family, **config)
    matrices = {name for name, weight in model.named_parameters() if weight.ndim > 1}
    theirs = matrices & set(Trainer.get_decay_parameter_names(None, model))
    assert decayed_names(model) == theirs != matrices


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_stage_may_change_rope_and_nothing_else_of_the_model(ranks, tmp_path, kind):
    """The first stage is a checkpoint of the second release."""
    theta = "--model-config rope_theta=50.0"

    def stage(name, load, *flags):
        outputs = "--save", tmp_path / name, "--metrics-file", tmp_path / f"{name}.jsonl"
        return job(kind, STORED / "model", "--load", load, *outputs, *flags)

    later = "--new-stage --train-iters 6 --seq-length 999"
    cases = [
        (stage("same", STORED / kind, "--new-stage"), None),
        (stage("other", STORED / kind, theta), "in a --new-stage"),
        (stage("other", STORED / kind, theta, "--new-stage"), None),
        (stage("third", tmp_path / "other", later), "this stage leaves that out"),
        (
            stage("third", tmp_path / "other", later, theta, "--model-config rms_norm_eps=0.1"),
            "eps",
        ),
    ]
    (faults,) = ranks.run(1, train_on_nodes, *(argv for argv, _ in cases))
    for fault, (_, expected) in zip(faults, cases, strict=True):
        assert fault is None if expected is None else expected in fault, fault
    same, other = (
        [record["loss"] for record in read_metrics(tmp_path / f"{name}.jsonl")]
        for name in ("same", "other")
    )
    expected = json.loads((STORED / kind / "later_losses.json").read_text())
    assert same == pytest.approx(expected, rel=1e-6) and other[0] != same[0]
