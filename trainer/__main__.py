"""`torchrun --nproc-per-node N -m trainer ...`"""

from __future__ import annotations

import logging
import os
import sys

from scheduler_service.errors import DyncpError
from trainer.allocator import compute_capability, enable_expandable_segments
from trainer.flags import collective_timeout, parse_args


def run(rank: int) -> None:
    logging.basicConfig(format="%(message)s")
    for package in ("trainer", "scheduler_service"):
        logging.getLogger(package).setLevel(logging.INFO if rank == 0 else logging.ERROR)
    args = parse_args()
    if args.performance_mode:
        index = int(os.environ.get("LOCAL_RANK", 0))
        capability = None if args.device == "cpu" else compute_capability(index)
        outcome = enable_expandable_segments(os.environ, capability)
        logging.getLogger("trainer").info("performance mode: expandable segments: %s", outcome)

    # torch reads the allocator's settings once, so it is imported only now.
    import torch.distributed as dist

    from trainer.attention import prepare_environment
    from trainer.launch import join_world
    from trainer.loop import train

    prepare_environment(args.attention_backend)
    train(args, join_world(args.device, collective_timeout(args)))
    dist.destroy_process_group()


def main() -> None:
    rank = int(os.environ.get("RANK", 0))
    try:
        run(rank)
        return
    except DyncpError as error:
        sys.stderr.write(f"rank {rank}: error: {error}\n")
        status = 1
    except KeyboardInterrupt:
        status = 130
    except Exception:
        logging.getLogger("trainer").exception("rank %d failed", rank)
        status = 1
    # An orderly exit would wait for collectives that the other ranks may never finish.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
