"""The console's guard against other sites. `tests/clients/browser.py` has its page."""

import aiohttp
import pytest

from fixtures.processes import Console, free_address, recurra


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
        for path in ("/", "/api/models"):
            async with session.get(path) as response:
                assert response.status == status
                assert (
                    status != 200
                    or "default-src 'self'" in response.headers["Content-Security-Policy"]
                )
        if status == 403:
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await session.ws_connect("/api/stream")


async def test_faults_come_back_as_messages(url):
    async with aiohttp.ClientSession(url) as session:
        async with session.get("/api/jobs") as response:
            assert (response.status, "cannot reach" in (await response.json())["error"]) == (
                502,
                True,
            )
        for opening, message in [
            ("[", "the first message"),
            ('{"model": "nope"}', "'nope'"),
            ('{"model": "bigru-tagger", "decoding": {"colour": 1}}', "the first message"),
            ('{"model": "bigru-tagger", "rate": 8000}', "takes text"),
        ]:
            async with session.ws_connect("/api/stream") as socket:
                await socket.send_str(opening)
                assert message in (await socket.receive_json())["error"]


def test_it_listens_on_loopback_unless_told():
    assert "--allow-anyone" in recurra("console", "--listen", "0.0.0.0:0", check=False).stderr
