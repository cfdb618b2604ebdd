"""`dyncp stats`: the queues and ranks of every job."""

from __future__ import annotations

import argparse
import json
import os
import time

from rich.console import Console
from rich.live import Live

from scheduler_service.cli.stats_table import render
from scheduler_service.client import SchedulerClient, add_client_arguments
from scheduler_service.client.flags import seconds
from scheduler_service.wire.address import DEFAULT_ADDRESS

_FASTEST_REFRESH_SECONDS = 0.1
_PIPE_WIDTH = 200  # wide enough that a reason stays on one line for grep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one a line")
    parser.add_argument(
        "--watch",
        nargs="?",
        type=seconds,
        const=2.0,
        metavar="SECONDS",
        help="refresh until Ctrl-C (default: every 2 s)",
    )
    parser.add_argument("--ranks", action="store_true", help="list every rank of every job")
    add_client_arguments(parser)
    parser.set_defaults(scheduler_addr=DEFAULT_ADDRESS, scheduler_timeout=5.0)


def run(args: argparse.Namespace) -> int:
    console = Console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    with SchedulerClient.from_args(args) as client:
        stats = client.stats()  # a wrong address ends even a watch
        if args.watch is None:
            if args.json:
                print(json.dumps(stats, indent=2))
            else:
                console.print(render(stats, all_ranks=args.ranks))
            return 0

        in_place = console.is_terminal and not args.json
        live = Live(console=console, auto_refresh=False)
        try:
            if in_place:
                live.start()
            while True:
                if args.json:
                    print(json.dumps(stats), flush=True)
                elif in_place:
                    live.update(render(stats, all_ranks=args.ranks), refresh=True)
                else:
                    console.print(render(stats, all_ranks=args.ranks), "")
                time.sleep(max(args.watch, _FASTEST_REFRESH_SECONDS))
                stats = client.stats(check=False)
        except KeyboardInterrupt:
            return 0
        finally:
            live.stop()
