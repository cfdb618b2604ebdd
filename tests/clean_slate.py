"""Keeps a test from depending on those that ran before it, in pytest's process or on a rank."""

import os
import random
import sys
from contextlib import contextmanager

DEFAULT_GC_THRESHOLD = 700


def seed_generators(seed):
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def forget_compiled_graphs():
    """They would count towards a function's limit of recompilations."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()


@contextmanager
def restoring_environment():
    """Unlike `mock.patch.dict`, it never empties the environment under a native thread."""
    before = dict(os.environ)
    try:
        yield
    finally:
        after = dict(os.environ)
        for name in after.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - after.items())
