"""Converts between our dataclasses and their messages, which have the same names and fields.

`read` trusts its message, as a client trusts the service. The `read_` functions are for requests:
they validate, and raise InputError.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from scheduler_service.data import BatchSpec, DatasetRef, DataSource, Samples
from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.data.sampling.stage import DatasetCursor, Stage, Taken
from scheduler_service.errors import InputError
from scheduler_service.job import (
    Assignment,
    JobSpec,
    Member,
    MicrobatchTiming,
    PlanSummary,
    Progress,
    RunStatus,
)
from scheduler_service.planning import CostModel, Microbatch, Prefixes, Recompute, Topology
from scheduler_service.planning.recompute import RECOMPUTE_KINDS
from scheduler_service.text import plain
from scheduler_service.wire import limits
from scheduler_service.wire.limits import check_limit
from scheduler_service.wire.v1 import scheduler_pb2 as pb

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_MAX_REPORTED = 1e30  # refuses infinity, and keeps every sum in the stats finite
_MAX_COUNT = 2**36  # of tokens in one step; keeps a job's totals within 64 bits
# The highest field number of each message in each release.
_SECOND_RELEASE = {"JobSpec": 6, "PlanLengthsRequest": 5}
_SECOND_RELEASE |= {"BatchSpec": 7, "Topology": 12, "CostModel": 14}
_FIRST_RELEASE = _SECOND_RELEASE | {"Topology": 11, "CostModel": 6}
UNKNOWN_SETTINGS = "the request has settings that this service does not know; upgrade the service"
"""Clients know the refusal by these words, which the second release sends too."""
_SAMPLE_COLUMNS = [field.name for field in fields(Samples)]
_SCALARS = {bool, int, float, str}
_NESTED = {
    kind.__name__: kind
    for kind in (
        Assignment,
        DatasetCursor,
        DatasetRef,
        DatasetUse,
        DataSource,
        Microbatch,
        MicrobatchTiming,
        PlanSummary,
        Prefixes,
        Recompute,
        RunStatus,
        Stage,
        Taken,
    )
}
# Fields that hold pairs in Python, and messages with these two fields on the wire.
_PAIRS = {
    "files": ("name", "digest"),
    "tokens_by_cp_size": ("cp_size", "tokens"),
    "tokens_by_recompute": ("kind", "tokens"),
}


def parse(kind: type[M], serialized: bytes, limit: int = limits.MAX_SMALL_REQUEST_BYTES) -> M:
    check_limit("the size of the request in bytes", len(serialized), limit)
    try:
        return kind.FromString(serialized)
    except DecodeError:
        raise InputError(f"the request is not a {kind.__name__}; see scheduler.proto") from None


def write(kind: type[M], value: Any) -> M:
    """The message for a dataclass of numbers, strings, tuples and further such dataclasses."""
    try:
        return kind(**_written(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"cannot send {value}: {error}") from None


def _written(value: Any, name: str = "") -> Any:
    """Leaves out defaults, so that a peer that predates a setting works unless it is used."""
    if name in _PAIRS:
        return [dict(zip(_PAIRS[name], pair, strict=True)) for pair in value]
    if isinstance(value, Assignment):  # a plan has thousands, so these take the short way
        columns = {name: getattr(value.samples, name).tolist() for name in _SAMPLE_COLUMNS}
        nested = {"recompute": _written(value.recompute), "prefixes": _written(value.prefixes)}
        return vars(value) | nested | {"samples": columns}
    if isinstance(value, tuple | list) and value and is_dataclass(value[0]):
        return list(map(_written, value))
    if not is_dataclass(value):
        return value
    given = ((field, getattr(value, field.name)) for field in fields(value))
    return {
        field.name: _written(each, field.name) for field, each in given if each != field.default
    }


class LaterSettings(NamedTuple):
    """The settings of a request that each release of dyncp.v1 would not know, by dotted name."""

    after_first: tuple[str, ...] = ()
    after_second: tuple[str, ...] = ()


def later_settings(request: pb.JobSpec | pb.PlanLengthsRequest) -> LaterSettings:
    def after(release: dict[str, int], message: Message, path: str = "") -> Iterator[str]:
        for field, value in message.ListFields():
            if field.number > release[message.DESCRIPTOR.name]:
                yield path + field.name
            elif isinstance(value, Message):
                yield from after(release, value, f"{field.name}.")

    return LaterSettings(*(tuple(after(r, request)) for r in (_FIRST_RELEASE, _SECOND_RELEASE)))


def read(kind: type[T], message: Message, **converted: Any) -> T:
    """The dataclass for a message. An absent optional field is the dataclass's default, or None."""
    values = dict(converted)
    for name, described, has_default in _fields_of(kind, message.DESCRIPTOR):  # type: ignore[arg-type]
        if name in values:
            continue
        if described.has_presence and not message.HasField(name):
            if has_default:
                continue
            if not described.message_type:
                values[name] = None
                continue
        value = getattr(message, name)
        values[name] = value if type(value) in _SCALARS else _read_field(value, described)
    return kind(**values)


@functools.cache
def _fields_of(kind: Any, descriptor: Any) -> list[tuple[str, Any, bool]]:
    by_name = descriptor.fields_by_name
    return [(each.name, by_name[each.name], each.default is not MISSING) for each in fields(kind)]


def _read_field(value: Any, described: Any) -> Any:
    if described.message_type is None:
        return tuple(value)
    if described.name in _PAIRS:
        return tuple(map(operator.attrgetter(*_PAIRS[described.name]), value))
    if isinstance(value, pb.Samples):
        return Samples(*(np.fromiter(getattr(value, n), np.int64) for n in _SAMPLE_COLUMNS))
    kind = _NESTED[described.message_type.name]
    return read(kind, value) if isinstance(value, Message) else tuple(read(kind, m) for m in value)


def refuse_unknown_fields(message: Message) -> None:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if len(message.SerializeToString()) != size:
        raise InputError(UNKNOWN_SETTINGS)


def read_topology(message: pb.Topology) -> Topology:
    refuse_unknown_fields(message)
    check_limit("the number of ranks", message.ranks, limits.MAX_RANKS)
    check_limit("the number of CP sizes", len(message.allowed_cp_sizes), limits.MAX_CP_SIZES)
    return read(Topology, message, allowed_cp_sizes=tuple(message.allowed_cp_sizes) or None)


def read_cost(holder: pb.JobSpec | pb.PlanLengthsRequest) -> CostModel:
    if not holder.HasField("cost"):
        raise InputError("the request has no cost; give at least per_token and per_token_squared")
    refuse_unknown_fields(holder.cost)
    return read(CostModel, holder.cost)


def read_spec(message: pb.JobSpec) -> JobSpec:
    refuse_unknown_fields(message)
    check_limit("the global batch size", message.batch.global_batch_size, limits.MAX_BATCH_SAMPLES)
    blend = max(len(message.datasets), len(message.weights), len(message.stage.cursors))
    check_limit("the number of datasets", blend, limits.MAX_BLEND_DATASETS)
    check_limit("the stage's first iteration", message.stage.first_iteration, limits.MAX_ITERATION)
    taken = [len(cursor.taken) for cursor in message.stage.cursors]
    check_limit("the number of earlier stages", max(taken, default=0), limits.MAX_STAGES)
    check_limit("the number of earlier stages × datasets", sum(taken), limits.MAX_STAGE_DATASETS)
    return read(
        JobSpec,
        message,
        batch=read(BatchSpec, message.batch),
        topology=read_topology(message.topology),
        cost=read_cost(message),
    )


def read_member(message: pb.Member, ranks: int) -> Member:
    """Its names come out as plain text."""
    world_size = message.world_size or ranks
    check_limit("the world size", world_size, limits.MAX_WORLD_SIZE)
    names = {name: getattr(message, name) for name in ("run_id", "run_name", "host")}
    for name, text in names.items():
        what = f"the length of the {name.replace('_', ' ')}"
        check_limit(what, len(text), limits.MAX_NAME_CHARACTERS)
    if message.rank >= ranks:
        raise InputError(f"rank is {message.rank}; the job's ranks are 0 to {ranks - 1}")
    if message.world_rank >= world_size:
        raise InputError(f"world_rank is {message.world_rank}; give 0 to {world_size - 1}")
    names = {name: plain(text) for name, text in names.items()}
    return read(Member, message, world_size=world_size, **names)


def read_progress(message: pb.Progress) -> Progress:
    check_limit("the iteration", message.iteration, limits.MAX_ITERATION)
    for part in (message, message.summary, message.status, *message.microbatches):
        for field, value in part.ListFields():
            if isinstance(value, float) and not 0 <= value <= _MAX_REPORTED:
                raise InputError(
                    f"{field.name} is {value} in the report of iteration {message.iteration}; "
                    f"give a number from 0 to {_MAX_REPORTED:g}"
                )
    progress = read(Progress, message)
    if summary := progress.summary:
        check_limit("the number of CP sizes", len(summary.tokens_by_cp_size), limits.MAX_CP_SIZES)
        counts = [each for each in vars(summary).values() if isinstance(each, int)]
        mixes = (*summary.tokens_by_cp_size, *summary.tokens_by_recompute)
        most = max(*counts, *(tokens for _, tokens in mixes))
        if not {kind for kind, _ in summary.tokens_by_recompute} <= set(RECOMPUTE_KINDS):
            raise InputError(f"a step's summary must count recompute as one of {RECOMPUTE_KINDS}")
        check_limit("a count in a step's summary", most, _MAX_COUNT)
        if summary.datasets:
            raise InputError("a reported summary lists no datasets, since its job names none")
    return progress


def to_json(value: Any) -> Any:
    """A message as plain Python. Unlike in protobuf's own JSON, 64-bit integers stay numbers."""
    if isinstance(value, Message):
        return {
            field.name: None
            if field.has_presence and not value.HasField(field.name)
            else to_json(getattr(value, field.name))
            for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, str):
        return plain(value)
    if isinstance(value, Iterable):
        return [to_json(item) for item in value]
    return value
