"""The Open Inference Protocol, through Triton's own client."""

import json
import queue
import time

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from fixtures.onnx_models import import_onnx_text
from fixtures.processes import Server
from fixtures.text import TEXT
from recurra.client import Client, Decoding
from recurra.store.store import Store


def inputs(**arrays):
    return [
        triton.InferInput(name, one.shape, np_to_triton_dtype(one.dtype)).set_data_from_numpy(one)
        for name, one in arrays.items()
    ]


def numbers(*values, row=0):
    return inputs(x=np.float32([values]), row=np.int64([row]))


def strings(*texts):
    return inputs(text=np.array([[text.encode()] for text in texts], object))


class Call:
    """One `ModelStreamInfer` call."""

    def __init__(self, address):
        self.client, self._answers = triton.InferenceServerClient(address), queue.Queue()
        self.client.start_stream(lambda result, error: self._answers.put(result or error))

    def send(self, given, number=1, model="total", start=False, end=False, **more):
        flags = {"sequence_start": start, "sequence_end": end}
        self.client.async_stream_infer(model, given, sequence_id=number, **flags, **more)

    def read(self, output="y"):
        answer = self._answers.get(timeout=20)
        return str(answer) if isinstance(answer, Exception) else answer.as_numpy(output).item()

    def ask(self, *given, output="y", **more):
        self.send(*given, **more)
        return self.read(output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as made:
        yield made


def test_what_a_client_asks_before_it_starts(client):
    assert (
        client.is_server_live() and client.is_server_ready() and client.is_model_ready("total", "1")
    )
    assert not client.is_model_ready("total", "2") and not client.is_model_ready("speech-lstm")
    assert "sequence" in client.get_server_metadata().extensions
    assert "total" in [one.name for one in client.get_model_repository_index().models]
    shapes = [
        (one.name, one.datatype, one.shape) for one in client.get_model_metadata("total").inputs
    ]
    assert shapes == [("x", "FP32", [-1, -1]), ("row", "INT64", [-1])]
    config = client.get_model_config("total", as_json=True)["config"]
    assert config["output"][0] == {"name": "y", "data_type": "TYPE_FP32", "dims": ["1"]}
    assert "sequence_batching" in config


def test_sequences_belong_to_their_call(server):
    with Call(server.address) as one, Call(server.address) as other:
        assert one.ask(numbers(1, 2), start=True) == 3
        assert "is not open on this call" in other.ask(numbers(5))
        assert other.ask(numbers(50), start=True) == 50
        assert one.ask(numbers(7), "1", start=True, end=True) == 7
        assert [one.ask(numbers(4), end=True), other.ask(numbers(1))] == [9, 101]
        assert "is not open" in one.ask(numbers(1))
        assert other.ask(numbers(6), start=True) == 6


def test_requests_sent_at_once_are_all_answered_in_order_even_after_the_last(server):
    with Call(server.address) as call:
        for step in range(300):
            call.send(numbers(1, row=9 * (step == 100)), start=step % 150 == 0, end=step == 149)
        call.client.stop_stream()
        got = [call.read("count") for _ in range(300)]
    assert sorted(one for one in got if not isinstance(one, str)) == sorted(
        [*range(1, 150), *range(1, 151)]
    )


def test_a_bad_request_fails_alone_and_its_sequence_goes_on(server):
    with Call(server.address) as call:
        assert call.ask(numbers(1), start=True) == 1
        for bad, message in [
            (numbers(1, row=3), "out of"),
            (numbers(np.inf), "NaN or infinity"),
            (inputs(x=np.ones((1, 1)), row=np.int64([0])), "x is FP32 [-1, -1], not FP64"),
            (inputs(x=np.float32([1]), row=np.int64([0])), "not FP32 [1]"),
            (inputs(x=np.ones((2, 1), np.float32), row=np.int64([0, 0])), "batch of 1"),
            (numbers(1)[:1], "inputs are x, row"),
        ]:
            assert message in call.ask(bad)
        assert "outputs are y, count" in call.ask(
            numbers(1), outputs=[triton.InferRequestedOutput("z")]
        )
        assert "sequence_id" in call.ask(numbers(1), 0)
        assert "'nope'" in call.ask(numbers(1), model="nope", start=True)
        assert call.ask(numbers(2), outputs=[triton.InferRequestedOutput("y")]) == 4


def test_a_unary_call_takes_no_sequence(client):
    with pytest.raises(InferenceServerException, match="ModelStreamInfer"):
        client.infer("total", numbers(1), sequence_id=3, sequence_start=True)


def test_text_models_take_and_give_strings(server, client):
    with Client(server.address) as ours, Call(server.address) as call:
        tagged = " ".join(
            f"{t.text}/{t.label}" for t in ours.predict("lstm-lookahead-tagger", TEXT).tokens
        )
        answer = client.infer("lstm-lookahead-tagger", strings(TEXT, ""), request_id="7")
        assert (answer.as_numpy("text").tolist(), answer.get_response().id) == (
            [[tagged.encode()], [b""]],
            "7",
        )
        assert json.loads(answer.as_numpy("json")[0, 0])["tokens"][0]["text"] == "The"
        for at in range(0, len(TEXT), 9):
            call.send(
                strings(TEXT[at : at + 9]),
                model="lstm-lookahead-tagger",
                start=not at,
                end=at + 9 >= len(TEXT),
            )
        parts = [call.read("text").decode() for _ in range(0, len(TEXT), 9)]
        assert " ".join(filter(None, parts)) == tagged
        written = ours.predict(
            "generator-words", "a", decoding=Decoding(max_tokens=30, seed=4)
        ).text
        asking = {
            "model": "generator-words",
            "output": "text",
            "parameters": {"max_tokens": 30, "seed": 4},
        }
        assert call.ask(strings("a"), 0, **asking).decode() == written
        assert call.ask(strings("a"), start=True, end=True, **asking).decode() == written
    with pytest.raises(InferenceServerException, match="UTF-8"):
        client.infer("bigru-tagger", inputs(text=np.array([[b"\xff"]], object)))


def test_batches_listed_values_other_axes_and_expiry(store, tmp_path):
    head, own = '<ir_version: 8, opset_import: ["": 16]> g ', Store(tmp_path)
    own.publish(
        "neg",
        import_onnx_text(
            head + "(int32[?, 2] x) => (int32[?, 2] y, int32[?, 2] z) { y = Neg(x) z = Abs(x) }"
        ),
    )
    own.publish(
        "major",
        import_onnx_text(head + "(float[time, batch] x) => (float[time, batch] y) { y = Neg(x) }"),
    )
    own.publish("total", store.read("total", 1))
    with Server(tmp_path, "--idle-timeout-s", 0.4) as server, Call(server.address) as call:
        answer = call.client.infer("neg", inputs(x=np.int32([[1, -2], [3, 4]])))
        assert [answer.as_numpy(name).tolist() for name in "yz"] == [
            [[-1, 2], [-3, -4]],
            [[1, 2], [3, 4]],
        ]
        assert call.client.infer("major", inputs(x=np.float32([[1], [2]]))).as_numpy(
            "y"
        ).tolist() == [[-1], [-2]]
        assert call.client.get_model_config("major").config.max_batch_size == 0
        x = {
            "name": "x",
            "datatype": "INT32",
            "shape": [1, 2],
            "contents": {"int_contents": [5, 6]},
        }
        with grpc.insecure_channel(server.address) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            raw = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="neg", inputs=[x]))
        assert raw.raw_output_contents[0] == np.int32([-5, -6]).tobytes()
        call.ask(numbers(1), 2, start=True)
        for step in range(12):
            assert call.ask(numbers(0), start=not step) == 0
            time.sleep(0.07)
        assert "expired" in call.ask(numbers(1), 2)
