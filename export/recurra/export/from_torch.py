"""Export a PyTorch module as a portable ONNX graph."""

import inspect
import logging
import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxscript import optimizer

from recurra.export.spec import GraphSpec
from recurra.export.verify import verify
from recurra.nn.stack import OPSET

# Two different sizes above 1, or the exporter would take them for equal or constant.
_TRACED_TIME, _TRACED_BATCH = 7, 4
_SMALLEST_HALVED = 64


def round_to_half(module: torch.nn.Module) -> None:
    """Round the weights to float16 values, which `export_graph` stores in half the room."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(parameter.half())


def export_graph(spec: GraphSpec) -> bytes:
    """Export a module with dynamic axes, verify it against PyTorch, and return the ONNX file."""
    free = {axis: torch.export.Dim(axis) for axes in spec.inputs.values() for axis in axes.values()}
    shapes = [{at: free[axis] for at, axis in axes.items()} for axes in spec.inputs.values()]
    (first, *_) = inspect.signature(spec.module.forward).parameters.values()
    starred = first.kind is first.VAR_POSITIONAL
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's notes on its own internals
        program = torch.onnx.export(
            spec.module.eval(),
            spec.sample(_TRACED_TIME, _TRACED_BATCH),
            input_names=list(spec.inputs),
            output_names=list(spec.outputs),
            dynamic_shapes=([tuple(shapes)] if starred else shapes) if free else None,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # Reordering the gates is work on constants. Fold it, however large they are.
    optimizer.optimize(program.model, input_size_limit=2**31, output_size_limit=2**31)
    model = program.model_proto
    _strip_metadata(model.graph)
    _store_halves(model.graph)
    onnx.checker.check_model(model)
    verify(spec, model)
    return bytes(model.SerializeToString())


def _strip_metadata(graph: onnx.GraphProto) -> None:
    """Remove the exporter's annotations, whose stack traces hold this machine's paths."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")


def _store_halves(graph: onnx.GraphProto) -> None:
    """Store as float16, widened by a Cast, each weight that loses nothing by it."""
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.size < _SMALLEST_HALVED:
            continue
        with np.errstate(over="ignore"):
            half = values.astype(np.float16)
        if np.array_equal(half, values):
            name, stored = tensor.name, f"{tensor.name}.half"
            tensor.CopyFrom(numpy_helper.from_array(half, stored))
            graph.node.insert(0, helper.make_node("Cast", [stored], [name], to=tensor.FLOAT))
