"""Running an HTTP server: who may call it, its port, its limits and metrics, and how it stops."""

import gzip
import http.client
import json
import os
import shutil
import socket
import ssl
from contextlib import closing

import psutil
import pytest
import trustme
from aiohttp.test_utils import make_mocked_request

from fixtures.environment import ROOT
from fixtures.http import fetch
from fixtures.processes import Server, eventually, free_address, recurra, scrape
from recurra.core.errors import BadInput
from recurra.web.origins import OriginPolicy
from recurra.web.responses import Forbidden

TOKEN, LISTED = "a-token-for-these-tests", "https://app.example"
PREDICT = "/v1/models/tag-step/predict"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in "tag-step", "generate":
        shutil.copytree(ROOT / "tests/formats/1" / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def served(models):
    options = "--allow-origin", "https://App.example:443/", "--allow-host", "models.example"
    metrics = free_address()
    with Server(models, *options, "--max-calls", 2, "--metrics", metrics, http=True) as running:
        running.metrics = metrics
        yield running
        assert "traceback" not in running.log().lower()


def begin(server, path, body, sent=None):
    """Send a request's head and the first `sent` bytes of its body, and return the socket."""
    host, port = server.http_address.split(":")
    connection = socket.create_connection((host, int(port)), 20)
    head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:sent])
    return connection


@pytest.mark.parametrize(
    "headers, status",
    [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "Models.example"}, 200),
        ({"Origin": LISTED}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://app.example"}, 403),
        ({"Origin": f"{LISTED}.other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example:80"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "0.0.0.0:80"}, 403),
        ({"Sec-Fetch-Mode": "no-cors", "Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_only_listed_origins_and_hosts_are_answered(served, headers, status):
    shared = LISTED if headers.get("Origin") == LISTED else None
    for request in (PREDICT, "a dog", "text/plain"), ("/v1/models",), ("/v1/health",):
        answer = fetch(served.http_url + request[0], *request[1:], headers=headers)
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, shared)


def test_a_listed_origin_passes_preflight_and_reads_errors(served):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        answer = fetch(served.http_url + PREDICT, method="OPTIONS", headers=headers)
        return answer.status, *(answer.headers[f"Access-Control-Allow-{n}"] for n in ("Origin", "Headers"))  # fmt: skip

    assert preflight(LISTED) == (204, LISTED, "authorization")
    assert preflight("https://other.example") == (403, None, None)
    answer = fetch(served.http_url + PREDICT, {}, headers={"Origin": LISTED})
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (400, LISTED)


def test_only_a_loopback_server_or_a_list_of_hosts_limits_the_host():
    anywhere, host = OriginPolicy.for_address("0.0.0.0:1", (), ()), {"Host": "b.example"}
    assert anywhere.check(make_mocked_request("POST", "/", host)) is None
    with pytest.raises(Forbidden):  # a rebound page looks like the server's own
        anywhere.check(make_mocked_request("POST", "/", host | {"Origin": "http://b.example"}))
    hosts = OriginPolicy.for_address("0.0.0.0:1", ["a.example"], ()).hosts
    assert "a.example" in hosts and "0.0.0.0" not in hosts
    for hosts, origins in ((), ["*"]), ((), ["null"]), ((), ["https://a.example/x"]), (["a:1"], ()):
        with pytest.raises(BadInput):
            OriginPolicy.for_address("127.0.0.1:1", hosts, origins)


def test_a_taken_port_or_an_open_address_is_refused(served, models):
    serve = "serve", "--models", models, "--listen", "127.0.0.1:0", "--http"
    assert "cannot listen on" in recurra(*serve, served.http_address, check=False).stderr
    assert "--allow-anyone" in recurra(*serve, "0.0.0.0:0", check=False).stderr


def test_requests_and_errors_are_counted(served):
    before = scrape(served.metrics)
    fetch(served.http_url + PREDICT, "a")
    fetch(served.http_url + PREDICT, {})
    after = scrape(served.metrics)
    timed = 'recurra_call_seconds_count{method="POST /v1/models/{name}/predict"}'
    for name in timed, 'recurra_errors_total{code="INVALID_ARGUMENT"}':
        assert after[name] - before.get(name, 0) == 1


def test_a_full_server_refuses_requests_but_stays_healthy(served):
    with begin(served, PREDICT, b"{}", 1), begin(served, PREDICT, b"{}", 1):
        eventually(lambda: fetch(served.http_url + PREDICT, "a").status == 429)
        assert fetch(f"{served.http_url}/v1/health").status == 200
    eventually(lambda: fetch(served.http_url + PREDICT, "a").status == 200)


def test_a_body_is_limited_as_it_is_decompressed(served):
    def post(body):
        return fetch(served.http_url + PREDICT, body, headers={"Content-Encoding": "gzip"})

    assert post(gzip.compress(bytes(5_000_000))).error == (413, "TooLarge")
    assert post(b"not compressed").status == 400


def test_the_work_of_a_client_that_hangs_up_is_dropped(served):
    def batches():
        return scrape(served.metrics).get('recurra_batch_streams_count{model="generate"}', 0)

    body = json.dumps({"inputs": ["a"] * 1000, "decoding": {"max_tokens": 8000}}).encode()
    with begin(served, "/v1/models/generate/predict", body):
        eventually(batches)
    eventually(lambda: scrape(served.metrics)["recurra_calls"] == 0)
    assert batches() < 2000  # the whole would take 4 batches for every 4 tokens


def test_it_finishes_an_open_request_when_it_is_stopped(models):
    body = b'{"text": "a dog"}'
    with Server(models, http=True) as server, begin(server, PREDICT, body, 5) as connection:
        assert fetch(f"{server.http_url}/v1/health").status == 200
        server.process.terminate()
        port = int(server.http_address.split(":")[1])
        eventually(lambda: port not in listening_ports(server.process))
        connection.sendall(body[5:])
        answer = connection.makefile("rb").read()
        assert b"200 OK" in answer and b"Connection: close" in answer and b'"dog"' in answer
        assert server.process.wait(5) == 0


def test_old_connections_and_unread_responses_do_not_last(models):
    options = "--max-call-age-s", 0.2, "--idle-timeout-s", 1, "--max-calls", 1
    with Server(models, *options, http=True) as server:
        with closing(http.client.HTTPConnection(server.http_address)) as connection:

            def is_told_to_close():
                connection.request("GET", "/v1/health")
                with connection.getresponse() as response:
                    return response.read() and response.will_close

            assert not is_told_to_close()
            eventually(is_told_to_close)
        body = json.dumps({"inputs": ["a " * 100] * 1000}).encode()  # 8 MB come back
        with begin(server, PREDICT, body) as unread:
            assert unread.recv(12) == b"HTTP/1.1 200"
            assert fetch(server.http_url + PREDICT, "a").status == 429
            eventually(lambda: fetch(server.http_url + PREDICT, "a").status == 200)
        assert "traceback" not in server.log().lower()


def listening_ports(process):
    return [one.laddr.port for one in process.net_connections() if one.status == psutil.CONN_LISTEN]


def test_workers_share_the_port_under_tls_and_the_token(models, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    pem = tmp_path / "own.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    options = "--workers", 2, "--tls-cert", pem, "--tls-key", pem
    env = os.environ | {"RECURRA_INFERENCE_TOKEN": TOKEN}
    with Server(models, *options, http=True, env=env) as server:
        port = int(server.http_address.split(":")[1])
        assert sum(port in listening_ports(one) for one in server.process.children()) == 2
        for token, status in (TOKEN, 200), (TOKEN + "x", 401), ("é", 401):
            headers = {"Authorization": f"Bearer {token}"}
            assert fetch(server.http_url + PREDICT, "a", headers=headers, tls=tls).status == status
        for path, item in (
            fetch(f"{server.http_url}/v1/openapi.json", tls=tls).json["paths"].items()
        ):
            for method in item.keys() & {"get", "post"}:
                url = server.http_url + path.format(name="tag-step", version=1)
                status = fetch(url, method=method.upper(), tls=tls).status
                assert status == (200 if item[method].get("security") == [] else 401), path
