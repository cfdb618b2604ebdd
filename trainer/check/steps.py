"""Fits the cost constants, then trains a few steps with dynamic CP and with the best fixed size."""

from __future__ import annotations

import gc
import time
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from scheduler_service.calibration import CostFit
from scheduler_service.data import open_dataset
from scheduler_service.job import JobSpec
from scheduler_service.planning import CostModel, Topology
from scheduler_service.schedule import Schedule

from ..app.assembly import Run, assemble
from ..app.config import TrainerConfig
from ..losses.terms import LOSS


@dataclass(frozen=True)
class Steps:
    """One way to run the batches. Times are means, without the first step."""

    cp_size: int | None  # None is dynamic
    ring: str
    predicted_seconds: float
    measured_seconds: float
    first_loss: float


def run_steps(
    config: TrainerConfig, device: torch.device
) -> tuple[CostModel, CostFit, Steps, Steps]:
    """The cost on paper and as fitted, and the dynamic and fixed runs. Collective over the world.

    Both runs start from the same weights, on the same batches.
    """
    with assemble(config, device) as run:
        estimate = run.loader.spec.cost
        fit = run.loader.profile(run.engine.forward_backward)
        dynamic = _train(run, None)
        spec = replace(run.loader.spec, cost=fit.cost)
        size = _best_fixed_size(config, spec, run.loader.info.longest_sample)
    del run
    gc.collect()  # two models may not fit the device, and hooks make cycles

    budget = spec.topology.max_tokens_per_rank
    job = replace(
        config.job, max_tokens_per_rank=budget, min_cp_size=size, max_cp_size=size, fixed_cp=True
    )
    with assemble(replace(config, job=job), device) as run:
        run.loader.adopt(fit.cost)
        return estimate, fit, dynamic, _train(run, size)


def _best_fixed_size(config: TrainerConfig, spec: JobSpec, longest_sample: int) -> int:
    """By the fitted constants, on the very batches. Plans are pure, so all ranks agree."""
    loader, ranks = config.loader, spec.topology.ranks
    datasets = [open_dataset(source, cache_dir=loader.cache_dir) for source in loader.sources]

    def seconds(topology: Topology) -> float:
        schedule = Schedule(datasets, replace(spec, topology=topology), cache_dir=loader.cache_dir)
        steps = min(loader.train_iters or 1, schedule.info.iterations or 2**63)
        return sum(schedule.plan(step).plan.predicted_seconds for step in range(steps))

    fixed = [
        replace(spec.topology, min_cp_size=size, max_cp_size=size, ring=config.job.ring)
        for size in range(1, ranks + 1)
        if ranks % size == 0
    ]
    fitting = [topology for topology in fixed if topology.max_sample_length >= longest_sample]
    return min(fitting, key=seconds).min_cp_size


def _train(run: Run, cp_size: int | None) -> Steps:
    synchronize = torch.get_device_module(run.loader.device).synchronize
    losses, predicted, measured = [], [], []
    for step in run.loader:
        run.agreement.all_reduce(torch.zeros(1))
        start = time.perf_counter()
        losses.append(run.engine.forward_backward(step)[LOSS])
        synchronize()
        # Plans predict forward and backward, so the optimizer stays outside the measurement.
        measured.append(max(run.agreement.gather(time.perf_counter() - start)))
        predicted.append(step.summary.predicted_seconds)
        run.optimizer.step(step.iteration)
    means = (fmean(seconds[1:] or seconds) for seconds in (predicted, measured))
    return Steps(cp_size, run.loader.spec.topology.ring, next(means), next(means), losses[0])
