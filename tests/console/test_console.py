"""The console's API, and its guard against other sites. `tests/clients/browser.py` has its page."""

import aiohttp
import pytest

from fixtures.processes import Console, free_address, recurra
from recurra.client import AsyncClient

STREAM = "/v1/models/bigru-tagger/stream"


@pytest.fixture(scope="module")
def url(server):
    with Console(
        "--server", server.address, "--trainer", free_address(), "--host", "Lab"
    ) as console:
        yield console.address


@pytest.mark.parametrize(
    "headers, status",
    [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "lab"}, 200),
        ({"Host": "rebound.example:8080"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
async def test_only_its_own_host_and_origin_are_served(url, headers, status):
    async with aiohttp.ClientSession(url, headers=headers) as session:
        for path in ("/", "/v1/models"):
            async with session.get(path) as response:
                assert response.status == status
                assert (
                    status != 200
                    or "default-src 'self'" in response.headers["Content-Security-Policy"]
                )
        if status == 403:
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await session.ws_connect(STREAM)


async def test_a_stream_is_relayed_with_its_count_of_answered_messages(url, server):
    long = "old shoes. " * 7000  # more than the gRPC stream's credit
    async with aiohttp.ClientSession(url) as session, session.ws_connect(STREAM) as socket:
        await socket.send_json({"config": {"finals_only": True}, "text": "Dogs lo"})
        assert await socket.receive_json() == {"model": "bigru-tagger@1"}
        assert await socket.receive_json() == {"final": [], "provisional": [], "answered": 1}
        await socket.send_json({"text": f"ve {long}", "flush": True})
        updates = [await socket.receive_json()]
        while updates[-1]["answered"] < 2:
            updates.append(await socket.receive_json())
        await socket.send_json({"close": True})
        rest = [message.json() async for message in socket]
    async with AsyncClient(server.address) as client:
        wanted = (await client.predict("bigru-tagger", f"Dogs love {long}")).tokens
    got = [token for update in updates for one in update["final"] for token in one["tokens"]]
    assert [(one["text"], one["label"]) for one in got] == [(t.text, t.label) for t in wanted]
    assert rest[-1] == {"final": [], "provisional": [], "answered": 3, "done": True}


@pytest.mark.parametrize(
    "model, frame, code, message",
    [
        ("bigru-tagger", "[", "BadInput", "not JSON"),
        ("nope", "{}", "UnknownModel", "'nope'"),
        ("bigru-tagger", '{"config": {"decoding": {"colour": 1}}}', "BadInput", "'colour'"),
        ("bigru-tagger", '{"config": {"audio": {"rate": 8000}}}', "BadInput", "takes text"),
        ("bigru-tagger", '{"text": 1}', "BadInput", "text is a string"),
        ("bigru-tagger", '{"checkpoint": "AA=="}', "BadInput", "cannot resume"),
    ],
)
async def test_a_bad_frame_is_answered_with_an_error(url, model, frame, code, message):
    async with (
        aiohttp.ClientSession(url) as session,
        session.ws_connect(f"/v1/models/{model}/stream") as socket,
    ):
        await socket.send_str(frame)
        error = [answer.json() async for answer in socket][-1]["error"]
    assert (error["code"], message in error["message"]) == (code, True)


@pytest.mark.parametrize(
    "method, path, status, message",
    [
        ("GET", "/v1/jobs", 503, "start one with `recurra trainer`"),
        ("POST", "/v1/models/bigru-tagger/series", 400, "takes no table"),
        ("GET", "/api/models", 404, "there is no route"),
    ],
)
async def test_a_fault_is_answered_as_json(url, method, path, status, message):
    async with aiohttp.ClientSession(url) as session, session.request(method, path) as response:
        error = (await response.json())["error"]
    assert (response.status, message in error["message"]) == (status, True)


def test_it_listens_on_loopback_unless_told():
    assert "--allow-anyone" in recurra("console", "--listen", "0.0.0.0:0", check=False).stderr
