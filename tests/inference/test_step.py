"""`Step` across two real servers: state in, state out, for every task."""

import asyncio
import base64
import json
import random
import shutil
import zlib
from functools import partial
from itertools import pairwise

import grpc
import numpy as np
import pytest

from fixtures.audio import raw_audio, tone_audio
from fixtures.environment import ROOT
from fixtures.http import fetch
from fixtures.images import image_bytes, picture
from fixtures.large_state import MIB, ONE, publish_total, totals
from fixtures.onnx_models import total_chunk
from fixtures.processes import Server, eventually, free_address, scrape
from fixtures.results import Near, finals
from fixtures.series import measurements
from fixtures.text import TEXT
from recurra.catalog.local import Local
from recurra.client import (
    FLUSH,
    AsyncClient,
    Audio,
    AudioFormat,
    Client,
    Decoding,
    Image,
    StepInput,
    errors,
)
from recurra.engine.step_state import prefix_of
from recurra.kinds.base import result_kind
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

FORMATS = ROOT / "tests/formats"
NAMES = Store(FORMATS / "1").names()
DOCUMENTS = json.loads((FORMATS / "1/expected.json").read_text("utf-8"))["others"]
AUDIO = AudioFormat(11_025, "pcm16", 2)
SONG = raw_audio(tone_audio(["do", "re", "mi", "a"], AUDIO.rate), AUDIO)
DECODINGS = {"generate": Decoding(seed=7, max_tokens=12), "translate": Decoding(beam=2)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(FORMATS / "1", tmp_path_factory.mktemp("step") / "models")


@pytest.fixture(scope="module")
def metrics():
    return free_address()


@pytest.fixture(scope="module")
def servers(folder, metrics):
    start = partial(Server, folder, "--poll-s", 0.1, http=True)
    with start("--metrics", metrics) as one, start() as two:
        yield one, two
        assert "traceback" not in (one.log() + two.log()).lower()


@pytest.fixture(scope="module")
def clients(servers):
    with Client(servers[0].address) as one, Client(servers[1].address) as two:
        yield one, two


@pytest.fixture
def client(clients):
    return clients[0]


def whole_input(name):
    """What is cut into chunks, and a function that makes a chunk of a piece of it."""
    if name.startswith("transcribe"):
        return SONG, bytes
    if name.startswith(("forecast", "classify_series")):
        return np.array([*measurements(80)]), lambda rows: {"values": rows}
    if name == "caption":
        return image_bytes(picture("red"), compress_level=0), Image
    return DOCUMENTS[name][0] if name in ("tree", "graph") else TEXT, str


def chunking(name, seed):
    """A model's input in seeded pieces, which may end inside a word, a sample or a file."""
    if name == "imported":
        return [total_chunk(n, seed, row=n % 2) for n in range(4)]
    data, as_chunk = whole_input(name)
    cuts = sorted(random.Random(seed).sample(range(1, len(data)), 2 + 2 * seed))
    return [as_chunk(data[start:end]) for start, end in pairwise([0, *cuts, len(data)])]


def audio_of(name):
    return AUDIO if name.startswith("transcribe") else None


def expected(client, name, seed):
    """The answer of `Predict`. An imported model runs once a chunk, so its stream stands in."""
    if name == "imported":
        return finals(client.stream(name, chunking(name, seed)))
    data, as_chunk = whole_input(name)
    data = Audio(data, AUDIO) if audio_of(name) else as_chunk(data)
    return client.predict(name, data, decoding=DECODINGS.get(name, Decoding())).items


@pytest.mark.parametrize("name", NAMES)
def test_steps_across_two_servers_equal_predict_and_can_be_retried(clients, name):
    decoding, seeds = DECODINGS.get(name, Decoding()), range(4)
    chunks = {seed: chunking(name, seed) for seed in seeds}
    states, got, turn = {}, {seed: [] for seed in seeds}, 0
    while keys := [seed for seed in seeds if chunks[seed]]:
        audio = None if turn else audio_of(name)  # it is given only once
        inputs = [
            StepInput(chunks[key].pop(0), states.get(key), close=not chunks[key], audio=audio)
            for key in keys
        ]
        answers = clients[turn % 2].step_many(name, inputs, decoding=decoding)
        turn += 1
        assert clients[turn % 2].step_many(name, inputs[:1], decoding=decoding) == answers[:1]
        for key, answer in zip(keys, answers, strict=True):
            got[key] += answer.result.items
            states[key] = answer.state
    assert all(got.values()) and set(states.values()) == {None}
    assert got == {seed: expected(clients[0], name, seed) for seed in seeds}


@pytest.mark.parametrize("name", NAMES)
def test_a_key_goes_on_after_a_flush_as_a_stream_does(clients, name):
    chunks = [*chunking(name, 0), FLUSH, *chunking(name, 1), FLUSH]
    settings = {"decoding": DECODINGS.get(name, Decoding()), "audio": audio_of(name)}
    state, got = None, []
    for turn, chunk in enumerate(chunks):
        final, state, *_ = clients[turn % 2].step(name, chunk, state, **settings)
        got += final
    assert got == finals(clients[0].stream(name, chunks, finals_only=True, **settings))


def post(server, name, body):
    return fetch(f"{server.http_url}/v1/models/{name}/step", body)


def as_json(chunk):
    if isinstance(chunk, dict):
        return {"values": {name: array.tolist() for name, array in chunk.items()}}
    if isinstance(chunk, Image):
        return {"image": base64.b64encode(chunk.data).decode()}
    return (
        {"text": chunk} if isinstance(chunk, str) else {"audio": base64.b64encode(chunk).decode()}
    )


@pytest.mark.parametrize("name", NAMES)
def test_steps_over_http_across_two_servers_equal_predict(servers, client, name):
    """Each answer is that of the same step by gRPC, and those add up to `Predict`'s."""
    info, decoding = client.model(name), DECODINGS.get(name, Decoding())
    chunks, state, got = chunking(name, 2), None, []
    for turn, chunk in enumerate(chunks):
        close = turn == len(chunks) - 1
        body = as_json(chunk) | {"state": state, "close": close, "decoding": decoding._asdict()}
        if audio_of(name) and not turn:
            body["format"] = AUDIO._asdict()
        answer = post(servers[turn % 2], name, body).json
        raw = state and base64.urlsafe_b64decode(state)
        same = client.step(name, chunk, raw, close=close, decoding=decoding, audio=audio_of(name))
        result = json.dumps(result_kind(info.result_kind).as_object(same.final, info.labels))
        state = same.state and base64.urlsafe_b64encode(same.state).decode()
        assert answer == {"model": f"{name}@1", "results": [json.loads(result)], "state": state}
        got += same.final
    assert state is None and got == expected(client, name, 2)


def test_http_takes_an_unpadded_state_and_refuses_bad_requests(servers):
    send = partial(post, servers[0], "tag-step")
    for text in "a", "ab", "abc":  # states of each length, modulo 3
        state = send({"text": text}).json["state"].rstrip("=")
        (result,) = send({"state": state, "flush": True}).json["results"]
        assert [token["text"] for token in result["tokens"]] == [text]
    for body in (
        {"state": "not base64!"},
        {"state": state[:-8]},
        {"state": 7},
        {"flush": "yes"},
        {"txet": "a"},
        {"text": "a", "words": ["a"]},
        {"values": [1]},
        {"text": "a", "decoding": {"beam": 2}},
    ):
        assert send(body).error == (400, "BadInput"), body
    assert send("text").error == (415, "UnsupportedType")
    assert post(servers[0], "absent", {"text": "a"}).error == (404, "UnknownModel")


def test_local_and_both_clients_share_states(folder, servers, client):
    async def step_async(*arguments):
        async with AsyncClient(servers[1].address) as other:
            return await other.step("tag-step", *arguments)

    words = ["The", "old", "dog", "barked"]
    first = Local(folder).step("tag-step", words[:1])
    second = asyncio.run(step_async(words[1:3], first.state))
    third = client.step("tag-step", words[3:], second.state, close=True)
    assert first.final + second.final + third.final == client.predict("tag-step", words).items
    assert (first.model, third.model, third.state) == ("tag-step@1", "tag-step@1", None)


@pytest.mark.parametrize("local", [False, True])
def test_a_bad_chunk_or_state_fails_only_its_key_which_keeps_its_state(folder, client, local):
    caller, row = Local(folder) if local else client, {"values": np.array([100.0, 1, 0])}
    state = caller.step("forecast", row).state
    good = StepInput(row, state)
    bad = [
        (StepInput("text", state), "takes tensors"),
        (StepInput(7, state), "input is a str"),
        (StepInput({"values": np.zeros(2)}, state), "3"),
        (StepInput({"other": np.zeros(3)}, state), "other"),
        (StepInput(row, state[:-1]), "damaged"),
        (StepInput(row, b"x"), "damaged"),
        (StepInput(row, "text"), "a state is the bytes"),
        (StepInput(row, caller.step("forecast-adapt", row).state), "another model"),
        (StepInput(row, state, audio=AUDIO), "no audio"),
    ]
    answers = caller.step_many("forecast", [one for given, _ in bad for one in (given, good)])
    assert answers[1::2] == [caller.step("forecast", row, state)] * len(bad)
    for (given, message), answer in zip(bad, answers[::2], strict=True):
        assert (answer.final, answer.state) == ([], given.state)
        with pytest.raises(errors.BadInput, match=message):
            _ = answer.result
    with pytest.raises(errors.UnknownModel):
        caller.step_many("absent", [StepInput(row)])


def test_a_state_that_is_not_finite_fails_only_its_key(client):
    row = {"values": np.array([100.0, 1, 0])}
    state = client.step("forecast", row).state
    at, end = len(prefix_of("forecast", None)), len(state) - len(b"false")  # the codec state
    body = state[at + 4 : end - 4] + np.float32("nan").tobytes() + state[end:]
    forged = state[:at] + zlib.crc32(body).to_bytes(4, "little") + body
    bad, good = client.step_many("forecast", [StepInput(row, forged), StepInput(row, state)])
    assert "values that no stream could have" in str(bad.error)
    assert good == client.step("forecast", row, state)


def test_any_damaged_byte_of_a_state_is_refused(client):
    state = client.step("transcribe-step", SONG[:999], audio=AUDIO).state
    places = [*range(100), len(state) - 1]
    inputs = [StepInput(b"", state[:n] + bytes([state[n] ^ 1]) + state[n + 1 :]) for n in places]
    answers = client.step_many("transcribe-step", inputs)
    assert {type(answer.error) for answer in answers} == {errors.BadInput}


def test_a_malformed_input_fails_only_its_key_on_the_wire(servers):
    spec = {"name": "values", "dtype": "float64", "shape": [3]}
    inputs = [{"tensors": {"specs": [spec], "data": bytes(size)}} for size in (24, 23)]
    with grpc.insecure_channel(servers[0].address) as channel:
        good, bad = (
            InferenceStub(channel).Step(pb.StepRequest(model="forecast", inputs=inputs)).outputs
        )
    assert good.state and good.result.tensors and not good.HasField("failure")
    assert (bad.failure.code, bad.state) == (grpc.StatusCode.INVALID_ARGUMENT.value[0], b"")


def test_settings_cannot_change_between_steps(client):
    with pytest.raises(errors.BadInput, match="give its format"):
        client.step("transcribe-step", SONG)
    state = client.step("transcribe-step", SONG[:999], audio=AUDIO).state
    with pytest.raises(errors.BadInput, match=r"began with .*11025.*not .*8000"):
        client.step("transcribe-step", SONG, state, audio=AudioFormat(8000))
    state = client.step("translate", "The old", decoding=Decoding(beam=2)).state
    with pytest.raises(errors.BadInput, match="decoding"):
        client.step("translate", " dog", state)


def test_a_state_stays_on_its_version_until_that_is_gone(folder, servers, clients):
    one, two = clients
    publish_total(folder, 16)
    state = one.step("total", ONE).state
    publish_total(folder, 32)
    eventually(lambda: two.model("total").version == 2)
    old, new = two.step_many("total", [StepInput(ONE, state), StepInput(ONE)])
    assert [(a.model, totals(a.final)) for a in (old, new)] == [("total@1", [2]), ("total@2", [1])]
    with pytest.raises(errors.BadInput, match="cannot move to version 2"):
        two.step("total@2", ONE, state)

    Store(folder).remove("total", 1)
    eventually(lambda: two.step_many("total", [StepInput(ONE, state)])[0].error)
    for caller in two, Local(folder):
        gone, kept = caller.step_many("total", [StepInput(ONE, state), StepInput(ONE, new.state)])
        assert (type(gone.error), gone.state, totals(kept.final)) == (
            errors.VersionGone,
            state,
            [2],
        )
        with pytest.raises(errors.VersionGone, match="total@1, which is not in the store"):
            caller.step("total@1", ONE, state)
    body = {"state": base64.urlsafe_b64encode(state).decode()}
    assert post(servers[1], "total", body).error == (410, "VersionGone")


def test_a_state_whose_version_has_other_weights_is_gone(tmp_path):
    publish_total(tmp_path / "a", 16)
    publish_total(tmp_path / "b", 32)
    with pytest.raises(errors.VersionGone, match="other weights"):
        Local(tmp_path / "b").step("total", ONE, Local(tmp_path / "a").step("total", ONE).state)


def test_a_replica_with_the_wrong_store_does_not_call_a_version_gone(tmp_path, client):
    state = client.step("tag-step", "The").state
    with pytest.raises(errors.UnknownModel):
        Local(tmp_path).step("tag-step", " dog", state)


def test_states_too_large_are_refused_and_many_large_ones_are_split(tmp_path, client):
    state = client.step("caption", bytes(MIB)).state
    with pytest.raises(errors.TooLarge, match="Step carries at most 2,097,152; use a stream"):
        client.step("caption", bytes(MIB), state)
    publish_total(tmp_path, 3 * MIB)
    publish_total(tmp_path, MIB)
    local = Local(tmp_path)
    with pytest.raises(errors.TooLarge, match="needs 3,145,728 bytes"):
        local.step("total@1", ONE)
    assert [totals(a.final) for a in local.step_many("total", [StepInput(ONE)] * 65)] == [[1]] * 65


def test_many_keys_and_large_chunks_are_split_over_requests(client):
    answers = client.step_many("tag-step", [StepInput(f"word {n}") for n in range(2500)])
    answers = client.step_many("tag-step", [StepInput(None, a.state, close=True) for a in answers])
    assert [a.final[-1].text for a in answers] == list(map(str, range(2500)))

    state = client.step("tree", " " * 900_000).state  # five of these are past a message's limit
    tree = DOCUMENTS["tree"][0]
    answers = client.step_many("tree", [StepInput(tree, state, flush=True)] * 5)
    assert [a.result.label for a in answers] == [DOCUMENTS["tree"][1]] * 5

    form = AudioFormat(48_000, "float32", 16)
    data = raw_audio(tone_audio(["do", "re", "mi", "a"] * 2, form.rate), form)
    assert len(data) > 4 * MIB
    heard = client.step("transcribe-step", data, audio=form, close=True).final
    assert heard and heard == client.predict("transcribe-step", Audio(data, form)).items


def test_keys_share_batches_and_leave_nothing_behind(client, metrics):
    def batches():
        return scrape(metrics).get('recurra_batch_streams_count{model="classify-step"}', 0)

    before = batches()
    client.step_many("classify-step", [StepInput("dog ")] * 200 + [StepInput(b"wrong kind")])
    assert batches() - before == 1
    held = [n for name, n in scrape(metrics).items() if name.startswith("recurra_model_streams")]
    assert held and not any(held)


@pytest.mark.parametrize("name", ["caption", "forecast", "tag-raw", "transcribe-step", "tree"])
def test_a_stored_state_goes_on(name):
    """The states were made from the first chunk of `chunking(name, 0)`."""
    stored = base64.b64decode(json.loads((FORMATS / "states-1.json").read_text())[name])
    local, (first, *rest) = Local(FORMATS / "1", int8=False), chunking(name, 0)
    fresh, results = local.step(name, first, audio=audio_of(name)).state, []
    for state in stored, fresh:
        items = []
        for chunk in [*rest, FLUSH]:
            final, state, *_ = local.step(name, chunk, state)
            items += [
                [*one.lists().values()] if hasattr(one, "lists") else one[:3] for one in final
            ]
        results.append(items)
    assert results[0] and Near(results[0]) == results[1]
