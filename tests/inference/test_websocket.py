"""`/v1/models/NAME/stream`, by the frames of docs/websocket.md and a plain WebSocket client."""

import asyncio
import base64
import json
import os
import signal
import ssl
from socket import SHUT_RDWR

import aiohttp
import numpy as np
import pytest
import trustme

from fixtures.every_task import MODELS, NAMES, cut, stream_for
from fixtures.http import fetch
from fixtures.large_state import MIB, publish_total
from fixtures.processes import Server, eventually, free_address, scrape
from fixtures.results import finals, json_items
from recurra.client import FLUSH, Client, Image
from recurra.core.limits import MAX_MESSAGE_BYTES
from recurra.kinds.base import result_kind

TOKEN = "a-token?>>>-that-is-long"
SENTENCE = "The 🐕 and 𝒳 barked at a cat. "
CLOSE = {"close": True}


@pytest.fixture(scope="module")
def server():
    metrics = free_address()
    with Server(MODELS, "--metrics", metrics, http=True) as server:
        server.metric = lambda name: scrape(metrics).get(name, 0)
        yield server


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


async def connect(session, server, name, *frames, **options):
    socket = await session.ws_connect(f"{server.http_url}/v1/models/{name}/stream", **options)
    for frame in frames:
        await send(socket, frame)
    return socket


def send(socket, frame):
    if isinstance(frame, bytes):
        return socket.send_bytes(frame)
    return socket.send_str(frame if isinstance(frame, str) else json.dumps(frame))


async def rest(socket):
    return [message.json() async for message in socket]


async def exchange(session, server, name, *frames, **options):
    return await rest(await connect(session, server, name, *frames, **options))


async def in_turn(socket, messages):
    """Return the frames up to the answer to the last message, each sent after the last's answer."""
    got = []
    for count, message in enumerate(messages, 1):
        await send(socket, message)
        while not got or got[-1].get("answered", 0) < count:
            got.append(await socket.receive_json())
    return got


def frame_of(chunk):
    if isinstance(chunk, dict):
        return {"values": {name: np.asarray(array).tolist() for name, array in chunk.items()}}
    if isinstance(chunk, str):
        return {"text": chunk}
    return {"flush": True} if chunk is FLUSH else chunk.data if isinstance(chunk, Image) else chunk


def output(frames):
    return json_items([result for frame in frames for result in frame.get("final", ())])


def resuming(frames, config, messages):
    """The frames that resume a stream after `frames`, by the steps in docs/resuming.md."""
    arriving = []
    for frame in frames:
        arriving += [{"checkpoint": frame["checkpoint"]}] if "checkpoint" in frame else []
        if "messages" in frame:
            parts, forget, arriving = arriving, frame["messages"], []
    cursor = [frame["cursor"] for frame in frames if "cursor" in frame][-1]
    return [*parts, {"config": config, "cursor": cursor}, *messages[forget:]]


@pytest.mark.parametrize("name", NAMES)
async def test_every_task_gives_the_same_answers_as_by_grpc(session, server, name):
    audio, chunks = stream_for(name)
    with Client(server.address) as client:
        info, expected = client.model(name), finals(client.stream(name, chunks, audio=audio))
    objects = result_kind(info.result_kind).stream_objects(expected, info.labels, True)
    config = {"config": {"audio": audio and audio._asdict()}}
    socket = await connect(session, server, name, config, *map(frame_of, chunks), CLOSE)
    opened, *updates = await rest(socket)
    assert opened == {"model": f"{name}@1"} and socket.close_code == 1000
    assert output(updates) == json_items(objects) != []
    assert (updates[-1]["answered"], updates[-1]["done"]) == (len(chunks) + 1, True)


async def test_an_update_has_the_whole_partial_result_unless_none_is_wanted(session, server):
    messages = [{"words": ["The", "old", "dog"]}, {"flush": True}]
    _, first, last = await in_turn(await connect(session, server, "classify-step"), messages)
    assert first["provisional"][0]["label"] and not first["final"]
    assert last["final"][0]["label"] and not last["provisional"]
    both = {"config": {"finals_only": True}, **messages[0]}
    _, only = await in_turn(await connect(session, server, "classify-step"), [both])
    assert only == {"final": [], "provisional": [], "answered": 1}


@pytest.mark.parametrize(
    ("name", "frames", "code", "text"),
    [
        ("missing", [{}], "UnknownModel", "missing"),
        ("tag-step", ["hello"], "BadInput", "not JSON"),
        ("tag-step", ["[]"], "BadInput", "an object"),
        ("tag-step", ['{"text": "\\ud83d"}'], "BadInput", "not JSON"),
        ("tag-step", [{"txt": "a"}], "BadInput", "unknown key 'txt'"),
        ("tag-step", [{"text": 1}], "BadInput", "text is a string"),
        ("tag-step", [{"words": ["a", 1]}], "BadInput", "list of strings"),
        ("tag-step", [{"words": ["a" * 2000]}], "TooLarge", "2000 characters"),
        ("tag-step", [{"text": "a", "words": []}], "BadInput", "at most one"),
        ("tag-step", [{"flush": "yes"}], "BadInput", "true or false"),
        ("tag-step", [b"bytes"], "BadInput", "takes text, not bytes"),
        ("tag-step", [{"values": [1]}], "BadInput", "not values"),
        ("tag-step", [{"text": "a"}, {"config": {}}], "BadInput", "before a stream's first"),
        ("tag-step", [{"config": {"decoding": {"beam": 2}}}], "BadInput", "takes no beam"),
        ("tag-step", [{"config": []}], "BadInput", "config is an object"),
        ("tag-step", [{"checkpoint": "AAAA"}, {"text": "a"}], "BadInput", "send the last `cursor`"),
        ("tag-step", [{"config": {"resumable": True}, "cursor": "AAAA"}], "BadInput", "damaged"),
        ("transcribe-step", [b"\0\0"], "BadInput", "audio in a stated format"),
        ("forecast", [{"values": [[1, 2]]}, CLOSE], "BadInput", "3"),
        ("tree", [{"text": "(S (a", "close": True}], "BadInput", ""),
    ],
)
async def test_bad_input_ends_its_stream_with_an_error(session, server, name, frames, code, text):
    socket = await connect(session, server, name, *frames)
    error = (await rest(socket))[-1]["error"]
    assert (error["code"], socket.close_code) == (code, 1008) and text in error["message"]
    assert "Traceback" not in server.log()


async def test_a_frame_may_be_as_large_as_a_message(session, server):
    frame = '{"text": "a", "close": true}'.ljust(MAX_MESSAGE_BYTES)
    assert len(output(await exchange(session, server, "tag-step", frame))) == 1
    socket = await connect(session, server, "tag-step")
    await asyncio.gather(send(socket, frame + " "), return_exceptions=True)
    assert await rest(socket) == [] and socket.close_code in (1009, 1006)


async def test_updates_of_every_size_arrive_whole(session, server):
    trees = [{"text": f"(S {'(film) ' * count})", "flush": True} for count in (1, 1500)]
    _, *updates = await in_turn(await connect(session, server, "tree"), [{"text": " "}, *trees])
    sizes = [len(json.dumps(update)) for update in updates]
    assert min(sizes) < 126 and max(sizes) > 2**16
    assert [len(tree["tokens"]) for tree in output(updates)] == [2, 1501]


async def test_a_stream_resumes_after_any_frame_and_a_wrong_replay_is_an_error(session, server):
    config, flush = {"resumable": True}, {"flush": True}
    messages = [{"text": piece} for piece in cut(SENTENCE * 12, 90)]
    messages += [flush, {"text": SENTENCE * 80, **flush}, flush, {"text": "They walked"}, CLOSE]
    socket = await connect(session, server, "tag-raw", {"config": config})
    frames = await in_turn(socket, messages) + await rest(socket)
    for count in range(2, len(frames) + 1):
        again = resuming(frames[:count], config, messages)
        after = await exchange(session, server, "tag-raw", *again)
        assert output(frames[:count] + after) == output(frames)
        assert after[-1]["answered"] == len(messages)
        if count > 2 and len(again) > 3:
            refused = await exchange(session, server, "tag-raw", *again[:2], *again[3:])
            assert "leave out exactly" in refused[-1]["error"]["message"] and not output(refused)
    assert len({frame.get("messages", 0) for frame in frames}) > 2


async def test_a_client_that_hangs_up_frees_its_stream(session, server):
    endless = {"config": {"decoding": {"max_tokens": 8192}}, "text": "a", "flush": True}
    socket = await connect(session, server, "generate", endless, *[{"flush": True}] * 999, CLOSE)
    await socket.receive_json()
    assert server.metric("recurra_streams") == 1
    await socket.close()
    eventually(lambda: server.metric("recurra_streams") == server.metric("recurra_calls") == 0, 3)


async def test_a_client_that_never_reads_is_slowed_and_others_are_served(session, server):
    socket, before = await connect(session, server, "tag-step"), server.megabytes()
    frame = json.dumps({"words": ["a" * 1000] * 60})
    with pytest.raises(TimeoutError):
        for _ in range(5000):  # 300 MB
            await asyncio.wait_for(socket.send_str(frame), 0.7)
    assert server.megabytes() < before + 50
    assert output(await exchange(session, server, "tag-step", {"text": "Hello", **CLOSE}))
    socket.get_extra_info("socket").shutdown(SHUT_RDWR)


async def test_a_client_that_never_reads_is_dropped_at_the_idle_limit_over_tls(session, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "server.pem"
    )
    options = "--tls-cert", pem, "--tls-key", pem, "--idle-timeout-s", 0.4, "--max-calls", 1
    with Server(MODELS, *options, http=True) as server:
        socket = await connect(session, server, "tag-step", ssl=tls)
        frame = {"words": ["a" * 1000] * 60}
        with pytest.raises(ConnectionError):
            async with asyncio.timeout(20):
                while True:
                    await send(socket, frame)
        hello = {"text": "Hello", **CLOSE}
        assert output(await exchange(session, server, "tag-step", hello, ssl=tls))
        assert "Traceback" not in server.log()


async def test_a_draining_server_hands_over_a_large_checkpoint(session, tmp_path):
    publish_total(tmp_path, 5 * MIB)
    config, messages = {"resumable": True}, [{"values": [1]}] * 3
    with Server(tmp_path, http=True) as first:
        socket = await connect(session, first, "total", {"config": config})
        frames = await in_turn(socket, messages[:2])
        first.process.send_signal(signal.SIGTERM)
        frames += await rest(socket)
    assert (frames[-1]["error"]["code"], socket.close_code) == ("Unavailable", 1012)
    again = resuming(frames, config, [*messages, CLOSE])
    assert sum("checkpoint" in frame for frame in again) == 3
    with Server(tmp_path, http=True) as second:
        frames += await exchange(session, second, "total", *again)
    assert [one["values"]["y"] for one in output(frames)] == [[1], [2], [3]]


async def test_the_token_origin_and_limits_hold_for_sockets(session):
    options = "--max-streams", 2, "--max-calls", 3, "--idle-timeout-s", 4, "--max-call-age-s", 2
    protocols = [
        "recurra",
        "bearer." + base64.urlsafe_b64encode(TOKEN.encode()).decode().strip("="),
    ]
    header = {"Authorization": f"Bearer {TOKEN}"}
    with Server(
        MODELS, *options, http=True, env=os.environ | {"RECURRA_INFERENCE_TOKEN": TOKEN}
    ) as server:
        for status, refused in [
            (401, {}),
            (401, {"protocols": ["recurra", "bearer.AAAA"]}),
            (401, {"protocols": ["recurra", "bearer.A"]}),
            (400, {"protocols": protocols[1:]}),
            (403, {"protocols": protocols, "origin": "https://elsewhere.example"}),
        ]:
            with pytest.raises(aiohttp.WSServerHandshakeError) as caught:
                await connect(session, server, "tag-step", **refused)
            assert caught.value.status == status
        plain = fetch(f"{server.http_url}/v1/models/tag-step/stream", headers=header)
        assert plain.error == (400, "BadInput")
        assert b"export class Client" in fetch(f"{server.http_url}/v1/client.js").body

        def start(*frames):
            return connect(session, server, "tag-step", *frames, headers=header)

        idle = await connect(session, server, "tag-step", {"text": "a"}, protocols=protocols)
        old = await start({"config": {"resumable": True}})
        assert idle.protocol == "recurra"
        assert "model" in await idle.receive_json() and "model" in await old.receive_json()
        assert "2 open streams" in (await rest(await start({})))[0]["error"]["message"]
        silent, extra = await start(), await start()
        ends = await asyncio.gather(*map(rest, [extra, idle, silent, old]))
        codes = [frames[-1]["error"]["code"] for frames in ends]
        assert codes == ["ServerFull", "StreamExpired", "StreamExpired", "Unavailable"]
        assert {} in ends[3] and {} not in ends[1]  # heartbeats
        assert protocols[1] not in server.log()
