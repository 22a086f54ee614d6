"""Every node that CUDA would be given has a kernel there, for its types."""

import onnx.parser
import pytest

from fixtures.cuda_graphs import every_graph, typed_nodes
from fixtures.sherpa_models import TINY_MODELS
from recurra.store.store import Store

FLOATS = {"float16", "float", "double"}
INDEX = {"int32", "int64"}
NUMBERS = FLOATS | INDEX
ANY = NUMBERS | {"bool"}
# The kernels that serve opsets 13 to 18, for the operators and types that we might use. From the section
# on CUDA of ONNX Runtime's docs/OperatorKernels.md, at commit 008eeb96a1e2. Look up there any
# operator that is missing here.
KERNELS = {
    **{name: {"T": NUMBERS} for name in ("Abs", "Add", "Sub", "Mul", "Div", "Max", "Min", "Neg", "ReduceMax", "ReduceSum")},
    **{name: {"T": FLOATS} for name in ("ArgMax", "Conv", "Erf", "Exp", "Gemm", "Log", "LogSoftmax", "MatMul", "ReduceMean", "Relu", "Sigmoid", "Softmax", "Sum", "Tanh")},
    **{name: {"T": ANY} for name in ("Concat", "Expand", "Flatten", "Reshape", "ReverseSequence", "ScatterND", "Split", "Squeeze", "Transpose", "Unsqueeze")},
    **{name: {"T": ANY, "Tind": INDEX} for name in ("Gather", "GatherElements", "ScatterElements", "Slice")},
    **{name: {"T": FLOATS, "T1": {"int32"}} for name in ("GRU", "LSTM", "RNN")},
    **{name: {"T": NUMBERS, "T1": {"bool"}} for name in ("GreaterOrEqual", "Less", "LessOrEqual")},
    "Cast": {"T1": ANY, "T2": ANY},
    "Clip": {"T": FLOATS | {"int64"}},
    "Constant": {"T": ANY},  # it becomes an initializer
    "ConstantOfShape": {"T1": {"int64"}, "T2": ANY},
    "CumSum": {"T": NUMBERS, "T2": INDEX},
    "GatherND": {"T": ANY - {"int32"}},
    "Equal": {"T": ANY, "T1": {"bool"}},
    "If": {"B": {"bool"}, "V": ANY},
    "Identity": {"T": ANY, "V": ANY},
    "LayerNormalization": {"T": FLOATS, "U": {"float"}},
    "Pad": {"T": FLOATS | {"bool"}},
    "Pow": {"T": NUMBERS, "T1": NUMBERS},
    "Range": {"T": NUMBERS - {"float16"}},
    "Scan": {"V": ANY},
    "Shape": {"T": ANY, "T1": {"int64"}},
    "Tile": {"T": NUMBERS, "T1": {"int64"}},
    "Where": {"B": {"bool"}, "T": NUMBERS},
    "TopK": {"T": NUMBERS, "I": {"int64"}},
}  # fmt: skip


def faults(model):
    opsets = [one.version for one in model.opset_import if not one.domain]
    assert opsets in ([18], [16], [13])  # the last two are of imported models
    for node, types in typed_nodes(model):
        allowed = KERNELS.get(node.op_type, {})
        if (
            any(kind not in allowed.get(name, ()) for name, kind in types if "(" not in name)
            or not allowed
        ):
            yield node.op_type
        given = {one.name: one.i for one in node.attribute}
        # With any other attribute, the provider hands a recurrent node to the CPU.
        plain = given.keys() <= {"hidden_size", "direction", "linear_before_reset"}
        if node.op_type in ("GRU", "LSTM", "RNN") and not (
            plain and given.get("linear_before_reset", 0) == (node.op_type == "GRU")
        ):
            yield f"{node.op_type} with {sorted(given)}"


def test_every_graph_has_its_kernels(store, sherpa_store):
    (recognisers,) = set(map(sherpa_store, TINY_MODELS))
    models = [model for model, _ in every_graph(store, Store(recognisers))]
    assert len(models) > 35
    assert [fault for model in models for fault in faults(model)] == []


@pytest.mark.parametrize(
    "inputs, node, fault",
    [
        ("int32[2] a, int64[1, 1] b", "y = GatherND(a, b)", "GatherND"),
        ("float[1, 4, 1] a", "y = DFT(a)", "DFT"),
        (
            "float[1, 1, 1] a, float[1, 3, 1] b",
            "y = GRU<hidden_size = 1>(a, b, b)",
            "GRU with ['hidden_size']",
        ),
    ],
)
def test_the_check_finds_what_is_known_to_have_none(inputs, node, fault):
    text = (
        f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => (z) {{ {node} z = Identity(y) }}'
    )
    assert list(faults(onnx.parser.parse_model(text))) == [fault]
