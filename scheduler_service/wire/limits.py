"""Bounds on what one call may ask of a service. All lie above real use."""

from __future__ import annotations

from scheduler_service.errors import InputError
from scheduler_service.planning import Topology

MAX_RANKS = 65_536  # places in the DP × CP domain
MAX_CP_SIZES = 256  # no number of ranks has more divisors
MAX_WORLD_SIZE = 262_144
MAX_STREAMS = 262_144  # open on one replica, over all jobs
MAX_BATCH_SAMPLES = 4_194_304
MAX_PLAN_SHARES = 8_388_608  # microbatches in one plan, each counted once for each of its ranks
MAX_BLEND_DATASETS = 4_096
MAX_ITERATION = 2**40
MAX_NAME_CHARACTERS = 256
MAX_REPORTS = 256  # in one call, and waiting in one client
MAX_TIMINGS = 16_384  # in one call
MAX_WINDOW = 64
MAX_LOOKAHEAD = 1_024

# Room for the largest batch: as lengths on the way in, and as one rank's samples on the way out.
MAX_REQUEST_BYTES = 32 * 2**20
MAX_RESPONSE_BYTES = 256 * 2**20


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(f"{what} is {value:,}, above the service's limit of {limit:,}; lower it")


def check_plan_size(samples: int, mean_length: float, topology: Topology) -> None:
    """Refuses, before it is made, a plan large enough to take other jobs' memory."""
    tokens = samples * max(mean_length, topology.sample_unit(topology.cp_sizes[0]))
    shares = max(tokens / topology.max_tokens_per_rank, topology.ranks * topology.round_multiple)
    check_limit("the expected number of rounds × ranks", int(shares), MAX_PLAN_SHARES)
