"""Finding an outside model's state by its graph's structure."""

import io
import tomllib
import warnings
from functools import cache
from itertools import product

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper
from packaging.requirements import Requirement
from torch import nn

from fixtures.environment import ROOT
from fixtures.results import finals
from recurra.catalog.local import Local
from recurra.cli import importing as cli
from recurra.core.errors import BadInput
from recurra.core.limits import MAX_STATE_BYTES
from recurra.export.modules import publish
from recurra.export.outside import importing

HEAD = '<ir_version: 8, opset_import: ["": 16]> g '
FEATURES, HIDDEN, CHUNK_STEPS = 3, 4, 2
EXPORTERS = "torchscript", "dynamo"


@pytest.fixture
def run_import(tmp_path, capsys):
    """Run `recurra import` in this process, and return what it says."""

    def run(model, *state, **options):
        model = onnx.parser.parse_model(HEAD + model) if isinstance(model, str) else model
        onnx.save(model, tmp_path / "m.onnx")
        capsys.readouterr()
        cli.command(
            str(tmp_path / "m.onnx"), "m", list(state), store=str(tmp_path / "models"), **options
        )
        return capsys.readouterr().err

    return run


@pytest.fixture
def streamed(tmp_path):
    """Stream chunks through the imported model, and return its first output for each."""

    def run(chunks):
        local = Local(tmp_path / "models")
        recipe = local.model("m").recipe
        (sent,), answer = recipe["inputs"], recipe["outputs"][0]
        updates = local.stream("m", [{sent["name"]: np.asarray(one)} for one in chunks])
        return np.stack([one.arrays()[answer["name"]] for one in finals(updates)])

    return run


class Stateful(nn.Module):
    """A layer or a cell that takes and returns its state, each in PyTorch's order or reversed."""

    def __init__(self, kind, reverse_arguments=False, reverse_results=False):
        super().__init__()
        torch.manual_seed(0)
        self.is_cell = issubclass(kind, nn.RNNCellBase)
        self.parts = 2 if kind in (nn.LSTM, nn.LSTMCell) else 1
        self.core = kind(FEATURES, HIDDEN, **{} if self.is_cell else {"batch_first": True})
        self.head = nn.Linear(HIDDEN, HIDDEN)  # so that the answer has the state's shape too
        self.argument_step = -1 if reverse_arguments else 1
        self.result_step = -1 if reverse_results else 1

    def forward(self, *arguments):
        x, *state = arguments[:: self.argument_step]
        result = self.core(x, tuple(state) if self.parts == 2 else state[0])
        state = result if self.is_cell else result[1]
        state = state if self.parts == 2 else (state,)
        return self.head(state[0] if self.is_cell else result[0]), *state[:: self.result_step]

    def example(self):
        x = torch.zeros(1, FEATURES) if self.is_cell else torch.zeros(1, CHUNK_STEPS, FEATURES)
        shape = (1, HIDDEN) if self.is_cell else (1, 1, HIDDEN)
        return (x, *(torch.zeros(shape) for _ in range(self.parts)))[:: self.argument_step]

    def whole(self, chunks):
        """Return the answers for the whole sequence, with no use of `forward`'s order."""
        if not self.is_cell:
            return self.head(self.core(chunks.flatten(0, 1)[None])[0])
        state, hidden = None, []
        for x in chunks:
            state = self.core(x[None], state)
            hidden.append(state[0] if self.parts == 2 else state)
        return self.head(torch.cat(hidden))


class Stateless(nn.Module):
    """The simplest module to export: its layers' state is neither an argument nor a result."""

    def __init__(self, kind, last_only=False, convolved=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv1d(FEATURES, FEATURES, 3, padding=1) if convolved else None
        self.core, self.last_only = kind(FEATURES, HIDDEN, batch_first=True, **options), last_only

    def forward(self, x):
        if self.convolution:
            x = self.convolution(x.transpose(1, 2)).transpose(1, 2)
        y, _ = self.core(x)
        return y[:, -1] if self.last_only else y

    def example(self):
        return (torch.zeros(1, CHUNK_STEPS, FEATURES),)


class Unrolled(nn.Module):
    """A cell in a Python loop, which an export unrolls."""

    def __init__(self, kind):
        super().__init__()
        self.core = kind(FEATURES, HIDDEN)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.core(step, state)
        return state[0] if isinstance(state, tuple) else state

    def example(self):
        return (torch.zeros(1, 3, FEATURES),)


def exported(module, exporter, **options):
    """Export with the exporter's defaults, so with the names that it makes up."""
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            program = torch.onnx.export(module.eval(), module.example(), verbose=False, **options)
            return program.model_proto
        file = io.BytesIO()
        torch.onnx.export(module.eval(), module.example(), file, dynamo=False, **options)
        return onnx.load_from_string(file.getvalue())


def assert_close(got, wanted):
    wanted = wanted.detach().numpy() if isinstance(wanted, torch.Tensor) else wanted
    np.testing.assert_allclose(got.ravel(), wanted.ravel(), atol=1e-5)


@pytest.mark.parametrize(
    "exporter, kind, reverse_arguments, reverse_results",
    [
        *product(EXPORTERS, [nn.LSTM, nn.LSTMCell], [False, True], [False, True]),
        *product(["torchscript"], [nn.GRU, nn.GRUCell, nn.RNNCell], [False, True], [False]),
        ("dynamo", nn.GRU, False, False),
        ("dynamo", nn.GRUCell, True, False),
    ],
)
def test_a_pytorch_export_streams_as_its_module_runs_whole(
    run_import, streamed, exporter, kind, reverse_arguments, reverse_results
):
    module = Stateful(kind, reverse_arguments, reverse_results)
    run_import(exported(module, exporter), "auto")
    chunks = torch.randn(6, FEATURES) if module.is_cell else torch.randn(6, CHUNK_STEPS, FEATURES)
    assert_close(streamed(chunks), module.whole(chunks))


@cache
def misnamed_lstm():
    """Return an LSTM whose results are named as if they were in the other order."""
    names = {"input_names": ["x", "h", "c"], "output_names": ["y", "c_out", "h_out"]}
    return exported(Stateful(nn.LSTM), "torchscript", **names)


def test_names_do_not_decide_the_pairs(run_import):
    assert "state: h=c_out, c=h_out\n" in run_import(misnamed_lstm(), "auto")
    with pytest.raises(BadInput, match=r"add --state h=c_out --state c=h_out \(or"):
        run_import(misnamed_lstm())


def test_pairs_that_the_graph_contradicts_are_refused(run_import):
    with pytest.raises(BadInput, match="the next value of h is c_out"):
        run_import(misnamed_lstm(), "h=h_out", "c=c_out")
    assert "takes x float32 [2, 3]\n" in run_import(misnamed_lstm(), "h=c_out", "c=h_out")


# As tf2onnx converts a Keras LSTM with `initial_state` and `return_state`: a native node...
KERAS_NODE = """(float[?, ?, 3] input_1, float[?, 4] input_2, float[?, 4] input_3)
=> (float[?, ?, 4] lstm, float[?, 4] lstm_2, float[?, 4] lstm_1)
<int64[1] zero = {0}, int64[1] one = {1}> {
    x = Transpose<perm = [1, 0, 2]>(input_1)
    h0 = Unsqueeze(input_2, zero)
    c0 = Unsqueeze(input_3, zero)
    y, h, c = LSTM<hidden_size = 4>(x, W, R, "", "", h0, c0)
    steps = Squeeze(y, one)
    lstm = Transpose<perm = [1, 0, 2]>(steps)
    lstm_1 = Squeeze(h, zero)
    lstm_2 = Squeeze(c, zero)
}"""
# ...or a loop around the cell.
KERAS_LOOP = """(float[?, ?, 3] input_1, float[?, 4] input_2, float[?, 4] input_3)
=> (float[?, ?, 4] lstm, float[?, 4] lstm_2, float[?, 4] lstm_1) <int64 zero = {0}> {
    x = Transpose<perm = [1, 0, 2]>(input_1)
    shape = Shape(x)
    count = Gather(shape, zero)
    lstm_1, lstm_2, steps = Loop(count, "", input_2, input_3) <
        body = step (int64 t, bool go, float[?, 4] h, float[?, 4] c)
        => (bool again, float[?, 4] h1, float[?, 4] c1, float[?, 4] each) {
            again = Identity(go)
            xt = Gather(x, t)
            wx = MatMul(xt, kernel)
            uh = MatMul(h, recurrent_kernel)
            z = Add(wx, uh)
            zi, zf, zg, zo = Split<axis = 1>(z)
            i = Sigmoid(zi)
            f = Sigmoid(zf)
            g = Tanh(zg)
            o = Sigmoid(zo)
            kept = Mul(f, c)
            new = Mul(i, g)
            c1 = Add(kept, new)
            squashed = Tanh(c1)
            h1 = Mul(o, squashed)
            each = Identity(h1)
        }
    >
    lstm = Transpose<perm = [1, 0, 2]>(steps)
}"""


def keras(text):
    """Return the graph with an `nn.LSTM`'s weights, and that layer."""
    torch.manual_seed(0)
    model, layer = onnx.parser.parse_model(HEAD + text), nn.LSTM(FEATURES, HIDDEN, bias=False)
    w, u = (weight.detach().numpy() for weight in layer.parameters())
    onnx_order = np.arange(4 * HIDDEN).reshape(4, HIDDEN)[[0, 3, 1, 2]].ravel()
    weights = {"kernel": w.T, "recurrent_kernel": u.T}
    if "LSTM" in text:
        weights = {"W": w[None, onnx_order], "R": u[None, onnx_order]}
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    return model, layer


@pytest.mark.parametrize("text", [KERAS_NODE, KERAS_LOOP], ids=["node", "loop"])
def test_a_keras_graph_streams_as_the_layer_runs_whole(run_import, streamed, text):
    (model, layer), x = keras(text), torch.randn(12, FEATURES)
    with pytest.raises(BadInput, match="add --state input_2=lstm_1 --state input_3=lstm_2 "):
        run_import(model)
    run_import(model, "auto")
    assert_close(streamed(x.split(3)), layer(x)[0])


def test_a_loop_that_starts_from_constants_has_its_state_exposed(run_import, streamed):
    text = KERAS_LOOP.replace(", float[?, 4] input_2, float[?, 4] input_3", "")
    text = text.replace(", float[?, 4] lstm_2, float[?, 4] lstm_1", "")
    starts = "float[1, 4] input_2 = {1, 0, 0, -1}, float[1, 4] input_3 = {0, 2, 2, 0}, "
    (model, layer), x = keras(text.replace("<int64", f"<{starts}int64")), torch.randn(12, FEATURES)
    with pytest.raises(BadInput, match="its Loop has no state input"):
        run_import(model)
    run_import(model, "auto")
    initial = torch.tensor([[1.0, 0, 0, -1]]), torch.tensor([[0.0, 2, 2, 0]])
    assert_close(streamed(x.split(3)), layer(x, initial)[0])


@pytest.mark.parametrize(
    "exporter, kind, options",
    [
        ("torchscript", nn.LSTM, {"num_layers": 2}),
        ("torchscript", nn.GRU, {"last_only": True}),
        ("torchscript", nn.RNN, {}),
        ("dynamo", nn.LSTM, {"num_layers": 2}),
        ("dynamo", nn.GRU, {"last_only": True}),
    ],
)
def test_an_export_with_no_state_inputs_is_refused_or_has_its_state_exposed(
    run_import, streamed, tmp_path, exporter, kind, options
):
    model = exported(module := Stateless(kind, **options), exporter)
    with pytest.raises(BadInput, match="would forget everything at each chunk; add --state auto"):
        run_import(model)
    chunks = torch.randn(6, CHUNK_STEPS, FEATURES)
    assert "each chunk starts afresh" in run_import(model, "none")
    assert_close(streamed(chunks), module(chunks))
    run_import(model, "auto")
    whole = module.core(chunks.flatten(0, 1))[0]
    assert_close(streamed(chunks), whole[1::CHUNK_STEPS] if module.last_only else whole)
    assert Local(tmp_path / "models").model("m").recipe["batched"]


FREE_TIME = {"input_names": ["x"], "dynamic_axes": {"x": {1: "time"}}}


@pytest.mark.parametrize("options", [{}, FREE_TIME], ids=["fixed", "free"])
def test_state_is_not_exposed_where_a_stream_would_not_equal_the_whole(run_import, options):
    model = exported(Stateless(nn.GRU, convolved=True), "torchscript", **options)
    with pytest.raises(BadInput, match="would not equal the whole sequence"):
        run_import(model, "auto")


def test_a_bidirectional_model_has_no_state_to_keep(run_import):
    model = exported(Stateless(nn.LSTM, bidirectional=True), "torchscript")
    assert "gives" in run_import(model)
    with pytest.raises(BadInput, match="the graph shows no state"):
        run_import(model, "auto")


@pytest.mark.parametrize("state", [[], ["auto"]])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_an_unrolled_cell_is_refused(run_import, kind, state):
    with pytest.raises(BadInput, match="state that import cannot reach"):
        run_import(exported(Unrolled(kind), "torchscript"), *state)


@pytest.mark.parametrize("state", [[], ["auto"]])
def test_pairs_that_the_graph_leaves_ambiguous_are_listed(run_import, state):
    text = """(float[?, 1] x, float[?, 2] a, float[?, 2] b)
    => (float[?, 3] y, float[?, 2] p, float[?, 2] q) {
        p = Max(a, b, x)
        q = Min(a, b, x)
        both = Mul(p, q)
        y = Concat<axis = 1>(both, x)
    }"""
    with pytest.raises(BadInput, match=r"candidates are a=p\|q, b=p\|q\. Name every pair"):
        run_import(text, *state)
    assert "takes x float32 [1]\n" in run_import(text, "a=q", "b=p")


@pytest.mark.parametrize("past", ["Identity(b)", "Softmax(b)"])
def test_a_cell_whose_input_is_as_wide_as_its_state_is_not_guessed_at(run_import, past):
    text = f"""(float[?, 2] a, float[?, 2] b) => (float[?, 2] p)
    <float[2, 2] w = {{1, 2, 3, 4}}, float[2, 2] u = {{4, 3, 2, 1}}> {{
        h = {past}
        wx = MatMul(a, w)
        uh = MatMul(h, u)
        z = Add(wx, uh)
        p = Tanh(z)
    }}"""
    with pytest.raises(BadInput, match=r"candidates are a=p, b=p\."):
        run_import(text, "auto")


def test_a_sliding_window_is_state_whatever_its_name(run_import, streamed):
    text = """(float[?, 2] a, float[?, 2] b) => (float[?, 1] p, float[?, 2] q)
    <int64[1] one = {1}, int64[1] start = {2}, int64[1] end = {4}> {
        window = Concat<axis = 1>(b, a)
        p = ReduceSum(window, one)
        q = Slice(window, start, end, one)
    }"""
    with pytest.raises(BadInput, match="add --state b=q "):
        run_import(text)
    run_import(text, "auto")
    assert streamed(np.float32([[1, 2], [10, 20], [0, 0]])).ravel().tolist() == [3, 33, 30]


@pytest.mark.parametrize(
    "nodes", ["y = Add(a, b)", "s = Sigmoid(a) scaled = Mul(s, two) y = Add(scaled, b)"]
)
def test_a_sum_of_inputs_is_not_state(run_import, nodes):
    text = f"(float[?, 2] a, float[?, 2] b) => (float[?, 2] y) <float two = {{2}}> {{ {nodes} }}"
    assert "takes a float32 [2], b float32 [2]\n" in run_import(text)


@pytest.mark.parametrize("over", [0, 1])
def test_import_says_when_the_state_is_too_large_to_resume(run_import, over):
    size = MAX_STATE_BYTES // 4 + over
    text = f"""(float[?, 1] x, float[?, {size}] h) => (float[?, 1] y, float[?, {size}] hn) {{
        hn = Add(h, x)
        y = Identity(x)
    }}"""
    assert ("resume_timeout_s=0" in run_import(text, "h=hn")) == bool(over)


def test_publish_says_so_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(importing, "MAX_STATE_BYTES", 4 * HIDDEN - 1)
    example = torch.zeros(5, 2, FEATURES), torch.zeros(1, 2, HIDDEN)
    publish(nn.GRU(FEATURES, HIDDEN), example, "m", models=tmp_path)
    assert "each has 16 bytes of state" in capsys.readouterr().err


def test_a_constant_may_choose_a_branch_that_has_weights(run_import, streamed):
    """ONNX Runtime 1.25 to 1.27 cannot load this, so the package must not allow them."""
    ones = ", ".join(["1"] * 64)
    text = f"""(float[?, 64] x, bool on) => (float[?, 64] y) {{
        y = If(on) <
            then_branch = yes () => (float[?, 64] a) <float[64] w = {{{ones}}}> {{
                negated = Neg(w)
                a = Add(x, negated)
            }},
            else_branch = no () => (float[?, 64] b) {{ b = Identity(x) }}
        >
    }}"""
    run_import(text, constants=["on=true"])
    assert streamed([np.zeros(64, np.float32)]).tolist() == [[-1] * 64]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (runtime,) = [one for one in map(Requirement, extras["cpu"]) if one.name == "onnxruntime"]
    assert not list(runtime.specifier.filter(["1.25.1", "1.26.0", "1.27.0"]))
