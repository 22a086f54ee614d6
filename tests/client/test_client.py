"""The blocking and asyncio clients against a real server."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.processes import Server
from fixtures.results import finals
from fixtures.text import TEXT, sentences
from recurra.catalog.local import Local
from recurra.client import FLUSH, AsyncClient, Client, errors
from recurra.core.limits import STREAM_CREDIT

LONG = (TEXT + "\n") * 4000  # past a request's size, and many times a stream's credit


@pytest.fixture(scope="module")
def local(store):
    return Local(store.root)


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture
async def aclient(server):
    async with AsyncClient(server.address) as connected:
        yield connected


async def test_predict_splits_any_number_and_size_of_inputs(client, aclient, local):
    inputs = ["", [], TEXT, *(words for words, _ in sentences(1500)), LONG, "last"]
    expected = local.predict_many("bigru-tagger", inputs)
    assert client.predict_many("bigru-tagger", iter(inputs)) == expected
    assert await aclient.predict_many("bigru-tagger", inputs) == expected
    assert await aclient.models() == client.models()
    assert (
        await aclient.model("bigru-tagger")
        == client.model("bigru-tagger")
        == local.model("bigru-tagger")
    )


@pytest.mark.parametrize("model", ["bilstm-tagger", "lstm-lookahead-tagger"])
async def test_streaming_an_iterable(client, aclient, local, model):
    chunks = [*TEXT, FLUSH, ["ready", "words"] * 9000, FLUSH, LONG[:70_000]]

    async def typed():
        for chunk in chunks:
            yield chunk

    expected = finals(local.stream(model, chunks))
    assert finals(client.stream(model, chunks)) == expected
    assert finals([update async for update in aclient.stream(model, typed())]) == expected


async def test_a_thousand_streams_of_several_models(aclient, local):
    async def one(number, words):
        model = ["bilstm-tagger", "gru-lookahead-tagger", "rnn-tagger"][number % 3]
        async with await aclient.open(model) as stream:
            assert stream.model == f"{model}@1"
            updates = []
            for word in words:
                await stream.send(word + " ")
                updates.append(await stream.receive())
            await stream.close()
            updates += [update async for update in stream]
            assert (stream.pending, updates[-1].provisional) == (0, [])
        assert finals(updates) == local.predict(model, " ".join(words)).tokens

    await asyncio.gather(*(one(n, words) for n, (words, _) in enumerate(sentences(1000))))
    assert len(aclient._calls) > 1


def test_threads_share_a_client(client, local):
    texts = [" ".join(words) for words, _ in sentences(32)]
    with ThreadPoolExecutor(16) as pool:
        got = list(pool.map(lambda text: finals(client.stream("bigru-tagger", text)), texts))
    assert got == [result.tokens for result in local.predict_many("bigru-tagger", texts)]


async def test_an_unread_stream_stalls_only_itself(aclient, local):
    unread, lively = await aclient.open("lstm-tagger"), await aclient.open("lstm-tagger")
    sending = asyncio.create_task(unread.send(LONG))
    for _ in range(200):
        await lively.send(["dog"])
        assert len((await lively.receive()).final) == 1
    assert (sending.done(), unread.pending) == (False, STREAM_CREDIT)
    sending.add_done_callback(lambda _: asyncio.ensure_future(unread.close()))
    assert finals([update async for update in unread]) == local.predict("lstm-tagger", LONG).tokens


def test_a_stalled_blocking_send_says_why(client):
    with (
        client.open("lstm-tagger") as stream,
        pytest.raises(errors.TimedOut, match="read its updates"),
    ):
        stream.send(LONG, timeout_s=0.2)
    with client.open("lstm-tagger") as stream, pytest.raises(errors.TimedOut):
        stream.receive(timeout_s=0.05)


@pytest.mark.parametrize("bad", [b"bytes", None, ["a", 1], ("a",), "\ud800", ["\ud800"]])
def test_a_callers_mistake_leaves_the_stream_usable(client, bad):
    with client.open("lstm-tagger") as stream:
        with pytest.raises(errors.BadInput):
            stream.send(bad)
        stream.send(["dog"])
        assert stream.receive().final[0].start == 0
    with pytest.raises(errors.BadInput):
        client.predict("lstm-tagger", bad)


async def test_an_error_in_the_source_reaches_the_reader(client, aclient):
    def broken():
        yield "some text "
        raise OSError("the source broke")

    with pytest.raises(OSError, match="the source broke"):
        list(client.stream("lstm-tagger", broken()))
    with pytest.raises(OSError, match="the source broke"):
        [update async for update in aclient.stream("lstm-tagger", broken())]


def test_a_full_server_an_unknown_model_and_a_dead_server(store):
    with (
        Server(store.root, "--max-streams", 1) as server,
        Client(server.address, resume_timeout_s=0.3) as client,
    ):
        with pytest.raises(errors.UnknownModel, match="the models are"):
            client.open("nope")
        with client.open("lstm-tagger"), pytest.raises(errors.ServerFull):
            client.open("lstm-tagger")
        stream = client.open("lstm-tagger")
        server.process.kill()
        with pytest.raises(errors.Unavailable):
            stream.receive()
        with Server(store.root, listen=server.address):
            assert finals(client.stream("lstm-tagger", ["back again"]))


async def test_no_server():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        async with AsyncClient(address) as aclient:
            for attempt in (aclient.open("m"), aclient.predict("m", "text")):
                with pytest.raises(errors.Unavailable, match=f"cannot reach {address}"):
                    await attempt
