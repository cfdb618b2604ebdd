"""Hugging Face models that no rank holds whole, in the trainer and in a loop of your own."""

import json
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from examples import sharded_loop
from tests.huggingface.families import make_family
from tests.huggingface.models import BALANCE, make_model
from tests.huggingface.reference import Reference, assert_close
from tests.training.harness import (
    cp_sizes_used,
    job_flags,
    make_documents,
    read_metrics,
    whole,
    words,
)
from tests.training.sharding import (
    EXPERT_PARALLEL,
    FSDP,
    HYBRID,
    OPTIMIZER,
    UPDATES,
    real_counts,
    run_updates,
    train_on_nodes,
    update_alone,
)
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.huggingface import PackedCausalLM, export
from trainer.loader import Loader

DOCUMENTS = make_documents([61, 27, 15, 14, 13, 12, 11, 1, 2])
RECOMPUTE = "--recompute-activations"


@pytest.fixture
def argv(tmp_path):
    return lambda model, *flags, documents=DOCUMENTS: words(
        job_flags(tmp_path, documents, cap=16), "--model", model, *flags
    )


def unprefixed(tensors):
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", f"{EXPERT_PARALLEL} {OPTIMIZER} {RECOMPUTE}"),
        ("llama", OPTIMIZER),
        ("llama", f"{HYBRID} {RECOMPUTE}"),
        ("phi", HYBRID),  # its head is untied, and has a bias
        ("deepseek_v3", "--expert-model-parallel-size 4"),
    ],
)
def test_three_updates_match_plain_transformers(ranks, saved, argv, family, flags):
    results = ranks.run(4, run_updates, argv(saved(family), "--fp64", UPDATES, flags))
    assert cp_sizes_used([result.first for result in results]) == {1, 2, 4}
    assert len(real_counts(results)) > 1
    reference = Reference(saved(family))
    weights = dict(reference.model.named_parameters())
    logged, gradients = update_alone(
        weights, lambda: reference.step(DOCUMENTS, balance=BALANCE.get(family))
    )
    for result in results:
        assert result.held < 0.6
        assert result.first.logged == pytest.approx(logged, rel=1e-6)
        assert_close(unprefixed(result.first.gradients), gradients)
        assert_close(unprefixed(result.weights), weights, 1e-5)


@pytest.mark.parametrize(
    "layout", [OPTIMIZER, pytest.param(f"{HYBRID} {EXPERT_PARALLEL}", marks=pytest.mark.slow)]
)
def test_format_1_loads_into_the_new_layouts(ranks, tmp_path, layout):
    """Release 0.1 wrote the stored files, on one rank. They must never be written again."""
    stored = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    data = shutil.copy(Path(__file__).parents[1] / "training/format_1/data.arrow", tmp_path)
    other_weights = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(stored))
    other_weights.save_pretrained(tmp_path / "model")
    job = words((stored / "flags.txt").read_text(), "--data-path", data, "--load", stored, layout)
    job += words("--model", tmp_path / "model", "--metrics-file", tmp_path / "metrics")
    assert ranks.run(4, train_on_nodes, job) == [[None]] * 4
    losses = [record["loss"] for record in read_metrics(tmp_path / "metrics")]
    assert losses == pytest.approx(json.loads((stored / "later_losses.json").read_text()), rel=1e-6)


class LiveBytes(TorchDispatchMode):
    """The most memory that the results of operators held at once. FSDP frees by resizing."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local parts
        result = operator(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            storage = result.untyped_storage()
            if storage.resizable() and storage not in self._storages:  # not a mapped file
                self._storages.add(storage)
                self.peak = max(self.peak, sum(each.nbytes() for each in self._storages))
        return result


def peaks_of_a_start_and_a_resume(argv, folder):
    cpu, argv = torch.device("cpu"), [*argv, "--save", str(folder / "saved")]
    with LiveBytes() as fresh, assemble(parse_args(argv), cpu) as run:
        loading = fresh.peak
        with mock.patch.object(export, "FILE_BYTES", (0, 2**32)):
            run.engine.model.export(folder / "export")
        starting = fresh.peak
        next(iter(run.loader))
        run.checkpointer.save()
    resuming = parse_args([*argv, "--load", str(folder / "saved")])
    with LiveBytes() as resumed, assemble(resuming, cpu) as run:
        assert run.loader.iteration == 1
    return loading, starting, resumed.peak


@pytest.mark.slow
def test_no_rank_holds_the_whole_model_at_the_start_in_an_export_or_on_resume(
    ranks, argv, tmp_path
):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 768}
    model = make_model("qwen2", num_hidden_layers=8, **sizes)  # each part is about a tenth
    model.save_pretrained(tmp_path / "model")
    size = 4 * model.num_parameters()
    line = argv(tmp_path / "model", FSDP, "--train-iters 2 --export", tmp_path / "export")
    peaks = ranks.run(4, peaks_of_a_start_and_a_resume, line, tmp_path)
    for loading, starting, resuming in peaks:
        # A rank's own quarter of the weights, and on resume that of both moments too.
        assert 1 / 4 < loading / size < 1 / 2  # with one part, and the buffer that it came in
        assert 1 / 4 < starting / size < 1 / 4 + 0.4
        assert 3 / 4 < resuming / size < 1


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "grouped_mm" in operator.name():
            self.dtypes.add(args[1].dtype)
        return operator(*args, **(kwargs or {}))


def types_of_expert_products(argv):
    with assemble(parse_args(argv), torch.device("cpu")) as run, GroupedProducts() as products:
        (step,) = run.loader
        run.engine.forward_backward(step)
    return products.dtypes


def test_experts_multiply_in_bfloat16_even_with_no_tokens(ranks, saved, argv):
    """One document of two tokens leaves most experts without any."""
    flags = "--bf16 --train-iters 1 --expert-model-parallel-size 4"
    line = argv(saved("qwen3_moe"), flags, documents=make_documents([2], supervised=1))
    assert ranks.run(4, types_of_expert_products, line) == [{torch.bfloat16}] * 4


@pytest.mark.slow
def test_experts_with_biases_and_transposed_weights(ranks, argv, tmp_path):
    make_family("gpt_oss").save_pretrained(tmp_path / "model")
    flags = f"--fp64 --train-iters 1 --moe-router-load-balancing-type none {EXPERT_PARALLEL} {FSDP}"
    results = ranks.run(4, run_updates, argv(tmp_path / "model", flags))
    reference = Reference.__new__(Reference)
    reference.model = make_family("gpt_oss")
    _, gradients = reference.step(DOCUMENTS)
    assert_close(unprefixed(results[-1].first.gradients), gradients, 1e-5)


def test_expert_parallelism_that_cannot_work_is_refused(ranks, saved, argv):
    runs = [argv(saved(name), "--expert-model-parallel-size 3") for name in ("llama", "qwen3_moe")]
    runs = [[*run, "--max-seqlen-per-dp-cp-rank", "32"] for run in runs]
    for dense, uneven in ranks.run(3, train_on_nodes, *runs):
        assert "needs a model with stacked experts" in dense
        assert "does not divide the model's 16 experts" in uneven


def run_example(argv):
    model = sharded_loop.train(sharded_loop.parse_args(argv), "cpu")
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def test_the_example_takes_the_steps_of_plain_transformers(ranks, saved, argv):
    results = ranks.run(4, run_example, argv(saved("llama"), "--train-iters 2 --lr 0.5"))
    reference = Reference(saved("llama"))
    for _ in range(2):
        _, gradients = reference.step(DOCUMENTS)
        for name, parameter in reference.model.named_parameters():
            parameter.data -= 0.5 * gradients[name]
    assert_close(results[-1], dict(reference.model.named_parameters()), 1e-5)  # it runs in float32


@pytest.mark.slow
def test_the_example_trains_adapters(ranks, saved, argv):
    flags = "--train-iters 1 --lr 0.5 --lora-rank 2"
    trained = ranks.run(4, run_example, argv(saved("llama"), flags))[-1]
    from peft import LoraConfig, get_peft_model

    reference = Reference(saved("llama"))
    get_peft_model(reference.model, LoraConfig(r=2, target_modules="all-linear"))
    for name, parameter in reference.model.named_parameters():
        if "lora_A" in name:  # the first step leaves it alone, since B starts at zero
            parameter.data = trained[name].double()
    (-torch.cat([reference.log_probs(*document) for document in DOCUMENTS]).mean()).backward()
    expected = {
        name: p - 0.5 * p.grad if p.requires_grad else p
        for name, p in reference.model.named_parameters()
    }
    assert_close(trained, expected, 1e-4)


def gradients_of_a_model_loaded_in_shards(argv):
    from transformers.distributed import DistributedConfig

    from trainer.sharding import whole_weights

    args = sharded_loop.parse_args(argv)
    sharding = DistributedConfig(fsdp_size=dist.get_world_size())
    model = AutoModelForCausalLM.from_pretrained(args.model, distributed_config=sharding)
    packed = PackedCausalLM(model)
    with Loader.from_args(args) as loader, whole_weights(model):
        (step,) = loader
        for mb in step:
            (packed(mb).loss * mb.loss_scale).backward()
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", ["qwen2", pytest.param("llama", marks=pytest.mark.slow)])
def test_a_model_that_transformers_loaded_in_shards(ranks, saved, argv, family):
    line = argv(saved(family), "--train-iters 1")
    _, expected = Reference(saved(family)).step(DOCUMENTS)
    assert_close(ranks.run(4, gradients_of_a_model_loaded_in_shards, line)[-1], expected, 1e-4)
