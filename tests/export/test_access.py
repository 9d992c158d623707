"""TLS, client certificates and the token, as a client and a real Prometheus meet them."""

import base64
import http.client
import socket
import ssl
import subprocess

import pytest

from tests.support.servers import Prometheus
from tests.support.system import free_port, wait_for

TLS = ("--tls-cert=server.pem", "--tls-key=server.key")


@pytest.fixture
def certify(tmp_path):
    def certify(name):
        """A self-signed certificate, which is its own authority."""
        subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *subject, *key, "-out", f"{name}.pem"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    for name in ("server", "client", "stranger"):
        certify(name)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    return certify


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def status(tmp_path, port, certify):
    def status(route="/metrics", authorization=None, tls=False, client=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        if tls:
            context = ssl.create_default_context(cafile=tmp_path / "server.pem")
            if client:
                context.load_cert_chain(tmp_path / f"{client}.pem", tmp_path / f"{client}.key")
            connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=10, context=context)
        try:
            connection.request("GET", route, headers={"Authorization": authorization} if authorization else {})
            return connection.getresponse().status
        finally:
            connection.close()

    return status


def test_every_route_but_health_needs_the_token(processes, port, status):
    processes.serve("--token-file=token", port=port)

    assert [status(route) for route in ("/metrics", "/", "/status.json", "/healthz")] == [401, 401, 401, 200]
    wrong = ("Bearer", "Bearer s3cre", "Bearer s3cretü", "Other s3cret", "Basic s3cret", "Basic ü")
    assert {status(authorization=header) for header in wrong} == {401}
    right = ("Bearer s3cret", "bearer s3cret", "Basic " + base64.b64encode(b"anyone:s3cret").decode())
    assert {status(authorization=header) for header in right} == {200}


def test_a_renewed_token_and_certificate_take_effect_and_broken_ones_do_not(processes, tmp_path, port, status, certify):
    exporter = processes.serve(*TLS, "--token-file=token", port=port)
    certify("server")
    (tmp_path / "token").write_text("renewed")
    assert [status(authorization=f"Bearer {token}", tls=True) for token in ("s3cret", "renewed")] == [401, 200]

    for name in ("token", "server.key"):
        (tmp_path / name).write_text("")
    assert [status(authorization=f"Bearer {token}", tls=True) for token in ("", "renewed")] == [401, 200]
    assert exporter.log.count("The earlier version stays in use") == 2


def test_only_a_known_client_certificate_gets_in_and_a_silent_client_holds_up_nobody(processes, port, status):
    exporter = processes.serve(*TLS, "--tls-client-ca=client.pem", port=port)
    for refused in ({}, {"tls": True}, {"tls": True, "client": "stranger"}):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            status(**refused)

    with socket.create_connection(("127.0.0.1", port)):
        assert status(tls=True, client="client") == 200
    wait_for(lambda: "CERTIFICATE_VERIFY_FAILED" in exporter.log)
    assert "Traceback" not in exporter.log


def test_the_exporter_that_run_starts_is_protected_too(processes, port, status):
    variables = {"OTEL_TRAIN_SERVE": 1, "OTEL_EXPORTER_PROMETHEUS_PORT": port, "OTEL_TRAIN_TOKEN_FILE": "token"}
    processes.paused("run = Run(); pause()", variables)

    assert wait_for(status) == 401
    assert status(authorization="Bearer s3cret") == 200


def test_prometheus_finds_and_scrapes_an_exporter_with_all_three(processes, tmp_path, certify, start_run):
    start_run().step(2.5)
    processes.serve(*TLS, "--tls-client-ca=client.pem", "--token-file=token", "--file-sd=.")
    job = {
        "job_name": "training",
        "scrape_interval": "1s",
        "file_sd_configs": [{"files": ["otel-train-*.json"]}],
        "authorization": {"credentials": "s3cret"},
        "tls_config": {"ca_file": "server.pem", "cert_file": "client.pem", "key_file": "client.key"},
    }
    prometheus = Prometheus(processes, tmp_path, {"scrape_configs": [job]})

    assert wait_for(lambda: prometheus.by_rank("training_loss")) == {0: 2.5}
