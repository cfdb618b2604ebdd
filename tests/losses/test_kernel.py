"""The head's Triton kernel: its values in the interpreter and on a GPU, and its binaries."""

import logging
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.losses.cases import ALL, CASES, Case, assert_close
from tests.triton_process import ARCHITECTURES, compiling_for
from trainer.losses import fast_paths, head
from trainer.losses.softmax import READINGS, Chunk, Logits, plain_softmax

CPU = torch.device("cpu")
# Tolerances of values and of gradients, which are rounded to the logits' type.
TOLERANCES = {
    torch.float32: (1e-5, 1e-5),
    torch.bfloat16: (1e-5, 0.02),
    torch.float16: (1e-5, 3e-3),
}


@contextmanager
def fast_paths_on(device):
    """Gives the warnings of the checks, which start afresh."""
    warnings = []
    caches = (fast_paths._checked_softmax, fast_paths.can_add_in_float32)
    with (
        patch.object(fast_paths, "DEVICE_TYPE", device),
        patch.object(fast_paths._log, "warning", lambda text, *a: warnings.append(text % a)),
    ):
        for cache in caches:
            cache.cache_clear()
        yield warnings
    for cache in caches:
        cache.cache_clear()


def check_cases(device, dtype, names, sizes):
    """Through the whole head, which must have chosen the kernel."""
    values, gradients = TOLERANCES[dtype]
    if device == "cuda":  # cuBLAS may round a chunk's logits and the whole's differently
        values = gradients
    with fast_paths_on(device) as warnings, patch.object(head, "CHUNK_LOGITS", 4 * 50):
        for name in names:
            replace(CASES[name], **sizes).make(dtype, device).check(values, gradients)
    assert not [warning for warning in warnings if "Triton" in warning or device == "cuda"]


def check_hard_rows(device, dtype, vocabulary):
    """Ties, extremes and infinities, in a vocabulary that ends inside one of several blocks."""
    from trainer.losses.softmax_kernel import fused_softmax

    torch.manual_seed(0)
    raw, last = torch.randn(7, vocabulary), vocabulary - 1
    raw[0:2, [5, last]] = 9.0  # argmax takes the first
    raw[2] = raw[2] * 30 + 1000
    raw[3] = torch.linspace(-1040, -1000, vocabulary)  # the peak rises in every block
    raw[4, : last - 3] = -torch.inf
    raw[5, 77] = 16.0  # a confident and right prediction has a tiny gradient
    raw[6, 3] = torch.nan
    labels = torch.tensor([5, last, 0, last, last, 77, 0], device=device)
    names = [name for name in READINGS if name != "mean_logit"]
    taught = Logits(torch.randn(7, vocabulary).to(device, dtype))
    upstream = {name: torch.rand(7).to(device) for name in names if name != "correct"}
    results = []
    for softmax, wide in ((fused_softmax, dtype), (plain_softmax, torch.float64)):
        logits = Logits(raw.to(device, dtype).to(wide, copy=True))
        read = softmax(Chunk(logits, labels, taught, 0.5), names, upstream)
        assert read["log_probs"][6].isnan() and logits.raw[6].isnan().all()
        gradients = {f"gradient {row}": logits.raw[row] for row in range(6)}
        results.append(({name: values[:6] for name, values in read.items()}, gradients))
    (ours, our_gradients), (theirs, their_gradients) = results
    assert theirs["correct"][:2].tolist() == [True, False]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5, check_dtype=False)
    assert_close(our_gradients, their_gradients, max(TOLERANCES[dtype][1], 1e-4))


@pytest.mark.slow
def test_the_interpreted_kernel_gives_the_values_of_whole_logits(triton_interpreter):
    names = ["loss with metrics", "readings everywhere", "forward KL", "Jensen-Shannon"]
    triton_interpreter(check_cases, "cpu", torch.float32, names, {"tokens": 5})
    triton_interpreter(check_hard_rows, "cpu", torch.float32, 4096 + 11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "names"),
    [(torch.bfloat16, list(CASES)), (torch.float16, ["loss", "Jensen-Shannon"])],
    ids=["bfloat16", "float16"],
)
def test_the_interpreted_kernel_in_16_bits(triton_interpreter, dtype, names):
    triton_interpreter(check_cases, "cpu", dtype, names, {"tokens": 5})
    triton_interpreter(check_hard_rows, "cpu", dtype, 4096 + 11)


def compile_training(architecture):
    """The distinct binaries that chunks of any size, place and kind launch, as their PTX."""
    from trainer.losses.softmax_kernel import fused_softmax

    raw, labels = torch.zeros(17, 151_936, dtype=torch.bfloat16), torch.zeros(20, dtype=torch.int64)
    with compiling_for(architecture) as binaries:
        for rows, scale, cap, beta in [(1, 1, None, 0), (16, 0.5, 30, 0.5), (17, 2, 2.0, 1)]:
            logits, own = Logits(raw[:rows], scale, cap), labels[-rows:]
            for teacher in (None, logits):
                for upstream in ({}, {"entropy": torch.ones(rows)}):
                    fused_softmax(Chunk(logits, own, teacher, beta), ALL, upstream)
    assert all(binary.asm["cubin"] for binary in binaries)
    return [binary.asm["ptx"] for binary in binaries]


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_binary_serves_all_of_training_and_one_more_a_teacher(triton_compiler, name):
    binaries = triton_compiler(compile_training, ARCHITECTURES[name])
    assert len(binaries) == 2
    for ptx in binaries:
        assert f".target sm_{ARCHITECTURES[name]}" in ptx
        assert "ld.global.v4" in ptx and "st.global.v4" in ptx  # 16 bytes at a time


def without_the_last_token(chunk, names, upstream):
    read = plain_softmax(chunk, names, upstream)
    chunk.logits.raw[:, -1] = 0
    return read


def with_a_wrong_cap(chunk, names, upstream):
    return plain_softmax(replace(chunk, logits=replace(chunk.logits, cap=None)), names, upstream)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (without_the_last_token, "its gradient differs"),
        (with_a_wrong_cap, "its log_probs differs"),
        (None, "import of triton halted"),
    ],
)
def test_a_kernel_that_is_wrong_or_absent_is_dropped_with_one_warning(monkeypatch, kernel, reason):
    if kernel:
        monkeypatch.setattr(fast_paths, "_kernel", lambda: kernel)
    else:
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "trainer.losses.softmax_kernel", raising=False)
    state = torch.get_rng_state()
    with fast_paths_on("cpu") as warnings:
        fast_paths.check_fast_paths(CPU, 50, torch.bfloat16)
        at_start_up = list(warnings)
        Case(("loss", *ALL), cap=3.0).make(torch.bfloat16).check(*TOLERANCES[torch.bfloat16])
    # A CPU has no product with a float32 sum either.
    (of_kernel, of_product) = warnings
    assert warnings == at_start_up and torch.get_rng_state().equal(state)
    assert "Triton kernel failed its start-up check" in of_kernel and reason in of_kernel
    assert "float32 accumulation in cuBLAS failed" in of_product


def test_the_check_passes_a_right_kernel_under_inference_mode(monkeypatch):
    monkeypatch.setattr(fast_paths, "_kernel", lambda: lambda *args: plain_softmax(*args))
    with fast_paths_on("cpu") as warnings, torch.inference_mode():
        chunk = Chunk(Logits(torch.zeros(1, 50)), torch.zeros(1), Logits(torch.zeros(1, 50)))
        assert fast_paths.softmax_for(chunk) is not plain_softmax
    assert not warnings


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_kernel_on_a_gpu(dtype):
    check_cases("cuda", dtype, list(CASES), {})
    for vocabulary in (50_257, 151_936):
        check_hard_rows("cuda", dtype, vocabulary)


@pytest.mark.gpu
def test_a_real_vocabulary_on_a_gpu_never_makes_the_host_wait(caplog):
    sizes = {"tokens": 9000, "width": 256, "vocabulary": 151_936, "target_share": 0.9}
    case = Case(("loss", "entropy", "correct"), targets_only=True, **sizes)
    case.make(torch.bfloat16, "cuda")
    with caplog.at_level(logging.WARNING):
        fast_paths.check_fast_paths(case.labels.device, case.vocabulary, torch.bfloat16)
    assert not caplog.records
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours = case.read()
        found = case.gradients(ours, ["loss"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with fast_paths_on("nothing"):
        plain = case.read()
        assert_close(ours, plain, 1e-5)
        assert_close(found, case.gradients(plain, ["loss"]), 0.02)
