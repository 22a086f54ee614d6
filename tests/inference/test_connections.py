"""Connections and calls over time: flow control, ageing and idleness."""

import queue
import shutil
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton

from fixtures.processes import Server, eventually
from fixtures.proxy import Proxy
from fixtures.stubs import Duplex
from recurra.client import Client
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

TAGGER = Path(__file__).parents[1] / "formats/1/tag-step"
MIB = 2**20


def serve(folder, name, *options):
    shutil.copytree(TAGGER, folder / name)
    return Server(folder, *options)


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steady")
    with serve(folder, "steady", "--idle-timeout-s", 0.3, "--max-calls", 4) as server:
        yield server


def test_a_distant_client_sends_a_whole_window_in_one_round_trip(steady):
    with Proxy(steady.address) as proxy, grpc.insecure_channel(proxy.address) as channel:
        stub = InferenceStub(channel)
        for _ in range(2):  # by now the client has the server's settings
            stub.GetModel(pb.GetModelRequest(model="steady"))
        proxy.hold()
        request = pb.PredictRequest(model="none", inputs=[{"text": " " * 3 * MIB}])
        answer = stub.Predict.future(request)
        eventually(lambda: proxy.uploaded >= 2 * MIB, 5)
        time.sleep(0.2)
        assert proxy.uploaded < 2.1 * MIB
        proxy.release()
        assert answer.exception(20).code() == grpc.StatusCode.NOT_FOUND


def test_unary_calls_move_to_a_new_replica_and_open_streams_stay(steady, tmp_path):
    with (
        serve(tmp_path, "old", "--max-call-age-s", 0.5) as old,
        Proxy(old.address) as balancer,
        Client(balancer.address) as client,
        grpc.insecure_channel(balancer.address) as channel,
    ):
        stub = InferenceStub(channel)
        stream = Duplex(stub.StreamText)
        stream.ask(pb.StreamTextRequest(config={"model": "old"}))
        assert client.models()[0].name == "old"
        balancer.target = steady.address
        eventually(lambda: client.models()[0].name == "steady", 5)
        eventually(lambda: stub.ListModels(pb.ListModelsRequest()).models[0].name == "steady", 5)
        time.sleep(0.5)
        assert stream.ask(pb.StreamTextRequest(text="dog", flush=True)).final[0].text == "dog"


def test_an_idle_tritonclient_stream_lives_until_calls_are_scarce(steady):
    text = triton.InferInput("text", [1, 1], "BYTES")
    text.set_data_from_numpy(np.array([[b"dog"]], object))
    answers = queue.Queue()

    def start(client):
        client.start_stream(lambda result, error: answers.put(result or error))

    with triton.InferenceServerClient(steady.address) as client:
        start(client)
        time.sleep(1)
        client.async_stream_infer("steady", [text])
        assert b"dog" in answers.get(timeout=20).as_numpy("text").item()
        with (
            triton.InferenceServerClient(steady.address) as second,
            triton.InferenceServerClient(steady.address) as third,
        ):
            start(second)
            start(third)
            assert "no open stream" in str(answers.get(timeout=20))
