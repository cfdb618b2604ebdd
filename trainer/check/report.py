"""Runs the parts of the check in turn, printing as it goes, and writes the report."""

from __future__ import annotations

import contextlib
import json
import math
import socket
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from scheduler_service.costs import save_cost_file
from scheduler_service.errors import InputError
from scheduler_service.files import atomic_write
from scheduler_service.planning import Topology

from ..agreement import Agreement
from ..attention import AttentionLayer, Backend, select_backend
from ..groups import CpGroups, ranks_per_node, wait_seconds
from ..sizing import find_hardware
from . import exactness, rates
from .flags import CheckConfig
from .steps import run_steps

_FORMAT_VERSION = 1
_LARGEST_HALO_GROUP = 16  # a halo connects all pairs, which takes minutes on a large cluster
_LOSS_TOLERANCE = 0.01  # relative; packing only reorders sums, in bfloat16 at worst


def run_check(config: CheckConfig, device: torch.device) -> dict[str, Any]:
    """Collective over the world. Returns the report, which rank 0 prints and writes."""
    timeout = wait_seconds(config.trainer.collective_timeout)
    with contextlib.closing(Agreement(timeout)) as agreement:
        check = _Check(config, device, agreement)
        check.write()  # finds a bad path now, and replaces an earlier run's verdict
        check.attention_and_links()
        check.write()  # the steps may run out of memory, and this much is worth keeping
        check.steps()
        check.conclude()
    return check.report


class _Check:
    def __init__(self, config: CheckConfig, device: torch.device, agreement: Agreement) -> None:
        self.config, self.device, self.agreement = config, device, agreement
        self.per_node = min(ranks_per_node(), agreement.size)
        agreement.require_same(
            {"ranks per node": self.per_node, "torch": torch.__version__},
            fix="give all nodes the same software and number of ranks",
        )
        self.hosts: list[str] = agreement.gather(socket.gethostname())
        self.failures: list[str] = []
        self.warnings: list[str] = []
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        self.report: dict[str, Any] = {
            "format_version": _FORMAT_VERSION,
            "passed": False,
            "failures": self.failures,
            "warnings": self.warnings,
            "torch": torch.__version__,
            "device": name,
            "hosts": self.hosts,
            "ranks_per_node": self.per_node,
        }
        self.say(
            f"{agreement.size} ranks, {self.per_node} per node, {name}, torch {torch.__version__}"
        )

    def attention_and_links(self) -> None:
        ranks = self.agreement.size
        topology = Topology(ranks, self.per_node, ring="two_level")
        sizes = {*topology.cp_sizes, math.gcd(self.per_node, ranks), ranks}
        with self._groups(sizes) as groups:
            full = [
                exactness.probe_layer(exactness.FULL, self.device),
                rates.timed_layer(self.device),
            ]
            ours, other = (self._backend(name, groups, full) for name in ("torch", "auto"))
            self.report["transformer_engine"] = other.reason
            self.say(other.reason)
            backends = [ours, other] if other.name == "te" else [ours]
            for backend in backends:
                self._compare(groups, backend, [exactness.FULL])
            self._rates(groups, backends)
        if 1 < self.per_node < ranks:
            with self._groups(sizes, topology) as groups:
                self._compare(groups, ours, [exactness.FULL])
        with self._groups({size for size in sizes if size <= _LARGEST_HALO_GROUP}) as groups:
            layers = [exactness.probe_layer(name, self.device) for name in exactness.OTHER_LAYERS]
            self._compare(groups, self._backend("torch", groups, layers), exactness.OTHER_LAYERS)

    def _groups(
        self, sizes: set[int], topology: Topology | None = None
    ) -> contextlib.closing[CpGroups]:
        timeout = self.config.trainer.collective_timeout
        return contextlib.closing(CpGroups(sizes, self.device, timeout=timeout, topology=topology))

    def _backend(self, name: str, groups: CpGroups, layers: list[AttentionLayer]) -> Backend:
        dtype, _ = exactness.probe_format(self.device)
        kernel = self.config.trainer.settings.attention_kernel
        if name == "torch" and kernel == "cudnn":
            kernel = None  # ours is checked beside Transformer Engine
        return select_backend(
            name, groups, dtype=dtype, layers=layers, agreement=self.agreement, kernel=kernel
        )

    def _compare(self, groups: CpGroups, backend: Backend, layers: Sequence[str]) -> None:
        found = list(exactness.compare_groups(groups, backend, layers, self.agreement))
        self.report.setdefault("exactness", []).extend(map(asdict, found))
        if not found:
            return
        what = f"{backend.name} backend on {backend.kernel}, {found[0].ring} ring"
        self.say(
            f"results: {what}, CP sizes {sorted({each.cp_size for each in found})}, "
            f"{', '.join(layers)}: error {max(each.error for each in found):.1e}, "
            f"limit {found[0].tolerance:.0e}"
        )
        self.failures += [
            f"{what} of {each.cp_size}, {each.layer}: off by {each.error:.1e} on rank "
            f"{each.worst_rank} ({self.hosts[each.worst_rank]})"
            for each in found
            if not each.passed
        ]

    def _rates(self, groups: CpGroups, backends: list[Backend]) -> None:
        device, agreement, on_gpu = self.device, self.agreement, self.device.type == "cuda"
        hardware = find_hardware(self.config.trainer.hardware, device, self.per_node, agreement)
        kernels = [rates.measure_kernel(each, groups, hardware, agreement) for each in backends]
        for rate in kernels:
            self.say(
                f"kernel: {rate.kernel}: {statistics.median(rate.flops_by_rank) / 1e12:.3g} "
                f"TFLOP/s measured, {rate.predicted_flops / 1e12:.3g} predicted"
            )
            self.warnings += rates.kernel_warnings(rate, self.hosts, on_gpu)

        node, world = groups[math.gcd(self.per_node, agreement.size)], groups[agreement.size]
        links = rates.measure_links(node, world, device, hardware, agreement)
        for kind in dict.fromkeys(link.kind for link in links):
            alike = [link for link in links if link.kind == kind]
            speeds = [link.bytes_per_second for link in alike]
            self.say(
                f"links: {kind}: {rates.gigabytes(statistics.median(speeds))} measured (slowest "
                f"{rates.gigabytes(min(speeds))}), "
                f"{rates.gigabytes(alike[0].predicted_bytes_per_second)} predicted"
            )
        self.warnings += rates.link_warnings(links, self.hosts, on_gpu)
        self.report |= {"kernels": list(map(asdict, kernels)), "links": list(map(asdict, links))}

    def steps(self) -> None:
        estimate, fit, dynamic, fixed = run_steps(self.config.trainer, self.device)
        self.report |= {
            "cost": asdict(fit.cost),
            "estimated_cost": asdict(estimate),
            "fit_error": fit.error,
            "steps": {"dynamic": asdict(dynamic), "fixed": asdict(fixed)},
        }
        for name in "per_token", "per_token_squared":
            self.say(
                f"cost: {name}: {getattr(fit.cost, name):.3g} s measured, "
                f"{getattr(estimate, name):.3g} predicted"
            )
        for name, steps in ("dynamic CP", dynamic), (f"fixed CP {fixed.cp_size}", fixed):
            self.say(
                f"steps: {name}: {steps.measured_seconds:.3g} s measured, "
                f"{steps.predicted_seconds:.3g} predicted"
            )
        self.say(
            f"steps: dynamic CP is {fixed.measured_seconds / dynamic.measured_seconds:.2f} times "
            f"as fast, {fixed.predicted_seconds / dynamic.predicted_seconds:.2f} predicted"
        )
        if not math.isclose(dynamic.first_loss, fixed.first_loss, rel_tol=_LOSS_TOLERANCE):
            self.failures.append(
                f"the first loss is {dynamic.first_loss:.5g} with dynamic CP, and "
                f"{fixed.first_loss:.5g} with fixed CP {fixed.cp_size}"
            )
        self.write()  # so that the constants outlive a bad path for the cost file
        with self.agreement.together():
            if self.agreement.rank == 0:
                save_cost_file(self.config.cost_file, fit.cost)

    def conclude(self) -> None:
        self.report["passed"] = not self.failures
        self.write()
        for label, lines in ("warning", self.warnings), ("FAILED", self.failures):
            for line in lines:
                self.say(f"{label}: {line}")
        verdict = "failed" if self.failures else "passed"
        self.say(f"{verdict}; wrote {self.config.report} and {self.config.cost_file}")

    def write(self) -> None:
        with self.agreement.together():
            if self.agreement.rank == 0:
                _write_json(self.config.report, self.report)

    def say(self, line: str) -> None:
        if self.agreement.rank == 0:
            print(line, flush=True)


def _write_json(path: Path, report: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")
    except OSError as error:
        raise InputError(
            f"cannot write the report {path}: {error.strerror}; give --report another path"
        ) from error
