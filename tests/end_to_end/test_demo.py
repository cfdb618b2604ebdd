"""The demo, from the checkout and from installs outside it."""

import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tests.service.support import eventually, has_ended
from tests.training.harness import make_documents, write_dataset

ROOT = Path(__file__).parents[2]


def assert_demo_output(output):
    first, last = map(float, re.search(r"Loss went from (\S+) to (\S+)\.", output).groups())
    assert last < first - 0.3
    assert len(re.findall(r"% at cp \d", output)) > 1
    assert "queue" in output.partition("$ dyncp stats")[2]


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    command = [sys.executable, "-m", "trainer.demo"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        start_new_session=True,
        # A shell's background jobs ignore Ctrl-C, and hand that down.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        try:
            assert any(line.startswith("iteration") for line in demo.stdout)
            children = psutil.Process(demo.pid).children(recursive=True)
            os.killpg(demo.pid, signal.SIGINT)
            assert demo.wait(100) == 130
        finally:
            demo.terminate()
    assert len(children) >= 6  # the service, torchrun and four ranks
    eventually(lambda: all(map(has_ended, children)))
    assert list(tmp_path.glob("dyncp-demo-*")) == []


PLANS_WITHOUT_TORCH = """
from dyncp import DEFAULT_COST, Topology, plan_batch
plan = plan_batch([9, 5], Topology(ranks=2), DEFAULT_COST)
print(sorted(n for mb in plan.microbatches for n in mb.samples))
"""
BESIDE_A_TRAINER = "from dyncp import Loader, attention; import trainer; print(trainer.THEIRS)"


class Environment:
    """A new virtual environment, whose programs run far from the checkout."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.bin.parent], check=True)
        (self.packages,) = folder.glob("venv/lib/python*/site-packages")

    def run(self, program, *arguments):
        command = [self.bin / program, *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--python", self.bin / "python", *arguments]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def link_requirements(self, distribution, extras=()):
        """Takes what it requires, and nothing else, from the environment that runs the tests.

        Installing them again would take minutes, and for torch it may download gigabytes.
        """
        for needed in map(Requirement, distribution.requires or ()):
            applies = (needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
            if needed.marker and not any(applies):
                continue
            found = importlib.metadata.distribution(needed.name)
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (self.packages / name).exists():
                    (self.packages / name).symlink_to(found.locate_file(name))
            self.link_requirements(found, needed.extras)

    def copy_compiled_planner(self):
        """Numba trusts its cache for as long as each source file keeps its time."""
        search = "scheduler_service/planning/search"
        for source in (ROOT / search).glob("*.py"):
            shutil.copystat(source, self.packages / search / source.name)
        (cache := self.packages / search / "__pycache__").mkdir(exist_ok=True)
        for compiled in (ROOT / search).glob("__pycache__/*.nb?"):
            shutil.copy(compiled, cache)

    def dyncp(self):
        (found,) = importlib.metadata.distributions(name="dyncp", path=[str(self.packages)])
        return found

    def files_of_dyncp(self):
        return {str(file) for file in self.dyncp().files if ".dist-info" not in str(file)}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_wheel_serves_without_torch_and_runs_the_demo_and_a_git_url_installs_the_same(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/startup"))  # and so not the checkout
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    venv, install = Environment(tmp_path), ("install", "-q", "--no-deps", "--no-compile")
    venv.pip("wheel", "-q", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("dyncp-*.whl")
    venv.pip(*install, wheel)
    from_the_wheel = venv.files_of_dyncp()
    venv.copy_compiled_planner()
    venv.link_requirements(venv.dyncp())
    assert not (venv.packages / "torch").exists()
    data = write_dataset(tmp_path / "data.arrow", make_documents([5, 9]))
    command = [venv.bin / "dyncp", "serve", data, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as serve:
        try:
            address = re.search(r"listening on (\S+:\d+)", serve.stdout.readline())[1]
            assert any("ready" in line for line in serve.stdout)
            assert address in venv.run("dyncp", "stats", "--scheduler-addr", address)
        finally:
            serve.terminate()
    assert venv.run("python", "-c", PLANS_WITHOUT_TORCH).strip() == "[0, 1]"

    venv.link_requirements(venv.dyncp(), ["trainer"])
    venv.pip("check")
    (tmp_path / "trainer.py").write_text("THEIRS = 'theirs'\n")
    assert venv.run("python", "-c", BESIDE_A_TRAINER).strip() == "theirs"
    assert_demo_output(venv.run("python", "-m", "dyncp.demo", "--train-iters", 10))

    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("the wheel works, but a git URL needs git and a checkout")
    venv.pip("uninstall", "-qy", "dyncp")
    url = ROOT.as_uri().replace("file://", "file://localhost", 1)  # older pips insist on a host
    venv.pip(*install, f"dyncp[trainer] @ git+{url}")
    assert venv.files_of_dyncp() == from_the_wheel
