"""A replica's life: bind, index, compile, serve, drain."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from scheduler_service.errors import InputError
from scheduler_service.server.fork_server import ForkServer
from scheduler_service.server.metrics import MetricsServer
from scheduler_service.server.security import Security, TokenInterceptor
from scheduler_service.server.service import SERVICE_NAME, SchedulerService
from scheduler_service.server.settings import ServerSettings
from scheduler_service.server.tasks import Tasks
from scheduler_service.wire.transport import Address, server_options

_LIVENESS = "liveness"  # a health name that is serving while starting and draining too
_GRACE_SECONDS = 10  # for calls in flight when the drain ends
_SWEEP_SECONDS = 5


@dataclass(frozen=True)
class Listeners:
    scheduler: Address
    health: Address | None = None  # in plain text, for probes that have no certificate
    metrics: Address | None = None


class Replica:
    def __init__(self, listeners: Listeners, security: Security, settings: ServerSettings) -> None:
        for address in (listeners.scheduler, listeners.metrics):
            if address:
                security.check_exposure(address)
        self._listeners = listeners
        self._security = security
        self._settings = settings
        self._servers: list[grpc.aio.Server] = []

    def run(self, load: Callable[[], Tasks]) -> None:
        """Serves until SIGTERM or SIGINT. Health and stats answer while `load` runs."""
        with ForkServer(load, self._settings) as forks:
            asyncio.run(self._serve(forks))

    async def _serve(self, forks: ForkServer) -> None:
        self._service = service = SchedulerService(forks, self._settings)
        self._health = health.aio.HealthServicer()
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await self._health.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self._set_health(serving=False)
        try:
            await self._listen()
            following = asyncio.create_task(self._follow(forks))
            following.add_done_callback(lambda _: stop.set())
            sweep_seconds = min(max(self._settings.evict_seconds / 4, 0.1), _SWEEP_SECONDS)
            while not await _is_set_within(stop, sweep_seconds):
                service.jobs.sweep()
            if following.done():
                following.result()
            if service.state == "serving":
                service.state = "draining"
                await self._set_health(serving=False)
                _announce("draining")
                stop.clear()  # a second signal cuts the wait short
                await _is_set_within(stop, self._settings.drain_seconds)
        finally:
            service.end_streams()
            await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in self._servers))

    async def _follow(self, forks: ForkServer) -> None:
        """Updates the service's state as the fork server starts up, and raises if that dies."""
        self._service.jobs.datasets = await forks.status()
        self._service.state = "compiling"
        await forks.status()
        self._service.state = "serving"
        await self._set_health(serving=True)
        _announce("ready")
        await forks.status()

    async def _set_health(self, *, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE_NAME):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def _listen(self) -> None:
        listeners, security, service = self._listeners, self._security, self._service
        guards = [TokenInterceptor(security)] if security.token else []
        server = grpc.aio.server(interceptors=guards, options=server_options())
        service.add_to(server)
        names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        bound = await self._start(server, listeners.scheduler, security.grpc_credentials())
        if listeners.health:
            probes = grpc.aio.server(options=server_options())
            _announce(f"health on {await self._start(probes, listeners.health, None)}")
        if listeners.metrics:
            _check_free(listeners.metrics)
            loop = asyncio.get_running_loop()
            metrics = MetricsServer(
                listeners.metrics,
                security,
                lambda: asyncio.run_coroutine_threadsafe(service.get_stats(), loop).result(30),
            )
            _announce(f"metrics on {replace(listeners.metrics, port=metrics.server_address[1])}")
        _announce(f"listening on {bound}")

    async def _start(
        self, server: grpc.aio.Server, address: Address, credentials: grpc.ServerCredentials | None
    ) -> Address:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        _check_free(address)
        try:
            if credentials:
                port = server.add_secure_port(str(address), credentials)
            else:
                port = server.add_insecure_port(str(address))
        except RuntimeError:
            raise InputError(f"cannot listen on {address}; choose another address") from None
        await server.start()
        self._servers.append(server)
        return replace(address, port=port)


def _check_free(address: Address) -> None:
    """gRPC says only that a bind failed, and succeeds if any one of a name's addresses is free."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address.host, address.port))
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        raise InputError(
            f"cannot listen on {address}: {getattr(error, 'strerror', error)}; "
            "choose another address, or port 0 for any free port"
        ) from None


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


def _announce(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # a launcher may stop reading once it has the port
        print(f"dyncp serve: {text}", flush=True)
