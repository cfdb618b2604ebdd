"""The `dyncp` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from scheduler_service.errors import DyncpError

_COMMANDS = {
    "serve": "serve plans for one or more datasets",
    "stats": "show the queues and ranks of every job",
    "inspect": "show what a dataset holds",
    "batch": "list the files and rows of one iteration",
    "cache": "show or prune the cache",
    "plan": "predict a job's step time, with no service and no GPU",
    "prepare": "tokenize text or chats into Arrow",
    "export": "write a checkpoint as a Hugging Face model",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="dyncp", description="A data scheduler for dynamic context parallelism."
    )
    parser.add_argument("--version", action="version", version=f"dyncp {version('dyncp')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:  # only the chosen command pays for its imports
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return exit_status(args.command, lambda: args.run(args))


def exit_status(command: str, run: Callable[[], int]) -> int:
    """Run a command, and report a fault that the user can fix in one line."""
    try:
        return int(run())
    except DyncpError as error:
        print(f"dyncp {command}: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # piped into `head`; keep the flush at exit quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
