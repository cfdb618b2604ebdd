"""The contract holds still, and carries every field of our types."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from scheduler_service.data import BatchSpec, DatasetRef, DataSource, Samples
from scheduler_service.data.sampling.batches import DatasetUse
from scheduler_service.data.sampling.stage import DatasetCursor, Stage, Taken
from scheduler_service.job import (
    Assignment,
    JobInfo,
    JobSpec,
    Member,
    MicrobatchTiming,
    PlanSlice,
    PlanSummary,
    Progress,
    RunStatus,
)
from scheduler_service.planning import CostModel, Microbatch, Plan, Prefixes, Topology
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from tests.service.support import channel

CARRIED = [BatchSpec, DatasetRef, DataSource, Samples, JobInfo, JobSpec, Member, MicrobatchTiming]
CARRIED += [Progress, CostModel, Microbatch, Plan, Topology, Assignment, PlanSlice, PlanSummary]
CARRIED += [DatasetCursor, DatasetUse, Prefixes, RunStatus, Stage, Taken]


def contract(file):
    """One line for each field and call."""
    for message in file.message_type:
        for field in message.field:
            kind = field.type_name.rpartition(".")[2] or field.Type.Name(field.type)[5:].lower()
            label = "repeated " if field.label == field.LABEL_REPEATED else ""
            label = "optional " if field.proto3_optional else label
            yield f"{message.name}.{field.name} = {field.number}: {label}{kind}"
    for service in file.service:
        for call in service.method:
            takes = "stream " * call.client_streaming + call.input_type[1:]
            gives = "stream " * call.server_streaming + call.output_type[1:]
            yield f"{service.name}.{call.name}: {takes} -> {gives}"


def test_the_contract_only_grows():
    """Add a line to wire_v1.txt for each new field. Never change or remove one."""
    pinned = Path(__file__).with_name("wire_v1.txt").read_text().splitlines()
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    assert set(contract(file)) == set(pinned)


def test_reflection_describes_the_whole_contract(service):
    with channel(service.address) as connected:
        database = ProtoReflectionDescriptorDatabase(connected)
        file = database.FindFileContainingSymbol("dyncp.v1.Scheduler")
    assert "PlanSlice.digest = 2: string" in contract(file)


@pytest.mark.parametrize("kind", CARRIED, ids=lambda kind: kind.__name__)
def test_no_field_of_a_type_is_left_off_the_wire(kind):
    carried = getattr(pb, kind.__name__).DESCRIPTOR.fields_by_name
    assert {field.name for field in fields(kind)} <= set(carried)


def test_an_absent_setting_has_the_default_that_the_proto_states():
    message = pb.JobSpec(batch={"global_batch_size": 8}, topology={"ranks": 4}, cost={})
    spec = convert.read_spec(message)
    assert spec.batch == BatchSpec(8, None, 1234, None, "error", True, None)
    assert spec.topology == Topology(4, 8, 8192, "free", 1, 1, None, 1, 1, 1, None)


def test_an_unaligned_group_and_huge_row_numbers_survive():
    samples = Samples(*(np.array(column) for column in ([3], [2**40], [2**33], [7])))
    assignment = Assignment(
        2, first_rank=1, cp_size=3, samples=samples, predicted_seconds=0.1, last_for_group=True
    )
    sent = pb.PlanSlice(microbatches=[convert.write(pb.Assignment, assignment)]).SerializeToString()
    assert convert.read(PlanSlice, pb.PlanSlice.FromString(sent)).microbatches == (assignment,)
