"""Tokens and TLS, through both clients and through plain gRPC."""

import os
import re
import subprocess

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import lossd
from harness import LOSSCTL, ROOT, Server, environment, refusal_to_start, refused, run

pytestmark = pytest.mark.once

TOKEN = "5f1d0c-not-for-logs"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


def every_method():
    protos = {"lossd.v1": "lossd/v1/service.proto", "inference": "inference/inference.proto"}
    return [
        f"/{package}.{service}/{method}"
        for package, path in protos.items()
        for service, body in re.findall(
            r"^service (\w+) \{(.*?)^\}", (ROOT / "proto" / path).read_text(), re.M | re.S
        )
        for method in re.findall(r"rpc (\w+)", body)
    ]


def assert_only_health_answers(channel, metadata=()):
    methods = [*every_method(), REFLECTION]
    assert len(methods) > 20
    for method in methods:
        with pytest.raises(grpc.RpcError) as caught:
            next(channel.stream_stream(method)(iter([b""]), 10, metadata))
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED, method
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
    assert health.status == health.SERVING


def assert_served(client):
    values = np.arange(1 << 19, dtype=np.float32)  # Large enough for the streams.
    assert (client.put(None, values).numpy() == values).all()


def lossctl(server, *flags, **variables):
    command = [LOSSCTL, "status", f"--server={server.address}", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**variables))
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """An authority, the server's and a client's certificates from it, and a stranger's own."""
    folder = tmp_path_factory.mktemp("pem")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, more in {
        "ca": [],
        "stranger": [],
        "client": signed,
        "server": [*signed, "-addext", "subjectAltName=DNS:lossd.test,IP:127.0.0.1"],
    }.items():
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        run("openssl", "req", "-x509", *key, *files, "-subj", f"/CN={name}", *more, cwd=folder)
    return folder


def tls_flags(pem, who="server"):
    return [f"--tls_cert={pem}/{who}.crt", f"--tls_key={pem}/{who}.key"]


def test_a_token_guards_every_service_but_health_and_is_never_logged(tmp_path, monkeypatch):
    (tmp_path / "token").write_text(TOKEN + "\n")
    with Server(
        f"--token_file={tmp_path}/token", "--log_level=debug", stderr=subprocess.PIPE
    ) as server:
        with grpc.insecure_channel(server.address) as channel:
            assert_only_health_answers(channel)
            for wrong in [TOKEN[:-1], TOKEN + "x", TOKEN[:-1] + "x", ""]:
                assert_only_health_answers(channel, [("authorization", f"Bearer {wrong}")])
            assert_only_health_answers(channel, [("authorization", f"Basic  {TOKEN}")])
        with server.connect() as client, refused("UNAUTHENTICATED", says="LOSSD_TOKEN"):
            client.describe()
        with server.connect(token=TOKEN) as client:
            assert_served(client)
        assert "needs a token" in lossctl(server)
        assert "cpu:0" in lossctl(server, f"--token_file={tmp_path}/token")
        assert "cpu:0" in lossctl(server, LOSSD_TOKEN=TOKEN)
        monkeypatch.setenv("LOSSD_TOKEN", TOKEN)
        with server.connect() as client:
            assert_served(client)
    assert ("request_id" in server.log, TOKEN[:-1] in server.log) == (True, False)


def test_with_tls_a_client_checks_the_server(pem, monkeypatch):
    monkeypatch.setattr("lossd._retries._PAUSES", ())
    with Server(*tls_flags(pem), env=environment(LOSSD_TOKEN=TOKEN)) as server:
        for name in [None, "lossd.test"]:
            tls = lossd.Tls(ca=pem / "ca.crt", server_name=name)
            with server.connect(tls=tls, token=TOKEN) as client:
                assert_served(client)
        with server.connect(tls=tls) as client, refused("UNAUTHENTICATED"):
            client.describe()
        for wrong in [
            None,
            lossd.Tls(),
            lossd.Tls(ca=pem / "stranger.crt"),
            lossd.Tls(ca=pem / "ca.crt", server_name="other.test"),
        ]:
            with (
                server.connect(tls=wrong, token=TOKEN) as client,
                refused("UNAVAILABLE", says="TLS"),
            ):
                client.describe()
        assert "cpu:0" in lossctl(server, f"--tls_ca={pem}/ca.crt", LOSSD_TOKEN=TOKEN)
        assert "cpu:0" not in lossctl(server, "--tls", LOSSD_TOKEN=TOKEN)


def test_with_mutual_tls_the_server_checks_a_client(pem):
    def tls(who):
        return lossd.Tls(ca=pem / "ca.crt", cert=pem / f"{who}.crt", key=pem / f"{who}.key")

    with Server(*tls_flags(pem), f"--tls_client_ca={pem}/ca.crt") as server:
        anonymous = grpc.ssl_channel_credentials((pem / "ca.crt").read_bytes())
        with grpc.secure_channel(server.address, anonymous) as channel:
            assert_only_health_answers(channel)
        with server.connect(tls=tls("client")) as client:
            assert_served(client)
        with server.connect(tls=tls("stranger")) as client, pytest.raises(lossd.Error) as caught:
            client.describe()
        assert caught.value.reason in ("UNAVAILABLE", "UNAUTHENTICATED")
        assert "cpu:0" in lossctl(server, f"--tls_ca={pem}/ca.crt", *tls_flags(pem, "client"))
        assert "client certificate" in lossctl(server, f"--tls_ca={pem}/ca.crt")


# The port is no number, so that nothing listens beyond loopback even if the guard lets it pass.
@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "", "128.0.0.1", "127.example"])
def test_it_listens_beyond_loopback_only_with_authentication_or_leave(pem, host):
    listen = f"--listen={host}:none"
    for flags in [[], tls_flags(pem)]:
        assert "--allow_unauthenticated" in refusal_to_start(listen, *flags)
    for flags in [["--allow_unauthenticated"], [*tls_flags(pem), f"--tls_client_ca={pem}/ca.crt"]]:
        assert "cannot listen" in refusal_to_start(listen, *flags)
    log = refusal_to_start(listen, LOSSD_TOKEN=TOKEN)
    assert ("cannot listen" in log, "plain text" in log) == (True, True)


def test_a_secret_that_is_missing_or_wrong_stops_the_start(pem, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "blank").write_text("\n")
    for flags, says in [
        ([f"--token_file={tmp_path}/none"], "--token_file"),
        ([f"--token_file={tmp_path}/empty"], "--token_file"),
        ([f"--token_file={tmp_path}/blank"], "--token_file is blank"),
        ([f"--tls_cert={pem}/server.crt"], "--tls_key"),
        ([f"--tls_cert={pem}/server.crt", f"--tls_key={pem}/client.key"], "--tls_key"),
        ([f"--tls_client_ca={pem}/ca.crt"], "--tls_cert"),
        ([*tls_flags(pem), f"--tls_client_ca={pem}/ca.key"], "--tls_client_ca"),
    ]:
        assert says in refusal_to_start(*flags)
    assert "LOSSD_TOKEN is blank" in refusal_to_start(LOSSD_TOKEN="")
    assert "secret" not in refusal_to_start(LOSSD_TOKEN="secret words")


def test_a_byte_order_mark_changes_no_token_or_certificate(pem, tmp_path):
    for name in ("ca.crt", "server.crt", "server.key"):
        (tmp_path / name).write_text((pem / name).read_text(), "utf-8-sig", newline="\r\n")
    (tmp_path / "token").write_text(TOKEN + "\r\n", "utf-8-sig")
    token = f"--token_file={tmp_path}/token"
    with Server(*tls_flags(tmp_path), token) as server:
        with server.connect(tls=lossd.Tls(ca=tmp_path / "ca.crt"), token=TOKEN) as client:
            assert_served(client)
        assert "cpu:0" in lossctl(server, token, f"--tls_ca={tmp_path}/ca.crt")


def status_for_another_user(server, *flags):
    """It may still read any folder, so that it finds the program and its libraries."""
    command = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    command += [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    command += [LOSSCTL, "status", f"--server={server.address}", *flags]
    as_root = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if subprocess.run([*as_root, "true"], capture_output=True).returncode != 0:
        pytest.skip("only root can act as another user")
    done = subprocess.run(as_root + command, capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr


def test_another_user_of_the_host_gets_in_only_when_asked(tmp_path):
    with Server() as server:
        assert "not user 65534" in status_for_another_user(server)
    with Server(listen=f"unix:{tmp_path}/socket") as server:
        assert "Permission denied" in status_for_another_user(server)
    with Server("--allow_unauthenticated") as server:
        assert "cpu:0" in status_for_another_user(server)
    (tmp_path / "token").write_text(TOKEN)
    with Server(f"--token_file={tmp_path}/token") as server:
        assert "cpu:0" in status_for_another_user(server, f"--token_file={tmp_path}/token")


def test_a_live_servers_socket_is_not_taken_but_a_dead_ones_is(tmp_path):
    listen = f"unix:{tmp_path}/socket"
    with Server(listen=listen, status=-9) as server, server.connect() as client:
        assert "another" in refusal_to_start(f"--listen={listen}")
        assert_served(client)
        server.process.kill()
    with Server(listen=listen) as server, server.connect() as client:
        assert_served(client)
