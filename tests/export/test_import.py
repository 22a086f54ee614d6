"""Outside models: importing them, and serving them as tensors in and out."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

from fixtures.engines import run_until_idle
from fixtures.environment import bound_device
from fixtures.onnx_models import TOTAL, import_onnx_text, total_chunk
from fixtures.processes import recurra
from fixtures.results import finals
from fixtures.stubs import connect
from recurra.api.config import StreamConfig
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, Local
from recurra.client import FLUSH, Client, Tensors, errors
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.export.modules import publish
from recurra.export.outside import reading
from recurra.export.outside.importing import import_model
from recurra.kinds.signature import Hints
from recurra.kinds.tensors import DTYPES
from recurra.runtime.device import Device
from recurra.runtime.optimize.convolutions import as_products
from recurra.runtime.session import Graph
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb
from recurra.wire.tensors import read_tensors
from recurra.wire.triton_config import read_hints

HEAD = '<ir_version: 8, opset_import: ["": 16]> g '
SCRIPTS = st.lists(st.none() | st.lists(st.integers(-9, 9), min_size=1, max_size=3), max_size=6)


def totals(script):
    """What the model gives, on paper. None is a flush."""
    total = last = count = 0
    for values in script:
        if values is None:
            total = last = count = 0
        else:
            total, last, count = total + last + sum(values), values[-1], count + 1
            yield {"y": [total], "count": count}


def served(tmp_path, bundle):
    Store(tmp_path).publish("m", bundle)
    return Local(tmp_path)


@pytest.fixture(scope="module", params=["plain", "bound"])
def total(request, store):
    return Catalog(store, bound_device() if request.param == "bound" else Device(), LIMITS).get(
        "total"
    )


@given(scripts=st.lists(SCRIPTS, min_size=1, max_size=5), data=st.data())
def test_streams_keep_their_own_state_in_any_batch_and_through_checkpoints(total, scripts, data):
    engine, results, left = Engine(LIMITS), [[] for _ in scripts], [one[:] for one in scripts]
    call = engine.start_call()
    streams = [engine.open(call, n, total, StreamConfig()) for n in range(len(scripts))]
    for n in data.draw(st.permutations([n for n, script in enumerate(scripts) for _ in script])):
        values = left[n].pop(0)
        engine.feed(streams[n], FLUSH if values is None else Tensors.of(total_chunk(*values)))
        if data.draw(st.integers(0, 4)) == 0:
            run_until_idle(engine, call, results)
            saved = checkpointing.save([streams[n]])[0].data
            engine.drop(streams[n])
            streams[n] = engine.resume(call, n, total, StreamConfig(), saved, len(results[n]))
    run_until_idle(engine, call, results)
    engine.end_call(call)
    assert [[one.lists() for one in row] for row in results] == [list(totals(s)) for s in scripts]


@pytest.mark.parametrize(
    "bad, message",
    [
        (total_chunk(1, row=7), "the model failed on this input: .*out of"),
        (total_chunk(np.nan), "NaN or infinity"),
        (total_chunk(), r"takes x float32 \[-1\]"),
        (total_chunk([1]), r"not float32 \[1, 1\]"),
        (total_chunk(1) | {"x": np.ones(1)}, r"not float64 \[1\]"),
        ({"x": np.ones(1, np.float32)}, "inputs are x, row, not x"),
        ("text", "takes tensors, not text"),
    ],
)
def test_a_bad_chunk_fails_its_own_stream(server, bad, message):
    with Client(server.address) as client:
        streams = [client.open("total") for _ in range(5)]
        with client._lock:  # so that they share a message, and a batch
            for number, stream in enumerate(streams):
                stream.send(bad if number == 2 else total_chunk(number, row=1))
                stream.close()
        with pytest.raises(errors.BadInput, match=message):
            list(streams.pop(2))
        assert [finals(one)[0].arrays()["y"].item() for one in streams] == [100, 101, 103, 104]


def test_every_call_takes_tensors_up_to_the_limit(server):
    specs = [{"name": "row", "dtype": "int64"}, {"name": "x", "dtype": "float32", "shape": [1]}]
    one = {"specs": specs, "data": np.int64(2).tobytes() + np.float32(5).tobytes()}
    requests = [
        {"config": {"model": "total"}},
        {"tensors": one},
        {"tensors": one, "flush": True},
        {"tensors": one},
    ]
    responses = connect(server).StreamSeries(pb.StreamSeriesRequest(**r) for r in requests)
    got = [read_tensors(item).lists()["y"] for response in responses for item in response.final]
    assert got == [[205], [215], [205]]
    short = pb.PredictRequest(model="total", inputs=[{"tensors": one | {"data": b"1"}}])
    with pytest.raises(Exception, match="need 12 bytes, and 1 came"):
        connect(server).Predict(short)
    with Client(server.address) as client:
        large = total_chunk(*[1] * 499_000)
        assert client.predict("total", large).arrays()["y"] == 499_000
        assert [one.lists()["count"] for one in finals(client.stream("total", [large] * 3))] == [
            1,
            2,
            3,
        ]
        with pytest.raises(errors.TooLarge, match="limit is 2,000,000"):
            client.predict("total", total_chunk(*[1] * 500_000))
        with pytest.raises(errors.BadInput, match="takes text, not tensors"):
            client.predict("bigru-tagger", total_chunk(1))


@given(
    arrays.arrays(
        st.sampled_from(list(DTYPES)), arrays.array_shapes(min_dims=0), elements=st.booleans()
    )
)
def test_arrays_and_lists_survive_packing(array):
    tensors = Tensors.of({"a": array.T, "b": array})
    assert tensors.lists() == {"a": array.T.tolist(), "b": array.tolist()}
    assert Tensors.from_lists(tensors.lists(), dict.fromkeys("ab", array.dtype.name)) == tensors
    assert tensors.arrays()["b"].dtype == array.dtype


@pytest.mark.parametrize(
    "text, batched, axes, wanted",
    [
        ("(float[?, ?, 2] x, float[?, 2] h) => (float[?, 2] y, float[?, 2] hn) { z = Constant<value_ints = [0]>() s = ReduceSum<keepdims = 0>(x, z) hn = Add(h, s) y = Identity(hn) }", True, [1, 0], [8, 12]),
        ("(float[1, 2, 2] x, float[1, 2] h) => (float[1, 2] y, float[1, 2] hn) { z = Constant<value_ints = [1]>() s = ReduceSum<keepdims = 0>(x, z) hn = Add(h, s) y = Identity(hn) }", True, [0, 0], [8, 12]),
        # It sums over its batch axis, so the batch is moved to another.
        ("(float[batch, 2, 2] x, float[batch, 2] h) => (float[batch, 2] y, float[batch, 2] hn) { z = Constant<value_ints = [0, 1]>() s = ReduceSum<keepdims = 0>(x, z) hn = Add(h, s) y = Identity(hn) }", True, [0, 0], [8, 12]),
        ("(float[2, 2] x, float[2] h) => (float[2] y, float[2] hn) { z = Constant<value_ints = [0]>() s = ReduceSum<keepdims = 0>(x, z) hn = Add(h, s) y = Identity(hn) }", False, [None, None], [8, 12]),
    ],
)  # fmt: skip
def test_batch_axes_are_found_and_a_model_that_cannot_batch_says_so(
    tmp_path, text, batched, axes, wanted
):
    said, model = [], onnx.parser.parse_model(HEAD + text)
    local = served(tmp_path, import_model(model, Hints(state={"h": "hn"}), said.append))
    recipe, x = local.model("m").recipe, {"x": np.array([[1, 2], [3, 4]], np.float32)}
    assert [recipe[side][0]["batch_axis"] for side in ("inputs", "outputs")] == axes
    assert (recipe["batched"], "unbatched" in said[0]) == (batched, not batched)
    assert finals(local.stream("m", [x, x]))[1].lists() == {"y": wanted}
    assert [one.arrays()["y"].tolist() for one in local.predict_many("m", [x] * 3)] == [[4, 6]] * 3


@pytest.mark.parametrize("length, rewritten", [(9, True), (200, False)])
def test_a_short_convolution_becomes_a_product_with_the_same_answer(length, rewritten):
    text = f"(float[?, 2, {length}] x) => (float[?, 3, ?] y) {{ y = Conv<pads = [2, 1], strides = [2], dilations = [3]>(x, w, b) }}"
    model, rng = onnx.parser.parse_model(HEAD + text), np.random.default_rng(0)
    for name, shape in ("w", (3, 2, 4)), ("b", 3):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.random(shape, np.float32), name)
        )
    faster, x = as_products(model), {"x": rng.random((5, 2, length), np.float32)}
    assert ("Conv" not in [node.op_type for node in faster.graph.node]) == rewritten
    np.testing.assert_allclose(
        *(Graph(one, Device()).run(["y"], x) for one in (faster, model)), atol=1e-5
    )


def test_an_old_opset_is_converted(tmp_path):
    text = '<ir_version: 4, opset_import: ["": 9]> g (float[?, 1, 2] x) => (float[?, 2] y) { y = Squeeze<axes = [1]>(x) }'
    answer = served(tmp_path, import_onnx_text(text)).predict(
        "m", {"x": np.ones((1, 2), np.float32)}
    )
    assert answer.tensors[0].lists() == {"y": [1, 1]}


@pytest.mark.parametrize(
    "text, hints, message",
    [
        (TOTAL, {}, "add --state state=stateN --state seen=seen_out"),
        (TOTAL, {"state": {"state": "y"}}, r"state \(float32 \[1, -1, 1\]\) and y .* differ in shape"),
        (TOTAL, {"state": {"h": "y"}}, "no input 'h'; it has: x "),
        (TOTAL, {"state": {}, "constants": {"rate": 1.5}}, "1.5 is no value for rate"),
        (TOTAL, {"state": {}, "shapes": {"state": (4, 4, 4, 4)}}, "no fixed shape fits state"),
        (HEAD + "(float[?, 1] x, float[?, 2] h) => (float[?, 1] y, float[?, ?] hn) { y = Identity(x) hn = Concat<axis = 1>(h, x) }", {"state": {"h": "hn"}}, r"goes in as h \[1, 2\], and comes out as hn \[1, 3\]"),
        (HEAD + "(string[?] x) => (string[?] y) { y = Identity(x) }", {}, "x is not a tensor of one of"),
        (HEAD + "(float[?] x) => (float[?] y) { y = Nonsense(x) }", {}, "cannot load the model"),
    ],
)  # fmt: skip
def test_what_cannot_be_served_is_refused_with_the_cause(text, hints, message):
    with pytest.raises(errors.BadInput, match=message):
        import_onnx_text(text, **hints)


def test_external_data_is_taken_only_from_the_models_folder(tmp_path):
    model = onnx.parser.parse_model(HEAD + "(float[?] x) => (float[?] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([7]), "w"))
    (path := tmp_path / "in/m.onnx").parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="w", size_threshold=0)
    assert reading.read_model(str(path)).graph.initializer[0].raw_data == np.float32(7).tobytes()
    (tmp_path / "secret").write_bytes(b"1234")
    (tmp_path / "in/link").symlink_to(tmp_path / "secret")
    model = onnx.load(path, load_external_data=False)
    for location in ("../secret", str(tmp_path / "secret"), "link", "missing"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(
            errors.BadInput, match="cannot read" if location == "missing" else "outside its folder"
        ):
            reading.read_model(str(path))
    for content in (b"", b"not a model", b"PK\x03\x04" + bytes(99)):
        path.write_bytes(content)
        with pytest.raises(errors.BadInput, match="not an ONNX model"):
            reading.read_model(str(path))


CONFIG = """\ufeff# A model of ours
platform: "onnxruntime_onnx"  max_batch_size: 8
input [{ name: "x", data_type: TYPE_FP32, dims: [1], allow_ragged_batch: true }]
instance_group [{ kind: KIND_CPU }]
sequence_batching {
  oldest { preferred_batch_size: [4] }
  control_input [{ name: "START" control [{ kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 50] }] }]
  state [{ input_name: "a" output_name: "b" data_type: TYPE_FP32 dims: [-1]
           initial_state: { data_type: TYPE_FP32 dims: [1] zero_data: true name: "zero" } }]
}
"""


def test_tritons_configuration_supplies_the_state_and_its_start_control(tmp_path):
    (path := tmp_path / "config.pbtxt").write_text(CONFIG, "utf-8", newline="\r\n")
    text = "(float[?, ?] x, float[?, ?] a, float[?, 1] START) => (float[?, 1] y, float[?, ?] b) { b = Add(a, x) y = Add(b, START) }"
    local = served(tmp_path / "store", import_onnx_text(HEAD + text, **vars(read_hints(str(path)))))
    x = {"x": np.float32([2])}
    assert [one.lists()["y"] for one in finals(local.stream("m", [x, x, FLUSH, x]))] == [
        [52],
        [4],
        [52],
    ]
    (tmp_path / "initial_state").mkdir()
    (tmp_path / "initial_state/five").write_bytes(np.float32(5).tobytes())
    path.write_text(CONFIG.replace("zero_data: true", 'data_file: "five"'), "utf-8")
    local = served(tmp_path / "five", import_onnx_text(HEAD + text, **vars(read_hints(str(path)))))
    assert local.predict("m", x).arrays()["y"] == 57
    for old, new, message in [
        ("SEQUENCE_START", "SEQUENCE_CORRID", "only START and READY"),
        ("zero_data: true", 'data_file: "f"', "is not in initial_state/"),
        ("}]\ninstance", "\ninstance", "not a Triton configuration"),
    ]:
        path.write_text(CONFIG.replace(old, new), "utf-8")
        with pytest.raises(errors.BadInput, match=message):
            read_hints(str(path))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(64, 64)
        self.lstm = nn.LSTM(4, 64, 2, batch_first=True, dropout=0.5)

    def forward(self, ids, state=None):
        y, state = self.lstm(self.embed(ids), state)
        return self.head(y), state


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, bidirectional=True, bias=False)
        self.rnn = nn.RNN(12, 3, nonlinearity="relu")

    def forward(self, x):
        y, last = self.rnn(self.gru(x)[0])
        return y, last[0]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    module, root, zeros = Tagger(), tmp_path_factory.mktemp("own"), torch.zeros(2, 2, 64)
    assert publish(module, (torch.randint(9, (2, 5)), (zeros, zeros)), "m", models=root) == "m@1"
    assert module.training and type(module.lstm) is nn.LSTM
    return module.eval(), root


def test_a_pytorch_module_streams_as_it_runs_whole(tagger):
    module, root = tagger
    ids = torch.randint(9, (1, 40))
    chunks = [{"ids": part.numpy()} for part in ids[0].split([1, 30, 9])]
    got = np.concatenate(
        [one.arrays()["output"] for one in finals(Local(root).stream("m", chunks))]
    )
    assert got == pytest.approx(module(ids)[0][0].detach().numpy(), abs=1e-5)
    assert (Local(root).model("m").recipe["batched"], Local(root).model("m").precision) == (
        True,
        "float32",
    )
    for example, message in (ids.view(2, 20), "leaves out `state`"), (ids, "above 1"):
        with pytest.raises(errors.BadInput, match=message):
            publish(module, example, "m", models=root)


def test_a_time_major_module_with_no_state_and_other_cells(tmp_path):
    module, x = Both(), torch.randn(9, 1, 4)
    publish(module, torch.randn(4, 2, 4), "m", models=tmp_path, outputs=["each", "last"])
    got, (each, last) = Local(tmp_path).predict("m", {"x": x[:, 0].numpy()}).arrays(), module(x)
    assert got["each"] == pytest.approx(each[:, 0].detach().numpy(), abs=1e-5)
    assert got["last"] == pytest.approx(last[0].detach().numpy(), abs=1e-5)


def test_int8_is_served_only_where_a_sample_shows_that_it_holds(tagger, tmp_path):
    model = onnx.load(tagger[1] / "m/1/step.onnx")
    sample, hints = (
        {"x0": np.arange(50).reshape(50, 1) % 9},
        Hints({"state": "next_state"}, shapes={"x0": (1,)}),
    )
    assert not import_model(model, hints, print, sample, 1e-7).manifest.int8
    local = served(tmp_path, import_model(model, hints, print, sample))
    got = [
        one.arrays()["y0"][0]
        for one in finals(local.stream("m", [{"x0": x} for x in sample["x0"]]))
    ]
    wanted = tagger[0](torch.tensor(sample["x0"].T))[0][0].detach().numpy()
    assert local.model("m").precision == "int8" and 0 < np.abs(got - wanted).max() < 0.01


def test_from_a_file_to_a_stream_on_the_command_line(tmp_path):
    onnx.save(onnx.parser.parse_model(TOTAL), tmp_path / "m.onnx")
    store = "--models", tmp_path / "models"
    command = "import", tmp_path / "m.onnx", "--name", "m", "--constant", "rate=2", "--shape", "x=2"
    assert "--state auto" in recurra(*command, *store, check=False).stderr
    assert recurra(*command, "--state", "auto", *store).stdout == "m@1\n"
    lines = '{"x": [1, 2], "row": 0}\n\n{"row": 1, "x": [3, 4]}\n'
    for verb, wanted in ("predict", [[6], [114]]), ("stream", [[6], [120]]):
        printed = recurra(verb, "m", *store, stdin=lines).stdout.splitlines()
        assert [json.loads(line)["values"]["y"] for line in printed] == wanted
    assert (
        "-:1: row holds int64"
        in recurra("predict", "m", *store, stdin='{"row": 0.5}', check=False).stderr
    )
