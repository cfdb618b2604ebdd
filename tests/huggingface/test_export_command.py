"""`dyncp export` against `--export`, and against the checkpoint as torch and peft read it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scheduler_service.errors import InputError
from tests.huggingface.families import make_family
from tests.huggingface.models import save_model
from tests.huggingface.test_chat_format import base, prepared  # noqa: F401
from tests.huggingface.test_published import YARN
from tests.huggingface.test_resuming import STORED, variant
from tests.prepare.templates import PLAIN
from tests.training.harness import job_flags, make_documents, words
from tests.training.sharding import EXPERT_PARALLEL, FSDP, train_on_nodes
from trainer.app.exporting import export_checkpoint

DOCUMENTS = make_documents([29, 15, 9, 1])
FORMAT_1 = Path(__file__).with_name("format_1")
SLOW = pytest.mark.slow


def files(folder):
    """peft writes its set of target modules in no fixed order."""
    found = {path.name: path.read_bytes() for path in folder.iterdir()}
    if config := json.loads(found.get("adapter_config.json", "{}")):
        found["adapter_config.json"] = config | {"target_modules": set(config["target_modules"])}
    return found


def saved_weights(checkpoint, scratch):
    dcp_to_torch_save(checkpoint, scratch / "whole.pt")
    weights = torch.load(scratch / "whole.pt")["model"]
    return {name.removeprefix("model."): value.float() for name, value in weights.items()}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        (
            "llama",
            [FSDP, ["--model-config", f"rope_parameters={json.dumps(YARN).replace(' ', '')}"]],
        ),
        ("llama", ["--lora-rank 2 --lora-alpha 3 --lora-target-modules q_proj up_proj --bf16"]),
        ("llama", ["--lora-rank 2 --export-merged --model-config", 'dtype="bfloat16"']),
        pytest.param("qwen3_moe", [FSDP, EXPERT_PARALLEL], marks=SLOW),
        pytest.param("gemma3", [], marks=SLOW),
    ],
)
def test_a_checkpoint_of_mid_run_gives_the_files_of_a_run_that_ends_there(
    ranks, saved, tmp_path, family, flags
):
    model = tmp_path / "model"
    if family == "gemma3":
        make_family(family, torch.float32).save_pretrained(model)
    else:
        shutil.copytree(saved(family), model)
    job = words(job_flags(tmp_path, DOCUMENTS, cap=16), "--lr 0.01 --model", model, *flags)
    merged = "--export-merged" in job
    short = words(job, "--train-iters 1 --export", tmp_path / "expected")
    long = words(job, "--train-iters 2 --save-interval 1 --save", tmp_path / "saved")
    long += words("--export", tmp_path / "end")
    assert (
        ranks.run(4 if EXPERT_PARALLEL in flags else 2, train_on_nodes, short, long)[0]
        == [None] * 2
    )
    (tmp_path / "data.arrow").unlink()

    export_checkpoint(tmp_path / "saved/iter_0000001", tmp_path / "out", merged=merged)
    assert files(tmp_path / "out") == files(tmp_path / "expected") != files(tmp_path / "end")
    export_checkpoint(tmp_path / "saved", tmp_path / "out", merged=merged)
    assert files(tmp_path / "out") == files(tmp_path / "end")


@SLOW
def test_the_command_runs_alone_and_gives_the_model_the_datas_chat_template(ranks, base, tmp_path):  # noqa: F811
    data = prepared(base, tmp_path / "data/chats.arrow")
    job = words("--model", base, "--data-path", data, "--global-batch-size 1 --train-iters 1")
    job += words("--save", tmp_path / "saved", "--export", tmp_path / "expected")
    assert ranks.run(1, train_on_nodes, job) == [[None]]
    shutil.rmtree(data.parent)
    (tmp_path / "torch.py").write_text("raise SystemExit('a module of the user was imported')")
    # A command that a rank starts inherits these, and must not wait for other ranks.
    rank = {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_RANK": "0"}
    command = words(sys.executable, "-P -m scheduler_service.cli export saved out")
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | rank, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "exporting saved/iter_0000001\n" in done.stderr
    assert files(tmp_path / "out") == files(tmp_path / "expected")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == PLAIN

    other = prepared(base, tmp_path / "other.arrow", " " + PLAIN)
    export_checkpoint(tmp_path / "saved", tmp_path / "out", chat_template_from=str(other))
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == " " + PLAIN


@pytest.mark.parametrize("stored", [FORMAT_1, STORED / "full"])
def test_a_checkpoint_of_an_earlier_release_loads_in_transformers(tmp_path, stored):
    model = STORED / "model"
    if stored == FORMAT_1:
        model = tmp_path / "model"
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(stored)).save_pretrained(model)
    with pytest.raises(InputError, match=r"earlier release.*give the --model"):
        export_checkpoint(stored, tmp_path / "out")
    export_checkpoint(stored, tmp_path / "out", model=str(model), dtype="float32")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    expected = saved_weights(stored / "iter_0000002", tmp_path)
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)


def test_lora_of_an_earlier_release_as_an_adapter_and_merged(tmp_path):
    model = str(STORED / "model")
    export_checkpoint(STORED / "lora", tmp_path / "adapter", model=model)
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), tmp_path / "adapter"
    )
    factors = {k: v for k, v in adapted.base_model.model.state_dict().items() if ".lora_" in k}
    torch.testing.assert_close(factors, saved_weights(STORED / "lora/iter_0000002", tmp_path))
    assert adapted.peft_config["default"].lora_alpha == 4

    expected = adapted.merge_and_unload().state_dict()
    export_checkpoint(STORED / "lora", tmp_path / "merged", model=model, merged=True)
    export_checkpoint(tmp_path / "adapter", tmp_path / "merged_later", merged=True)
    for name in ("merged", "merged_later"):
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict()
        torch.testing.assert_close(merged, expected)


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(ranks, saved, tmp_path):
    model, lora = shutil.copytree(saved("llama"), tmp_path / "model"), tmp_path / "lora"
    job = words(job_flags(tmp_path, DOCUMENTS, cap=32), "--train-iters 2 --lora-rank 2")
    job += words("--model", model, "--save-interval 1 --save", lora)
    assert ranks.run(1, train_on_nodes, job) == [[None]]
    moved = model.rename(tmp_path / "moved")
    damaged = shutil.copytree(lora, tmp_path / "damaged")
    (damaged / "iter_0000002/__0_0.distcp").write_bytes(b"")
    smaller = save_model(tmp_path / "smaller", "llama", num_hidden_layers=1)
    full = {"model": STORED / "model", "merged": True}
    for checkpoint, options, message in [
        (tmp_path / "nowhere", {}, "no checkpoint in"),
        (moved, {}, "is a Hugging Face model already"),
        (FORMAT_1.parents[1] / "training/format_1", {}, "holds the built-in model"),
        (STORED / "full", full, "--merged is for LoRA"),
        (damaged, {}, "does not match its checksum; the one before is .*iter_0000001"),
        (lora, {}, "is not there any more; give --model"),
        (lora, {"model": smaller}, "num_hidden_layers = 2, and .* has 1"),
        (lora, {"model": variant(moved, tmp_path / "gelu", hidden_act="gelu")}, "hidden_act"),
        (lora, {"model": variant(moved, tmp_path / "rows", last_row=0.5)}, "frozen_weights"),
        (lora, {"model": moved, "chat_template_from": tmp_path / "data.arrow"}, "no chat template"),
    ]:
        given = {name: value if value is True else str(value) for name, value in options.items()}
        with pytest.raises(InputError, match=message):
            export_checkpoint(checkpoint, tmp_path / "out", **given)
        assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="would overwrite --model"):
        export_checkpoint(lora, moved, model=str(moved))
    export_checkpoint(lora, tmp_path / "out", model=str(moved))
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(moved)
