"""`dyncp export`: a checkpoint as a Hugging Face model.

The work needs torch, which this package never imports. So the command checks its arguments and
then replaces its process with `dyncp._export`.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from importlib.util import find_spec

from scheduler_service.errors import InputError

_OPTIONS = ("checkpoint", "folder", "model", "merged", "dtype", "chat_template_from")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a checkpoint, a --save folder (its newest checkpoint), or a LoRA adapter to merge",
    )
    add("folder", metavar="DIR", help="where to write the model; an earlier export is replaced")
    add(
        "--model",
        metavar="NAME_OR_PATH",
        help="the run's --model, if it has moved or the checkpoint is from an earlier release",
    )
    add("--merged", action="store_true", help="with LoRA: write the whole model, not an adapter")
    add(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="of the trained weights (default: the one that the model's config names)",
    )
    add(
        "--chat-template-from",
        metavar="DATASET",
        help="give the model this prepared dataset's chat template (default: the one that the "
        "checkpoint records)",
    )


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise InputError(f"an export needs {missing[0]}; pip install 'dyncp[trainer,hf]'")
    options = json.dumps({name: getattr(args, name) for name in _OPTIONS})
    # -P keeps the user's own modules in the current folder from hiding ours or torch's.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "dyncp._export", options])
