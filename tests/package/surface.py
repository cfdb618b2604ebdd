"""Describes the public surface of whichever dyncp is importable.

At a release, `python -m tests.package.surface > tests/package/released/<commit>.json` records it.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import runpy
import sys
from unittest import mock

MODULES = {
    **{f"scheduler_service.{n}": None for n in ("planning", "costs", "data", "client", "flags")},
    **{
        f"trainer.{n}": None for n in ("attention", "loader", "megatron", "huggingface", "rollouts")
    },
    "scheduler_service.job": ["JobSpec"],
    "scheduler_service.errors": ["DyncpError", "InputError", "ServiceError"],
    "trainer.groups": ["CpGroup", "CpGroups"],
    **{f"dyncp{n}": None for n in ("", ".huggingface", ".megatron", ".rollouts")},
}
TRAINERS = ["Trainer", "SFTTrainer", "DPOTrainer", "GRPOTrainer", "DistillationTrainer"]
COMMANDS = ["trainer", "trainer.check", "dyncp.train", "dyncp.check"]
COMMANDS += [
    f"scheduler_service.cli {n}"
    for n in ["serve", "stats", "inspect", "plan", "prepare", "batch", "cache", "export"]
]


def arguments(thing):
    """`name` can be given by position, `*name` only by keyword; `name=` may be left out."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    optional = lambda p: p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)  # noqa: E731
    return " ".join(
        "*" * (p.kind >= p.KEYWORD_ONLY) + p.name + "=" * optional(p)
        for p in parameters
        if not p.name.startswith("_")
    )


def is_ours(member):
    home = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return home.split(".")[0] in ("dyncp", "scheduler_service", "trainer")


def names_in(path):
    module = importlib.import_module(path)
    for name in MODULES[path] or module.__all__:
        thing = getattr(module, name)
        yield f"{path}.{name}", arguments(thing)
        for member, value in inspect.getmembers(thing, is_ours) if inspect.isclass(thing) else ():
            if not member.startswith("_"):
                yield f"{path}.{name}.{member}", arguments(value)
    if path == "dyncp.huggingface":  # they load late, and their methods are the originals'
        for name in TRAINERS:
            yield f"{path}.{name}", arguments(getattr(module, name))


def flags_of(command):
    module, *words = command.split()
    with (
        mock.patch.object(sys, "argv", [module, *words, "--help"]),
        mock.patch("logging.basicConfig"),
        mock.patch("logging.Logger.setLevel"),
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(module, run_name="__main__")
    heads = re.findall(r"(?m)^  (-\S.*?)(?=  |$)", text.getvalue())
    return sorted(set(re.findall(r"--[a-z][\w-]*", " ".join(heads))))


def describe(modules=MODULES, commands=COMMANDS):
    return {
        "names": {path: dict(names_in(path)) for path in modules},
        "flags": {command: flags_of(command) for command in commands},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
