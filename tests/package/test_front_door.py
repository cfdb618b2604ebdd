"""`import dyncp`, alone and in a project that has a `trainer` of its own."""

import importlib
import subprocess
import sys

import pytest

import dyncp
from tests.training.harness import SMALL, job_flags, make_documents, read_metrics, words

BESIDE_A_TRAINER = """
import pickle, runpy, sys
import dyncp
assert dyncp.plan_batch and dyncp.Topology(4).ranks == 4 and "torch" not in sys.modules
from dyncp import Loader, PackedMicrobatch, attention
from dyncp.rollouts import RolloutMicrobatch
import dyncp.megatron
{more}
import trainer
assert trainer.THEIRS
assert issubclass(RolloutMicrobatch, PackedMicrobatch)
assert pickle.loads(pickle.dumps(Loader)) is Loader
runpy.run_module("dyncp.train", run_name="__main__")
assert [name for name in sys.modules if name.startswith("trainer.")] == []
"""
EVERY_MODULE = """
import importlib, pkgutil
from dyncp.huggingface import PackedCausalLM, SFTTrainer, Trainer
assert pickle.loads(pickle.dumps(SFTTrainer)) is SFTTrainer
for module in pkgutil.walk_packages(dyncp._trainer.__path__, "dyncp._trainer."):
    if ".verl." not in module.name and not module.name.endswith("_kernel"):  # those need Triton
        importlib.import_module(module.name)
"""


def test_the_front_door_gives_the_objects_of_the_released_paths():
    import trainer.attention
    import trainer.loader

    assert dyncp.Loader is trainer.loader.Loader
    assert dyncp.attention is trainer.attention.attention
    assert all(getattr(dyncp, name) is not None for name in dyncp.__all__)
    for part in ("huggingface", "rollouts", "megatron"):
        ours, home = getattr(dyncp, part), importlib.import_module(f"trainer.{part}")
        assert ours.__all__ == home.__all__
        assert getattr(ours, home.__all__[0]) is getattr(home, home.__all__[0])
    with pytest.raises(ImportError):
        from dyncp import Nothing  # noqa: F401


@pytest.mark.parametrize(
    ("theirs", "more"),
    [("trainer.py", ""), pytest.param("trainer/__init__.py", EVERY_MODULE, marks=pytest.mark.slow)],
    ids=["module", "package"],
)
def test_it_trains_beside_a_trainer_of_the_users(tmp_path, theirs, more):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("THEIRS = True\n")
    job = job_flags(tmp_path, make_documents([9, 5, 7]), cap=24)
    flags = words(job, SMALL, "--save saved --metrics-file metrics.jsonl")
    program = BESIDE_A_TRAINER.format(more=more)
    subprocess.run([sys.executable, "-c", program, *flags], cwd=tmp_path, check=True)
    assert [record["tokens"] for record in read_metrics(tmp_path / "metrics.jsonl")] == [21]
