"""PyTorch, the portable graph and its optimised forms all compute the same thing."""

import copy
import dataclasses

import numpy as np
import onnx
import pytest
import torch

from fixtures.environment import ROOT
from fixtures.models import CELLS, TAGGERS
from recurra.core.errors import TrainingFailed
from recurra.export.from_torch import export_graph, round_to_half
from recurra.export.spec import GraphSpec
from recurra.export.verify import SHAPES, verify
from recurra.nn.stack import RecurrentStack
from recurra.runtime.builder import Builder
from recurra.runtime.device import Device
from recurra.runtime.optimize import fused_lstm
from recurra.runtime.optimize.recurrent import optimize
from recurra.runtime.session import Graph


def portable(store, name):
    files = store.read(name, 1).files
    return onnx.load_from_string(files.get("step.onnx") or files["whole.onnx"])


def run(model, spec, inputs):
    feed = {name: value.numpy() for name, value in zip(spec.inputs, inputs, strict=True)}
    return Graph(model, Device()).run(spec.outputs, feed)


@pytest.mark.parametrize("name", TAGGERS)
def test_graphs_match_pytorch_at_untraced_shapes(store, trainables, name):
    (spec,) = trainables[name].graphs().values()
    for time, batch in SHAPES:
        inputs = spec.sample(time, batch)
        logits = run(portable(store, name), spec, inputs)[0]
        np.testing.assert_allclose(logits, spec.module(*inputs)[0].detach(), atol=1e-5)


@pytest.mark.parametrize("name", TAGGERS)
def test_graphs_are_portable(store, name):
    model = portable(store, name)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    operator = name.split("-")[0].removeprefix("bi").upper()
    recurrent = [node for node in model.graph.node if node.op_type == operator]
    assert len(recurrent) == 2
    assert not any(a.name == "layout" and a.i for node in recurrent for a in node.attribute)
    assert str(ROOT).encode() not in model.SerializeToString()


def test_the_fused_int8_lstm_keeps_its_scale_beside_a_row_at_the_activations_peaks():
    """The second row's cell climbs to where tanh passes 1, with its output gate where sigmoid does."""
    rng, hidden = np.random.default_rng(0), 6
    inward, recurrent = (
        rng.normal(0, 0.5, (1, 4 * hidden, n)).astype(np.float32) for n in (2, hidden)
    )
    bias, unit = np.zeros((1, 8 * hidden), np.float32), np.arange(4) * hidden
    inward[0, unit], recurrent[0, unit] = [[0, 0]] * 3 + [[1, 0]], 0
    bias[0, unit] = 30, fused_lstm.peak("Sigmoid", 14, 20), 30, 0
    b = Builder(map(str, range(999)), int8=True)
    b.rename(fused_lstm.fused_lstm(b, "x", "lengths", inward, recurrent, bias), "y")
    value = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        b.nodes,
        "g",
        [value("x", 1, None), value("lengths", 6, None)],
        [value("y", 1, None)],
        b.constants,
    )
    opsets = [onnx.helper.make_opsetid(*one) for one in (("", 18), ("com.microsoft", 1))]
    graph = Graph(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), Device())
    x = rng.uniform(-1, 1, (1500, 2, 2)).astype(np.float32)
    x[:, 1, 0] = 0.01
    (together,), (alone,) = (
        graph.run(["y"], {"x": x[:, :n], "lengths": np.int32([1500] * n)}) for n in (2, 1)
    )
    assert together[:, 0, 1, 0].max() > 1 and np.array_equal(together[:, :, :1], alone)


class Whole(torch.nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, x, lengths):
        return (self.stack.whole(x, lengths),)


@pytest.mark.parametrize("cell", CELLS)
def test_both_directions_equal_pytorchs_own_and_padding_never_leaks(cell):
    torch.manual_seed(0)
    stack = RecurrentStack(cell, 3, 4, 1, bidirectional=True)
    builtin = getattr(torch.nn, cell.upper())(3, 4, bidirectional=True)
    builtin.load_state_dict(
        {
            key + suffix: value
            for direction, suffix in zip(stack.layers[0].directions, ["", "_reverse"], strict=True)
            for key, value in direction.state_dict().items()
        }
    )
    lengths, x = torch.tensor([2, 5, 1], dtype=torch.int32), torch.randn(5, 3, 3)
    x[torch.arange(5)[:, None] >= lengths] = 1e6
    spec = GraphSpec(
        Whole(stack),
        {"x": {0: "time", 1: "batch"}, "lengths": {0: "batch"}},
        ["y"],
        lambda time, batch: (torch.randn(time, batch, 3), torch.full((batch,), time).int()),
    )
    model = onnx.load_from_string(export_graph(spec))
    forms = [model, optimize(model, one_step=False, int8=False)]
    for y in [
        stack.whole(x, lengths).detach(),
        *(run(form, spec, (x, lengths))[0] for form in forms),
    ]:
        for row, length in enumerate(lengths):
            expected = builtin(x[:length, row])[0].detach()
            np.testing.assert_allclose(y[:length, row], expected, atol=1e-5)


def test_the_forget_gate_starts_open():
    lstm = RecurrentStack("lstm", 3, 4, 1).layers[0].directions[0]
    assert (lstm.bias_ih_l0 + lstm.bias_hh_l0)[4:8].tolist() == [1, 1, 1, 1]


def test_a_graph_of_another_equation_is_refused_and_left_unoptimised(store, trainables):
    model = portable(store, "gru-tagger")
    for node in model.graph.node:
        if node.op_type == "GRU":
            node.attribute.append(onnx.helper.make_attribute("clip", 0.1))
    with pytest.raises(TrainingFailed, match="differs from PyTorch"):
        verify(trainables["gru-tagger"].graphs()["step"], model)
    assert "GRU" in [node.op_type for node in optimize(model, one_step=True, int8=True).graph.node]


def test_half_weights_halve_the_file(trainables, store):
    spec = trainables["bilstm-tagger"].graphs()["whole"]
    spec = dataclasses.replace(spec, module=copy.deepcopy(spec.module))
    round_to_half(spec.module)
    assert len(export_graph(spec)) < 0.55 * len(store.read("bilstm-tagger", 1).files["whole.onnx"])


@pytest.mark.parametrize(
    "name", ["lstm-tagger", "gru-tagger", "lstm-lookahead-tagger", "gru-lookahead-tagger"]
)
def test_int8_has_7_bit_weights_and_holds_at_saturated_states(store, trainables, name):
    spec, model = trainables[name].graphs()["step"], portable(store, name)
    small = optimize(model, one_step=True, int8=True)
    weights = [t for t in small.graph.initializer if t.data_type == onnx.TensorProto.INT8]
    assert {np.abs(onnx.numpy_helper.to_array(tensor)).max() for tensor in weights} == {63}
    assert not any("Dynamic" in node.op_type for node in small.graph.node)
    x, state = spec.sample(1, 64)
    inputs = x, state.sign() * 0.999
    np.testing.assert_allclose(
        run(small, spec, inputs)[-1], run(model, spec, inputs)[-1], atol=0.06
    )
