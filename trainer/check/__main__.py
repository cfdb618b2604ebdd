"""`torchrun --nproc-per-node N -m dyncp.check`"""

from __future__ import annotations

import logging
import os
import sys

import torch.distributed as dist

from scheduler_service.errors import DyncpError

from ..app.launch import explaining_lost_ranks, join_world
from ..attention import prepare_environment
from .flags import parse_check_args
from .report import run_check


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        config = parse_check_args()
        prepare_environment("auto")
        with explaining_lost_ranks():
            device = join_world(config.trainer.device, config.trainer.collective_timeout)
            passed = run_check(config, device)["passed"]
    except DyncpError as error:
        print(f"rank {os.environ.get('RANK', 0)}: error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # an orderly exit would wait for ranks that may never come
    except Exception:
        logging.getLogger(__package__).exception("rank %s failed", os.environ.get("RANK", 0))
        os._exit(1)
    dist.destroy_process_group()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
