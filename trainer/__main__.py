"""`torchrun --nproc-per-node N -m dyncp.train ...`"""

from __future__ import annotations

import logging
import os
import signal
import sys
from contextlib import suppress

from scheduler_service.errors import DyncpError

from .app.allocator import compute_capability, enable_expandable_segments
from .app.flags import parse_args
from .app.job_control import StopRequests


def run(rank: int, stop: StopRequests) -> None:
    logging.basicConfig(format="%(message)s")
    for package in (__package__, "scheduler_service"):
        logging.getLogger(package).setLevel(logging.INFO if rank == 0 else logging.ERROR)
    config = parse_args()
    if config.performance_mode:
        index = int(os.environ.get("LOCAL_RANK", 0))
        capability = None if config.device == "cpu" else compute_capability(index)
        outcome = enable_expandable_segments(os.environ, capability)
        logging.getLogger(__package__).info("performance mode: expandable segments: %s", outcome)

    # torch reads the allocator's settings once, so it is imported only now.
    import torch.distributed as dist

    from .app.launch import explaining_lost_ranks, join_world
    from .app.loop import train
    from .attention import prepare_environment

    prepare_environment(config.attention_backend)
    with explaining_lost_ranks():
        train(config, join_world(config.device, config.collective_timeout), stop)
    dist.destroy_process_group()


def main() -> None:
    rank = int(os.environ.get("RANK", 0))
    try:
        stop = StopRequests()
        with stop.listening(signal.SIGUSR1):
            run(rank, stop)
        return
    except DyncpError as error:
        sys.stderr.write(f"rank {rank}: error: {error}\n")
        status = 1
    except KeyboardInterrupt:
        status = 130
    except Exception:
        logging.getLogger(__package__).exception("rank %d failed", rank)
        status = 1
    # An orderly exit would wait for collectives that the other ranks may never finish.
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
