"""Attention kept and layers compiled."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.huggingface.models import save_model
from tests.huggingface.reference import TOLERANCE, Reference
from tests.service_process import ServiceProcess
from tests.training import reference
from tests.training.harness import (
    SMALL,
    all_weights,
    assert_matches,
    cp_sizes_used,
    job_flags,
    make_documents,
    mixed_lengths,
    read_metrics,
    run_first_step,
    run_training,
    torchrun,
    words,
)
from tests.training.sharding import nodes_of_two
from trainer.demo.corpus import write_corpus

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FAST = "--recompute-policy keep-attention --compile"


def compiled_first_step(argv):
    """Without Inductor's code generation, which the last test has."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    with nodes_of_two(), torch.compiler.set_stance(force_backend=counter):
        outcome = run_first_step(argv)
    for traced in counter.graphs:  # kernels are made for one size of head
        assert not any("head_dim" in n.name for n in traced.graph.find_nodes(op="placeholder"))
    return outcome, counter.frame_count


def test_raw_gradients_of_a_model_with_windows(ranks, tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    model = save_model(tmp_path / "model", "qwen3", use_sliding_window=True, **kinds)
    documents = make_documents(mixed_lengths(2, 16))
    argv = words(job_flags(tmp_path, documents, cap=16), FAST, "--fp64 --model", model)
    outcomes, graphs = zip(*ranks.run(2, compiled_first_step, argv), strict=True)
    assert set(graphs) == {4}  # each kind of layer, for training and for validation
    assert cp_sizes_used(outcomes) == {1, 2}
    logged, gradients = Reference(model).step(documents)
    gradients = {f"model.{name}": gradient for name, gradient in gradients.items()}
    assert_matches(outcomes, logged, gradients, TOLERANCE)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [("--fsdp --ring two_level", {1, 2, 4}), ("--pipeline-model-parallel-size 2", {1, 2})],
    ids=["flat and two-level rings under FSDP", "several microbatches in flight"],
)
def test_raw_gradients_on_four_ranks(ranks, tmp_path, flags, sizes):
    """On nodes of two ranks, a group of two is a flat ring and one of four has two levels."""
    documents = make_documents(mixed_lengths(max(sizes), 24))
    argv = words(job_flags(tmp_path, documents, cap=24), SMALL, FAST, flags)
    outcomes, graphs = zip(*ranks.run(4, compiled_first_step, argv), strict=True)
    assert set(graphs) == {2} and cp_sizes_used(outcomes) == sizes
    assert_matches(outcomes, *reference.Reference(all_weights(outcomes)).step(documents))


def test_real_text_through_torchrun_and_inductor_follows_one_plain_process(ranks, tmp_path):
    write_corpus(data := tmp_path / "text.arrow")
    model = save_model(tmp_path / "model", "llama", vocab_size=256)
    job = "--global-batch-size 6 --train-iters 4 --seq-length 512 --overlong truncate --lr 1e-3"
    common = words(job, "--device cpu --model", model, "--metrics-file")
    plain = words(common, tmp_path / "plain", "--data-path", data)
    assert ranks.run(1, run_training, plain) == [None]
    with ServiceProcess(data) as service:
        flags = f"{FAST} --fsdp --max-seqlen-per-dp-cp-rank 256 --scheduler-addr {service.address}"
        status, output = torchrun(2, common, tmp_path / "fast", flags, timeout=500)
    assert status == 0 and "going on without" not in output and "one by one" not in output, output
    found, expected = (read_metrics(tmp_path / name) for name in ("fast", "plain"))
    for name in ("loss", "grad_norm"):
        assert [r[name] for r in found] == pytest.approx([r[name] for r in expected], rel=1e-4)
