"""Runs one of torchrun's ranks so that all of them share the first GPU, over NCCL.

    torchrun --nproc-per-node 4 scripts/share_one_gpu.py -m dyncp.check

NCCL refuses two ranks on one GPU of one host. So each rank claims a host of its own, and they talk
over loopback. dyncp is told that they form nodes of two, so that four ranks run a two-level ring.
The ranks take turns on the GPU: this shows wrong results and hangs, and nothing about speed.
"""

import os
import sys


def main() -> None:
    environment = os.environ | {
        "NCCL_HOSTID": f"dyncp-{os.environ['MASTER_PORT']}-{os.environ['RANK']}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_IFNAME": "lo",
        "LOCAL_RANK": "0",
        # This gives the size of a node without asking for as many GPUs, as LOCAL_WORLD_SIZE does.
        "SLURM_NTASKS_PER_NODE": "2",
    }
    del environment["LOCAL_WORLD_SIZE"]
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
