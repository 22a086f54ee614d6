"""A stream survives its server: none of its output is lost, repeated or changed."""

import asyncio
import contextlib
import random
import shutil
import signal
import time

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.audio import raw_audio, tone_audio
from fixtures.bare_stream import OPENED, BareStream
from fixtures.environment import ROOT
from fixtures.onnx_models import total_chunk
from fixtures.processes import Server, free_address, scrape
from fixtures.results import finals, join_passages
from fixtures.series import measurements
from fixtures.stubs import Duplex, connect, refusal
from fixtures.text import TEXT, sentences
from recurra.api.config import StreamConfig
from recurra.catalog.local import Local
from recurra.client import FLUSH, AsyncClient, AudioFormat, Client, Decoding, errors, mux
from recurra.client.replay import Replay
from recurra.kinds.chunks import cost, split
from recurra.kinds.columns import output_size
from recurra.kinds.passages import PASSAGES, Passage
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results.tokens import CODEC as TOKEN_CODEC
from recurra.wire.results.utterances import CODEC as UTTERANCE_CODEC

PHONE = AudioFormat(8000, "mulaw")
SONG = raw_audio(tone_audio(["do", "re", "mi", "a"] * 12), PHONE)
NAMES = [
    "lstm-lookahead-tagger",
    "bigru-tagger",
    "translator-lstm",
    "speech-lstm",
    "speech-bidirectional",
]
NAMES += [
    "entities-bidirectional",
    "entities-lookahead",
    "classifier-max",
    "classifier-causal-mean",
    "generator-subwords",
    "total",
    "forecaster-adapt",
]


@pytest.fixture
def root(store, tmp_path):
    for name in NAMES:
        shutil.copytree(store.root / name, tmp_path / name)
    return tmp_path


def script(name, seed):
    rng = random.Random(seed)
    if name.startswith("speech"):
        size = rng.choice([3001, 4000, 4096])
        chunks = [SONG[at : at + size] for at in range(seed, len(SONG), size)]
        return [*chunks[:20], FLUSH, *chunks[20:]], {
            "audio": PHONE,
            "decoding": Decoding(phrases=["do"]),
        }
    if name == "forecaster-adapt":
        return [
            {"values": rows} for rows in np.split(np.array([*measurements(1600, seed)]), 40)
        ], {}
    if name == "total":
        return [
            FLUSH if n == 9 else total_chunk(*[seed, n] * rng.randint(1, 999)) for n in range(40)
        ], {}
    lines = [
        rng.choice([words, " ".join(words) + " ", "", FLUSH]) for words, _ in sentences(40, seed)
    ]
    lines[7] = lines[27] = "the old dog. " * (
        40 if name in ("translator-lstm", "generator-subwords") else 400
    )
    decodings = {
        "translator-lstm": Decoding(2, 0, 12),
        "generator-subwords": Decoding(max_tokens=300, seed=seed),
    }
    if name == "generator-subwords" and not seed:
        return lines, {"decoding": Decoding(score_only=True)}
    return lines, {"decoding": decodings[name]} if name in decodings else {}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
async def test_every_kind_of_stream_outlives_many_servers_and_a_new_version(root, store, number):
    address, local = free_address(), Local(store.root)
    cases = [(name, *script(name, seed)) for name in NAMES for seed in range(3)]

    async def paced(chunks):
        for one in chunks:
            yield one
            await asyncio.sleep(0.02)
            await going.wait()

    async def run(name, chunks, options):
        return finals([update async for update in client.stream(name, paced(chunks), **options)])

    going = asyncio.Event()
    async with AsyncClient(address) as client:
        for life in range(4):
            with await asyncio.to_thread(Server, root, listen=address) as server:
                if not life:
                    running = asyncio.gather(*(run(*case) for case in cases))
                going.set()
                await asyncio.wait([running], timeout=0.25 if life < 3 else 120)
                going.clear()
                server.process.send_signal(number)
                code = await asyncio.to_thread(server.process.wait)
                assert code == (0 if number == signal.SIGTERM else -number)
                assert "traceback" not in server.log().lower()
            assert running.done() == (life == 3)
            if not life:
                Store(root).publish("lstm-lookahead-tagger", store.read("gru-lookahead-tagger", 1))
    for (name, chunks, options), got in zip(cases, running.result(), strict=True):
        assert (
            join_passages(got) == join_passages(finals(local.stream(name, chunks, **options))) != []
        )


def test_the_blocking_client_resumes_with_updates_unread_and_input_closed(root, store):
    address, text = free_address(), (TEXT + "\n") * 300
    with Client(address) as client:
        with Server(root, listen=address) as server:
            stream = client.open("bigru-tagger")
            stream.send(text[:9000])
            early = stream.receive()
            server.process.suspend()
            stream.send(text[9000:])
            stream.close()
            server.process.kill()
        with Server(root, listen=address):
            assert (
                finals([early, *stream]) == Local(store.root).predict("bigru-tagger", text).tokens
            )
            assert stream.pending == 0


async def test_an_old_call_moves_to_a_new_connection_unnoticed(root):
    metrics = free_address()
    with (
        Server(root, "--max-call-age-s", 0.3, "--metrics", metrics) as server,
        Client(server.address) as client,
    ):
        bare = Duplex(connect(server).StreamText)
        bare.ask(pb.StreamTextRequest(config={"model": "lstm-lookahead-tagger"}))
        typed = (time.sleep(0.02) or character for character in TEXT)
        assert (
            finals(client.stream("lstm-lookahead-tagger", typed))
            == client.predict("lstm-lookahead-tagger", TEXT).tokens
        )
        assert scrape(metrics)["recurra_resumes_total"] >= 2
        assert bare.ask(pb.StreamTextRequest(text="it cannot resume, so it stays ")).final
        bare.cancel()


@pytest.mark.parametrize("kind", ["sync", "aio"])
async def test_a_frozen_server_is_noticed(root, monkeypatch, kind):
    monkeypatch.setattr(f"recurra.client.{kind}.TICK_S", 0.1)
    with Server(root) as server, contextlib.ExitStack() as stack:
        stack.callback(server.process.resume)
        with pytest.raises(errors.Unavailable, match="said nothing"):
            if kind == "sync":
                stream = stack.enter_context(Client(server.address, resume_timeout_s=0.2)).open(
                    "bigru-tagger"
                )
                server.process.suspend()
                stream.receive()
            async with AsyncClient(server.address, resume_timeout_s=0.2) as client:
                stream = await client.open("bigru-tagger")
                server.process.suspend()
                await stream.receive()


def test_a_quiet_resumable_call_gets_heartbeats(server):
    call = Duplex(connect(server).Multiplex)
    call.ask(
        pb.MultiplexRequest(
            open=[{"config": {"model": "bigru-tagger", "resumable": True}, "streams": [1]}]
        )
    )
    assert not next(call.call).streams
    call.cancel()


def test_input_that_kills_every_server_is_given_up_on_and_its_neighbours_go_on():
    call = mux.Mux(tuple, 30)
    poisoned, other = (BareStream(call, "m", StreamConfig()) for _ in range(2))
    poisoned.try_send([("poison", 6)])
    servers = 0
    while not poisoned.error:
        call.receive(OPENED)
        other.try_send([("a", 1)])
        credits, final = [other.repeated_credit + 1], {"counts": [0]}
        call.receive(pb.MultiplexResponse(streams=[2], credits=credits, final=final))
        assert call.call_lost(errors.Unavailable("gone")) is not None
        servers += 1
    assert servers == 3
    assert str(poisoned.error).startswith("gone; 3 servers in a row")
    assert list(call.streams.values()) == [other]


def test_servers_that_drain_are_not_held_against_a_stream():
    call = mux.Mux(tuple, 30)
    stream = BareStream(call, "m", StreamConfig())
    stream.try_send([("slow work", 9)])
    for _ in range(9):
        call.receive(OPENED)
        call.receive(pb.MultiplexResponse(leaving=True))
        call.call_lost(errors.Unavailable("draining"))
    assert not stream.error


@pytest.mark.parametrize("piece", [bytes(64), "ab"])
def test_the_replay_is_bounded_when_no_checkpoint_comes(monkeypatch, piece):
    monkeypatch.setattr("recurra.client.replay.MAX_REPLAY_BYTES_COST", 100)
    monkeypatch.setattr("recurra.client.replay.MAX_REPLAY_TEXT_COST", 200)
    call = mux.Mux(tuple, 30)
    saved, unsaved = (BareStream(call, "m", StreamConfig()) for _ in range(2))
    call.receive(OPENED)
    for _ in range(1000):
        for stream in (saved, unsaved):
            stream.try_send([(piece, 2)])
            assert sum(map(cost, stream.replay.chunks)) <= 202
    call.receive(pb.MultiplexResponse(checkpoints=[{"stream": 1, "position": 1998}]))
    call.call_lost(errors.Unavailable("gone"))
    assert (saved.error, saved.replay.chunks) == (None, [piece])
    assert "than a client keeps to replay" in str(unsaved.error)


def test_a_stream_does_not_go_on_in_other_weights_of_the_same_name(tmp_path):
    address = free_address()
    for folder, name in ("before", "tag-step"), ("after", "tag-whole"):
        shutil.copytree(ROOT / "tests/formats/1" / name, tmp_path / folder / "m")
    with Client(address) as client:
        with Server(tmp_path / "before", listen=address) as server:
            stream = client.open("m")
            stream.send("The dog ")
            stream.receive()
            server.process.kill()
        with Server(tmp_path / "after", listen=address):
            stream.close()
            with pytest.raises(errors.BadInput, match="began on other weights"):
                list(stream)


@pytest.mark.parametrize("speech", [False, True])
def test_the_documented_steps_resume_a_single_stream_from_any_language(root, store, speech):
    name, kind = (
        ("speech-lstm", pb.StreamSpeechRequest)
        if speech
        else ("lstm-lookahead-tagger", pb.StreamTextRequest)
    )
    audio = {"encoding": "ENCODING_MULAW", "sample_rate_hz": 8000} if speech else None
    config = {"model": name, "resumable": True, "audio": audio}
    chunks = (
        [SONG[at : at + 800] for at in range(0, len(SONG), 800)] if speech else ["a dog "] * 400
    )
    size, results, checkpoint, replayed = cost(chunks[0]), [], pb.Checkpoint(), []

    def keep(response):
        results.extend((UTTERANCE_CODEC.read if speech else TOKEN_CODEC.read)(response.final))
        if response.HasField("checkpoint"):
            checkpoint.CopyFrom(response.checkpoint)

    for number, last in (
        (signal.SIGKILL, len(chunks) * 2 // 5),
        (signal.SIGTERM, len(chunks) - 9),
        (None, len(chunks)),
    ):
        with Server(root) as server:
            stub = connect(server)
            call = Duplex(stub.StreamSpeech if speech else stub.StreamText)
            opened = call.ask(
                kind(
                    config=config, resume={"checkpoint": checkpoint.data, "delivered": len(results)}
                )
            )
            assert opened.model == f"{name}@1"
            for one in chunks[checkpoint.position // size : last]:
                keep(call.ask(kind(audio=one) if speech else kind(text=one)))
            if number is None:
                keep(call.ask(kind(close=True)))
                break
            server.process.send_signal(number)
            assert refusal(lambda: list(map(keep, call.call)))[0] == grpc.StatusCode.UNAVAILABLE  # noqa: B023
            replayed.append(last - checkpoint.position // size)
        Store(root).publish(name, store.read("speech-gru" if speech else "gru-lookahead-tagger", 1))
    assert 0 < replayed[0] < (50 if speech else 128) and replayed[1] == 0
    assert results == finals(
        Local(store.root).stream(name, chunks, audio=PHONE if speech else None)
    )


def test_a_bad_checkpoint_fails_its_own_stream(server):
    group = {
        "config": {"model": "bigru-tagger"},
        "streams": [1, 2],
        "resumes": [{"checkpoint": b"x" * 99}, {}],
    }
    responses = list(connect(server).Multiplex(iter([pb.MultiplexRequest(open=[group])])))
    assert [(f.stream, f.message) for r in responses for f in r.failures] == [
        (1, "the checkpoint is damaged")
    ]
    assert responses[-1].closed == [2]


@given(
    st.lists(
        st.text(max_size=9) | st.lists(st.text(max_size=3), max_size=9) | st.binary(max_size=900)
    ),
    st.data(),
)
def test_the_replay_is_exactly_the_input_past_the_checkpoint(chunks, data):
    replay, pieces = Replay(), [piece for chunk in chunks for piece in split(chunk, 7)]
    for one in chunks:
        replay.add(one, cost(one))
    for covered in sorted(data.draw(st.lists(st.integers(0, len(pieces)), max_size=3))):
        replay.advance(sum(map(cost, pieces[:covered])), [b""])
        assert [x for chunk in replay.chunks for x in chunk] == [
            x for piece in pieces[covered:] for x in piece
        ]
        assert replay.position + sum(map(cost, replay.chunks)) == replay.sent


def test_a_translation_may_be_cut_anywhere_when_it_comes_again():
    passages = [Passage("ab", 0, 1, 1), Passage("c", 0, 1, 0, True), Passage(" d", 2, 3, 1, True)]
    rests = [PASSAGES.without_first(passages, size) for size in range(output_size(passages) + 1)]
    assert ["".join(p.text + "." * p.done for p in rest) for rest in rests] == [
        "abc. d."[n:] for n in range(8)
    ]
    assert [rest[0].boundary for rest in rests[:-1]] == [1, 0, 0, 0, 1, 0, 0]
