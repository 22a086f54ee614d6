"""Stateful models of any make: frozen batches, hand-written cells, initial state and windows."""

import io
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn

from fixtures.environment import ROOT
from fixtures.onnx_models import import_onnx_text
from fixtures.results import finals
from recurra.catalog.local import Local
from recurra.client import FLUSH
from recurra.core.errors import BadInput
from recurra.export.modules import publish
from recurra.export.outside import reading
from recurra.export.outside.importing import import_model
from recurra.kinds.signature import Hints
from recurra.store.store import Store

HEAD = '<ir_version: 8, opset_import: ["": 16]> g '
SUM = HEAD + "(float[?, 2] x, float[?, 2] h) => (float[?, 2] y, float[?, 2] hn) { hn = Max(h, x) y = Identity(h) }"  # fmt: skip


def served(folder, bundle):
    Store(folder).publish("m", bundle)
    return Local(folder)


def streamed(local, name, chunks):
    sent = [one if one is FLUSH else {name: np.asarray(one)} for one in chunks]
    return [next(iter(one.arrays().values())) for one in finals(local.stream("m", sent))]


class Frozen(nn.Module):
    """Has a batch of 1 in its initial state, in an Expand and in its views."""

    def __init__(self, kind):
        super().__init__()
        self.core, self.token = kind(3, 4, 2), nn.Parameter(torch.randn(1, 1, 4))

    def forward(self, x):
        y = torch.cat([self.core(x)[0], self.token.expand(1, 1, 4)])
        return y.view(1, -1).softmax(1).view(1, 3, 4)


@pytest.mark.parametrize("kind, dynamo", [(nn.LSTM, True), (nn.GRU, False)])
def test_a_frozen_batch_is_freed(tmp_path, kind, dynamo):
    module, x, file = Frozen(kind).eval(), torch.randn(5, 2, 1, 3), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module, (x[0],), None if dynamo else file, dynamo=dynamo, input_names=["x"]
        )
    model = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    local = served(tmp_path, import_model(model, Hints(state={}), print))
    assert local.model("m").recipe["batched"]
    for one, got in zip(
        x, local.predict_many("m", [{"x": one[:, 0].numpy()} for one in x]), strict=True
    ):
        assert next(iter(got.arrays().values())) == pytest.approx(
            module(one)[0].detach().numpy(), abs=1e-5
        )


def test_freeing_keeps_a_free_length_and_names_a_node_that_it_cannot_free(tmp_path):
    text = HEAD + "(float[1, ?, 2] x) => (float[1, ?] y) <int64[2] s = {1, -1}> { flat = Reshape(x, s) y = Softmax(flat) }"  # fmt: skip
    local = served(tmp_path, import_onnx_text(text, batch_axes={"x": 0}))
    assert local.model("m").recipe["batched"]
    answers = local.predict_many("m", [{"x": np.zeros((4, 2), np.float32)}] * 2)
    assert [one.arrays()["y"].tolist() for one in answers] == [[1 / 8] * 8] * 2
    said, text = [], "(float[1, 2] x) => (float[1, 2] y) { most = ReduceMax(x) y = Sub(x, most) }"
    import_model(onnx.parser.parse_model(HEAD + text), Hints(), said.append)
    assert "unbatched: its ReduceMax node 'most'" in said[0]


@pytest.mark.parametrize("value", [[-1e30, 1], np.float32([-1e30, 1]).tobytes()])
def test_state_starts_from_given_values_and_again_after_a_flush(tmp_path, value):
    local = served(tmp_path, import_onnx_text(SUM, state={"h": "hn"}, initial_state={"h": value}))
    x, first = np.float32([-0.5, 0]), np.float32([-1e30, 1])
    np.testing.assert_equal(
        streamed(local, "x", [x, x, FLUSH, x]), [first, np.float32([-0.5, 1]), first]
    )
    for bad, message in ({"h": [1, 2, 3]}, "has the shape"), ({"x": 1}, "not a state input"):
        with pytest.raises(BadInput, match=message):
            import_onnx_text(SUM, state={"h": "hn"}, initial_state=bad)


def test_windows_overlap_on_any_axis(tmp_path):
    text = HEAD + "(float[3, ?, 2] x) => (float[3, ?, 2] y) { y = Identity(x) }"
    local = served(tmp_path, import_onnx_text(text, context={"x": 1}, context_axes={"x": 0}))
    chunks = np.arange(1, 9, dtype=np.float32).reshape(2, 2, 2)
    assert [one.ravel().tolist() for one in streamed(local, "x", chunks)] == [
        [0, 0, 1, 2, 3, 4],
        [3, 4, 5, 6, 7, 8],
    ]


def test_a_model_in_a_hugging_face_cache_reads_its_own_blobs_only(tmp_path):
    model = onnx.parser.parse_model(HEAD + "(float[?] x) => (float[?] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([7]), "w"))
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0f/onnx"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    onnx.save(model, blobs / "m", save_as_external_data=True, location="w", size_threshold=0)
    for name in "mw":
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
    assert (
        reading.read_model(str(snapshot / "m")).graph.initializer[0].raw_data
        == np.float32(7).tobytes()
    )
    (blobs / "w").rename(tmp_path / "elsewhere")
    (blobs / "w").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(BadInput, match="outside its folder"):
        reading.read_model(str(snapshot / "m"))


def test_a_quantised_file_is_batched(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    torch.manual_seed(0)
    layer, x = nn.LSTM(16, 32), torch.randn(4, 1, 1, 16)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, (x[0],), tmp_path / "f.onnx", dynamo=False, input_names=["x"])
    quantize_dynamic(tmp_path / "f.onnx", tmp_path / "q.onnx", reduce_range=True)
    local = served(
        tmp_path / "s", import_model(onnx.load(tmp_path / "q.onnx"), Hints(state={}), print)
    )
    assert local.model("m").recipe["batched"]
    got = streamed(local, "x", [x[0, 0].numpy()])[0]
    assert got == pytest.approx(layer(x[0])[0][0].detach().numpy(), abs=0.01)


class Leaky(nn.Module):
    """A hand-written cell in a Python loop. It returns its state's keys in another order."""

    def __init__(self, centred=False):
        super().__init__()
        self.mix, self.centred = nn.Linear(4, 4), centred

    def forward(self, x, state):
        fast, (slow,), ys = state["fast"], state["slow"], []
        for step in (x - x.mean(1, keepdim=True) if self.centred else x).unbind(1):
            fast = torch.tanh(self.mix(step) + fast)
            slow = 0.9 * slow + fast
            ys.append(slow)
        return torch.stack(ys, 1), {"slow": [slow], "fast": fast}


def leaky_state(batch):
    return {"fast": torch.zeros(batch, 4), "slow": [torch.ones(batch, 4)]}


def test_a_hand_written_loop_takes_any_length(tmp_path):
    module, x = Leaky(), torch.randn(1, 12, 4)
    example = torch.randn(2, 3, 4), leaky_state(2)
    publish(module, example, "m", models=tmp_path, initial_state=leaky_state(1))
    got = np.concatenate(streamed(local := Local(tmp_path), "x", x[0].split([1, 7, 4])))
    assert got == pytest.approx(module(x, leaky_state(1))[0][0].detach().numpy(), abs=1e-5)
    assert local.model("m").recipe["batched"]


def test_a_length_that_stays_fixed_is_reported_and_its_windows_may_overlap(tmp_path, capsys):
    example = torch.randn(2, 3, 4), leaky_state(2)
    publish(Leaky(centred=True), example, "m", models=tmp_path, context={"x": 1})
    said = capsys.readouterr().err
    assert "the example's length of 3" in said and "takes x float32 [2, 4]" in said
    assert "streams start from zeros" in said


@pytest.mark.parametrize("name", ["Mamba", "Rwkv"])
def test_the_documented_transformers_models_publish_and_batch(tmp_path, monkeypatch, name):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(
        vocab_size=20, hidden_size=8, num_hidden_layers=2
    )
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
    blocks = (ROOT / "docs/importing.md").read_text().split("```py\n")
    (code,) = [one.partition("```")[0] for one in blocks if f"class {name}(" in one]
    monkeypatch.chdir(tmp_path)
    exec(code, {"model": model, "torch": torch, "publish": publish})
    local, ids = Local("models"), torch.randint(20, (1, 6))
    assert local.model(name.lower()).recipe["batched"]
    updates = local.stream(name.lower(), [{"ids": one.numpy()} for one in ids[0].split([1, 3, 2])])
    got = np.concatenate([one.arrays()["output"] for one in finals(updates)])
    assert got == pytest.approx(model(ids).logits[0].detach().numpy(), abs=1e-4)


def test_int8_that_drifts_over_a_long_stream_is_refused():
    """The state's gain rounds from just under 1 to 1, which a short sample would not show."""
    text = "(float[?, 64] x, float[?, 64] h) => (float[?, 64] y, float[?, 64] hn) { kept = MatMul(h, w) hn = Add(kept, x) y = Identity(hn) }"  # fmt: skip
    model, gains = onnx.parser.parse_model(HEAD + text), np.eye(64, dtype=np.float32) * 0.994
    gains[0] = np.arange(64) > 0  # the largest weight of each column, on an input that stays zero
    model.graph.initializer.append(onnx.numpy_helper.from_array(gains, "w"))
    said, sample = [], {"x": np.float32([np.arange(64) > 0] * 2)}
    bundle = import_model(model, Hints(state={"h": "hn"}), said.append, sample)
    assert not bundle.manifest.int8 and "int8 errs by" in said[0]


class Counting(nn.Module):
    """A cell with no time axis, whose state has a counter with no batch axis."""

    def forward(self, x, state):
        total, count = state[0] + x, state[1] + 1
        return total / count, (total, count)


def test_a_cell_with_a_shared_counter_is_served_unbatched(tmp_path, capsys):
    example = torch.randn(2, 3), (torch.zeros(2, 3), torch.zeros((), dtype=torch.int64))
    publish(Counting(), example, "m", models=tmp_path)
    assert "unbatched: an input has no batch axis" in capsys.readouterr().err
    means = streamed(Local(tmp_path), "x", np.float32([[2, 4, 6], [0, 0, 0]]))
    assert [one.tolist() for one in means] == [[2, 4, 6], [1, 2, 3]]
