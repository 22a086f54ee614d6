"""Each graph pass against the untouched graph."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic

from recurra.audio import imported
from recurra.audio.imported import ImportedModel
from recurra.core.errors import DamagedModel
from recurra.runtime.device import Device
from recurra.runtime.loader import has_int8
from recurra.runtime.optimize.editable import graphs
from recurra.runtime.optimize.passes import PASSES, apply, calibrate, choose_passes, usable
from recurra.runtime.session import Graph
from recurra.store.store import Store


def model_of(shape, body, opset=13, **weights):
    """Make a model from `x` [batch, *shape] to `y`. A tuple stands for random weights."""
    head = f'<ir_version: 8, opset_import: ["": {opset}]> g (float[n, {str(shape)[1:-1]}] x)'
    model = onnx.parser.parse_model(f"{head} => (float[] y) {{ {body} }}")
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = rng.uniform(-0.2, 0.2, value).astype(np.float32)
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def random_input(model, batch=5):
    shape = [dim.dim_value or batch for dim in model.graph.input[0].type.tensor_type.shape.dim]
    return np.random.default_rng(batch).normal(size=shape).astype(np.float32)


def run(model, x):
    return Graph(model, Device()).run(["y"], {"x": x})[0]


def operators(model):
    return [node.op_type for graph in graphs(model.graph) for node in graph.node]


def checked(model, *names, atol=1e-5, x=None):
    """Apply passes, and check the result on a batch and on one stream."""
    untouched, faster = model.SerializeToString(), apply(model, names)
    assert model.SerializeToString() == untouched
    x = random_input(model) if x is None else x
    for part in x, x[:1]:
        np.testing.assert_allclose(run(faster, part), run(model, part), atol=atol, rtol=1e-6)
    return faster


def assert_independent_of_batch_mates(model):
    x = random_input(model)
    x[1] *= 100
    np.testing.assert_array_equal(run(model, x), np.concatenate([run(model, r[None]) for r in x]))


def test_constants_are_folded_with_the_batch_left_free():
    body = """s = Shape(x) n = Gather(s, first) w = Gather(s, second) half = Div(w, two)
        target = Concat<axis = 0>(two, n, half) r = Reshape(x, target)
        scale = Cast<to = 1>(w) y = Mul(r, scale)"""
    faster = checked(model_of([6], body, first=[0], second=[1], two=[2]), "fold_constants")
    assert operators(faster) == ["Reshape", "Mul"]


@pytest.mark.parametrize(
    "count",
    [
        "s = Shape(x) n = Gather(s, zero) k = Min(n, two)",
        "s = Shape(x) n = Gather(s, zero) k = Max(n, four)",
        "r = Relu(x) found = NonZero(r) k = Size(found)",
    ],
)
def test_a_value_that_only_seems_constant_is_not_folded(count):
    body = f"{count} scale = Cast<to = 1>(k) y = Mul(x, scale)"
    checked(model_of([6], body, zero=0, two=2, four=4), "fold_constants")


SOFTPLUS = {
    "guarded": "e = Exp(z) p = Add(one, e) l = Log(p) c = Cast<to = 1>(l) over = Equal(c, inf)"
    " s = Where(over, z, c)",
    "stable": "m = Max(zero, z) d = Sub(zero, z) a = Abs(d) g = Neg(a) e = Exp(g) p = Add(one, e)"
    " l = Log(p) s = Add(m, l)",
    "zeros_like": "shape = Shape(x) o = ConstantOfShape(shape) m = Max(o, z) d = Sub(o, z)"
    " a = Abs(d) g = Neg(a) e = Exp(g) p = Add(e, one) l = Log(p) s = Add(m, l)",
    "operator": "s = Softplus(z)",
}
NUMBERS = {"zero": 0.0, "one": 1.0, "four": 4.0, "inf": np.inf, "slope": 0.08, "offset": 0.035}


@pytest.mark.parametrize("form", SOFTPLUS)
@pytest.mark.parametrize("name, atol", [("softplus", 1e-6), ("coarse_softplus", 1.3e-3)])
def test_swoosh_is_matched_however_it_is_written(form, name, atol):
    body = f"z = Sub(x, four) {SOFTPLUS[form]} t = Mul(x, slope) u = Sub(s, t) y = Sub(u, offset)"
    x = np.float32([np.linspace(-20, 20, 999), np.linspace(-300, 300, 999)])
    faster = checked(model_of([999], body, **NUMBERS), name, atol=atol, x=x)
    assert not {"Log", "Softplus"} & {*operators(faster)}


def test_another_function_with_a_logarithm_is_left_alone():
    model = model_of([9], "a = Abs(x) p = Add(a, one) y = Log(p)", one=1.0)
    assert apply(model, ["softplus"]) is model


@pytest.mark.parametrize(
    "layer, w, left",
    [
        ("p = MatMul(v, w) q = Add(b, p)", (4, 4), ["MatMul", "Add"]),
        ("q = Conv(v, w, b)", (4, 4, 3), ["Conv"]),
        ("q = Conv<pads = [1, 1]>(v, w, b)", (4, 4, 3), ["Mul", "Add", "Conv"]),
    ],
)
def test_scalars_are_folded_into_a_product(layer, w, left):
    body = f"u = Mul(x, factor) v = Add(shift, u) {layer} y = Add(q, shift)"
    model = model_of([4, 4], body, w=w, b=(4,), factor=3.0, shift=0.5)
    assert operators(checked(model, "fold_affine")) == [*left, "Identity"]


@pytest.mark.parametrize("options", ["", ", pads = [3, 1], strides = [2], dilations = [2]"])
def test_a_depthwise_convolution_takes_the_batch_as_its_width(options):
    model = model_of([32, 11], f"y = Conv<group = 32{options}>(x, w, b)", w=(32, 1, 3), b=(32,))
    faster = checked(model, "depthwise_as_2d")
    assert [32, 1, 3, 1] in [one.dims for one in faster.graph.initializer]
    assert_independent_of_batch_mates(faster)


@pytest.mark.parametrize("leading", ["2, 1", "1, 2"])
def test_attention_reads_its_cache_by_strides(leading):
    body = f"""t = Transpose<perm = [1, 0, 2, 3]>(x) c = Tanh(t)
        q = Transpose<perm = [{leading}, 0, 3]>(t) k = Transpose<perm = [{leading}, 3, 0]>(c)
        v = Transpose<perm = [{leading}, 0, 3]>(c)
        s = MatMul(q, k) w = Softmax(s) y = MatMul(w, v)"""
    faster = checked(model_of([7, 2, 4], body), "strided_attention")
    assert operators(faster).count("FusedMatMul") == 2


@pytest.mark.parametrize("kept_from, rolls", [(-5, True), (1, False)])
def test_the_frames_that_stay_in_a_cache_go_straight_to_the_next_state(kept_from, rolls):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 13]>
        g (float[n, 2, 3] x, float[n, 16] state) => (float[] y, float[] next_state)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] end = {{16}},
         int64[1] from = {{{kept_from}}}, int64[1] to = {{{kept_from % 7 + 5}}},
         int64[3] shape = {{-1, 5, 3}}> {{
            other = Slice(state, zero, one, one) flat = Slice(state, one, end, one)
            stored = Reshape(flat, shape) cache = Transpose<perm = [1, 0, 2]>(stored)
            new = Transpose<perm = [1, 0, 2]>(x) y = Concat<axis = 0>(cache, new)
            latest = Slice(y, from, to, zero) back = Transpose<perm = [1, 0, 2]>(latest)
            part = Flatten(back) next_state = Concat<axis = 1>(other, part) }}"""
    )
    faster = apply(model, ["rolling_caches"])
    assert (faster is not model) == rolls
    feed = {"x": random_input(model), "state": np.arange(80, dtype=np.float32).reshape(5, 16)}
    got, wanted = (Graph(one, Device()).run(["y", "next_state"], feed) for one in (faster, model))
    np.testing.assert_equal(got, wanted)


@pytest.mark.parametrize("order, copies", [("1, 0, 2", 0), ("2, 1, 0", 1)])
def test_a_transpose_of_unit_axes_copies_nothing(order, copies):
    model = model_of([1, 4], f"t = Transpose<perm = [{order}]>(x) y = Flatten<axis = 2>(t)")
    assert operators(checked(model, "unit_transposes")).count("Transpose") == copies


def test_no_pass_assumes_a_length_for_a_free_axis():
    body = """t = Transpose<perm = [1, 0, 2]>(x) f = Flatten<axis = 2>(t)
        s = Shape(x) n = Gather(s, one) scale = Cast<to = 1>(n) y = Mul(f, scale)"""
    model = model_of([3, 4], body, one=1)
    x = random_input(model)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "time"
    checked(model, *PASSES, x=x)


def test_a_front_end_runs_a_stream_at_a_time():
    body = """c = Conv(x, w) r = Relu(c) d = Conv(r, v) s = Add(d, r)
        mean = ReduceMean<axes = [0]>(s) y = Sub(r, mean)"""
    model = model_of([1, 40, 40], body, w=(16, 1, 3, 3), v=(16, 16, 1, 1))
    outer = [node.op_type for node in checked(model, "front_end_by_stream").graph.node]
    assert outer == ["Reshape", "Scan", "Reshape", "Reshape", "ReduceMean", "Sub"]


def recurrent(operator, gates, steps):
    state = "h, h" if operator == "LSTM" else "h"
    body = f"""t = Transpose<perm = [1, 0, 2]>(x) first = Slice(t, zero, one, zero) h = Tanh(first)
        all, last = {operator}(t, w, r, b, "", {state})
        both = Add(all, last) y = Transpose<perm = [2, 0, 1, 3]>(both)"""
    weights = {"w": (1, gates * 64, 64), "r": (1, gates * 64, 64), "b": (1, gates * 128)}
    model = model_of([steps, 64], body, zero=[0], one=[1], **weights)
    model.graph.node[3].attribute.append(onnx.helper.make_attribute("hidden_size", 64))
    return model


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    "operator, gates", [("LSTM", 4), ("GRU", 3), ("GRU<linear_before_reset = 1>", 3), ("RNN", 1)]
)
def test_a_recurrent_node_is_unrolled_and_may_then_be_int8(operator, gates, steps):
    model = recurrent(operator, gates, steps)
    assert not {"LSTM", "GRU", "RNN"} & {*operators(checked(model, "unroll_recurrent"))}
    small = checked(model, "unroll_recurrent", "int8_by_row", atol=0.1)
    assert "MatMul" not in operators(small)
    assert_independent_of_batch_mates(small)


PRODUCTS = [
    ([3, 64], "p = MatMul(x, w) y = Add(b, p)", (64, 48)),
    ([64], "y = MatMul(x, w)", (64, 48)),
    ([64], "y = Gemm<transB = 1>(x, w, b)", (48, 64)),
    ([64, 2, 3], "y = Conv(x, w, b)", (48, 64, 1, 1)),
]


@pytest.mark.parametrize("shape, body, w", PRODUCTS)
@pytest.mark.parametrize("name, opset", [("by_row", 13), ("by_row", 18), ("calibrated", 13)])
def test_int8_products_are_close_and_independent_of_the_batch(shape, body, w, name, opset):
    model = model_of(shape, body, opset, w=w, b=(48,))
    assert apply(model, ["int8_calibrated"]) is model
    model = calibrate(model, [{"x": random_input(model, 50)}])
    small = checked(model, f"int8_{name}", atol=0.06)
    assert has_int8(small.graph)
    assert_independent_of_batch_mates(small)
    arrays = map(numpy_helper.to_array, small.graph.initializer)
    assert [np.abs(one).max() for one in arrays if one.dtype == np.int8] == [63]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("case", [PRODUCTS[0], PRODUCTS[3], "LSTM"])
def test_a_file_that_comes_quantised_stops_depending_on_the_batch(case, per_channel, tmp_path):
    model = recurrent(case, 4, 2) if case == "LSTM" else model_of(*case[:2], w=case[2], b=(48,))
    quantize_dynamic(model, tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True)
    given = onnx.load(tmp_path / "q.onnx")
    with pytest.raises(AssertionError):
        assert_independent_of_batch_mates(given)
    faster = checked(given, "dequantize", atol=0.06)
    assert_independent_of_batch_mates(apply(faster, PASSES))


def test_passes_are_chosen_only_if_they_change_the_graph_and_the_check_accepts_them():
    model = model_of([64], "s = Softplus(x) y = MatMul(s, w)", w=(64, 64))
    model = calibrate(model, [{"x": random_input(model)}])
    floats = ["softplus", "fold_affine"]
    assert choose_passes(model, lambda _: True, int8=False) == floats
    best = choose_passes(model, lambda _: True, int8=True)
    assert best == ["coarse_softplus", *floats, "int8_calibrated"]
    assert usable(best, int8=False) == floats
    assert usable(best, cuda=True) == []

    def refuses_fixed_scales(candidate):
        return not has_int8(candidate.graph) or "ReduceMax" in operators(candidate)

    assert choose_passes(model, refuses_fixed_scales, int8=True) == [*floats, "int8_by_row"]
    keeps_softplus = choose_passes(model, lambda one: "Softplus" in operators(one), int8=True)
    assert keeps_softplus == ["int8_by_row"]  # the ranges are those of the folded graph
    assert choose_passes(model, lambda _: 1 / 0, int8=True) == []


def test_no_int8_pass_is_chosen_for_a_graph_with_no_large_product():
    model = model_of([8], "s = Softplus(x) y = MatMul(s, w)", w=(8, 8))
    assert choose_passes(model, lambda _: True, int8=True) == ["softplus", "fold_affine"]


def test_an_unknown_pass_is_refused():
    with pytest.raises(DamagedModel, match=r"'from_the_future'.*upgrade Recurra"):
        usable(["from_the_future"])


def test_the_passes_that_make_a_zipformer_fast_match_its_makers_export(sherpa_store):
    stored = Store(sherpa_store("zipformer2-tiny")).read("zipformer2-tiny", 1)
    names = ImportedModel.model_validate_json(stored.files[imported.FILE]).passes["encoder"]
    assert {*names} >= {
        *("fold_constants", "rolling_caches", "strided_attention", "softplus", "fold_affine"),
        *("depthwise_as_2d", "unit_transposes", "front_end_by_stream"),
    }
    faster = apply(onnx.load_from_string(stored.files["encoder.onnx"]), names)
    assert "Log" not in operators(faster)
