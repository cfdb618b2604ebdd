"""The job flags, shared by `dyncp plan`, the trainer and a user's own parser."""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Self, TypeVar

from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import BatchSpec
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec
from scheduler_service.planning import CostModel, Ring, Topology

__all__ = ["add_job_arguments", "job_spec"]

_Number = TypeVar("_Number", int, float)
_log = logging.getLogger(__name__)
_DEFAULT_BATCH_SIZE = 64


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def number_type(
    kind: Callable[[str], _Number], expected: str, accepts: Callable[[_Number], bool]
) -> Callable[[str], _Number]:
    """An argparse type, whose error says what was `expected`."""

    def parse(text: str) -> _Number:
        with contextlib.suppress(ValueError):
            if accepts(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


positive_int = number_type(int, "a whole number of at least 1", lambda n: n >= 1)
non_negative_int = number_type(int, "a whole number of at least 0", lambda n: n >= 0)
positive_float = number_type(float, "a finite number above 0", lambda x: 0 < x < math.inf)
seconds = number_type(float, "a number of seconds", lambda x: 0 <= x < math.inf)


def _number(text: str) -> int | float:
    """A whole one stays exact, and may be written as 2.5e9."""
    number = Fraction(text) if math.isfinite(float(text)) else Fraction(-1)
    return int(number) if number.denominator == 1 else float(number)


_tokens = number_type(_number, "a whole number such as 2.5e9", lambda n: n >= 1 and n % 1 == 0)


def _budget(text: str) -> int | str:
    return text if text == "auto" else positive_int(text)


class _HybridAlias(argparse.Action):
    """Resolved while parsing, so that no later check can miss it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        _log.warning("%s is an old name; use --dynamic-context-parallel", flag)
        setattr(namespace, self.dest, True)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `job_spec` reads."""
    add_batch_arguments(parser.add_argument_group("batches"))
    _add_packing_arguments(parser.add_argument_group("packing"))


def add_batch_arguments(group: argparse._ActionsContainer) -> None:
    """Add the flags that `batch_spec` reads."""
    size = group.add_mutually_exclusive_group()
    size.add_argument(
        "--global-batch-size",
        type=positive_int,
        metavar="N",
        help=f"samples per iteration (default {_DEFAULT_BATCH_SIZE})",
    )
    size.add_argument(
        "--global-batch-tokens", type=_tokens, metavar="N", help="tokens per iteration"
    )
    group.add_argument(
        "--train-iters",
        type=positive_int,
        metavar="N",
        help="iterations, counted from 0 through all stages",
    )
    group.add_argument(
        "--train-tokens", type=_tokens, metavar="N", help="end after this many tokens in this stage"
    )
    group.add_argument(
        "--epochs", type=positive_int, metavar="N", help="end after this many passes over the data"
    )
    group.add_argument("--seed", type=non_negative_int, default=1234, help="(default 1234)")
    group.add_argument("--no-shuffle", action="store_true", help="take rows in the files' order")
    group.add_argument(
        "--seq-length", type=positive_int, metavar="N", help="longest sample (default: no limit)"
    )
    group.add_argument(
        "--overlong",
        choices=["error", "truncate", "split", "drop"],
        default="error",
        help="what to do with a row above --seq-length (default error)",
    )
    group.add_argument(
        "--blend-by",
        choices=["samples", "tokens"],
        default="samples",
        help="what a blend's weights are shares of (default samples)",
    )
    group.add_argument(
        "--weight-long-rows",
        nargs=2,
        type=number_type(_number, "a number above 0", lambda x: x > 0),
        metavar=("LENGTH", "WEIGHT"),
        help="within each dataset, draw rows above LENGTH tokens WEIGHT times as often",
    )


def batch_spec(args: argparse.Namespace) -> BatchSpec:
    size = args.global_batch_size
    # A caller's own namespace may predate the later flags.
    above, weight = getattr(args, "weight_long_rows", None) or (None, 1)
    return BatchSpec(
        global_batch_size=size or (None if args.global_batch_tokens else _DEFAULT_BATCH_SIZE),
        global_batch_tokens=args.global_batch_tokens,
        seed=args.seed,
        seq_length=args.seq_length,
        overlong=args.overlong,
        shuffle=not args.no_shuffle,
        epochs=args.epochs,
        train_tokens=getattr(args, "train_tokens", None),
        blend_by=getattr(args, "blend_by", "samples"),
        long_rows_above=above,
        long_rows_weight=float(weight),
    )


def _add_packing_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--max-seqlen-per-dp-cp-rank",
        type=_budget,
        default=8192,
        metavar="N|auto",
        help="tokens that one rank holds in a microbatch, with padding (default 8192); "
        "auto takes the most that fit in memory",
    )
    group.add_argument(
        "--sequence-packing-scheduler",
        choices=["default_dynamic_cp", "dp_balanced"],
        default="default_dynamic_cp",
        help="dp_balanced holds every microbatch to --context-parallel-size",
    )
    group.add_argument(
        "--context-parallel-size",
        type=positive_int,
        metavar="N",
        help="the fixed CP size under dp_balanced (default 1)",
    )
    group.add_argument("--dynamic-context-parallel", action="store_true", help="the default")
    group.add_argument(
        "--hybrid-context-parallel",
        action=_HybridAlias,
        nargs=0,
        dest="dynamic_context_parallel",
        default=False,
        help="an old name of --dynamic-context-parallel",
    )
    group.add_argument(
        "--min-dynamic-context-parallel-size", type=positive_int, default=1, metavar="N"
    )
    group.add_argument("--max-dynamic-context-parallel-size", type=positive_int, metavar="N")
    group.add_argument(
        "--ring",
        choices=["flat", "two_level"],
        help="how a group that spans nodes passes keys (default two_level; flat where "
        "Transformer Engine is asked for or is faster)",
    )
    group.add_argument(
        "--share-prefixes", action="store_true", help="compute a preference pair's prompt once"
    )


@dataclass(frozen=True)
class JobConfig:
    """What the job flags say: a spec, less what only the cluster and the model can tell."""

    batch: BatchSpec
    max_tokens_per_rank: int | None  # None is auto
    min_cp_size: int = 1
    max_cp_size: int | None = None
    fixed_cp: bool = False
    ring: Ring = "two_level"
    ring_given: bool = False
    share_prefixes: bool = False

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        batch = batch_spec(args)
        fixed = args.sequence_packing_scheduler == "dp_balanced"
        budget = args.max_seqlen_per_dp_cp_rank
        only_flat = getattr(args, "attention_backend", None) == "te"
        only_flat |= getattr(args, "attention_kernel", None) == "cudnn"
        given: Ring | None = getattr(args, "ring", None)
        ring: Ring = given or ("flat" if only_flat else "two_level")
        tokens = None if budget == "auto" else budget
        shares = getattr(args, "share_prefixes", False)
        return cls(batch, tokens, *_cp_range(args), fixed, ring, given is not None, shares)

    def limits(self, ranks: int) -> dict[str, Any]:
        """The fields of `Topology` that the flags set. The ring is left out if it is open."""
        if self.fixed_cp and ranks % self.min_cp_size:
            raise InputError(
                f"--context-parallel-size {self.min_cp_size} does not divide the {ranks} ranks"
            )
        return {
            "max_tokens_per_rank": self.max_tokens_per_rank or "auto",
            "min_cp_size": self.min_cp_size,
            "max_cp_size": self.max_cp_size,
        } | ({"ring": self.ring} if self.ring_given or self.ring == "flat" else {})

    def spec(self, *, ranks: int, cost: CostModel = DEFAULT_COST, **topology: Any) -> JobSpec:
        fields: dict[str, Any] = {"ring": self.ring} | self.limits(ranks) | topology
        if fields["max_tokens_per_rank"] == "auto":
            raise InputError(
                "--max-seqlen-per-dp-cp-rank auto needs to know the model; pass it to "
                "Loader.from_args as `model`, or ask `dyncp plan --recommend` for a number"
            )
        return self.spec_on(with_simplest_ring(Topology(ranks=ranks, **fields)), cost)

    def spec_on(self, topology: Topology, cost: CostModel) -> JobSpec:
        """On a topology that already obeys `limits`."""
        return JobSpec(self.batch, topology, cost, share_prefixes=self.share_prefixes)


def with_simplest_ring(topology: Topology) -> Topology:
    """Flat if no group would have two levels. Any backend and any service can run that."""
    return topology if topology.is_two_level else replace(topology, ring="flat")


def job_spec(
    args: argparse.Namespace, *, ranks: int, cost: CostModel = DEFAULT_COST, **topology: Any
) -> JobSpec:
    """The spec that the flags describe, on a DP × CP domain of `ranks`.

    Further keywords are fields of `Topology`, such as `ranks_per_node` and `sync`.
    """
    return JobConfig.from_args(args).spec(ranks=ranks, cost=cost, **topology)


def _cp_range(args: argparse.Namespace) -> tuple[int, int | None]:
    smallest = args.min_dynamic_context_parallel_size
    largest = args.max_dynamic_context_parallel_size
    if args.sequence_packing_scheduler == "default_dynamic_cp":
        if (args.context_parallel_size or 1) > 1:
            _log.warning(
                "--context-parallel-size has no effect under dynamic CP; to fix the size, "
                "add --sequence-packing-scheduler dp_balanced"
            )
        return smallest, largest
    for flag, given in (
        ("--dynamic-context-parallel", args.dynamic_context_parallel),
        ("--min-dynamic-context-parallel-size", smallest > 1),
        ("--max-dynamic-context-parallel-size", largest is not None),
    ):
        if given:
            raise InputError(
                f"{flag} contradicts --sequence-packing-scheduler dp_balanced, "
                "which fixes the CP size; drop one of them"
            )
    fixed = args.context_parallel_size or 1
    return fixed, fixed


def split_blend(words: Sequence[str]) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """Read `A`, `A B` or `0.7 A 0.3 B` as (datasets, weights)."""
    if len(words) < 2 or not _is_number(words[0]):
        return tuple(words), ()
    weights, datasets = words[::2], words[1::2]
    on_disk = [word for word in words if Path(word).exists() or Path(f"{word}.idx").exists()]
    if len(words) % 2 or not all(map(_is_number, weights)):
        if len(on_disk) == len(words):
            return tuple(words), ()
        raise InputError(
            f"cannot read the blend {' '.join(words)!r}; "
            "put a weight before every dataset, as in '0.7 A 0.3 B'"
        )
    doubtful = [word for word in weights if word in on_disk]
    if len(words) == 2 and words[0].isdigit() and words[1].isdigit():  # a lone weight does nothing
        doubtful.append(words[0])
    if doubtful:
        raise InputError(
            f"in {' '.join(words)!r}, {doubtful[0]} could be a weight or a dataset; write a path "
            f"as ./{doubtful[0]}, or put a weight such as 1.0 before every dataset"
        )
    return tuple(datasets), tuple(map(float, weights))


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
