"""The service as another language's client sees it: bare stubs over real sockets."""

import shutil
import signal
import subprocess
import sys
import time

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from fixtures.processes import Server, eventually, recurra
from fixtures.results import finals
from fixtures.stubs import Duplex, connect, refusal
from fixtures.text import TEXT
from recurra.catalog.local import Local
from recurra.client import Client, errors
from recurra.core.limits import MAX_MESSAGE_BYTES, STREAM_CREDIT
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.results.tokens import CODEC as TOKEN_CODEC

WORDS, CLOSE = pb.CHUNK_KIND_WORDS, pb.CHUNK_KIND_CLOSE


def first(model="lstm-tagger", **fields):
    return pb.StreamTextRequest(config=pb.StreamConfig(model=model), **fields)


def opening(*ids, model="lstm-tagger", **fields):
    group = pb.OpenStreams(config=pb.StreamConfig(model=model), streams=ids)
    return pb.MultiplexRequest(open=[group], **fields)


@pytest.fixture(scope="module")
def stub(server):
    return connect(server)


@pytest.fixture
def bystander(server):
    """A stream that is open all through a test, and must not notice it."""
    with Client(server.address) as client, client.open("lstm-lookahead-tagger") as stream:
        stream.send(TEXT[:30])
        early = stream.receive()
        yield
        stream.send(TEXT[30:])
        stream.close()
        assert finals([early, *stream]) == client.predict("lstm-lookahead-tagger", TEXT).tokens


@pytest.mark.parametrize("model", ["bilstm-tagger", "gru-lookahead-tagger"])
def test_stream_text_predict_and_local_agree(stub, store, model):
    expected = Local(store.root).predict(model, TEXT).tokens
    whole = stub.Predict(pb.PredictRequest(model=model, inputs=[pb.Input(text=TEXT)]))
    assert TOKEN_CODEC.read(whole.results[0].tokens) == expected
    assert all(TEXT[token.start : token.end] == token.text for token in expected)
    requests = [first(model), *(pb.StreamTextRequest(text=character) for character in TEXT)]
    responses = list(stub.StreamText(iter(requests)))
    assert [
        token for response in responses for token in TOKEN_CODEC.read(response.final)
    ] == expected
    assert responses[0].model == whole.model == f"{model}@1"


def test_a_bidirectional_stream_revises_partial_results_until_they_are_final(stub):
    call = Duplex(stub.StreamText)
    response = call.ask(first("bilstm-tagger", text="The old d"))
    assert ([t.text for t in response.provisional], list(response.final)) == (
        ["The", "old", "d"],
        [],
    )
    response = call.ask(pb.StreamTextRequest(text="og. A"))
    assert [token.text for token in response.final] == ["The", "old", "dog", "."]
    assert [token.text for token in response.provisional] == ["A"]
    response = call.ask(pb.StreamTextRequest(flush=True))
    assert ([token.text for token in response.final], list(response.provisional)) == (["A"], [])
    call.cancel()


def test_health_reflection_and_model_calls(server, stub):
    channel = grpc.insecure_channel(server.address)
    for service in ("", "recurra.v1.Inference"):
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert answer.status == answer.SERVING
    assert "recurra.v1.Inference" in ProtoReflectionDescriptorDatabase(channel).get_services()
    info = stub.GetModel(pb.GetModelRequest(model="gru-tagger@1"))
    assert (info.task, info.device, info.precision) == ("tag", "cpu", "int8")
    assert info.labels == ["ADJ", "DET", "NOUN", "PUNCT", "VERB"]
    assert info in stub.ListModels(pb.ListModelsRequest()).models


@pytest.mark.parametrize(
    "method, requests, code, message",
    [
        ("StreamText", [pb.StreamTextRequest(text="a")], "INVALID_ARGUMENT", "first message"),
        ("StreamText", [first(), first()], "INVALID_ARGUMENT", "in no other"),
        ("StreamText", [first("nope")], "NOT_FOUND", "bigru_before-tagger, bilstm-tagger"),
        ("StreamText", [first("é" * 9000)], "NOT_FOUND", "unknown model"),
        ("StreamText", [first(words=pb.Words(words=["a" * 2000]))], "OUT_OF_RANGE", "limit is 1024"),
        ("StreamText", [first(text="a" * MAX_MESSAGE_BYTES)], "RESOURCE_EXHAUSTED", "larger than max"),
        ("Multiplex", [opening(1, streams=[1], kinds=[WORDS], lengths=[2])], "INVALID_ARGUMENT", "add up"),
        ("Multiplex", [opening(*range(20_000))], "OUT_OF_RANGE", "limit is 16384"),
        ("Predict", {"inputs": [{}]}, "INVALID_ARGUMENT", "none of"),
        ("Predict", {"inputs": [{"text": "a"}] * 1025}, "OUT_OF_RANGE", "limit is 1024"),
        ("Predict", {"inputs": [{"text": "a" * MAX_MESSAGE_BYTES}]}, "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_bad_requests_get_clear_errors(stub, bystander, method, requests, code, message):
    if method == "Predict":
        got = refusal(lambda: stub.Predict(pb.PredictRequest(model="lstm-tagger", **requests)))
    else:
        got = refusal(lambda: list(getattr(stub, method)(iter(requests))))
    assert got[0].name == code
    assert message in got[1]


def test_bytes_that_are_no_message_are_refused(server, bystander):
    channel = grpc.insecure_channel(server.address)
    predict = channel.unary_unary("/recurra.v1.Inference/Predict")
    assert refusal(lambda: predict(b"\xff\xff"))[0] == StatusCode.INVALID_ARGUMENT
    stream = channel.stream_stream("/recurra.v1.Inference/StreamText")
    assert refusal(lambda: list(stream(iter([b"\x12\x01\xff"]))))[0] == StatusCode.INVALID_ARGUMENT


def test_a_multiplexed_fault_ends_only_its_stream(stub, bystander):
    request = opening(
        *range(1, 6),
        streams=[1, 2, 3, 9, 9, 4, 4, 5, 1],
        kinds=[WORDS, 77, pb.CHUNK_KIND_TEXT, WORDS, WORDS, CLOSE, WORDS, WORDS, CLOSE],
        lengths=[1, 0, 1, 0, 0, 0, 0, 1, 0],
        strings=["dog", "a" * (STREAM_CREDIT + 1), "b" * 2000],
    )
    request.open.add(config=pb.StreamConfig(model="nope"), streams=[6])
    responses = list(stub.Multiplex(iter([request])))
    names = {code.value[0]: code.name for code in StatusCode}
    assert sorted((f.stream, names[f.code]) for r in responses for f in r.failures) == [
        (2, "INVALID_ARGUMENT"),
        (3, "OUT_OF_RANGE"),
        (4, "INVALID_ARGUMENT"),
        (5, "OUT_OF_RANGE"),
        (6, "NOT_FOUND"),
        (9, "INVALID_ARGUMENT"),
    ]
    last = responses[-1]
    assert (last.streams, last.credits, last.closed, last.final.text) == ([1], [8], [1], ["dog"])


def test_a_cap_of_two_admits_two_of_each_wave(store):
    with Server(store.root, "--max-streams", 2) as server:
        stub = connect(server)

        def admitted(call):
            try:
                return bool(call.ask(first(text="dog ")).final)
            except grpc.RpcError as error:
                assert (error.code(), "full" in error.details()) == (
                    StatusCode.RESOURCE_EXHAUSTED,
                    True,
                )
                return False

        for _ in range(3):
            calls = [Duplex(stub.StreamText) for _ in range(5)]
            assert list(map(admitted, calls)) == [True, True, False, False, False]
            assert stub.Predict(
                pb.PredictRequest(model="lstm-tagger", inputs=[{"text": "a"}] * 9)
            ).results
            for call in calls[:2]:
                assert call.ask(pb.StreamTextRequest(close=True)) == pb.StreamTextResponse()
                assert list(call.call) == []
        # One message that opens and closes gets one reply, and its slot is free again.
        for _ in range(5):
            assert len(list(stub.StreamText(iter([first(text="a dog", close=True)])))) == 1


def test_cancelled_streams_leave_nothing_behind(store):
    with Server(store.root, "--max-streams", 50) as server:
        stub = connect(server)

        def churn(count):
            for _ in range(count):
                call = Duplex(stub.StreamText)
                call.ask(first(text="the old dog "))
                call.cancel()
            return server.megabytes()

        assert -churn(500) + churn(2000) < 4
        eventually(lambda: Duplex(stub.Multiplex).ask(opening(*range(50))).opened)
        assert "traceback" not in server.log().lower()


@pytest.mark.parametrize("method", ["StreamText", "Multiplex"])
def test_a_client_that_never_reads_is_slowed(store, method):
    with Server(store.root) as server:
        before, sent, text = server.megabytes(), [0], "the old dog barked. " * 1500

        def flood():
            if method == "StreamText":
                yield first()
            for sent[0] in range(10_000):
                if method == "StreamText":
                    yield pb.StreamTextRequest(text=text)
                else:
                    yield opening(
                        sent[0],
                        streams=sent,
                        kinds=[pb.CHUNK_KIND_TEXT],
                        lengths=[1],
                        strings=[text],
                    )

        call = getattr(connect(server), method)(flood())
        eventually(lambda: [sent[0], time.sleep(1)][0] == sent[0], 60)
        assert sent[0] < 1000
        assert server.megabytes() - before < 60
        with Client(server.address) as client:
            assert len(client.predict("lstm-tagger", "a dog").tokens) == 2
        call.cancel()


def test_memory_levels_off_after_a_huge_input(store):
    with Server(store.root) as server, Client(server.address) as client:
        before = server.megabytes()
        assert len(client.predict("bilstm-tagger", "x" * 5_000_000).tokens) == 5_000_000 // 64
        levels = []
        for _ in range(2):
            for _ in range(500):
                client.predict("bilstm-tagger", TEXT)
            levels.append(server.megabytes())
        assert levels[1] - levels[0] < 2
        assert levels[1] - before < 60


def test_quiet_streams_live_to_the_idle_limit_despite_pings(store):
    with Server(store.root, "--idle-timeout-s", 2) as server:
        pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
        stub = InferenceStub(grpc.insecure_channel(server.address, pings))
        quiet, empty = Duplex(stub.StreamText), Duplex(stub.Multiplex)
        started = time.monotonic()
        quiet.ask(first())
        code, message = refusal(lambda: next(quiet.call))
        assert (code, "idle for over 2 s" in message) == (StatusCode.ABORTED, True)
        assert time.monotonic() - started >= 2
        assert refusal(lambda: next(empty.call))[0] == StatusCode.ABORTED


def test_a_damaged_model_is_named_and_the_rest_are_served(store, tmp_path):
    for name in ("lstm-tagger", "gru-tagger"):
        shutil.copytree(store.root / name, tmp_path / name)
    (tmp_path / "gru-tagger/1/step.onnx").write_bytes(b"cut")
    with Server(tmp_path) as server, Client(server.address) as client:
        with pytest.raises(
            errors.DamagedModel, match=r"gru-tagger@1 .* step\.onnx fails its checksum"
        ):
            client.open("gru-tagger")
        assert [bool(info.problem) for info in client.models()] == [True, False]
        assert client.predict("lstm-tagger", "dog").tokens
        shutil.copytree(store.root / "birnn-tagger", tmp_path / "later")
        assert client.predict("later", "dog").tokens


@pytest.mark.parametrize("workers", [1, 2])
def test_a_taken_port_is_an_error(server, store, bystander, workers):
    done = recurra(
        "serve",
        "--models",
        store.root,
        "--listen",
        server.address,
        "--workers",
        workers,
        check=False,
    )
    assert done.stderr == f"error: cannot listen on {server.address}: Address already in use\n"


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_tells_open_streams_and_frees_the_port(store, workers):
    with (
        Server(store.root, "--workers", workers) as server,
        Client(server.address, resume_timeout_s=0) as client,
    ):
        stream = client.open("lstm-tagger")
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(errors.Unavailable, match="shutting down"):
            stream.receive()
        assert server.process.wait(20) == 0
        assert "traceback" not in server.log().lower()
    with Server(store.root, listen=server.address) as again:
        assert again.address == server.address


def test_workers_share_the_port_and_a_dead_one_is_replaced(store):
    with Server(store.root, "--workers", 2, "--max-streams", 1) as server:

        def workers():
            return [p for p in server.process.children() if "spawn_main" in " ".join(p.cmdline())]

        def both_hold_a_stream():
            clients, streams = [Client(server.address, resume_timeout_s=0) for _ in range(24)], []
            for client in clients:
                try:
                    streams.append(client.open("lstm-tagger"))
                except (errors.ServerFull, errors.Unavailable):
                    continue
            for client in clients:
                client.close()
            return len(streams) == 2

        assert both_hold_a_stream()
        workers()[0].kill()
        eventually(both_hold_a_stream)
        orphans = workers()
        server.process.kill()
        eventually(lambda: all(not p.is_running() or p.status() == "zombie" for p in orphans))


def test_an_idle_server_uses_no_cpu_and_never_loads_torch(server, stub):
    stub.Predict(pb.PredictRequest(model="bilstm-tagger", inputs=[{"text": TEXT * 50}]))
    before = sum(server.process.cpu_times()[:2])
    time.sleep(1)
    assert sum(server.process.cpu_times()[:2]) - before < 0.05
    assert not [part.path for part in server.process.memory_maps() if "libtorch" in part.path]


def test_telemetry_is_off_before_onnxruntime_loads():
    watch = (
        "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY');"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'onnxruntime'"
        " and print(os.environ.get('ORT_DISABLE_TELEMETRY')));"
    )
    for module in ("inference.server", "training.run"):
        command = [sys.executable, "-c", f"{watch} import recurra.{module}"]
        assert subprocess.check_output(command, text=True) == "1\n"
