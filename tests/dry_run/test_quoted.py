"""Every job that the README, the docs and deploy/ quote fits its GPUs, by the memory model."""

import argparse
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from scheduler_service.cli.dry_run.flags import DryRunConfig, add_arguments
from scheduler_service.costs.fitting import filled, fitting_setups
from scheduler_service.costs.memory import fits, memory_of
from scheduler_service.costs.presets import PRESETS

ROOT = Path(__file__).parents[2]
COMMAND = re.compile(r"(?:dyncp plan|torchrun) [^`#\n]*")
TRAINER = re.compile(r"-m (dyncp\.train|trainer) ")
KNOWN = {*PRESETS, *(preset.hub_name for preset in PRESETS.values())}
SMOL = {"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576, "vocab_size": 49152}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
DECODER = {"model_type": "qwen3_vl_text", "num_hidden_layers": 28, "hidden_size": 2048}
DECODER |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
DECODER |= {"intermediate_size": 6144, "vocab_size": 151936, "tie_word_embeddings": True}
TOWER = {"depth": 24, "hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096}
TOWER |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
TOWER |= {"hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": [5, 11, 17]}
QWEN_VL = {"model_type": "qwen3_vl", "text_config": DECODER, "vision_config": TOWER}
OTHER_MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": SMOL, "Qwen/Qwen3-VL-2B-Instruct": QWEN_VL}


def quoted_commands():
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("deploy/slurm/*")):
        for command in COMMAND.findall(re.sub(r"\\\n#?", " ", path.read_text())):
            yield path.name, command
    for path in ROOT.glob("deploy/kubernetes/*.yaml"):
        for command in commands_in(list(yaml.safe_load_all(path.read_text()))):
            yield path.name, command


def commands_in(node):
    if isinstance(node, dict):
        if node.get("command", [""])[0] == "torchrun":
            yield shlex.join([*node["command"], *node.get("args", [])])
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from commands_in(child)


def value_of(flag, command, default=None):
    found = re.search(rf"{flag}[ =](\S+)", command)
    return found[1] if found else default


def names_a_job(source, command):
    """One with a model and a size. A manifest's model is a mount, which stands for 8B."""
    model = value_of("--model", command)
    if command.startswith("dyncp plan"):
        return "--ranks" in command and (model or "--cost-file" not in command)
    if not (TRAINER.search(command) and model and value_of("--nproc-per-node", command)):
        return False
    return source.endswith(".yaml") or bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", model))


JOBS = [job for job in quoted_commands() if names_a_job(*job)]


def dry_run_of(source, command, folder):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_arguments(parser)
    words = [word for word in shlex.split(command) if word != "..."]
    args, _ = parser.parse_known_args(["--ranks", "1", *words])
    args.dataset = ["data"]
    if command.startswith("torchrun"):
        args.ranks_per_node = int(value_of("--nproc-per-node", command).replace("gpu", "8"))
        gpus = int(value_of("--nnodes", command, 1)) * args.ranks_per_node
        args.ranks = gpus // (args.tensor_model_parallel_size * args.pipeline_model_parallel_size)
    args.cost_file = args.sft_mock_dataset_config_json = None
    if source.endswith(".yaml") and args.model.startswith("/"):
        args.model = "llama3-8b"
    elif args.model and args.model not in KNOWN:
        assert args.model in OTHER_MODELS, "add this model's config to OTHER_MODELS"
        (folder / "config.json").write_text(json.dumps(OTHER_MODELS[args.model]))
        args.model = str(folder)
    return DryRunConfig.from_args(args)


def test_commands_are_found_in_each_kind_of_file():
    assert {"README.md", "dry-run.md", "jobset.yaml"} <= {source for source, _ in JOBS}


@pytest.mark.parametrize(("source", "command"), JOBS)
def test_a_quoted_command_fits(source, command, tmp_path):
    config = dry_run_of(source, command, tmp_path)
    longest = config.spec.batch.seq_length or 1
    if config.recommend:
        assert next(fitting_setups(config.setup, longest, keep=True), None)
    else:
        setup = filled(config.setup) if config.auto_budget else config.setup
        assert setup and fits(setup), memory_of(config.setup)
        assert setup.topology.max_sample_length >= longest


@pytest.mark.parametrize("ranks", [7, 16, 64, 256])
@pytest.mark.parametrize("sharding", ["--use-distributed-optimizer", "--use-torch-fsdp2"])
def test_the_8b_job_of_the_planners_figures_fits(ranks, sharding, tmp_path):
    command = f"dyncp plan --ranks {ranks} {sharding} --recompute-activations"
    assert fits(dry_run_of("performance.md", command, tmp_path).setup)
