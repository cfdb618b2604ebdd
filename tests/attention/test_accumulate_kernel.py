"""The ring's Triton kernels: their values in the interpreter or on a GPU, and their binaries."""

import itertools
from threading import Lock
from unittest import mock

import numpy as np
import pytest
import torch

from tests.attention.one_process import verify_group
from tests.attention.reference import Pack
from tests.attention.test_kernel_selection import BF16, FULL, machine, versions_that_run
from tests.rank_pool import shared_groups
from tests.triton_process import ARCHITECTURES, compiling_for
from trainer.attention import AttentionLayer, Runs, kernel_check, kernels, select_backend
from trainer.attention.accumulate import PLAIN, PlainAccumulator
from trainer.attention.blocks import Rows
from trainer.attention.kernels.chosen import ChosenKernel, LayerKind
from trainer.attention.layout import Choice

CPU = torch.device("cpu")


def check_against_the_definition(device, heads, width):
    """A softmax over two sets of keys is the mean of theirs, weighted by their denominators."""
    fused, device = kernel_check.fused_accumulator(), torch.device(device)
    torch.manual_seed(0)
    for starts in [2, 3], [0, 5]:
        runs = Runs(np.array(starts), np.array([1, 2]))
        rows, index = Rows(runs, device), runs.indices()
        out, part = (torch.randn(n, heads, width, device=device) for n in (7, 3))
        lse = torch.randn(heads, 7, device=device).T
        part_lse = torch.randn(3, heads, device=device) * torch.tensor([[1], [60], [200]]).to(
            device
        )
        expected_out, expected_lse, expected_sum = out.double(), lse.double(), out.double()
        weights = torch.stack([expected_lse[index], part_lse.double()])
        expected_lse[index] = weights.logsumexp(0)
        outputs = torch.stack([expected_out[index], part.double()])
        expected_out[index] = (weights.softmax(0).unsqueeze(-1) * outputs).sum(0)
        expected_sum[index] += part

        fused.add(total := out.clone(), rows, part)
        fused.merge(out, lse, rows, part, part_lse)
        found, expected = (out, lse, total), (expected_out, expected_lse, expected_sum)
        torch.testing.assert_close(found, tuple(t.float() for t in expected))


SHAPES = [(3, 24), (20, 128)]  # the second takes two programs for each row


def check_a_ring():
    """The interpreter runs one kernel at a time, and the ranks are threads."""
    fused, lock = kernel_check.fused_accumulator(), Lock()

    class InTurn:
        def __getattr__(self, name):
            def call(*arguments):
                with lock:
                    getattr(fused, name)(*arguments)

            return call

    pack = Pack([7, 5], 3, dtype=torch.float32, heads=(2, 1), widths=(8, 4))
    chosen = {LayerKind.of(pack.layer): ChosenKernel(kernels.FUSED["cpu"], InTurn())}
    verify_group(pack, 3, backend=Choice("torch", "a test", "cpu", None, chosen))


def start_up_check_passes():
    differences = list(kernel_check.compare_accumulators(CPU, torch.bfloat16, FULL))
    return len(differences), [str(each) for each in differences if not each.passed]


@pytest.mark.slow
def test_the_interpreted_kernels_give_right_values(triton_interpreter):
    for shape in SHAPES:
        triton_interpreter(check_against_the_definition, "cpu", *shape)
    triton_interpreter(check_a_ring)
    assert triton_interpreter(start_up_check_passes) == (20, [])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_give_right_values_on_a_gpu(shape):
    check_against_the_definition("cuda", *shape)


def compile_start_up_and_training(architecture):
    """The PTX of what the start-up check compiles, and how many more binaries later packs need."""
    layer, fused = AttentionLayer(32, 8, 128), kernel_check.fused_accumulator()
    with compiling_for(architecture) as binaries:
        list(kernel_check.compare_accumulators(CPU, torch.bfloat16, layer))
        at_start_up = list(binaries)
        packs = [([0], [1]), ([1], [16]), ([16], [1]), ([0, 17], [16, 16]), ([1, 3], [1, 2])]
        for (starts, lengths), dtype in itertools.product(packs, (torch.float32, torch.bfloat16)):
            rows, total_rows = Rows(Runs(*map(np.array, (starts, lengths))), CPU), 48
            for heads in 32, 8:
                part = torch.empty(rows.count, heads, 128, dtype=torch.bfloat16)
                fused.add(torch.empty(total_rows, heads, 128, dtype=dtype), rows, part)
            out = torch.empty(total_rows, 32, 128, dtype=dtype)
            part = torch.empty(rows.count, 32, 128, dtype=torch.bfloat16)
            fused.merge(out, torch.empty(32, total_rows).T, rows, part, torch.empty(rows.count, 32))
    assert all(binary.asm["cubin"] for binary in binaries)
    return [binary.asm["ptx"] for binary in at_start_up], len(binaries) - len(at_start_up)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_start_up_check_compiles_every_binary(triton_compiler, name):
    binaries, later = triton_compiler(compile_start_up_and_training, ARCHITECTURES[name])
    assert binaries and not later
    for ptx in binaries:
        assert f".target sm_{ARCHITECTURES[name]}" in ptx
        assert "ld.global.v4" in ptx and "st.global.v4" in ptx  # 16 bytes at a time


class Counting(PlainAccumulator):
    merges = 0

    def merge(self, *arguments):
        Counting.merges += 1
        PLAIN.merge(*arguments)


class IgnoresGaps(Counting):
    def add(self, total, rows, part):
        total[rows.first : rows.first + rows.count] += part


def absent():
    raise ModuleNotFoundError("No module named 'triton'")


def merges_in_training(kind):
    with (
        machine() as (gpu, warnings),
        mock.patch.object(kernel_check, "TRITON_DEVICE_TYPE", "cpu"),
        mock.patch.object(kernel_check, "fused_accumulator", kind),
    ):
        backend = select_backend(
            "torch", shared_groups([1, 2]), **BF16, layers=[FULL], kernel="fa2"
        )
        Counting.merges = 0
        versions_that_run(gpu, FULL, backend)
        return Counting.merges, "".join(warnings())


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Counting, None), (IgnoresGaps, "query gradient differs"), (absent, "named 'triton'")],
)
def test_a_ring_uses_the_kernels_only_if_they_pass_their_check(ranks, kind, reason):
    (merges, warning), (same, _) = ranks.run(2, merges_in_training, kind)
    assert merges == same == (reason is None)
    assert reason in warning and "in PyTorch" in warning if reason else not warning
