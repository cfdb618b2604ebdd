"""The client's front door."""

from __future__ import annotations

import argparse
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np
from numpy.typing import NDArray

from scheduler_service.client.connection import (
    CallFailed,
    Channel,
    Connection,
    Target,
    final_error,
    is_forked,
)
from scheduler_service.client.flags import DEFAULT_TIMEOUT_SECONDS, ClientConfig
from scheduler_service.client.remote_job import RemoteJob
from scheduler_service.client.reporter import Reporter
from scheduler_service.errors import InputError
from scheduler_service.job import Job, JobSpec, Member
from scheduler_service.planning import PLANNER_VERSION, CostModel, Plan, Prefixes, Topology
from scheduler_service.planning.images import Images, Patches
from scheduler_service.wire import convert
from scheduler_service.wire.limits import MAX_BATCH_SAMPLES, check_limit
from scheduler_service.wire.transport import (
    Address,
    check_token,
    read_authority,
    read_identity,
    read_token,
    set_client_environment,
)
from scheduler_service.wire.v1 import scheduler_pb2 as pb

_MAX_TIMEOUT_SECONDS = 1_000_000


class SchedulerClient:
    """Talks to the replicas of one service. Thread-safe, and a context manager.

    Faults raise InputError or ServiceError. Nothing is dialled until the first call.

    Args:
        addresses: HOST:PORT of each replica, as a list or joined by commas, the preferred first.
        timeout_seconds: How long any one wait may last, retries on all replicas included.
        token: The bearer token; by default that in $DYNCP_TOKEN, if any.
        tls: Use TLS, trusting public authorities. Each `tls_` argument implies TLS too.
        tls_ca: A PEM file of the authority to trust instead.
        tls_cert, tls_key: PEM files that identify this client, for mutual TLS.
        tls_server_name: The name in the service's certificate, if not the address's host.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        token: str | None = None,
        tls: bool = False,
        tls_ca: str | Path | None = None,
        tls_cert: str | Path | None = None,
        tls_key: str | Path | None = None,
        tls_server_name: str | None = None,
    ) -> None:
        if not addresses:
            raise InputError("no service address; give --scheduler-addr HOST:PORT")
        if not 0 < timeout_seconds <= _MAX_TIMEOUT_SECONDS:
            raise InputError(
                f"the scheduler timeout is {timeout_seconds}; "
                f"give more than 0 and at most {_MAX_TIMEOUT_SECONDS:,} seconds"
            )
        texts = addresses.split(",") if isinstance(addresses, str) else addresses
        set_client_environment()
        credentials = None
        if tls or tls_ca or tls_cert or tls_key or tls_server_name:
            identity = read_identity(tls_cert, tls_key) if tls_cert or tls_key else (None, None)
            authority = read_authority(tls_ca) if tls_ca else None
            credentials = grpc.ssl_channel_credentials(authority, *identity)
        self._target = Target(
            addresses=tuple(dict.fromkeys(str(Address.parse(text)) for text in texts)),
            timeout_seconds=timeout_seconds,
            token=read_token(None) if token is None else check_token(token, "`token`"),
            credentials=credentials,
            server_name=tls_server_name,
        )
        self._connection = Connection(self._target)
        self._jobs: set[RemoteJob] = set()
        self._closing = ExitStack()

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        """From the flags of `add_client_arguments`."""
        return cls.from_config(ClientConfig.from_args(args))

    @classmethod
    def from_config(cls, config: ClientConfig) -> Self:
        options = asdict(config)
        return cls(token=read_token(options.pop("token_file")), **options)

    def open_job(self, spec: JobSpec, member: Member) -> Job:
        """Joins the run `member.run_id`, waiting for the service if it has yet to start."""
        job = RemoteJob(self._target, spec, member)
        self._jobs -= {each for each in list(self._jobs) if each.closed}
        self._jobs.add(job)
        return job

    def _report_as(self, spec: JobSpec, member: Member) -> Reporter:
        """Shows in the stats a job that holds its own batches, and plans them with `plan_lengths`.

        The reporter takes each step's progress, and never blocks or raises.
        """
        connection = Connection(self._target)
        self._closing.callback(connection.close)
        messages = convert.write(pb.Member, member), convert.write(pb.JobSpec, spec)
        return self._closing.enter_context(closing(Reporter(connection, *messages)))

    def plan_lengths(
        self,
        lengths: Sequence[int] | NDArray[np.integer],
        topology: Topology,
        cost: CostModel,
        ties: Sequence[int] | NDArray[np.integer] | None = None,
        *,
        prefixes: Prefixes | None = None,
        patches: Patches | None = None,
    ) -> Plan:
        """Exactly what `plan_batch` returns, so a replica with another planner is passed over."""
        check_limit("the number of samples", len(lengths), MAX_BATCH_SAMPLES)
        request = pb.PlanLengthsRequest(
            topology=convert.write(pb.Topology, topology),
            cost=convert.write(pb.CostModel, cost),
            planner_version=PLANNER_VERSION,
            prefixes=convert.write(pb.Prefixes, prefixes) if prefixes else None,
        )
        try:
            request.lengths.extend(map(operator.index, lengths))
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"lengths must be whole numbers of at least 1: {error}") from None
        if ties is not None:
            if len(ties) != len(lengths):
                raise InputError(f"{len(ties)} ties for {len(lengths)} samples; give one for each")
            try:
                request.ties.extend(map(operator.index, ties))
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"ties must be whole numbers of 64 bits: {error}") from None
        if images := Images.of(patches, len(lengths)):
            request.images.counts.extend(images.counts.tolist())
            request.images.patches.extend(images.patches.tolist())
        later = convert.later_settings(request)

        def attempt(channel: Channel, patience_seconds: float) -> Plan:
            answer = channel.call("PlanLengths", request, patience_seconds, later)
            if request.ties and not answer.tied:
                raise CallFailed.outdated(["ties"])
            return convert.read(Plan, answer)

        return self._connection.persist(attempt)

    def stats(self, *, check: bool = True) -> dict[str, Any]:
        """What `dyncp stats --json` prints: `{"replicas": [...]}`, in the addresses' order.

        Each replica is asked once. Its entry has `address`, `error` and, if that is None, the
        fields of the proto's ServiceStats. With `check`, raises if no replica answers.
        """
        addresses = self._target.addresses
        with ThreadPoolExecutor(len(addresses)) as pool:
            answers = dict(zip(addresses, pool.map(self._ask_for_stats, addresses), strict=True))
        failures = {key: each for key, each in answers.items() if isinstance(each, CallFailed)}
        if check and len(failures) == len(answers):
            raise final_error(failures)
        replicas = [
            {"address": address, "error": answer.explanation(address)}
            if isinstance(answer, CallFailed)
            else {"address": address, "error": None, **convert.to_json(answer)}
            for address, answer in answers.items()
        ]
        return {"replicas": replicas}

    def close(self) -> None:
        """Closes its jobs too."""
        if is_forked():  # the connections are the parent's
            return
        for job in list(self._jobs):
            job.close()
        self._closing.close()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask_for_stats(self, address: str) -> pb.ServiceStats | CallFailed:
        channel = Channel(self._target, address)
        try:
            stats: pb.ServiceStats = channel.call(
                "GetStats", pb.GetStatsRequest(), self._target.timeout_seconds
            )
            return stats
        except CallFailed as failure:
            return failure
        finally:
            channel.close()
