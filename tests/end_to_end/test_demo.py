"""The demo, from the checkout and from installs outside it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.service.support import eventually
from tests.training.harness import make_documents, write_dataset

ROOT = Path(__file__).parents[2]


def assert_demo_output(output):
    first, last = map(float, re.search(r"Loss went from (\S+) to (\S+)\.", output).groups())
    assert last < first - 0.3
    assert len(re.findall(r"% at cp \d", output)) > 1
    assert "queue" in output.partition("$ dyncp stats")[2]


def has_ended(process):
    """The service's killed workers stay zombies until init gets round to them."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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


def assert_works_beside_a_trainer(install):
    (install.folder / "trainer.py").write_text("THEIRS = 'theirs'\n")
    program = "from dyncp import Loader, attention; import trainer; print(trainer.THEIRS)"
    assert install("python", "-c", program).strip() == "theirs"


def installed_files(install):
    listed = install("pip", "show", "--files", "dyncp").partition("Files:")[2].split()
    return {name for name in listed if ".dist-info" not in name}


@pytest.fixture
def install(monkeypatch):
    """Installs into a new environment far from the checkout, and runs its programs there."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # Only the modules that are used get compiled, which saves a minute.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", f"{folder}/venv"], check=True)

        def run(program, *arguments):
            command = [f"{folder}/venv/bin/{program}", *map(str, arguments)]
            return subprocess.check_output(command, cwd=folder, text=True)

        run.folder = Path(folder)
        flags = "-q", "--no-compile", "-c", ROOT / "constraints.txt"
        run.pip = lambda *what: run("pip", "install", *flags, *what)
        yield run


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_wheel_serves_without_torch_and_runs_the_demo_and_a_git_url_installs_the_same(install):
    """One test, so that torch is installed once."""
    install("pip", "wheel", "-q", "--no-deps", ROOT)
    (wheel,) = install.folder.glob("dyncp-*.whl")
    install.pip(wheel)
    assert not re.search(r"^torch\b", install("pip", "list"), re.M)
    data = write_dataset(install.folder / "data.arrow", make_documents([5, 9]))
    command = [install.folder / "venv/bin/dyncp", "serve", data, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=install.folder) as serve:
        try:
            address = re.search(r"listening on (\S+:\d+)", serve.stdout.readline())[1]
            assert any("ready" in line for line in serve.stdout)
            assert address in install("dyncp", "stats", "--scheduler-addr", address)
        finally:
            serve.terminate()

    assert install("python", "-c", PLANS_WITHOUT_TORCH).strip() == "[0, 1]"

    install.pip(f"{wheel}[trainer]")
    assert_works_beside_a_trainer(install)
    assert_demo_output(install("python", "-m", "dyncp.demo", "--train-iters", 10))
    from_the_wheel = installed_files(install)

    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("the wheel works, but a git URL needs git and a checkout")
    install("pip", "uninstall", "-qy", "dyncp")
    url = ROOT.as_uri().replace("file://", "file://localhost", 1)  # older pips insist on a host
    install.pip(f"dyncp[trainer] @ git+{url}")
    assert_works_beside_a_trainer(install)
    assert installed_files(install) == from_the_wheel
