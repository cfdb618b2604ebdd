"""Between our types and their messages, which name their fields alike.

The `read_` functions validate, and raise InputError.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from scheduler_service.data import BatchSpec, DatasetRef, DataSource, Samples
from scheduler_service.errors import InputError
from scheduler_service.job import (
    Assignment,
    JobInfo,
    JobSpec,
    Member,
    MicrobatchTiming,
    PlanSlice,
    PlanSummary,
    Progress,
)
from scheduler_service.planning import PLANNER_VERSION, CostModel, Microbatch, Plan, Topology
from scheduler_service.text import plain
from scheduler_service.wire import limits
from scheduler_service.wire.limits import check_limit
from scheduler_service.wire.v1 import scheduler_pb2 as pb

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_MAX_REPORTED = 1e30  # refuses infinity, and keeps every sum in the stats finite
_MAX_COUNT = 2**36  # of tokens in one step; keeps a job's totals within 64 bits
_FIRST_RELEASE = {"batch": 7, "topology": 11, "cost": 6}  # its highest field numbers
_SAMPLE_COLUMNS = ("datasets", "rows", "starts", "lengths")


def parse(kind: type[M], serialized: bytes, limit: int = limits.MAX_SMALL_REQUEST_BYTES) -> M:
    check_limit("the size of the request in bytes", len(serialized), limit)
    try:
        return kind.FromString(serialized)
    except DecodeError:
        raise InputError(f"the request is not a {kind.__name__}; see scheduler.proto") from None


def write(kind: type[M], value: Any) -> M:
    """The message for a dataclass of numbers, strings, tuples and further such dataclasses."""
    try:
        return kind(**_changed(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"cannot send {value}: {error}") from None


def _changed(value: Any) -> Any:
    """Leaves out defaults, so that a peer that predates a setting works unless it is used."""
    if isinstance(value, tuple | list):
        return [_changed(each) for each in value]
    if not is_dataclass(value):
        return value
    given = {field: getattr(value, field.name) for field in fields(value)}
    return {field.name: _changed(each) for field, each in given.items() if each != field.default}


def later_settings(request: pb.JobSpec | pb.PlanLengthsRequest) -> tuple[str, ...]:
    """Those that the request uses and the first release of dyncp.v1 did not have."""
    return tuple(
        f"{part}.{field.name}"
        for part, last_number in _FIRST_RELEASE.items()
        if part in request.DESCRIPTOR.fields_by_name
        for field, _ in getattr(request, part).ListFields()
        if field.number > last_number
    )


def _read(kind: type[T], message: Message, **converted: Any) -> T:
    """The dataclass for a message. An absent optional field keeps the dataclass's default."""
    values = dict(converted)
    described = message.DESCRIPTOR.fields_by_name
    for field in fields(kind):  # type: ignore[arg-type]
        name = field.name
        if name not in values and (not described[name].has_presence or message.HasField(name)):
            values[name] = getattr(message, name)
    return kind(**values)


def refuse_unknown_fields(message: Message) -> None:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if len(message.SerializeToString()) != size:
        raise InputError(
            "the request has settings that this service does not know; upgrade the service"
        )


def read_topology(message: pb.Topology) -> Topology:
    refuse_unknown_fields(message)
    check_limit("the number of ranks", message.ranks, limits.MAX_RANKS)
    check_limit("the number of CP sizes", len(message.allowed_cp_sizes), limits.MAX_CP_SIZES)
    return _read(Topology, message, allowed_cp_sizes=tuple(message.allowed_cp_sizes) or None)


def read_cost(holder: pb.JobSpec | pb.PlanLengthsRequest) -> CostModel:
    if not holder.HasField("cost"):
        raise InputError("the request has no cost; give at least per_token and per_token_squared")
    refuse_unknown_fields(holder.cost)
    return _read(CostModel, holder.cost)


def read_proposal(message: pb.ReportProgressResponse) -> CostModel | None:
    return _read(CostModel, message.proposed_cost) if message.HasField("proposed_cost") else None


def read_spec(message: pb.JobSpec) -> JobSpec:
    refuse_unknown_fields(message)
    check_limit("the global batch size", message.batch.global_batch_size, limits.MAX_BATCH_SAMPLES)
    blend = max(len(message.datasets), len(message.weights))
    check_limit("the number of datasets", blend, limits.MAX_BLEND_DATASETS)
    return _read(
        JobSpec,
        message,
        batch=_read(BatchSpec, message.batch),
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
    return _read(Member, message, world_size=world_size, **names)


def read_progress(message: pb.Progress) -> Progress:
    check_limit("the iteration", message.iteration, limits.MAX_ITERATION)
    for part in (message, message.summary, *message.microbatches):
        for field, value in part.ListFields():
            if isinstance(value, float) and not 0 <= value <= _MAX_REPORTED:
                raise InputError(
                    f"{field.name} is {value} in the report of iteration {message.iteration}; "
                    f"give a number from 0 to {_MAX_REPORTED:g}"
                )
    timings = tuple(_read(MicrobatchTiming, timing) for timing in message.microbatches)
    summary = None
    if message.HasField("summary"):
        summary, mix = _read_summary(message.summary), message.summary.tokens_by_cp_size
        check_limit("the number of CP sizes", len(mix), limits.MAX_CP_SIZES)
        counts = [each for each in vars(summary).values() if isinstance(each, int)]
        most = max(*counts, *(each.tokens for each in mix))
        check_limit("a count in a step's summary", most, _MAX_COUNT)
    return _read(Progress, message, microbatches=timings, summary=summary)


def write_progress(progress: Progress, *, with_summary: bool) -> pb.Progress:
    message = write(pb.Progress, replace(progress, summary=None))
    if with_summary and progress.summary:
        message.summary.CopyFrom(write_summary(progress.summary))
    return message


def write_info(info: JobInfo) -> pb.JobInfo:
    values = _changed(info)
    for ref in values["datasets"]:
        ref["files"] = [pb.DataFile(name=name, digest=digest) for name, digest in ref["files"]]
    return pb.JobInfo(**values)


def read_info(message: pb.JobInfo) -> JobInfo:
    datasets = tuple(
        DatasetRef(
            source=_read(DataSource, ref.source),
            fingerprint=ref.fingerprint,
            files=tuple((file.name, file.digest) for file in ref.files),
        )
        for ref in message.datasets
    )
    iterations = message.iterations if message.HasField("iterations") else None
    cp_sizes = tuple(message.cp_sizes)
    return _read(JobInfo, message, datasets=datasets, cp_sizes=cp_sizes, iterations=iterations)


def write_summary(summary: PlanSummary) -> pb.PlanSummary:
    mix = [pb.CpTokens(cp_size=size, tokens=tokens) for size, tokens in summary.tokens_by_cp_size]
    values: dict[str, Any] = vars(summary) | {"tokens_by_cp_size": mix}
    return pb.PlanSummary(**values)


def write_assignment(assignment: Assignment) -> pb.Assignment:
    columns = {name: getattr(assignment.samples, name).tolist() for name in _SAMPLE_COLUMNS}
    values: dict[str, Any] = vars(assignment) | {"samples": pb.Samples(**columns)}
    return pb.Assignment(**values)


def read_slice(message: pb.PlanSlice) -> PlanSlice:
    microbatches = tuple(
        _read(Assignment, each, samples=_read_samples(each.samples))
        for each in message.microbatches
    )
    summary = _read_summary(message.summary)
    return _read(PlanSlice, message, microbatches=microbatches, summary=summary)


def _read_summary(message: pb.PlanSummary) -> PlanSummary:
    mix = tuple((each.cp_size, each.tokens) for each in message.tokens_by_cp_size)
    return _read(PlanSummary, message, tokens_by_cp_size=mix)


def _read_samples(message: pb.Samples) -> Samples:
    return Samples(*(np.fromiter(getattr(message, name), np.int64) for name in _SAMPLE_COLUMNS))


def write_plan(plan: Plan) -> pb.Plan:
    values = {field.name: getattr(plan, field.name) for field in fields(plan)}
    values["microbatches"] = [pb.Microbatch(**vars(each)) for each in plan.microbatches]
    return pb.Plan(**values, planner_version=PLANNER_VERSION)


def read_plan(message: pb.Plan) -> Plan:
    microbatches = tuple(
        _read(Microbatch, each, samples=tuple(each.samples)) for each in message.microbatches
    )
    return _read(Plan, message, microbatches=microbatches)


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
