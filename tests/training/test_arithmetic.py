"""`--compile` and `--fp8-recipe`, for the built-in model and a Hugging Face one."""

from collections import defaultdict
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scheduler_service.errors import InputError
from tests.training.harness import SMALL, job_flags, make_documents, words
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.transforms import check_fp8

LENGTHS = [15, 60, 2, 31, 7, 1, 19, 44, 11, 5, 26, 9, 1, 3, 38, 13, 22, 1]


def model_flags(kind, folder):
    if kind == "tiny":
        return "--hidden-size 32 --ffn-hidden-size 32 --vocab-size 64"
    from tests.huggingface.models import save_model

    sizes = {"intermediate_size": 32, "initializer_range": 0.02}
    if kind == "qwen3_moe":  # sparse layers alone, as each kind of layer is compiled apart
        sizes |= {"num_hidden_layers": 2, "mlp_only_layers": []}
    return ["--lr 3e-3 --model", save_model(folder / "model", kind, **sizes)]


def steps_of(argv, after_each=lambda: None):
    """Each step's loss, norm, (CP size, tokens) pairs, and what `after_each` returned."""
    steps = []
    with assemble(parse_args(argv), torch.device("cpu")) as run:
        at_start = after_each()
        for step in run.loader:
            loss = run.engine.forward_backward(step)["loss"]
            norm = run.optimizer.step(step.iteration)["grad_norm"]
            packs = {(mb.layout.group.size, len(mb.tokens)) for mb in step.microbatches}
            steps.append((loss, norm, packs, after_each()))
    assert steps[0][-1] == at_start  # what the start-up check compiled is what trains
    return steps


def compiled_and_plain(argv, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    with torch.compiler.set_stance(force_backend=counter):
        compiled = steps_of([*argv, "--compile"], lambda: counter.frame_count)
    return compiled, steps_of(argv)


@pytest.mark.parametrize(
    ("kind", "flags", "backend"),
    [
        ("tiny", "--recompute-activations", "eager"),
        pytest.param("qwen3", "--fp8-recipe tensorwise", "eager", marks=pytest.mark.slow),
        pytest.param(
            "qwen3_moe",
            "--recompute-policy keep-attention",
            "aot_eager",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_new_lengths_and_cp_sizes_compile_nothing_new(ranks, tmp_path, kind, flags, backend):
    job = job_flags(tmp_path, make_documents(LENGTHS), cap=32, batch=2)
    model = SMALL if kind == "tiny" else model_flags(kind, tmp_path)
    argv = words(job, model, flags, "--epochs 1")
    for compiled, plain in ranks.run(2, compiled_and_plain, argv, backend):
        losses, norms, packs, graphs = zip(*compiled, strict=True)
        later = set().union(*packs[1:])
        assert len(later - packs[0]) >= (1 if "fp8" in flags else 5)  # FP8 rounds packs up
        assert {size for size, _ in later} == {1, 2}
        assert len({size for size, _ in packs[0]}) == 1
        assert graphs[0] > 0 and set(graphs) == {graphs[0]}
        assert losses == pytest.approx([step[0] for step in plain], rel=1e-5)
        assert norms == pytest.approx([step[1] for step in plain], rel=1e-4)


class Sent(TorchDispatchMode):
    """The floating-point types that each kind of exchange carries."""

    def __init__(self):
        super().__init__()
        self.dtypes = defaultdict(set)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            floating = {each.dtype for each in tensors if each.is_floating_point()}
            self.dtypes[operator.name()] |= floating
        return operator(*args, **(kwargs or {}))


def types_sent(argv):
    with assemble(parse_args(argv), torch.device("cpu")) as run:
        (step,) = run.loader
        with Sent() as sent:
            run.engine.forward_backward(step)
    return {name: kinds for name, kinds in sent.dtypes.items() if "allreduce" not in name}


@pytest.mark.parametrize(
    ("flags", "exchange"),
    [
        ("--tensor-model-parallel-size 2 --sequence-parallel", "allgather"),
        ("--num-experts 4 --expert-model-parallel-size 2", "alltoall"),
        ("--pipeline-model-parallel-size 2", "send"),
    ],
)
def test_hidden_states_travel_in_the_compute_type(ranks, tmp_path, flags, exchange):
    job = job_flags(tmp_path, make_documents([9, 7]), cap=16)
    argv = words(job, model_flags("tiny", tmp_path), flags, "--bf16 --train-iters 1")
    for sent in ranks.run(2, types_sent, argv):
        assert any(exchange in name for name in sent)
        assert set().union(*sent.values()) == {torch.bfloat16}


class Fp8Tensors(TorchDispatchMode):
    made = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.made += getattr(result, "dtype", None) == torch.float8_e4m3fn
        return result


def fp8_and_bfloat16(argv, recipe):
    fp8 = [*argv, "--fp8-recipe", recipe]
    with Fp8Tensors() as seen:
        steps_of([*fp8, "--train-iters", "1"])
    return seen.made, steps_of(fp8), steps_of([*argv, "--bf16"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe", "multiple", "flags"),
    [
        ("tiny", "tensorwise", 16, "--use-distributed-optimizer"),
        ("tiny", "mxfp8", 32, ""),
        ("qwen3", "mxfp8", 32, "--use-distributed-optimizer --recompute-activations"),
    ],
)
def test_fp8_trains_along_the_bfloat16_curve(ranks, tmp_path, kind, recipe, multiple, flags):
    # Counting is something to learn, so the curve falls far.
    documents = [([(n + i) % 16 for i in range(n)], [True] * n) for n in (60, 29, 17, 9)]
    job = job_flags(tmp_path, documents, cap=32)
    argv = words(job, model_flags(kind, tmp_path), flags, "--train-iters 12")
    for made, fp8, bf16 in ranks.run(2, fp8_and_bfloat16, argv, recipe):
        packs = set().union(*(step[2] for step in fp8))
        assert made and {size for size, _ in packs} == {1, 2}
        assert all(tokens % multiple == 0 for _, tokens in packs)
        assert bf16[-1][0] < 0.7 * bf16[0][0]
        assert [step[0] for step in fp8] == pytest.approx([step[0] for step in bf16], rel=0.02)


@pytest.mark.parametrize(
    ("recipe", "capability", "name"), [("tensorwise", (8, 0), "A100"), ("mxfp8", (9, 0), "H100")]
)
def test_a_gpu_without_the_kernels_is_refused_by_name(recipe, capability, name):
    gpu = {"get_device_capability": lambda _: capability, "get_device_name": lambda _: name}
    with mock.patch.multiple(torch.cuda, **gpu), pytest.raises(InputError) as caught:
        check_fp8(recipe, torch.device("cuda"))
    assert f"--fp8-recipe {recipe} has no kernels for the {name}" in str(caught.value)


@pytest.mark.gpu
def test_fp8_kernels_pass_the_start_up_check():
    from tests.test_transforms import adapt

    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 kernels")
    assert adapt(device="cuda", fp8_recipe="tensorwise").settings.fp8_recipe == "tensorwise"
