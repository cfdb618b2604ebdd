"""Tokens, TLS and the refusal to listen unprotected."""

import argparse
import http.client
import ssl

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from scheduler_service.cli import main, serve
from scheduler_service.client import SchedulerClient, add_client_arguments
from scheduler_service.errors import InputError, ServiceError
from scheduler_service.server.lifecycle import Replica
from scheduler_service.wire.transport import Address
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from tests.service.support import channel, make_spec, member
from tests.service_process import ServiceProcess

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder, authority, stranger = tmp_path_factory.mktemp("keys"), trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    stranger.cert_pem.write_to_path(folder / "stranger-ca.pem")
    for name, issuer in [("server", authority), ("rank", authority), ("stranger", stranger)]:
        issued = issuer.issue_cert("127.0.0.1", f"{name}.test")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "token").write_text(f"{TOKEN}\r\n")
    (folder / "empty").touch()
    return folder


def tls_flags(keys):
    return "--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"


@pytest.fixture(scope="module")
def with_token(rows, keys):
    flags = *tls_flags(keys), "--metrics-listen", "127.0.0.1:0"
    with ServiceProcess(rows, *flags, env={"DYNCP_TOKEN": TOKEN}) as process:
        yield process


@pytest.fixture(scope="module")
def mutual(rows, keys):
    flags = "--metrics-listen", "127.0.0.1:0", "--health-listen", "127.0.0.1:0"
    with ServiceProcess(rows, *tls_flags(keys), "--tls-client-ca", keys / "ca.pem", *flags) as p:
        yield p


def from_flags(service, *flags):
    parser = argparse.ArgumentParser()
    add_client_arguments(parser)
    words = ["--scheduler-addr", service.address, *map(str, flags)]
    return SchedulerClient.from_args(parser.parse_args(words))


def trains(client):
    with client:
        return len(list(client.open_job(make_spec(), member("run")).plans(0, 6))) == 6


def is_serving(connected):
    answer = health_pb2_grpc.HealthStub(connected).Check(health_pb2.HealthCheckRequest())
    return answer.status == answer.SERVING


def metrics_status(service, keys, identity=None, **headers):
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    if identity:
        context.load_cert_chain(keys / f"{identity}.pem", keys / f"{identity}.key")
    address = service.wait_for(r"metrics on (\S+)")[1]
    connection = http.client.HTTPSConnection(address, context=context, timeout=60)
    try:
        connection.request("GET", "/metrics", headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_the_token_comes_from_a_file_or_the_environment(with_token, keys, monkeypatch):
    trust = "--scheduler-tls-ca", keys / "ca.pem"
    monkeypatch.setenv("DYNCP_TOKEN", "wrong")
    assert trains(from_flags(with_token, *trust, "--scheduler-token-file", keys / "token"))
    with pytest.raises(ServiceError, match=r"token is missing or wrong.*--scheduler-token-file"):
        trains(from_flags(with_token, *trust))
    monkeypatch.setenv("DYNCP_TOKEN", TOKEN)
    assert trains(from_flags(with_token, *trust, "--scheduler-tls-server-name", "server.test"))
    assert TOKEN not in with_token.output


def test_every_call_but_health_needs_the_token(with_token, keys):
    trust = grpc.ssl_channel_credentials((keys / "ca.pem").read_bytes())
    calls = [
        f"/dyncp.v1.Scheduler/{m.name}" for m in pb.DESCRIPTOR.services_by_name["Scheduler"].methods
    ]
    calls.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    with grpc.secure_channel(with_token.address, trust, [("grpc.enable_http_proxy", 0)]) as secure:
        assert is_serving(secure)
        for name in calls:
            for metadata in [(), [("authorization", f"Bearer {TOKEN}x")]]:
                with pytest.raises(grpc.RpcError) as caught:
                    list(secure.stream_stream(name)(iter([b""]), metadata=metadata))
                assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED

        (answer,) = reflection_pb2_grpc.ServerReflectionStub(secure).ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")]),
            metadata=[("authorization", f"Bearer {TOKEN}")],
        )
        assert "dyncp.v1.Scheduler" in [s.name for s in answer.list_services_response.service]
    assert metrics_status(with_token, keys) == 401
    assert metrics_status(with_token, keys, Authorization=f"Bearer {TOKEN}") == 200


def test_mutual_tls_admits_only_certificates_from_the_authority(mutual, keys):
    def client(identity, authority="ca.pem", **options):
        cert, key = (keys / f"{identity}.{end}" if identity else None for end in ("pem", "key"))
        trust = keys / authority
        return SchedulerClient(mutual.address, tls_ca=trust, tls_cert=cert, tls_key=key, **options)

    assert trains(client("rank"))
    for refused in [
        client(None),
        client("stranger"),
        client("rank", "stranger-ca.pem"),
        client("rank", tls_server_name="other.test"),
        SchedulerClient(mutual.address),
    ]:
        with refused, pytest.raises(ServiceError, match="--scheduler-tls flags"):
            refused.stats()
    assert metrics_status(mutual, keys, "rank") == 200
    with pytest.raises(OSError):
        metrics_status(mutual, keys)


def test_the_plain_health_port_offers_nothing_else(mutual):
    address = mutual.wait_for(r"health on (\S+)")[1]
    with channel(address) as connected:
        assert is_serving(connected)
    with SchedulerClient(address) as client, pytest.raises(ServiceError, match="not a dyncp"):
        client.open_job(make_spec(), member("run"))


@pytest.fixture
def would_serve(monkeypatch, capsys):
    """Runs the command's checks. Whatever they decide, nothing is bound."""

    monkeypatch.setattr(Replica, "run", lambda self, load: None)
    monkeypatch.setattr(serve, "_prepare_process", lambda: None)
    return lambda *flags: (main(["serve", "rows", *map(str, flags)]), capsys.readouterr().err)


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen"])
@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.test:1"])
def test_beyond_loopback_needs_authentication_or_consent(would_serve, keys, flag, address):
    for flags in [(), tls_flags(keys)]:
        code, message = would_serve(flag, address, *flags)
        assert code == 1
        assert "--allow-unauthenticated" in message
    for flags in [
        ["--allow-unauthenticated"],
        ["--token-file", keys / "token"],
        [*tls_flags(keys), "--tls-client-ca", keys / "ca.pem"],
    ]:
        assert would_serve(flag, address, *flags)[0] == 0


def test_loopback_is_the_default_and_needs_nothing(would_serve):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    assert Address.parse(parser.parse_args([]).listen) == Address("127.0.0.1", 50051)
    for address in ["127.0.0.1:0", "localhost:0", "[::1]:0"]:
        assert would_serve("--listen", address)[0] == 0


def test_unusable_credentials_are_named_at_start(would_serve, keys, monkeypatch):
    for flags, message in [
        (["--token-file", keys / "empty"], "empty must hold one token"),
        (["--token-file", keys / "absent"], "absent: No such file"),
        (["--tls-cert", keys / "server.pem"], "give both"),
        (["--tls-cert", keys / "server.pem", "--tls-key", keys / "rank.key"], "not a certificate"),
        (["--tls-client-ca", keys / "ca.pem"], "needs --tls-cert"),
        ([*tls_flags(keys), "--tls-client-ca", keys / "token"], "holds no certificate"),
    ]:
        code, printed = would_serve(*flags)
        assert code == 1
        assert message in printed
    monkeypatch.setenv("DYNCP_TOKEN", "")
    with pytest.raises(InputError, match=r"\$DYNCP_TOKEN must hold one token"):
        SchedulerClient("127.0.0.1:1")
