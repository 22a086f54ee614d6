"""The JavaScript client in Node, against real servers."""

import asyncio
import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fixtures.audio import audio_file, tone_audio
from fixtures.environment import ROOT
from fixtures.every_task import EXPECTED, MODELS, cut, stream_for
from fixtures.http import fetch
from fixtures.large_state import MIB, publish_total
from fixtures.processes import Server, eventually, free_address
from fixtures.proxy import Proxy
from fixtures.results import json_items
from recurra.client import FLUSH

TOKEN = "a-token?>>>-that-is-long"
WITH_TOKEN = os.environ | {"RECURRA_INFERENCE_TOKEN": TOKEN}
TEXT = "The 🐕 and 𝒳 barked at a cat. " * 60
SENTENCES = "My uncle painted a red umbrella near the river. The teacher will sell flowers. " * 6


class JavaScriptError(Exception):
    pass


@pytest.fixture
def node():
    """A function that runs the body of an async function in one Node process, with arguments."""
    command = ["node", "--experimental-websocket", Path(__file__).with_suffix(".mjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run(code, **given):
            process.stdin.write(json.dumps({"code": code, "given": given}).encode() + b"\n")
            process.stdin.flush()
            answer = json.loads(process.stdout.readline())
            if error := answer.get("error"):
                raise JavaScriptError(f"{error.get('code')}: {error['message']}")
            return answer.get("value")

        yield run
        process.stdin.close()
        try:
            assert process.wait(5) == 0  # no timer or socket is left, and no rejection unhandled
        finally:
            process.kill()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("javascript")
    for name in "tag-raw", "transcribe-step", "forecast":
        shutil.copytree(MODELS / name, folder / name)
    shutil.copytree(ROOT / "models/en-zh", folder / "en-zh")
    publish_total(folder, 5 * MIB)
    return folder


@pytest.fixture(scope="module")
def server(store):
    with Server(store, http=True, env=WITH_TOKEN) as server:
        yield server


def connect(node, address, **options):
    node("globalThis.client = new Client(url, options)", url=f"http://{address}", options=options)


def test_streams_of_text_translation_audio_and_large_state_survive_a_kill(node, store):
    audio, pieces = stream_for("transcribe-step")
    sound = [one is not FLUSH and base64.b64encode(one).decode() for one in pieces] * 3
    address = free_address()
    connect(node, address, token=TOKEN)
    node(
        """
        // Slices of 7 code units cut characters in two.
        const slices = text.match(/[^]{1,7}/g).flatMap((one, at) => (at % 40 === 39 && /\\w$/.test(one) ? [one, false] : [one]));
        globalThis.cases = [
          ["tag-raw", {}, slices],
          ["en-zh", { decoding: { beam: 1 } }, sentences],
          ["transcribe-step", { audio }, sound.map((one) => one && bytes(one))],
          ["total", {}, Array(300).fill({ x: new Float32Array(2560).fill(1) })],
        ];
        globalThis.start = () => cases.map(([name, options]) => reading(client.open(name, options)));
        globalThis.feed = (streams, from, to) => Promise.all(streams.map(async (stream, index) => {
          const chunks = cases[index][2];
          for (const chunk of chunks.slice(from * chunks.length, to * chunks.length)) {
            await (chunk === false ? stream.flush() : stream.send(chunk));
          }
        }));
        globalThis.finish = (streams) => Promise.all(streams.map(async (stream) => {
          stream.close();
          return [await stream.ended, stream.reconnections, stream.finals];
        }));
        """,
        text=TEXT * 2,
        sentences=cut(SENTENCES, 25),
        audio=audio._asdict(),
        sound=sound,
    )
    with Server(store, http=address, env=WITH_TOKEN) as first:
        expected = node("const all = start(); await feed(all, 0, 1); return finish(all)")
        node(
            """
            globalThis.streams = start();
            await feed(streams, 0, 0.6);
            await until(() => streams.every((stream) => !stream.pending));
            await feed(streams, 0.6, 0.8);
            process.kill(pid, "SIGKILL");
            """,
            pid=first.process.pid,
        )
    with Server(store, http=address, env=WITH_TOKEN):
        got = node("await feed(streams, 0.8, 1); return finish(streams)")
    for (error, moves, finals), (_, _, wanted) in zip(got, expected, strict=True):
        assert (error, moves) == (None, 1) and json_items(finals) == json_items(wanted) != []
    tokens = json_items(got[0][2])
    assert "".join(token["text"] for token in tokens) == (TEXT * 2).replace(" ", "")
    assert [one["values"]["y"] for one in got[3][2]] == [[n] for n in range(1, 301)]


def test_a_stream_leaves_a_silent_server(node, server):
    with Proxy(server.http_address) as proxy:
        connect(node, proxy.address, token=TOKEN, silenceTimeoutS=1)
        node("globalThis.s = reading(client.open('tag-raw')); s.send('Dogs ba'); await s.opened")
        proxy.hold()
        before = proxy.uploaded
        node("s.send('rk')")
        eventually(lambda: proxy.uploaded > before + 200)  # another handshake
        proxy.release()
        error, moves, finals = node("s.close(); return [await s.ended, s.reconnections, s.finals]")
    assert error is None and moves >= 1
    assert "".join(token["text"] for token in json_items(finals)) == "Dogsbark"


def test_a_sender_waits_while_its_updates_are_unread(node, server):
    connect(node, server.http_address, token=TOKEN, sendTimeoutS=0.1, silenceTimeoutS=5)
    sent, read, code = node(
        """
        const chunk = Array(20).fill("a".repeat(1000));
        const [unread, stream] = [client.open("tag-raw"), reading(client.open("tag-raw"))];
        for (let count = 0; count < 80; count++) await stream.send(chunk);
        stream.close();
        let sent = 0;
        try {
          for (; sent < 80; sent++) await unread.send(chunk);
        } catch (error) {
          await stream.ended;
          return [sent, stream.finals.flatMap((one) => one.tokens).length, error.code];
        }
        """
    )
    assert (sent, read, code) == (53, 1600, "TimedOut")  # 1 MiB, and the chunk that passes it


async def against_a_mock(node, handler, code):
    app = web.Application()
    app.router.add_get("/v1/models/m/stream", handler)
    async with TestServer(app) as mock:
        connect(node, f"{mock.host}:{mock.port}")
        return await asyncio.to_thread(node, code)


async def test_input_is_sent_to_three_dying_servers_and_no_more(node):
    inputs = []

    async def die_on_input(request):
        await (socket := web.WebSocketResponse(protocols=["recurra"])).prepare(request)
        await socket.receive()
        await socket.send_json({"model": "m@1"})
        inputs.append(await socket.receive_json())
        request.transport.abort()
        return socket

    code = "const s = reading(client.open('m')); s.send('poison'); return s.ended"
    error = await against_a_mock(node, die_on_input, code)
    assert error["code"] == "Unavailable" and "3 servers in a row" in error["message"]
    assert inputs == [{"text": "poison"}] * 3


async def test_a_stream_past_the_bound_on_its_replay_goes_on_but_cannot_resume(node):
    async def answer_with_no_checkpoints(request):
        await (socket := web.WebSocketResponse(protocols=["recurra"])).prepare(request)
        await socket.receive()
        await socket.send_json({"model": "m@1", "checkpoint": "AA", "messages": 0, "cursor": "AA"})
        for answered in range(1, 1031):  # of 256 KiB each
            await socket.receive_bytes()
            await socket.send_json({"final": [{}], "provisional": [], "answered": answered})
        await socket.close()
        return socket

    code = """
        const s = reading(client.open("m"));
        for (let count = 0; count < 1030; count++) await s.send(new Uint8Array(2 ** 18));
        return [await s.ended, s.finals.length];
    """
    error, answers = await against_a_mock(node, answer_with_no_checkpoints, code)
    assert answers == 1030 and "than a client keeps to replay" in error["message"]


def test_errors_have_the_servers_reason(node, server):
    def error_of(name, chunk):
        code = "const s = reading(client.open(name)); s.send(chunk); s.close(); return s.ended"
        return node(code, name=name, chunk=chunk)["code"]

    connect(node, server.http_address, token=TOKEN)
    assert error_of("missing", "a") == "UnknownModel"
    assert error_of("forecast", "a") == error_of("tag-raw", "a\ud83d") == "BadInput"
    for chunk, thrown in (5, "BadInput: input is a string"), ([0.123456789] * 400_000, "TooLarge"):
        with pytest.raises(JavaScriptError, match=thrown):
            node(
                "const s = client.open('total'); try { s.send(x) } finally { s.cancel() }", x=chunk
            )
    connect(node, server.http_address, token="wrong", resumeTimeoutS=0)
    assert error_of("tag-raw", "a") == "Unauthenticated"
    connect(node, free_address(), resumeTimeoutS=0.1)
    assert error_of("tag-raw", "a") == "Unavailable"


def test_models_and_predict(node, server):
    def posted(name, body):
        url = f"{server.http_url}/v1/models/{name}/predict"
        return fetch(url, body, headers={"Authorization": f"Bearer {TOKEN}"}).json

    connect(node, server.http_address, token=TOKEN)
    assert len(node("return client.models({ everyVersion: true })")) == 5
    rows, decoding = EXPECTED["others"]["forecast"][0], {"beam": 2, "alternatives": 2}
    for name, given, options, body in [
        ("tag-raw@1", "A 🐕", {}, {"text": "A 🐕"}),
        ("tag-raw", ["a b", "c"], {}, {"words": ["a b", "c"]}),
        ("forecast", rows, {}, {"values": rows}),
        ("en-zh", "Hello.", {"decoding": decoding}, {"text": "Hello.", "decoding": decoding}),
        ("en-zh", "Hello.", {"decoding": decoding, "contentType": "text/plain"}, {"text": "Hello.", "decoding": decoding}),
    ]:  # fmt: skip
        got = node(
            "return client.predict(name, given, options)", name=name, given=given, options=options
        )
        assert got == posted(name, body) and got["results"]
    wav = base64.b64encode(audio_file(tone_audio(["do"]))).decode()
    got = node("return client.predict('transcribe-step', new Blob([bytes(wav)]))", wav=wav)
    assert got == posted("transcribe-step", {"audio": wav}) and got["results"]
    with pytest.raises(JavaScriptError, match="UnknownModel"):
        node("return client.predict('missing', 'a')")
