"""Bounds on what one call may ask of a service. All lie above real use."""

from __future__ import annotations

from scheduler_service.errors import InputError

MAX_RANKS = 65_536  # in the DP × CP domain
MAX_CP_SIZES = 256  # no number of ranks has more divisors
MAX_WORLD_SIZE = 262_144
MAX_STREAMS = 262_144  # on one replica, over all jobs; also the ranks that it remembers
MAX_BATCH_SAMPLES = 4_194_304
MAX_PLAN_SHARES = 8_388_608  # microbatches in one plan, each counted once for each of its ranks
MAX_BLEND_DATASETS = 4_096
MAX_STAGES = 256
MAX_STAGE_DATASETS = 32_768  # summed over the earlier stages
MAX_ITERATION = 2**40
MAX_NAME_CHARACTERS = 256
MAX_REPORTS = 256  # in one call, and waiting in one client
MAX_TIMINGS = 16_384  # in one call
MAX_WINDOW = 64
MAX_LOOKAHEAD = 1_024
MAX_LISTED_RANKS = 1_024  # of a job's missing ones, in the stats
MAX_PLANNING_BATCHES = 32  # submitted ones, at once; a quarter of that for one host
MAX_WAITING_BATCHES = 128  # from one host

# Room for the largest batch: as lengths on the way in, and as one rank's samples on the way out.
MAX_REQUEST_BYTES = 32 * 2**20
MAX_RESPONSE_BYTES = 256 * 2**20
MAX_SMALL_REQUEST_BYTES = 2 * 2**20  # any but PlanLengths, as the event loop parses these
MAX_INFO_BYTES = 64 * 2**20  # lists about a million files


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise InputError(f"{what} is {value:,}, above the service's limit of {limit:,}; lower it")
