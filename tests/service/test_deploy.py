"""The commands in deploy/ are ones that dyncp accepts. scripts/check_deploy.sh checks the rest."""

import argparse
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from torch.distributed.launcher.api import LaunchConfig

from scheduler_service.cli import serve
from scheduler_service.client import SchedulerClient
from scheduler_service.errors import ServiceError
from tests.service.support import ROOT
from tests.service_process import free_address
from trainer.app.flags import parse_args as parse_trainer

DEPLOY = ROOT / "deploy"


def parse_serve(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve.add_arguments(parser)
    return parser.parse_args(words)


def test_the_jobset_the_probes_and_the_service_agree():
    _, replicas, _ = yaml.safe_load_all((DEPLOY / "kubernetes/service.yaml").read_text())
    (container,) = replicas["spec"]["template"]["spec"]["containers"]
    service = parse_serve(container["args"])
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert service.health_listen.endswith(f":{container[probe]['grpc']['port']}")

    (job,) = yaml.safe_load((DEPLOY / "kubernetes/jobset.yaml").read_text())["spec"][
        "replicatedJobs"
    ]
    (ranks,) = job["template"]["spec"]["template"]["spec"]["containers"]
    trainer = parse_trainer(ranks["args"])
    name, domain = replicas["metadata"]["name"], replicas["spec"]["serviceName"]
    port = service.listen.rpartition(":")[2]
    pods = [f"{name}-{n}.{domain}:{port}" for n in range(replicas["spec"]["replicas"])]
    assert trainer.loader.service.addresses.split(",") == pods
    assert list(trainer.loader.datasets) == [word.partition("=")[0] for word in service.datasets]
    assert f"--nnodes={job['template']['spec']['completions']}" in ranks["command"]


def test_torchrun_waits_for_a_save_nearly_as_long_as_the_cluster_does(monkeypatch):
    jobset = yaml.safe_load((DEPLOY / "kubernetes/jobset.yaml").read_text())
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    script = (DEPLOY / "slurm/train.sbatch").read_text()
    in_pod = {
        each["name"]: each["value"] for each in pod["containers"][0]["env"] if "value" in each
    }
    for variables, grace in [
        (in_pod, pod["terminationGracePeriodSeconds"]),
        (dict(re.findall(r"export (\w+)=(\d+)", script)), int(re.search(r"TERM@(\d+)", script)[1])),
    ]:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            config = LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=1)
        if not hasattr(config, "shutdown_timeout"):
            pytest.skip("this torchrun always waits 30 s")
        assert 0.9 * grace < config.shutdown_timeout < grace


def test_the_image_gets_every_package_of_the_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        assert f"COPY {package} {package}\n" in (DEPLOY / "Dockerfile").read_text()
        assert f"!{package}" in (DEPLOY / "Dockerfile.dockerignore").read_text()


def test_the_systemd_unit_loads_every_secret_that_it_uses():
    unit = (DEPLOY / "systemd/dyncp.service").read_text().replace("\\\n", "")
    args = parse_serve(re.search(r"ExecStart=\S+ serve (.*)", unit)[1].split())
    used = [Path(path).name for path in (args.token_file, args.tls_cert, args.tls_key)]
    assert used == re.findall(r"LoadCredential=([^:]+)", unit)


def test_the_slurm_script_serves_during_srun_and_stops_after_it(rows, tmp_path):
    """On loopback, with a stand-in for srun that signals the script, then asks for stats."""
    script = (DEPLOY / "slurm/train.sbatch").read_text()
    assert script.count("--listen") == script.count('--listen "0.0.0.0:') == 1
    (tmp_path / "train.sbatch").write_text(script.replace("0.0.0.0", "127.0.0.1"))
    address = free_address()
    for name, body in {
        "hostname": "echo 127.0.0.1",
        "dyncp": f'exec "{sys.executable}" -m scheduler_service.cli "$@"',
        "srun": f'echo "$@" >command; kill $PPID; dyncp stats --scheduler-addr {address}',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "4", "SCHEDULER_PORT": address.split(":")[1]}
    env["SLURM_JOB_NAME"] = "sft"
    output = subprocess.check_output(
        ["bash", "train.sbatch", rows, "saved", "--train-iters", "5"],
        cwd=tmp_path,
        env=os.environ | env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    assert "serving rows (100 rows)" in output
    trainer = parse_trainer(
        (tmp_path / "command").read_text().partition("-m dyncp.train")[2].split()
    )
    assert (trainer.loader.service.addresses, trainer.loader.train_iters) == (address, 5)
    with SchedulerClient(address) as client, pytest.raises(ServiceError, match="refused"):
        client.stats()
